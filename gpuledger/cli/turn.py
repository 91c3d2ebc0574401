"""`gpuledger turn`: run a command inside another turn of a running lease."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Sequence

from gpuledger import launch
from gpuledger.api import environment
from gpuledger.api.codes import read_name
from gpuledger.api.documents import LeaseState
from gpuledger.api.errors import DaemonUnavailable, LeaseGone, LedgerError, Refused
from gpuledger.cli import as_failure, complain
from gpuledger.cli.arguments import Parser, checked, split_command
from gpuledger.cli.target import add_target, find, token_for
from gpuledger.client.runner import Driver
from gpuledger.client.turn import LaterTurn
from gpuledger.client.waiting import ABSENCE_SECONDS, Cancelled, Flow
from gpuledger.errors import NO_DAEMON, NO_ROOM, Failure
from gpuledger.launch import report
from gpuledger.launch.process import execution, signals, tree
from gpuledger.text import plain
from gpuledger.units import GIB, Size, format_size, parse_size

_STOPS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_GOODBYE_SECONDS = 2


def main(argv: Sequence[str]) -> int:
    parser = make_parser()
    flags, command = split_command(argv)
    args = parser.parse_flags(flags, command, "chat -- curl -fX POST URL")
    if args.wake and args.claim:
        parser.error("--wake already has a size: drop --claim")
    if args.hand_to and not args.claim:
        parser.error("--hand-to hands over what a lower claim frees: add --claim")
    try:
        if environment.is_disabled():
            raise launch.bypass(command)
        return _Turn(args, command).run()
    except (Failure, LedgerError) as error:
        failure = as_failure(error)
        _say(*failure.lines)
        return failure.status


def make_parser() -> Parser:
    parser = Parser(
        "turn",
        "Run a command, such as a curl to /sleep or /wake_up, inside another turn of a running"
        " lease. SIZE is 12GiB, 0.35 or 35%, on each GPU.",
        "gpuledger turn NAME|ID [OPTIONS] -- COMMAND",
        example="chat --wake -- curl -fsS -X POST localhost:8001/wake_up",
    )
    add_target(parser)
    add = parser.add_argument
    add(
        "--claim",
        type=checked(_claim),
        metavar="SIZE",
        help="the new claim: a higher one from the grant, a lower one if the command succeeds",
    )
    add("--wake", action="store_true", help="claim again all that the lease had before it slept")
    add(
        "--hand-to",
        type=checked(read_name),
        metavar="NAME",
        help="keep what a lower --claim frees for this lease's wake or start, for a minute",
    )
    parser.add_duration("--wait", "wait", 10, "how long to wait for room")
    add("--require-daemon", action="store_true", help="exit with 69 rather than run with no turn")
    return parser


def _claim(text: str) -> Size:
    if (size := parse_size(text)) == Size():
        raise ValueError("a turn cannot claim the rest: write 12GiB, 0.35 or 35%")
    return size


class _Turn:
    """Signals stay blocked and are taken between steps, so none can leave a turn open."""

    def __init__(self, args: argparse.Namespace, command: list[str]) -> None:
        self._args = args
        self._stops = {n for n in _STOPS if signal.getsignal(n) != signal.SIG_IGN}
        self._stopped_by = 0
        self._inherited = execution.take_over({*self._stops, signal.SIGCHLD})
        self._command, variables = execution.split_assignments(command)
        self._environ = self._inherited.environ | variables
        execution.require(self._command[0], self._environ)
        self._driver = Driver(args.socket, args.connect_seconds)
        self._indices: dict[str, int] = {}
        self._request: LaterTurn | None = None

    def run(self) -> int:
        try:
            request = self._take()
        except DaemonUnavailable as error:
            return self._run_without(error)
        except Cancelled:
            _say(f"stopped by signal {self._stopped_by} while waiting: nothing was run")
            self._withdraw()
            return 128 + self._stopped_by
        except Refused as error:
            raise report.refusal(error.lease, self._indices, "--claim") from None
        except LeaseGone as error:
            raise Failure(NO_ROOM, f"nothing was run, as the lease has gone: {error}") from None
        try:
            status = self._execute()
        except Failure:
            self._withdraw()
            raise
        patience_seconds = _GOODBYE_SECONDS if self._stopped_by else ABSENCE_SECONDS
        self._stopped_by = 0
        if lease := self._deliver(lambda: request.end(succeeded=status == 0), patience_seconds):
            _say(*_outcome(lease, status))
        return status

    def _take(self) -> LaterTurn:
        args, waiter = self._args, self._driver.waiter(self._is_stopped, _say)
        status = self._driver.run(waiter.ask(lambda api: api.status()))
        self._indices = {gpu["uuid"]: gpu["index"] for gpu in status["gpus"]}
        # A restart overlaps its predecessor, which can have no more turns.
        live = [lease for lease in status["leases"] if lease["state"] != "draining"]
        own = [lease for lease in live if lease["name"] == args.lease and token_for(lease)]
        lease = find(own or live, args.lease)
        self._request = LaterTurn(
            waiter,
            lease["id"],
            token_for(lease),
            args.claim,
            args.wait_seconds,
            wake=args.wake,
            hand_to=args.hand_to,
        )
        self._driver.run(self._request.take())
        waiter.check()
        return self._request

    def _run_without(self, error: DaemonUnavailable) -> int:
        self._withdraw()
        if self._args.require_daemon:
            raise Failure(NO_DAEMON, f"{error} (--require-daemon)")
        if self._is_stopped():
            return 128 + self._stopped_by
        _say(
            f"WARNING: {error}", "Running the command WITHOUT a turn. Nothing checks that it fits."
        )
        return self._execute()

    def _execute(self) -> int:
        try:
            pid = execution.spawn(self._command, self._environ, self._inherited)
        except OSError as error:
            raise Failure.cannot_execute(self._command[0], error.errno or 0) from None
        while (status := dict(tree.reap()).get(pid)) is None:
            info = signal.sigwaitinfo({*self._stops, signal.SIGCHLD})
            if info.si_signo != signal.SIGCHLD:
                self._stopped_by = info.si_signo
                if not signals.is_keystroke(info):
                    os.kill(pid, info.si_signo)
        return status

    def _is_stopped(self) -> bool:
        if not self._stopped_by and (info := signal.sigtimedwait(self._stops, 0)):
            self._stopped_by = info.si_signo
        return bool(self._stopped_by)

    def _withdraw(self) -> None:
        if request := self._request:
            self._deliver(request.withdraw, _GOODBYE_SECONDS, lambda: False)

    def _deliver(
        self,
        attempt: Callable[[], Flow[LeaseState | None]],
        patience_seconds: float,
        cancelled: Callable[[], bool] | None = None,
    ) -> LeaseState | None:
        """The exit status is the command's, whatever becomes of this call."""
        waiter = self._driver.waiter(cancelled or self._is_stopped, _say)
        try:
            return self._driver.run(waiter.retry(attempt, patience_seconds))
        except (Cancelled, DaemonUnavailable):
            _say(
                "WARNING: the daemon is away, and may hold the turn open when it is back: end it"
                f" with `gpuledger release {self._args.lease} --turn`"
            )
        except LedgerError as error:
            _say(f"warning: {error}")
        return None


def _outcome(lease: LeaseState, status: int) -> list[str]:
    name, claim_bytes = lease["name"], max(lease["claimed_bytes"].values())
    if lease["state"] in ("draining", "ended"):
        return [f"the lease of {name} ended during its turn: {lease['reason']}"]
    claim = " and ".join(dict.fromkeys(map(format_size, lease["claimed_bytes"].values())))
    if status:
        return [f"the command failed (status {status}), so {name} keeps a claim of {claim}"]
    lines = [f"{name} claims {claim}: {lease['audit'] or lease['reason']}", *report.movers(lease)]
    used_bytes = max(filter(None, lease["used_bytes"].values()), default=0)
    if used_bytes > claim_bytes + GIB:
        lines.append(f"  warning: it still uses {format_size(used_bytes)}, which stays counted")
    return lines


def _say(*lines: str) -> None:
    """A closed or full stderr must not leave the turn open."""
    with contextlib.suppress(OSError):
        complain(lines[0])
        for line in lines[1:]:
            print(plain(line), file=sys.stderr)
