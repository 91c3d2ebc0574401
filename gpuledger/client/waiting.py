"""Flows, and the waits that they share.

A flow is a generator that does no I/O. It yields each call to the daemon, as a function of a
client, and each pause, in seconds. Whoever drives it sends back the reply or throws in the error.
`runner.py` drives flows over the socket, and the model checker drives them in memory.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from gpuledger.api.documents import LeaseState, Problem
from gpuledger.api.errors import CannotServe, DaemonUnavailable, Refused
from gpuledger.client.http import RETRY_SECONDS, Client
from gpuledger.units import format_duration

T = TypeVar("T")
Flow = Generator[Callable[[Client], Any] | float, Any, T]

ABSENCE_SECONDS = 60  # how long a place in the queue is kept for a daemon that restarts
LONG_POLL_SECONDS = 0.25  # also the longest that a cancellation goes unseen
REMINDER_SECONDS = 30
OVER = ("draining", "ended", "refused")


class Cancelled(Exception):
    """The caller no longer wants what it was waiting for."""


def call(send: Callable[[Client], T]) -> Flow[T]:
    """Make one call to the daemon."""
    reply: T = yield send
    return reply


def turned_away(lease: LeaseState) -> NoReturn:
    """Raise the error for a request that has left the queue without a turn."""
    code, reason = lease["reason_code"], lease["reason"]
    if code == "gpu_unreadable":
        raise CannotServe(reason.rstrip("."), code)
    raise Refused(
        Problem(
            type="about:blank", title="Conflict", status=409, code=code, detail=reason, lease=lease
        )
    )


@dataclass
class Waiter:
    """Waits with a deadline, can be cancelled, and says what it waits for."""

    clock: Callable[[], float]
    socket: str
    connect_seconds: float
    is_cancelled: Callable[[], object]
    tell: Callable[[str], None]
    _told: tuple[object, float] = (None, 0)

    def retry(self, attempt: Callable[[], Flow[T]], seconds: float | None = None) -> Flow[T]:
        """Repeat an attempt until a daemon answers, for `seconds` or else the connect timeout."""
        began = self.clock()
        deadline = began + (self.connect_seconds if seconds is None else seconds)
        while True:
            try:
                return (yield from attempt())
            except DaemonUnavailable as error:
                if isinstance(error, CannotServe) or self.clock() >= deadline:
                    raise
            waited_seconds = self.clock() - began
            if waited_seconds > 1 and deadline < math.inf:
                left = format_duration(deadline - self.clock())
                self.report("daemon", f"waiting for a daemon at {self.socket} ({left} more)")
            yield from self.pause(RETRY_SECONDS if waited_seconds < 10 else LONG_POLL_SECONDS)

    def ask(self, send: Callable[[Client], T], seconds: float | None = None) -> Flow[T]:
        """`retry`, for a single call."""
        return self.retry(lambda: call(send), seconds)

    def in_queue(self, attempt: Callable[[], Flow[T]]) -> Flow[T]:
        """`retry`, with more patience, because there is a place in the queue to lose."""
        self.check()
        return self.retry(attempt, max(self.connect_seconds, ABSENCE_SECONDS))

    def pause(self, seconds: float = RETRY_SECONDS) -> Flow[None]:
        self.check()
        yield seconds

    def check(self) -> None:
        if self.is_cancelled():
            raise Cancelled

    def report_queued(self, lease: LeaseState) -> None:
        if lease["state"] != "queued":
            return
        words, blocker = lease["reason"].rstrip("."), lease["blocked_by"]
        if blocker and blocker["state"] == "starting" and blocker["turn_seconds"] is not None:
            usual = blocker["usual_seconds"]
            words += f" ({format_duration(blocker['turn_seconds'])} so far"
            words += ")" if usual is None else f", usually {format_duration(usual)})"
        self.report((lease["reason_code"], blocker and (blocker["id"], blocker["state"])), words)

    def report(self, cause: object, words: str) -> None:
        """Tell the words when the cause of the wait changes, and again every 30 s."""
        told_cause, told_at = self._told
        if cause != told_cause or self.clock() - told_at >= REMINDER_SECONDS:
            self._told = cause, self.clock()
            self.tell(words)
