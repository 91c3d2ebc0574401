"""Who uses and claims one GPU's memory, worked out from its accounts and its leases."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpuledger.core.lease import LeaseEntry, Phase
from gpuledger.core.memory.accounts import Holding, MemoryAccounts
from gpuledger.core.memory.audit import Party
from gpuledger.core.memory.membership import LeaseIndex
from gpuledger.core.memory.unleased import UnleasedStarts
from gpuledger.core.readings import Reading
from gpuledger.core.reservation import Origin, ReservationEntry, room_id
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
    # What is inside it and counted elsewhere: what a starting member has yet to take, the room that
    # is kept or handed for its leases, and in kept room, what has outlived the lease.
    counted_bytes: int = 0

    @property
    def own_bytes(self) -> int:
        return sum(holding.held_bytes for holding in self.members)

    @property
    def unused_bytes(self) -> int:
        leased_bytes = sum(share.used_bytes + share.unused_bytes for share in self.leases)
        return max(0, self.reserved_bytes - self.own_bytes - self.counted_bytes - leased_bytes)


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
        self._by_lease_name: dict[str, list[ReservedShare]] = {}
        for room in self.reserved.values():
            for name in room.entry.lease_names:
                self._by_lease_name.setdefault(name, []).append(room)
        self.unreserved, self.awaited_bytes = self._fill_with_processes(starts)
        self._fill_with_leases()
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
        for entry in (room.entry for room in self._by_lease_name.get(lease.name, ())):
            if entry.is_for(lease):
                kind = entry.origin if entry.origin.is_for_one_grant else None
                found.setdefault(entry.id if kind is Origin.HANDED else kind, entry)
        return list(found.values())

    def home_of(self, name: str, uid: int) -> ReservedShare | None:
        """The operator's reservation inside which leases of this name and user count."""
        rooms = (x for x in self._by_lease_name.get(name, ()) if x.entry.admits(name, uid))
        return next((room for room in rooms if not room.entry.origin.is_for_one_grant), None)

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

    def _fill_with_leases(self) -> None:
        """Count each lease inside its reservation, and so too the room set aside for one."""
        for share in self.shares.values() if self.reserved else ():
            if home := self.home_of(share.lease.name, share.lease.request.uid):
                home.leases.append(share)
        for room in self.reserved.values():
            entry = room.entry
            if entry.origin.is_for_one_grant and (home := self.home_of(entry.name, entry.uid)):
                home.counted_bytes += max(room.reserved_bytes, room.counted_bytes)

    def _fill_with_processes(self, starts: UnleasedStarts) -> tuple[list[Holding], int]:
        """Count each process that has no lease inside its reservation.

        Return the processes that are in none, and what starting engines have yet to take.
        """
        selecting = {key: room.entry for key, room in self.reserved.items() if room.entry.selectors}
        homes: dict[int, ReservedShare] = {}
        for pid, holding in self._accounts.holdings.items() if self.reserved else ():
            if pid in self._leases:
                continue
            ranks = {key: entry.rank_for(holding.process) for key, entry in selecting.items()}
            kept_id = room_id(holding.orphan_of[0], Origin.KEPT) if holding.orphan_of else None
            if matches := {key: rank for key, rank in ranks.items() if rank}:
                homes[pid] = self.reserved[min(matches, key=matches.__getitem__)]
                homes[pid].members.append(holding)
            elif kept_id in self.reserved:
                self.reserved[kept_id].counted_bytes += holding.held_bytes
        awaited_bytes = 0
        for root, start in starts.by_root.items():
            if members := self.engines.get(root):
                rest_bytes = max(0, start.claimed_bytes - sum(h.held_bytes for h in members))
                awaited_bytes += rest_bytes
                if home := homes.get(members[0].process.id.pid):
                    home.counted_bytes += rest_bytes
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
