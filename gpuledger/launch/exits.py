"""Describes how the command ended, for the daemon's history."""

import signal
from typing import TYPE_CHECKING

from gpuledger.client.ticket import ExitFields
from gpuledger.launch.start import StartResult

if TYPE_CHECKING:
    from gpuledger.explain import Transcript

# Whoever sends one of these asks for a stop, whether or not it passed through the wrapper.
_STOPS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def describe(result: StartResult, *, failed: bool) -> ExitFields:
    """`failed` says that the status is not 0, and that the wrapper did not stop the command."""
    # A shell reports its child's death by signal N as 128 + N, and so does the subreaper.
    number = result.status - 128 if result.status - 128 in signal.valid_signals() else None
    if not failed or number in _STOPS:
        return ExitFields(outcome="stopped", status=result.status, signal=number)
    failures = transcript(result).report().failures
    failure = failures[-1].kind if failures else None
    return ExitFields(outcome="failed", status=result.status, signal=number, failure=failure)


def is_about_memory(result: StartResult) -> bool:
    """Whether the output shows a failure that a neighbour's memory could have caused."""
    return bool(transcript(result).report().failures)


def transcript(result: StartResult) -> "Transcript":
    from gpuledger.explain import Transcript  # slow to import, and only a failure needs it

    found = Transcript()
    for line in result.excerpt.lines():
        found.feed(line)
    return found
