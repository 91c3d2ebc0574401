"""The exits of the engines under the wrapper's lease, until the daemon has been told of them.

The end of a lease is recorded as an exit. So an engine's exit waits here until it is known whether
the lease ends with it.
"""

import threading
import time

from gpuledger.client.session import Session
from gpuledger.client.ticket import ExitFields
from gpuledger.client.waiting import Flow


class UnrecordedExits:
    def __init__(self, session: Session) -> None:
        self._session, self._lock = session, threading.Lock()
        self._exits: list[tuple[ExitFields, float]] = []

    def add(self, ending: ExitFields) -> None:
        with self._lock:
            self._exits.append((ending, time.monotonic()))

    def take_last(self) -> ExitFields:
        """How to say that the lease has ended."""
        with self._lock:
            return self._exits.pop()[0] if self._exits else ExitFields(outcome="stopped")

    def record(self) -> Flow[None]:
        """Record those so far as exits that the lease has outlived."""
        with self._lock:
            exits, self._exits = self._exits, []
        return self._send(exits)

    def _send(self, exits: list[tuple[ExitFields, float]]) -> Flow[None]:
        for ending, at in exits:
            if ticket := self._session.ticket:
                yield from ticket.report_exit(ending | {"seconds_ago": time.monotonic() - at})
