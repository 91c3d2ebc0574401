"""The command line. Each command is a module, which is imported only when it runs.

The module has `make_parser()` and `main(argv) -> int`.

A command that cannot do its job raises Failure, which has the message and the exit status.
A CommandError or a client error that it lets through is turned into one.
"""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from gpuledger import __version__
from gpuledger.api.errors import ApiError, DaemonUnavailable, LedgerError
from gpuledger.errors import MISCONFIGURED, NO_DAEMON, CommandError, Failure
from gpuledger.text import plain

COMMANDS = {
    "serve": "run the daemon",
    "plan": "say what a model needs, and how to split cards among engines",
    "run": "start an engine in its turn, with a claim on its memory",
    "turn": "run a command inside another turn of a running lease",
    "ramp": "find the safe concurrency of a running engine, under load",
    "status": "show the ledger",
    "top": "show the ledger, live",
    "history": "show past turns, starts, exits, refusals and findings",
    "events": "print the ledger's changes as they happen",
    "explain": "say why an engine failed, from its log",
    "doctor": "say what this node supports, and how to fix what it does not",
    "reserve": "set memory aside for a tenant that takes no lease",
    "release": "end a lease, its turn or a reservation",
    "demo": "show the start-up race, without and with gpuledger",
    "completion": "print the completion script for bash or zsh",
}


def main(argv: Sequence[str] | None = None) -> int:
    args = list(sys.argv[1:] if argv is None else argv)
    if os.getpid() == 1:
        _exit_on_stop_signals(wraps_command=args[:1] in (["run"], ["turn"]))
    if isinstance(sys.stdout, io.TextIOWrapper):  # it is None if descriptor 1 is closed
        sys.stdout.reconfigure(errors="backslashreplace")
    if args[:1] == ["help"] and args[1:] and args[1] != "help":
        args = [args[1], "--help"]
    if args[:1] == ["--version"]:
        print(f"gpuledger {__version__}")
        return 0
    if not args or args[0] in ("-h", "--help", "help"):
        print(_usage(), file=sys.stdout if args else sys.stderr)
        return 0 if args else 2
    if args[0] not in COMMANDS:
        complain(f"no command is called {args[0]!r}: choose from {', '.join(COMMANDS)}")
        return 2
    try:
        status = _run(args[0], args[1:])
        if sys.stdout:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as in `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    return status


def complain(message: str) -> None:
    """Print an error as one line on stderr."""
    print(f"gpuledger: {plain(message)}", file=sys.stderr, flush=True)


def as_failure(error: Failure | CommandError | LedgerError) -> Failure:
    """Give an error the message and exit status with which it ends a command."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, ApiError) and error.code == "forbidden":
        return Failure(
            MISCONFIGURED,
            "you may not change that lease: run this as root or the daemon's user, in the daemon's"
            " PID namespace, or with the lease's own GPULEDGER_LEASE and GPULEDGER_TOKEN",
        )
    return Failure(NO_DAEMON if isinstance(error, DaemonUnavailable) else MISCONFIGURED, str(error))


def _run(command: str, argv: list[str]) -> int:
    try:
        return int(importlib.import_module(f"gpuledger.cli.{command}").main(argv))
    except (Failure, CommandError, LedgerError) as error:
        failure = as_failure(error)
        for line in failure.lines:
            complain(line)
        return failure.status


def _exit_on_stop_signals(*, wraps_command: bool) -> None:
    """Exit on a stop signal. The kernel drops a signal for which PID 1 has no handler.

    These handlers cover the time until the command has been imported and installs its own.
    Python already handles SIGINT. The signals are not blocked, as a mask would survive an exec.
    """
    others = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
    for number in (signal.SIGTERM, *(others if wraps_command else ())):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: os._exit(128 + received))


def _usage() -> str:
    commands = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: gpuledger COMMAND [OPTIONS]\n\n"
        f"A ledger for GPU memory that inference engines share.\n\n{commands}\n\n"
        "`gpuledger COMMAND --help` lists a command's options."
    )
