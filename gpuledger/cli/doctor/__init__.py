"""`gpuledger doctor`: what this node supports, and how to fix what it does not."""

import textwrap
from collections.abc import Sequence

from gpuledger.cli import arguments
from gpuledger.cli.doctor.check import BROKEN, LIMITED, Check
from gpuledger.cli.doctor.daemon import check_daemon
from gpuledger.cli.doctor.node import check_node
from gpuledger.cli.views import tables

_MARGIN = 24


def make_parser() -> arguments.Parser:
    parser = arguments.Parser(
        "doctor",
        "Say what this node supports, and how to fix what it does not."
        " Exits with 1 if something is broken.",
        example="--timeout 5s",
    )
    parser.add_socket()
    parser.add_json()
    purpose = "how long to wait for a driver or a daemon that does not answer"
    parser.add_duration("--timeout", "timeout", 20, purpose)
    return parser


def main(argv: Sequence[str]) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.timeout_seconds < 1:
        parser.error("--timeout must be at least 1s")

    daemon_checks, status = check_daemon(args.socket, args.timeout_seconds)
    checks = check_node(status, args.timeout_seconds) + daemon_checks
    healthy = all(check.status != BROKEN for check in checks)
    if args.json:
        tables.show_json({"ok": healthy, "checks": [check._asdict() for check in checks]})
    else:
        print(*map(_render, checks), "", _summary(checks), sep="\n")
    return 0 if healthy else 1


def _render(check: Check) -> str:
    lines = tables.wrapped(f"{check.status:<9}{check.name}".ljust(_MARGIN), check.detail)
    if check.fix:
        lines += tables.wrapped(" " * _MARGIN, f"Fix: {check.fix}")
    return "\n".join(lines)


def _summary(checks: list[Check]) -> str:
    parts = [
        f"{status.capitalize()}: {', '.join(names)}."
        for status in (BROKEN, LIMITED)
        if (names := dict.fromkeys(check.name for check in checks if check.status == status))
    ]
    return textwrap.fill(" ".join(parts) or "Everything that was checked works.", 80)
