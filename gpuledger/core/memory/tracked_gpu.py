"""One GPU as the ledger knows it. Each part has its own job, and this class keeps them in step.

freshness   how old its figures are
index       which leases and reservations are on it
accounts    whose each byte is likely to be
motion      when its memory last moved
starts      which engines are starting with no lease
usage       the sums that follow from the accounts, the leases and the last reading
"""

from collections.abc import Iterable

from gpuledger.core.lease import LeaseEntry
from gpuledger.core.memory.accounts import Ancestry, MemoryAccounts
from gpuledger.core.memory.audit import Watch
from gpuledger.core.memory.membership import LeaseIndex
from gpuledger.core.memory.motion import Motion
from gpuledger.core.memory.unleased import UnleasedStarts
from gpuledger.core.memory.usage import Usage
from gpuledger.core.readings import Freshness, Reading
from gpuledger.core.reservation import ReservationEntry
from gpuledger.core.rules import FRESH_SECONDS, STALE_SECONDS
from gpuledger.gpus.model import Gpu


class TrackedGpu:
    def __init__(self, accounts: MemoryAccounts, now: float) -> None:
        self.accounts, self.index = accounts, LeaseIndex()
        self.freshness, self.motion = Freshness(now, now), Motion(accounts)
        self.leases, self.starts = self.index.leases, UnleasedStarts()
        self.reading: Reading | None = None  # the last one whose list was not outdated
        self.healthy_revision: int | None = None  # its memory gave no finding at this revision
        self._usage: tuple[int, Usage] | None = None
        self._booked_revision: int | None = None

    @property
    def gpu(self) -> Gpu:
        return self.accounts.gpu

    @property
    def revision(self) -> int:
        """Rises with every change to its parts, which count their own changes."""
        return self.accounts.revision + self.index.revision + self.starts.revision

    @property
    def usage(self) -> Usage:
        if self._usage is None or self._usage[0] != self.revision:
            self._usage = self.revision, self.usage_with(self.index.reservations.values())
        return self._usage[1]

    def usage_with(self, reservations: Iterable[ReservationEntry]) -> Usage:
        return Usage(self.accounts, self.index, self.starts, self.reading, reservations)

    def stale(self, now: float) -> str | None:
        """Why its figures cannot be trusted, if they cannot."""
        late = now - self.freshness.read_at > STALE_SECONDS
        return self.freshness.problem or ("NVML has not answered" if late else None)

    def fresh(self, since: float, now: float) -> bool:
        """Whether its last list is good enough to decide a request that was made at `since`."""
        asked_at, came_at = self.freshness.list_asked_at, self.freshness.listed_at
        recent = asked_at >= since and now - came_at <= FRESH_SECONDS
        return recent and self.motion.total_moved_at is None

    def observe(self, reading: Reading, ancestry: Ancestry, asked_at: float, now: float) -> None:
        """Take a reading. If its list is outdated, keep the figures of the last list."""
        if self.reading:
            self.motion.see_total(reading.used_bytes, now)
        self.freshness.see(reading, asked_at, now)
        if reading.outdated:
            return
        before, self.reading = self.reading, reading
        # In a turn, a write-off would look like a disturbance.
        if not self.usage.starters and self.accounts.write_off(now):
            self._rebase()
        explained = bool(self.usage.starters or self.usage.drainers)
        if not (before and before.same_as(reading) and self.revision == self._booked_revision):
            usage = self._book(reading, ancestry, now)
            explained |= self.motion.see_accounts(usage, now, first=before is None)
            self.accounts.sweep()
            self._note_peaks()
            self._booked_revision = self.revision
        self.motion.end_list(reading.used_bytes, explained=explained)
        self.accounts.note_high(now)

    def fail(self, why: str, gap: str = "its GPU could not be read for a time") -> None:
        self.freshness.problem, self.freshness.wants_list = why, True
        self.miss(gap)

    def miss(self, why: str) -> None:
        """Record a gap in each turn that is in progress."""
        for lease in self.usage.starters:
            lease.turn.miss(why)

    def begin_turn(self, lease: LeaseEntry) -> Watch:
        """Start to watch a turn that has just been granted."""
        accounts, share = self.accounts, self.usage.share(lease)
        accounts.begin_turn(lease.id, loads=share.unused_bytes > share.claimed_bytes / 4)
        if lease.request.adopt and lease.turn.is_start and not share.attributed:
            accounts.adopt(lease.id, share.claimed_bytes)
        self._rebase()
        watch = Watch.begin(self.gpu.uuid, self.usage.outside(lease), accounts.hidden_bytes)
        watch.own_seen = lease.id in accounts.seen
        watch.own_peak_bytes = self.usage.share(lease).used_bytes
        return watch

    def begin_drain(self, lease: LeaseEntry) -> None:
        self.accounts.begin_drain(lease.id)
        self.motion.moved_at.pop(lease.id, None)  # the drain itself waits for this memory
        self._rebase()

    def remove(self, lease: LeaseEntry, now: float) -> None:
        """Forget a lease that has ended or been refused."""
        if lease.id in self.index.claimants:
            for holding in self.usage.members(lease):
                holding.orphan_of = (lease.id, lease.name)
        if self.accounts.close(lease.id, lease.name, now):
            self._rebase()
        self.motion.moved_at.pop(lease.id, None)
        self.index.remove(lease)

    def _book(self, reading: Reading, ancestry: Ancestry, now: float) -> Usage:
        """Enter a reading in the accounts. The result says whose each process is."""
        accounts = self.accounts
        accounts.enter(reading, ancestry, now)
        usage = self.usage
        for pid, lease in usage.owners.items():
            holding = accounts.holdings[pid]
            if holding.listed and lease.phase.has_claim:
                holding.orphan_of = None
            if holding.listed_bytes and lease.id not in accounts.seen:
                sized = not any(member.unsized for member in usage.members(lease))
                accounts.mark_seen(lease.id, fully=sized and lease.request.holder is not None)
        # Until NVML has shown a starter's members, new unlisted memory may be the starter's own.
        shares, seen = self.usage.shares, accounts.seen
        unseen = [x.id for x in usage.starters if x.id not in seen or not shares[x.id].attributed]
        accounts.settle(reading, next(iter(unseen), None), [x.id for x in usage.drainers], now)
        return usage

    def _note_peaks(self) -> None:
        for share in self.usage.shares.values():
            if share.attributed:
                peaks = share.lease.peak_bytes
                peaks[self.gpu.uuid] = max(peaks.get(self.gpu.uuid, 0), share.used_bytes)

    def _rebase(self) -> None:
        """Call when memory was rebooked and did not move, so that it is not taken for a move."""
        self.motion.unassigned_anchor = self.accounts.high_bytes = self.accounts.unassigned_bytes
