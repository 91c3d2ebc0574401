"""Decides which lease a process belongs to."""

from collections.abc import Collection, Iterable
from functools import cached_property

from gpuledger.core.lease import LeaseEntry
from gpuledger.core.memory.accounts import Holding, MemoryAccounts
from gpuledger.core.readings import Process
from gpuledger.core.reservation import ReservationEntry
from gpuledger.linux.identity import ProcessId


class LeaseIndex:
    """The leases and reservations on one GPU, indexed so that a long queue slows no reading."""

    def __init__(self) -> None:
        self.leases: dict[str, LeaseEntry] = {}
        self.claimants: dict[str, LeaseEntry] = {}
        self.by_root: dict[ProcessId, dict[str, LeaseEntry]] = {}
        self.strays: dict[int, LeaseEntry] = {}  # by PID: members of leases on other GPUs only
        self.reservations: dict[str, ReservationEntry] = {}  # oldest first
        self.revision = 0

    def put_reservation(self, entry: ReservationEntry) -> None:
        self.revision += 1
        self.reservations[entry.id] = entry

    def remove_reservation(self, entry: ReservationEntry) -> None:
        self.revision += 1
        del self.reservations[entry.id]

    def note_strays(self, strays: dict[int, LeaseEntry]) -> None:
        self.revision += strays != self.strays
        self.strays = strays

    def put(self, lease: LeaseEntry) -> None:
        """Index a lease that is new or has changed."""
        self.revision += 1
        self.leases[lease.id] = lease
        if lease.phase.has_claim:
            self.claimants[lease.id] = lease
        for root in lease.roots:
            self.by_root.setdefault(root, {})[lease.id] = lease

    def remove(self, lease: LeaseEntry) -> None:
        self.revision += 1
        del self.leases[lease.id]
        self.claimants.pop(lease.id, None)
        for root in lease.roots:
            del self.by_root[root][lease.id]
            if not self.by_root[root]:
                del self.by_root[root]

    def owners(self, holdings: Iterable[Holding]) -> dict[int, LeaseEntry]:
        """Each member's lease, by PID: that of its nearest ancestor that is a lease's root."""
        found = {}
        for holding in holdings:
            process = holding.process
            for ancestor in (process.id, *process.ancestors):
                if leases := self.by_root.get(ancestor):
                    found[process.id.pid] = _among(leases.values(), holding.since)
                    break
        return found


class Lineage:
    """Returns a new process's ancestors as they were before any of them was re-parented."""

    def __init__(self, accounts: Iterable[MemoryAccounts]) -> None:
        self._accounts = accounts

    def __call__(self, process: Process) -> tuple[ProcessId, ...]:
        chain = (process.id, *process.ancestors)
        for n, link in enumerate(chain):
            if link in self._remembered:
                return chain[1 : n + 1] + self._remembered[link]
        return process.ancestors

    @cached_property
    def _remembered(self) -> dict[ProcessId, tuple[ProcessId, ...]]:
        remembered: dict[ProcessId, tuple[ProcessId, ...]] = {}
        known = (holding for gpu in self._accounts for holding in gpu.holdings.values())
        for holding in sorted(known, key=lambda holding: -holding.since):
            chain = (holding.process.id, *holding.process.ancestors)
            remembered.update((link, chain[n + 1 :]) for n, link in enumerate(chain))
        return remembered


def _among(leases: Collection[LeaseEntry], first_used_at: float) -> LeaseEntry:
    """Choose among one holder's leases: the newest granted before the process first used the GPU.

    A process that was there before them all belongs to the first.
    """
    granted = [(at, lease) for lease in leases if (at := lease.first_granted_at) is not None]
    if before := [pair for pair in granted if pair[0] < first_used_at]:
        return max(before, key=lambda pair: pair[0])[1]
    return min(granted, key=lambda pair: pair[0])[1] if granted else next(iter(leases))
