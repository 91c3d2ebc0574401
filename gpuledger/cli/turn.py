"""`gpuledger turn`: run a command inside another turn of a running lease."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence

from gpuledger import launch
from gpuledger.api import environment
from gpuledger.api.errors import LeaseGone
from gpuledger.cli import complain
from gpuledger.cli.arguments import Parser, checked, duration
from gpuledger.cli.target import add_target, find, rejection, token_for
from gpuledger.client import DaemonUnavailable, Document, LedgerError, Refused
from gpuledger.client.turns import LaterTurn
from gpuledger.client.waiting import (
    ABSENCE_SECONDS,
    Cancelled,
    QueueWait,
    impatient_client,
    persist,
)
from gpuledger.launch import report
from gpuledger.launch.options import NO_DAEMON, NO_ROOM, Failure
from gpuledger.launch.process import execution
from gpuledger.text import plain
from gpuledger.units import GIB, Size, format_size, parse_size

_STOPS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_KEYS = (signal.SIGINT, signal.SIGQUIT)
_SI_KERNEL = 0x80
_GOODBYE_SECONDS = 2


def main(argv: Sequence[str]) -> int:
    args, command = _parse(list(argv))
    try:
        if environment.is_disabled():
            raise launch.bypass(command)
        try:
            execution.locate(command[0], os.environ)
        except OSError as error:
            raise Failure.cannot_execute(command[0], error.errno or 0) from None
        return _Turn(args, command).run()
    except (Failure, LedgerError) as error:
        failure = error if isinstance(error, Failure) else rejection(error)
        _say(*failure.lines)
        return failure.status


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(
        "turn",
        "Run a command, such as a curl to /sleep or /wake_up, inside another turn of a running"
        " lease. SIZE is 12GiB, 0.35 or 35%, on each GPU.",
        "gpuledger turn NAME|ID [OPTIONS] -- COMMAND",
    )
    add_target(parser)
    add = parser.add_argument
    add(
        "--claim",
        type=checked(_claim),
        metavar="SIZE",
        help="the new claim: a higher one from the grant, a lower one if the command succeeds",
    )
    add(
        "--wait",
        type=duration,
        default=10,
        metavar="TIME",
        help="how long to wait for room (default: 10s)",
    )
    add("--require-daemon", action="store_true", help="exit with 69 rather than run with no turn")
    split = argv.index("--") if "--" in argv else len(argv)
    flags, command = argv[:split], argv[split + 1 :]
    if not command and not {"-h", "--help"} & set(flags[:2]):
        # Not argparse's own words, which would repeat a command that may hold a key.
        parser.error("put the command after --, as in: gpuledger turn chat -- curl -fX POST URL")
    args, strays = parser.parse_known_args(flags)
    if strays:
        parser.error(f"{strays[0].partition('=')[0]!r} is not an option: a command's go after --")
    return args, command


def _claim(text: str) -> Size:
    if (size := parse_size(text)) == Size():
        raise ValueError("a turn cannot claim the rest: write 12GiB, 0.35 or 35%")
    return size


class _Turn:
    """Signals stay blocked and are taken between steps, so none can leave a turn open."""

    def __init__(self, args: argparse.Namespace, command: list[str]) -> None:
        self._args, self._command = args, command
        self._stops = {n for n in _STOPS if signal.getsignal(n) != signal.SIG_IGN}
        self._stopped_by = 0
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would lose the exit status
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*self._stops, signal.SIGCHLD})
        self._client = impatient_client(args.socket, args.connect_seconds)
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
        args = self._args
        wait = QueueWait(
            self._client, args.connect_seconds, self._is_stopped, lambda x: _say(report.waiting(x))
        )
        status = wait.call(self._client.status)
        self._indices = {gpu["uuid"]: gpu["index"] for gpu in status["gpus"]}
        # A restart overlaps its predecessor, which can have no more turns.
        live = [lease for lease in status["leases"] if lease["state"] != "draining"]
        own = [lease for lease in live if lease["name"] == args.lease and token_for(lease)]
        lease = find(own or live, args.lease)
        self._request = LaterTurn(wait, lease["id"], token_for(lease), args.claim, args.wait)
        self._request.take()
        if self._is_stopped():
            raise Cancelled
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
            child = subprocess.Popen(
                self._command,
                env=execution.original_environ(),
                close_fds=False,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, self._mask),
            )
        except OSError as error:
            raise Failure.cannot_execute(self._command[0], error.errno or 0) from None
        while (status := child.poll()) is None:
            info = signal.sigwaitinfo({*self._stops, signal.SIGCHLD})
            if info.si_signo != signal.SIGCHLD:
                self._stopped_by = info.si_signo
                # A key at the terminal has signalled the whole job, the command included.
                if not (info.si_signo in _KEYS and info.si_code == _SI_KERNEL):
                    child.send_signal(info.si_signo)
        return status if status >= 0 else 128 - status

    def _is_stopped(self) -> bool:
        if not self._stopped_by and (info := signal.sigtimedwait(self._stops, 0)):
            self._stopped_by = info.si_signo
        return bool(self._stopped_by)

    def _withdraw(self) -> None:
        if request := self._request:
            self._deliver(request.withdraw, _GOODBYE_SECONDS, lambda: False)

    def _deliver(
        self,
        call: Callable[[], Document | None],
        patience_seconds: float,
        cancelled: Callable[[], bool] | None = None,
    ) -> Document | None:
        """The exit status is the command's, whatever becomes of this call."""
        try:
            return persist(call, patience_seconds, cancelled or self._is_stopped)
        except (Cancelled, DaemonUnavailable):
            _say(
                "WARNING: the daemon is away, and may hold the turn open when it is back: end it"
                f" with `gpuledger release {self._args.lease} --turn`"
            )
        except LedgerError as error:
            _say(f"warning: {error}")
        return None


def _outcome(lease: Document, status: int) -> list[str]:
    name, claim_bytes = lease["name"], max(lease["claimed_bytes"].values())
    if lease["state"] in ("draining", "ended"):
        return [f"the lease of {name} ended during its turn: {lease['reason']}"]
    claim = format_size(claim_bytes)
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
