"""Who uses and claims one GPU's memory, worked out from its accounts and its leases."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpuledger.core.lease import LeaseEntry, Phase
from gpuledger.core.memory.accounts import Holding, MemoryAccounts
from gpuledger.core.memory.audit import Party
from gpuledger.core.memory.membership import LeaseIndex
from gpuledger.core.memory.unleased import UnleasedStarts
from gpuledger.core.readings import Reading
from gpuledger.core.reservation import Origin, ReservationEntry
from gpuledger.linux.identity import ProcessId
from gpuledger.units import STILL_BYTES


@dataclass(frozen=True)
class Share:
    """One lease on one GPU. Unless it is `attributed`, its use is an estimate."""

    lease: LeaseEntry
    claimed_bytes: int
    used_bytes: int
    attributed: bool

    @property
    def unused_bytes(self) -> int:
        return max(0, self.claimed_bytes - self.used_bytes)


@dataclass
class ReservedShare:
    """One reservation on one GPU. What it is for counts inside it, and not beside it."""

    entry: ReservationEntry
    reserved_bytes: int
    members: list[Holding] = field(default_factory=list)  # processes with no lease
    leases: list[Share] = field(default_factory=list)
    awaited_bytes: int = 0  # what a member that is starting has yet to take

    @property
    def own_bytes(self) -> int:
        return sum(holding.held_bytes for holding in self.members)

    @property
    def unused_bytes(self) -> int:
        leased_bytes = sum(share.used_bytes + share.unused_bytes for share in self.leases)
        return max(0, self.reserved_bytes - self.own_bytes - self.awaited_bytes - leased_bytes)


class Usage:
    """The whole GPU at one revision. It is replaced after a change, and never updated.

    The leases' use, `unleased_bytes` and `unattributed_bytes` add up to what is in use. NVML may
    list a shared buffer under each of its processes. The GPU's total is the truth then, and
    `overlap_bytes` is what the list counts twice.

    `strays` has the leases that use this GPU and claim only others.
    """

    def __init__(
        self,
        accounts: MemoryAccounts,
        index: LeaseIndex,
        starts: UnleasedStarts,
        reading: Reading | None,
        reservations: Iterable[ReservationEntry],
    ) -> None:
        self._accounts = accounts
        self.per_process = reading is not None and reading.processes is not None
        self.owners = index.owners(accounts.holdings.values())  # by PID
        self._leases = index.strays | self.owners
        self._members: dict[str, list[Holding]] = {}
        self.leased: list[Holding] = []
        self.unleased: list[Holding] = []
        self.engines: dict[ProcessId, list[Holding]] = {}  # those with no lease, by root
        for pid, holding in accounts.holdings.items():
            if owner := self._leases.get(pid):
                self._members.setdefault(owner.id, []).append(holding)
                self.leased.append(holding)
                continue
            if holding.listed:
                self.unleased.append(holding)
            if engine := holding.process.engine:
                self.engines.setdefault(engine.root, []).append(holding)
        present = {lease.id: lease for lease in self.owners.values()} | index.claimants
        self.shares = {lease.id: self._share(lease) for lease in present.values()}
        self.strays = {
            lease.id: Share(lease, 0, sum(h.held_bytes for h in self.members(lease)), True)
            for lease in index.strays.values()
            if lease.id in self._members and lease.id not in present
        }
        self.starters = [x for x in present.values() if x.phase is Phase.STARTING]
        self.drainers = [x for x in present.values() if x.phase is Phase.DRAINING]
        self.used_bytes = reading.used_bytes if reading else 0
        self.free_bytes = max(0, accounts.gpu.capacity_bytes - self.used_bytes)
        self.reserved = {
            entry.id: ReservedShare(entry, entry.by_gpu[accounts.gpu.uuid])
            for entry in reservations
        }
        self.unreserved, self.awaited_bytes = self._fill_reservations(starts)
        promises: list[Share | ReservedShare] = [*self.shares.values(), *self.reserved.values()]
        self.unused_bytes = self.awaited_bytes + sum(x.unused_bytes for x in promises)
        self.unleased_bytes = sum(holding.listed_bytes for holding in self.unleased)
        leased_bytes = sum(x.used_bytes for x in (*self.shares.values(), *self.strays.values()))
        rest = self.used_bytes - self.unleased_bytes - leased_bytes
        self.unattributed_bytes, self.overlap_bytes = max(0, rest), max(0, -rest)

    def share(self, lease: LeaseEntry) -> Share:
        """The share of any lease. `shares` has only those that claim or use something."""
        return self.shares.get(lease.id) or Share(lease, 0, 0, self._is_attributed(lease))

    def rooms_for(self, lease: LeaseEntry) -> list[ReservationEntry]:
        """The reservations whose unused room a lease may claim.

        Replicas share a name, so a lease gets one kept room and one operator's reservation at most.
        """
        found: dict[object, ReservationEntry] = {}
        for entry in (share.entry for share in self.reserved.values()):
            if entry.is_for(lease):
                kind = entry.origin if entry.origin.is_for_one_grant else None
                found.setdefault(entry.id if kind is Origin.HANDED else kind, entry)
        return list(found.values())

    def members(self, lease: LeaseEntry) -> list[Holding]:
        return self._members.get(lease.id, [])

    def holds_nothing(self, lease: LeaseEntry) -> bool:
        listed = any(holding.listed_bytes or holding.unsized for holding in self.members(lease))
        return not listed and self.share(lease).used_bytes <= STILL_BYTES

    def party(self, holding: Holding) -> Party:
        process = holding.process
        if lease := self.lease_of(holding):
            return Party(process.id, process.name, lease.name, lease.id, process.container)
        tenant = process.engine.name if process.engine else None
        return Party(process.id, process.name, container=process.container, tenant=tenant)

    def lease_of(self, holding: Holding) -> LeaseEntry | None:
        return self._leases.get(holding.process.id.pid)

    def outside(self, lease: LeaseEntry) -> dict[Party, int]:
        """The bytes of each process that is not a member of the lease."""
        return self.apart_from(self.members(lease))

    def apart_from(self, members: Sequence[Holding]) -> dict[Party, int]:
        pids, holdings = {h.process.id.pid for h in members}, self._accounts.holdings.items()
        return {self.party(holding): holding.held_bytes for n, holding in holdings if n not in pids}

    def _fill_reservations(self, starts: UnleasedStarts) -> tuple[list[Holding], int]:
        """Count each lease and process inside its reservation.

        Return the processes that are in none, and what starting engines have yet to take.
        """
        for share in self.shares.values() if self.reserved else ():
            for entry in self.rooms_for(share.lease):
                if not entry.origin.is_for_one_grant:
                    self.reserved[entry.id].leases.append(share)
        homes: dict[int, ReservedShare] = {}
        for pid, holding in self._accounts.holdings.items() if self.reserved else ():
            ranks = {key: x.entry.rank_for(holding.process) for key, x in self.reserved.items()}
            matches = {key: rank for key, rank in ranks.items() if rank}
            if matches and pid not in self._leases:
                homes[pid] = self.reserved[min(matches, key=matches.__getitem__)]
                homes[pid].members.append(holding)
        awaited_bytes = 0
        for root, start in starts.by_root.items():
            if members := self.engines.get(root):
                rest_bytes = max(0, start.claimed_bytes - sum(h.held_bytes for h in members))
                awaited_bytes += rest_bytes
                if home := homes.get(members[0].process.id.pid):
                    home.awaited_bytes += rest_bytes
        return [h for h in self.unleased if h.process.id.pid not in homes], awaited_bytes

    def _share(self, lease: LeaseEntry) -> Share:
        used_bytes = sum(holding.held_bytes for holding in self.members(lease))
        used_bytes += self._accounts.estimated_bytes(lease.id)
        claimed_bytes = lease.claim.by_gpu[self._accounts.gpu.uuid]
        return Share(lease, claimed_bytes, used_bytes, self._is_attributed(lease))

    def _is_attributed(self, lease: LeaseEntry) -> bool:
        """Whether NVML's list shows all that a lease uses."""
        accounts, unsized = self._accounts, any(h.unsized for h in self.members(lease))
        if not self.per_process or not lease.request.holder or unsized:
            return False
        if accounts.estimates.get(lease.id, 0) > STILL_BYTES:
            return False
        if lease.id in accounts.seen or any(h.listed_bytes for h in accounts.holdings.values()):
            return True
        # Under WSL2 the list is always empty. That means "nobody" only on an empty card.
        return accounts.hidden_bytes <= STILL_BYTES
