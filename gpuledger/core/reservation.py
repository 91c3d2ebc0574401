"""A reservation: memory that is set aside under a name, and what counts inside it."""

from dataclasses import dataclass
from enum import Enum

from gpuledger.api.selectors import KINDS, Selector
from gpuledger.core.lease import LeaseEntry, Phase
from gpuledger.core.readings import Process
from gpuledger.linux.identity import ProcessId

_WORKLOADS = {"container": ("docker", "podman", "container"), "pod": ("pod",), "unit": ("unit",)}


class Origin(str, Enum):
    OPERATOR = "operator"
    CONFIG = "config"  # made afresh from the file at each start, so it is not stored
    KEPT = "kept"  # the claim of a lease that has ended, for its successor
    HANDED = "handed"  # what a sleep freed, for a named wake or start

    @property
    def is_for_one_grant(self) -> bool:
        """Whether it becomes part of the claim of the next lease with its name and user."""
        return self in (Origin.KEPT, Origin.HANDED)


@dataclass(frozen=True)
class ReservationEntry:
    id: str
    name: str
    by_gpu: dict[str, int]
    uid: int = 0
    origin: Origin = Origin.OPERATOR
    selectors: tuple[Selector, ...] = ()
    root: ProcessId | None = None  # the process of its `pid:` selector
    expires_at: float | None = None

    @property
    def lease_names(self) -> list[str]:
        if self.origin.is_for_one_grant:
            return [self.name]
        return [selector.value for selector in self.selectors if selector.kind == "lease"]

    def admits(self, name: str, uid: int) -> bool:
        """Whether it is for leases of this name and user. Any user can choose any name."""
        is_listed = uid == 0 or Selector("user", str(uid)) in self.selectors
        may = uid == self.uid or (is_listed and not self.origin.is_for_one_grant)
        return may and name in self.lease_names

    def is_for(self, lease: LeaseEntry) -> bool:
        """Whether the lease may use this room now."""
        may_wake = self.origin is Origin.HANDED and lease.phase is Phase.REQUEUED
        may = not self.origin.is_for_one_grant or lease.phase is Phase.NEW or may_wake
        return may and self.admits(lease.name, lease.request.uid)

    def rank_for(self, process: Process) -> tuple[int, int] | None:
        """How specifically it matches a process with no lease; less is more. None for no match."""
        chain = (process.id, *process.ancestors)
        if self.root in chain:
            return KINDS.index("pid"), chain.index(self.root)
        return min(
            ((KINDS.index(s.kind), 0) for s in self.selectors if _matches(s, process)), default=None
        )


def room_id(lease_id: str, origin: Origin, turn: int = 0) -> str:
    """The id of the room that a lease keeps at its end, or hands over in a turn."""
    return f"{lease_id}-{origin.value}-{turn}"


def _matches(selector: Selector, process: Process) -> bool:
    if selector.kind == "process":
        return process.name == selector.value
    if selector.kind == "user":
        return str(process.uid) == selector.value
    kind, _, name = (process.container or "").partition(" ")
    return kind in _WORKLOADS.get(selector.kind, ()) and name == selector.value
