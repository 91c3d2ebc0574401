"""`gpuledger doctor`: what this node supports, and how to fix what it does not."""

import json
import shutil
import textwrap
from collections.abc import Sequence

from gpuledger.cli import arguments
from gpuledger.cli.doctor.check import BROKEN, LIMITED, Check
from gpuledger.cli.doctor.daemon import check_daemon
from gpuledger.cli.doctor.node import check_node
from gpuledger.text import plain

_MARGIN = 24


def main(argv: Sequence[str]) -> int:
    parser = arguments.Parser(
        "doctor",
        "Say what this node supports, and how to fix what it does not."
        " Exits with 1 if something is broken.",
    )
    parser.add_socket()
    parser.add_json()
    purpose = "how long to wait for a driver or a daemon that does not answer"
    parser.add_duration("--timeout", "timeout", 20, purpose)
    args = parser.parse_args(argv)
    if args.timeout_seconds < 1:
        parser.error("--timeout must be at least 1s")

    daemon_checks, status = check_daemon(args.socket, args.timeout_seconds)
    checks = check_node(status, args.timeout_seconds) + daemon_checks
    healthy = all(check.status != BROKEN for check in checks)
    if args.json:
        print(json.dumps({"ok": healthy, "checks": [c._asdict() for c in checks]}, indent=2))
    else:
        print(*map(_render, checks), "", _summary(checks), sep="\n")
    return 0 if healthy else 1


def _render(check: Check) -> str:
    width = max(60, min(shutil.get_terminal_size().columns, 120)) - _MARGIN
    paragraphs = [check.detail] + ([f"Fix: {check.fix}"] if check.fix else [])
    lines = [
        line
        for text in paragraphs
        for line in textwrap.wrap(plain(text), width, break_on_hyphens=False)
    ]
    head = f"{check.status:<9}{check.name}".ljust(_MARGIN)
    return head + f"\n{'':{_MARGIN}}".join(lines)


def _summary(checks: list[Check]) -> str:
    parts = [
        f"{status.capitalize()}: {', '.join(names)}."
        for status in (BROKEN, LIMITED)
        if (names := dict.fromkeys(check.name for check in checks if check.status == status))
    ]
    return textwrap.fill(" ".join(parts) or "Everything that was checked works.", 80)
