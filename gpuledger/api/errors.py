"""What a client's call can raise. Each message is one line, with the fix."""

from typing import Any


class LedgerError(Exception):
    """The base of every error that the client raises."""


class DaemonUnavailable(LedgerError):
    """No daemon answered in time."""


class SocketDenied(LedgerError):
    """The socket cannot be used by this user, and trying again will not help."""


class ApiError(LedgerError):
    """The daemon turned the request down. `code` is stable, and `problem` is its whole reply."""

    def __init__(self, problem: dict[str, Any]) -> None:
        super().__init__(problem)
        self.problem = problem
        self.code: str = problem["code"]

    def __str__(self) -> str:
        return str(self.problem["detail"])


class Refused(ApiError):
    """The ledger refused a lease or a turn. `lease` holds the figures."""

    @property
    def lease(self) -> dict[str, Any]:
        lease: dict[str, Any] = self.problem["lease"]
        return lease

    @property
    def needed_bytes(self) -> int | None:
        """The least that would have done. This and the next two are None if size was not why."""
        figures = self.lease["refusal"]
        return figures["needed_bytes"] if figures else None

    @property
    def available_bytes(self) -> int | None:
        """What there was on the GPU that fell short."""
        figures = self.lease["refusal"]
        return self.lease["rooms"][figures["gpu"]]["available_bytes"] if figures else None

    @property
    def suggested_bytes(self) -> int | None:
        """The largest size that would have fitted on every GPU, with headroom."""
        rooms = self.lease["rooms"].values() if self.lease["refusal"] else ()
        return min((room["suggested_bytes"] for room in rooms), default=None)


class LeaseGone(LedgerError):
    """The lease has been released, or the daemon no longer knows it."""
