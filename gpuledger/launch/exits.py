"""Describes how the command ended, for the daemon's history."""

import signal
from typing import TYPE_CHECKING

from gpuledger.client.ticket import ExitFields
from gpuledger.launch.process.log_tail import LogTail

if TYPE_CHECKING:
    from gpuledger.explain import Transcript

# Whoever sends one of these asks for a stop, whether or not it passed through the wrapper.
_STOPS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def describe(status: int, excerpt: LogTail, *, failed: bool) -> ExitFields:
    """`failed` says that the status is not 0, and that the wrapper did not stop the command."""
    # A shell reports its child's death by signal N as 128 + N, and so does the subreaper.
    number = status - 128 if status - 128 in signal.valid_signals() else None
    if not failed or number in _STOPS:
        return ExitFields(outcome="stopped", status=status, signal=number)
    failure = memory_failure(excerpt)
    return ExitFields(outcome="failed", status=status, signal=number, failure=failure)


def describe_hidden(excerpt: LogTail, *, was_ready: bool, stopped: bool) -> ExitFields:
    """For an engine inside a script, which alone gets its status."""
    if stopped:
        return ExitFields(outcome="stopped")
    failure = memory_failure(excerpt)
    return ExitFields(outcome="failed" if failure or not was_ready else "unknown", failure=failure)


def memory_failure(excerpt: LogTail) -> str | None:
    """The kind of the last failure in the output that a neighbour's memory could have caused."""
    failures = transcript(excerpt).report().failures
    return failures[-1].kind if failures else None


def transcript(excerpt: LogTail) -> "Transcript":
    from gpuledger.explain import Transcript  # slow to import, and only a failure needs it

    found = Transcript()
    for line in excerpt.lines():
        found.feed(line)
    return found
