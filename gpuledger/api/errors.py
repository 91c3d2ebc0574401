"""What a client's call can raise. Each message is one line, with the fix."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuledger.api.documents import LeaseState, Problem


class LedgerError(Exception):
    """The base of every error that the client raises."""


class DaemonUnavailable(LedgerError):
    """No daemon answered in time."""


class CannotServe(DaemonUnavailable):
    """A daemon answers but cannot give this request a turn, so waiting for one will not help."""

    def __init__(self, message: str, code: str = "cannot_serve") -> None:
        super().__init__(message)
        self.code = code


class SocketDenied(LedgerError):
    """The socket cannot be used by this user, and trying again will not help."""


class ApiError(LedgerError):
    """The daemon rejected the request. `code` is stable, and `problem` is its whole reply."""

    def __init__(self, problem: "Problem") -> None:
        super().__init__(problem)
        self.problem = problem
        self.code = problem["code"]

    def __str__(self) -> str:
        return self.problem["detail"]


class Refused(ApiError):
    """The ledger refused a lease or a turn. `lease` holds the figures."""

    @property
    def lease(self) -> "LeaseState":
        lease = self.problem["lease"]
        assert lease
        return lease

    @property
    def needed_bytes(self) -> int | None:
        """The smallest claim that would do. Each figure is None if the cause was not the size."""
        figures = self.lease["refusal"]
        return figures["needed_bytes"] if figures else None

    @property
    def available_bytes(self) -> int | None:
        """What was available on the GPU that fell short."""
        figures = self.lease["refusal"]
        return self.lease["rooms"][figures["gpu"]]["available_bytes"] if figures else None

    @property
    def suggested_bytes(self) -> int | None:
        """The largest size that would have fitted on every GPU, with headroom."""
        rooms = self.lease["rooms"].values() if self.lease["refusal"] else ()
        return min((room["suggested_bytes"] for room in rooms), default=None)


class LeaseGone(LedgerError):
    """The lease has been released, or the daemon no longer knows it."""
