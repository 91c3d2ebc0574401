"""One GPU as the ledger knows it: its latest reading, its leases, and who holds what."""

from dataclasses import dataclass
from functools import cached_property

from gpuledger.api.codes import State
from gpuledger.core.lease import LeaseEntry
from gpuledger.core.memory import hidden, membership
from gpuledger.core.memory.accounts import Holding, Lineage, MemoryAccounts
from gpuledger.core.memory.audit import Party, Watch
from gpuledger.core.readings import Reading
from gpuledger.core.rules import FRESH_SECONDS, STALE_SECONDS
from gpuledger.gpus.model import Gpu
from gpuledger.linux.identity import ProcessId
from gpuledger.units import STILL_BYTES

_NEVER = float("-inf")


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


@dataclass(frozen=True)
class Account:
    """The whole card. Leases' use, unleased and unattributed add up to what is in use.

    NVML may list a shared buffer under each of its processes. The card's own total is the truth,
    and `overlap_bytes` is what the list counts twice.
    """

    used_bytes: int
    free_bytes: int
    shares: dict[str, Share]  # of the leases that claim or use anything
    unused_bytes: int  # claimed and not yet used
    unleased: tuple[Holding, ...]
    unleased_bytes: int
    unattributed_bytes: int
    overlap_bytes: int
    starters: tuple[LeaseEntry, ...]
    drainers: tuple[LeaseEntry, ...]


