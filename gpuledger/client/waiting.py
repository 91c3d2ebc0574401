"""One wait in the daemon's queue: through restarts, and for no longer than its caller wants."""

import os
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

from gpuledger.api.errors import ApiError, DaemonUnavailable, LeaseGone, Refused
from gpuledger.client.http import Client, Document

T = TypeVar("T")

ABSENCE_SECONDS = 60  # how long a place in the queue is kept for a daemon that restarts
OVER = ("draining", "ended", "refused")

_LOOK_SECONDS = 0.25  # the longest that a cancellation goes unseen
_PAUSE_SECONDS = 0.1
REMINDER_SECONDS = 30


class Cancelled(Exception):
    """The caller no longer wants what it was waiting for."""


def impatient_client(socket: str | None, connect_seconds: float) -> Client:
    """A client that tries each call once. A frozen daemon accepts connections, so it times out."""
    # Fixed now: the program may change its folder or its variables while it holds a lease.
    path = socket or os.environ.get("GPULEDGER_SOCKET")
    timeout_seconds = min(max(connect_seconds, 1), 10)
    return Client(
        os.path.abspath(path) if path else None, patience_seconds=0, timeout_seconds=timeout_seconds
    )


def persist(call: Callable[[], T], patience_seconds: float, cancelled: Callable[[], object]) -> T:
    """Repeat the call until a daemon answers it. It is always tried once."""
    deadline = time.monotonic() + patience_seconds
    while True:
        try:
            return call()
        except DaemonUnavailable:
            if time.monotonic() >= deadline:
                raise
        if cancelled():
            raise Cancelled
        time.sleep(_PAUSE_SECONDS)


def turned_away(lease: Document) -> NoReturn:
    """Raise what it means that a request has left the queue with no turn."""
    if lease["reason_code"] == "gpu_unreadable":
        raise DaemonUnavailable(lease["reason"])
    raise Refused({"code": lease["reason_code"], "detail": lease["reason"], "lease": lease})


class QueueWait:
    """`tell` gets the lease when the cause of the wait changes, and again now and then."""

    def __init__(
        self,
        client: Client,
        connect_seconds: float,
        cancelled: Callable[[], object],
        tell: Callable[[Document], None],
    ) -> None:
        self.client = client
        self._connect_seconds, self._cancelled, self._tell = connect_seconds, cancelled, tell
        self._told: tuple[object, float] = (None, 0)
        self.has_place = False

    def call(self, call: Callable[[], T]) -> T:
        """Make a call, with more patience once there is a place in the queue to lose."""
        if self._cancelled():
            raise Cancelled
        patience_seconds = max(self._connect_seconds, ABSENCE_SECONDS * self.has_place)
        return persist(call, patience_seconds, self._cancelled)

    def look(self, lease_id: str, wait_seconds: float = 0) -> Document:
        try:
            return self.call(lambda: self.client.get(lease_id, wait_seconds=wait_seconds))
        except ApiError as error:
            if error.code == "unknown_lease":
                raise LeaseGone(str(error)) from None
            raise

    def while_queued(self, lease: Document) -> Document:
        self.has_place = True
        while lease["state"] == "queued":
            lease = self.look(lease["id"], _LOOK_SECONDS)
            if lease["state"] == "queued":
                self._report(lease)
        return lease

    def until_running(self, lease_id: str) -> Document:
        """A lease has one turn at a time, so another request waits here for it to end."""
        while (lease := self.look(lease_id))["state"] != "running":
            if lease["state"] in OVER:
                raise LeaseGone(f"{lease['name']} is {lease['state']}: {lease['reason']}")
            self.has_place = True
            reason = f"waiting for {lease['name']} to finish its earlier turn"
            self._report(lease | {"reason": reason, "reason_code": "own", "blocked_by": None})
            time.sleep(_PAUSE_SECONDS)
        return lease

    def _report(self, lease: Document) -> None:
        cause = lease["reason_code"], (lease["blocked_by"] or {}).get("id")
        told_cause, told_at = self._told
        if cause != told_cause or time.monotonic() - told_at >= REMINDER_SECONDS:
            self._told = cause, time.monotonic()
            self._tell(lease)
