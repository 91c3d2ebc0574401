"""Decides which lease a process belongs to."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from gpuledger.core.lease import LeaseEntry
from gpuledger.core.memory.accounts import Holding, MemoryAccounts
from gpuledger.core.readings import Process
from gpuledger.linux.identity import ProcessId


def owners(
    holdings: Iterable[Holding], by_root: Mapping[ProcessId, Mapping[str, LeaseEntry]]
) -> dict[int, LeaseEntry]:
    """Each member's lease on one GPU, by PID: that of the nearest holder, or joined process."""
    found = {}
    for holding in holdings:
        process = holding.process
        for ancestor in (process.id, *process.ancestors):
            if ancestor in by_root:
                found[process.id.pid] = _among(by_root[ancestor].values(), holding.since)
                break
    return found


class Lineage:
    """Gives a newcomer's ancestors, as they were before any of them was re-parented."""

    def __init__(self, books: Iterable[MemoryAccounts]) -> None:
        self._books = books

    def __call__(self, process: Process) -> tuple[ProcessId, ...]:
        chain = (process.id, *process.ancestors)
        for n, link in enumerate(chain):
            if link in self._remembered:
                return chain[1 : n + 1] + self._remembered[link]
        return process.ancestors

    @cached_property
    def _remembered(self) -> dict[ProcessId, tuple[ProcessId, ...]]:
        remembered: dict[ProcessId, tuple[ProcessId, ...]] = {}
        known = (holding for books in self._books for holding in books.holdings.values())
        for holding in sorted(known, key=lambda holding: -holding.since):
            chain = (holding.process.id, *holding.process.ancestors)
            remembered.update((link, chain[n + 1 :]) for n, link in enumerate(chain))
        return remembered


def _among(leases: Collection[LeaseEntry], first_used_at: float) -> LeaseEntry:
    """Of one holder's leases, the newest granted before the process first used the GPU.

    A process that was there before them all belongs to the first.
    """
    granted = [(at, lease) for lease in leases if (at := lease.first_granted_at) is not None]
    if before := [pair for pair in granted if pair[0] < first_used_at]:
        return max(before, key=lambda pair: pair[0])[1]
    return min(granted, key=lambda pair: pair[0])[1] if granted else next(iter(leases))