class TrackedGpu:
    def __init__(self, books: MemoryAccounts, now: float) -> None:
        self.books = books
        self.leases: dict[str, LeaseEntry] = {}
        # So that the cost of a reading does not grow with the queue.
        self.claimants: dict[str, LeaseEntry] = {}
        self.by_root: dict[ProcessId, dict[str, LeaseEntry]] = {}
        self.reading: Reading | None = None  # the last one whose list went with its total
        self.behind = False  # the total has moved during or since that list
        self.problem: str | None = "it has not been read yet"
        self.read_at = now  # of the last good reading
        self.current_at = now  # when its figures were last known to be right
        self.listed_at = _NEVER
        self.list_asked_at = _NEVER  # the last list shows all that happened before this
        self.list_seconds = 0.0  # what the last list took
        self.wants_list = True  # a decision waits for one
        self.revision = 0  # goes up whenever the books may have changed
        self._booked_revision: int | None = None
        self._moved_at: dict[str | None, float] = {}  # by lease id; None is everyone else
        self._unassigned_anchor = 0
        self._total_anchor = 0
        self._total_moved_at: float | None = None  # since the last list

    @property
    def gpu(self) -> Gpu:
        return self.books.gpu

    @property
    def per_process(self) -> bool:
        return self.reading is not None and self.reading.processes is not None

    def stale(self, now: float) -> str | None:
        """Why its figures cannot be trusted, if they cannot."""
        late = now - self.read_at > STALE_SECONDS
        return self.problem or ("NVML has not answered" if late else None)

    def fresh(self, since: float, now: float) -> bool:
        recent = self.list_asked_at >= since and now - self.listed_at <= FRESH_SECONDS
        return recent and self._total_moved_at is None

    def still(self, seconds: float, now: float) -> bool:
        """Whether nothing has moved lately outside a turn, and no dead process is about to."""
        moves = [*self._moved_at.values(), self._total_moved_at]
        return all(at is None or now - at >= seconds for at in moves) and not any(
            not holding.listed and not holding.orphan_of and holding.lingering_bytes > STILL_BYTES
            for holding in self.books.holdings.values()
        )

    def touch(self) -> None:
        """Call after any change to its leases or books: drops what was derived from them."""
        self.revision += 1
        for derived in ("owners", "_members", "account"):
            self.__dict__.pop(derived, None)

    @cached_property
    def owners(self) -> dict[int, LeaseEntry]:
        return membership.owners(self.books.holdings.values(), self.by_root)

    @cached_property
    def _members(self) -> dict[str, list[Holding]]:
        members: dict[str, list[Holding]] = {}
        for pid, lease in self.owners.items():
            members.setdefault(lease.id, []).append(self.books.holdings[pid])
        return members

    @cached_property
    def account(self) -> Account:
        used = self.reading.used_bytes if self.reading else 0
        present = {lease.id: lease for lease in self.owners.values()} | self.claimants
        shares = {lease.id: self._share(lease) for lease in present.values()}
        unleased = tuple(
            holding
            for pid, holding in self.books.holdings.items()
            if holding.listed and pid not in self.owners
        )
        unleased_bytes = sum(holding.listed_bytes for holding in unleased)
        rest = used - unleased_bytes - sum(share.used_bytes for share in shares.values())
        return Account(
            used_bytes=used,
            free_bytes=max(0, self.gpu.capacity_bytes - used),
            shares=shares,
            unused_bytes=sum(share.unused_bytes for share in shares.values()),
            unleased=unleased,
            unleased_bytes=unleased_bytes,
            unattributed_bytes=max(0, rest),
            overlap_bytes=max(0, -rest),
            starters=tuple(x for x in present.values() if x.state is State.STARTING),
            drainers=tuple(x for x in present.values() if x.state is State.DRAINING),
        )

    def share(self, lease: LeaseEntry) -> Share:
        return self.account.shares.get(lease.id) or Share(lease, 0, 0, self._shows(lease, []))

    def members(self, lease: LeaseEntry) -> list[Holding]:
        return self._members.get(lease.id, [])

    def holds_nothing(self, lease: LeaseEntry) -> bool:
        listed = any(holding.listed_bytes or holding.unsized for holding in self.members(lease))
        return not listed and self.share(lease).used_bytes <= STILL_BYTES

    def party(self, holding: Holding) -> Party:
        process = holding.process
        lease = self.owners.get(process.id.pid)
        name, lease_id = (lease.name, lease.id) if lease else (None, None)
        return Party(process.id, process.name, name, lease_id, process.container)

    def observe(self, reading: Reading, lineage: Lineage, asked_at: float, now: float) -> None:
        """Take a reading. If its list is outdated, the card keeps the figures of the last list."""
        if abs(reading.used_bytes - self._total_anchor) > STILL_BYTES and self.reading:
            self._total_anchor, self._total_moved_at = reading.used_bytes, now
        self.behind = not reading.steady
        if reading.outdated and self.problem:
            return
        self.problem, self.read_at = None, now
        if not reading.outdated:
            self._take(reading, lineage, asked_at, now)

    def fail(self, why: str, gap: str = "its GPU could not be read for a time") -> None:
        self.problem, self.wants_list = why, True
        self.miss(gap)

    def miss(self, why: str) -> None:
        """Some of the turns in progress went unseen."""
        for lease in self.account.starters:
            assert lease.turn
            lease.turn.miss(why)

    def enrol(self, lease: LeaseEntry) -> None:
        """Take in a lease, or the processes that have joined it since."""
        self.leases[lease.id] = lease
        if lease.turn_number:
            self.claimants[lease.id] = lease
        for root in lease.roots:
            self.by_root.setdefault(root, {})[lease.id] = lease
        self.touch()

    def begin_turn(self, lease: LeaseEntry) -> Watch:
        books = self.books
        self.claimants[lease.id] = lease
        if lease.request.adopt and not lease.turn_number and not self.share(lease).attributed:
            books.estimates[lease.id] = max(
                0, min(lease.claims[self.gpu.uuid], books.unassigned_bytes)
            )
            books.leftover = None
        elif lease.id in books.estimates:
            books.estimates[lease.id] = books.estimated_bytes(lease.id)
        self._rebase()
        watch = Watch.begin(self.gpu.uuid, self.outside(lease), books.hidden_bytes)
        watch.own_seen = lease.id in books.seen
        watch.own_peak_bytes = self.share(lease).used_bytes
        return watch

    def begin_drain(self, lease: LeaseEntry) -> None:
        self.books.begin_drain(lease.id)
        self._moved_at.pop(lease.id, None)  # the drain waits for its memory
        self._rebase()

    def remove(self, lease: LeaseEntry, now: float) -> None:
        if self.claimants.pop(lease.id, None):
            for holding in self.members(lease):
                holding.orphan_of = (lease.id, lease.name)
        if self.books.close(lease.id, lease.name, now):
            self._rebase()
        self._moved_at.pop(lease.id, None)
        del self.leases[lease.id]
        for root in lease.roots:
            del self.by_root[root][lease.id]
            if not self.by_root[root]:
                del self.by_root[root]
        self.touch()

    def _take(self, reading: Reading, lineage: Lineage, asked_at: float, now: float) -> None:
        before, self.reading, self.current_at = self.reading, reading, now
        if reading.listed:
            self.listed_at, self.list_asked_at, self.wants_list = now, asked_at, False
            self.list_seconds = reading.list_seconds
        # In a turn, a change of the books alone would look like a disturbance.
        if not self.account.starters and self.books.write_off(now):
            self._rebase()
        explained = bool(self.account.starters or self.account.drainers)
        if not (before and _same(before, reading) and self.revision == self._booked_revision):
            self._book(reading, lineage, now)
            explained |= self._note_movement(now, first=before is None)
            self.books.sweep()
            self.touch()
            self._booked_revision = self.revision
        if self._total_moved_at is not None and not explained:  # it moved, and moved back
            self._moved_at[None] = self._total_moved_at
        self._total_anchor, self._total_moved_at = reading.used_bytes, None
        self.books.note_high(now)

    def _book(self, reading: Reading, lineage: Lineage, now: float) -> None:
        books = self.books
        books.gpu = reading.gpu
        books.enter(reading.processes or (), lineage, now)
        self.touch()
        for pid, lease in self.owners.items():
            holding = books.holdings[pid]
            if holding.listed and lease.turn_number:
                holding.orphan_of = None
            if holding.listed_bytes and lease.id not in books.seen:
                books.seen.add(lease.id)
                if lease.request.holder and not any(h.unsized for h in self.members(lease)):
                    books.disown(lease.id)
        account = self.account
        # Until NVML has shown a member, what appears unlisted may be the starter's own.
        unseen = [
            lease.id
            for lease in account.starters
            if lease.id not in books.seen or not account.shares[lease.id].attributed
        ]
        drainers = [lease.id for lease in account.drainers]
        books.settle(reading, unseen[0] if unseen else None, drainers, now)

    def _note_movement(self, now: float, *, first: bool) -> bool:
        """Note who has moved outside a turn, and return whether anything has moved at all."""
        books = self.books
        owners = [self.owners.get(pid) for pid, h in books.holdings.items() if h.moved(now)]
        change = books.unassigned_bytes - self._unassigned_anchor
        has_sizes = books.seen or any(holding.listed_bytes for holding in books.holdings.values())
        if abs(change) > STILL_BYTES and not (has_sizes and hidden.is_noise(change)):
            self._unassigned_anchor = books.unassigned_bytes
            owners.append(None)
        moved_at = now if self._total_moved_at is None else self._total_moved_at
        for lease in () if first else owners:
            if not (lease and lease.state in _EXPECTED_TO_MOVE):
                self._moved_at[lease.id if lease else None] = moved_at
        return bool(owners)

    def _rebase(self) -> None:
        """The books have changed and the card has not."""
        self._unassigned_anchor = self.books.high_bytes = self.books.unassigned_bytes
        self.touch()

    def outside(self, lease: LeaseEntry) -> dict[Party, int]:
        return {
            self.party(holding): holding.held_bytes
            for pid, holding in self.books.holdings.items()
            if self.owners.get(pid) is not lease
        }

    def _share(self, lease: LeaseEntry) -> Share:
        members = self.members(lease)
        used = sum(holding.held_bytes for holding in members) + self.books.estimated_bytes(lease.id)
        return Share(lease, lease.claims[self.gpu.uuid], used, self._shows(lease, members))

    def _shows(self, lease: LeaseEntry, members: list[Holding]) -> bool:
        """Whether NVML's list shows all that a lease uses."""
        books = self.books
        if not self.per_process or not lease.request.holder or any(h.unsized for h in members):
            return False
        if books.estimates.get(lease.id, 0) > STILL_BYTES:
            return False
        if lease.id in books.seen or any(h.listed_bytes for h in books.holdings.values()):
            return True
        # Under WSL2 the list is always empty. That means "nobody" only on an empty card.
        return books.hidden_bytes <= STILL_BYTES


_EXPECTED_TO_MOVE = (State.STARTING, State.DRAINING)


def _same(before: Reading, after: Reading) -> bool:
    return (
        before.steady
        and after.steady
        and before.used_bytes == after.used_bytes
        and before.gpu == after.gpu
        and before.processes == after.processes
    )
