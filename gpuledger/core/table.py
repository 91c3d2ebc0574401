"""Holds the leases and GPUs, keeps their indexes up to date, and collects the effects."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from gpuledger.api.codes import State
from gpuledger.core.adoption import AdoptionWindow
from gpuledger.core.baselines import MAX_CONFIGS, StartBaseline
from gpuledger.core.effects import Amended, Effect, Forgotten, Learned, Moved, Rejected, Reserved
from gpuledger.core.lease import LeaseEntry, Phase, QueueEntry, Reason, Request, Want
from gpuledger.core.memory.accounts import MemoryAccounts
from gpuledger.core.memory.membership import LeaseIndex
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.readings import UnseenGpu
from gpuledger.core.reservation import ReservationEntry
from gpuledger.core.rules import KEEP_FINISHED_SECONDS, MAX_FINISHED, Rules
from gpuledger.gpus.model import Gpu
from gpuledger.linux.identity import ProcessId


class RecentFailure(NamedTuple):
    """The latest failure under one name, and how many there have been lately."""

    gpu: str
    lease_id: str
    sentence: str
    times: int
    at: float


class LeaseTable:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.cards: dict[str, TrackedGpu] = {}
        self.unseen: list[UnseenGpu] = []  # the cards that have never given a reading
        self.store_problem: str | None = None
        self.leases: dict[str, LeaseEntry] = {}
        self.queue: dict[str, LeaseEntry] = {}  # sorted by LeaseEntry.order
        self.finished: dict[str, LeaseEntry] = {}  # oldest first
        self.usual: dict[str, StartBaseline] = {}  # by config key; least recently learned first
        self.reservations: dict[str, ReservationEntry] = {}
        self.unmade: dict[str, str] = {}  # why, by the name of a reservation in the config file
        self.failures: dict[str, RecentFailure] = {}  # by lease name; oldest first
        self.index = LeaseIndex()  # of the whole node; each GPU has its own too
        self.adoptions = AdoptionWindow(rules.adoption_seconds)
        self.effects: list[Effect] = []
        self._by_key: dict[tuple[int, ProcessId | None, str | None], LeaseEntry] = {}
        self._places = count(1)
        self._without_cards: list[LeaseEntry] = []

    def restore(
        self,
        accounts: Iterable[MemoryAccounts],
        leases: Iterable[LeaseEntry],
        usual: dict[str, StartBaseline],
        now: float,
    ) -> None:
        """Load the store. A lease whose GPU's row was lost waits for `finish_restoring`."""
        self.usual = usual
        self.cards = {entry.gpu.uuid: TrackedGpu(entry, now) for entry in accounts}
        ordered = sorted(leases, key=lambda lease: lease.asked.place)
        self._places = count(ordered[-1].asked.place + 1 if ordered else 1)
        for lease in ordered:
            if lease.finished or self.cards.keys() >= set(lease.gpus):
                self._index(lease)
            else:
                self._without_cards.append(lease)
            if lease.phase is Phase.STARTING:
                lease.turn.miss("the daemon was restarted")
        self.finished = dict(sorted(self.finished.items(), key=lambda item: item[1].changed_at))
        ids = {lease.id for lease in ordered}
        for card in self.cards.values():
            card.accounts.keep_only(ids)

    def finish_restoring(self, gpus: Iterable[Gpu], now: float) -> list[LeaseEntry]:
        """Load the leases that `restore` left. Return those whose GPU is not among `gpus`."""
        leases, self._without_cards = self._without_cards, []
        for gpu in gpus:
            if any(gpu.uuid in lease.gpus for lease in leases):
                self.track(gpu, now)
        lost = [lease for lease in leases if set(lease.gpus) - self.cards.keys()]
        for lease in leases:
            if lease not in lost:
                self.amend(lease)
        self._sort_queue()
        return lost

    def track(self, gpu: Gpu, now: float) -> TrackedGpu:
        if gpu.uuid not in self.cards:
            card = self.cards[gpu.uuid] = TrackedGpu(MemoryAccounts(gpu), now)
            for entry in self.reservations.values():
                if gpu.uuid in entry.by_gpu:
                    card.index.put_reservation(entry)
        return self.cards[gpu.uuid]

    def check_gpus(self, uuids: Iterable[str]) -> None:
        if unknown := [uuid for uuid in uuids if uuid not in self.cards]:
            known = ", ".join(self.cards) or "none"
            detail = f"no GPU here has the UUID {unknown[0]!r}; it has {known}"
            raise Rejected("unknown_gpu", detail)

    def add_reservation(self, entry: ReservationEntry) -> None:
        """Add it. After a reboot its GPUs are not known yet, and `track` indexes it."""
        self.reservations[entry.id] = entry
        for uuid in entry.by_gpu.keys() & self.cards.keys():
            self.cards[uuid].index.put_reservation(entry)
        self.effects.append(Reserved(entry))

    def end_reservation(self, entry: ReservationEntry, why: str) -> None:
        del self.reservations[entry.id]
        for uuid in entry.by_gpu.keys() & self.cards.keys():
            self.cards[uuid].index.remove_reservation(entry)
        self.effects.append(Reserved(entry, why))

    def narrow(self, lease: LeaseEntry, uuids: Collection[str], now: float) -> None:
        """Fix the GPUs of a lease that left the choice to the daemon."""
        if lease.request.gpu_count is not None:
            for uuid in set(lease.gpus).difference(uuids):
                self.cards[uuid].remove(lease, now)
            lease.request = replace(lease.request, gpus=tuple(uuids), gpu_count=None)
            lease.claim = replace(lease.claim, by_gpu=dict.fromkeys(uuids, 0))

    def find(self, lease_id: str) -> LeaseEntry:
        """Look up a client's lease. An unknown id suggests a lost store, and so other adoptions."""
        if lease := self.leases.get(lease_id) or self.finished.get(lease_id):
            return lease
        self.adoptions.suspect_all = True
        detail = "no lease has that id: it ended long ago, or the node has rebooted"
        raise Rejected("unknown_lease", detail)

    def repeat_of(self, request: Request) -> LeaseEntry | None:
        return self._by_key.get(_key(request))

    def cards_of(self, lease: LeaseEntry) -> list[TrackedGpu]:
        return [self.cards[uuid] for uuid in lease.gpus]

    def is_readable(self, lease: LeaseEntry, now: float) -> bool:
        return not any(card.stale(now) for card in self.cards_of(lease))

    def queue_entry(
        self, want: Want, key: str | None = None, caller: ProcessId | None = None
    ) -> QueueEntry:
        """Make a request for a turn, with the next place in the queue."""
        return QueueEntry(want, next(self._places), key, caller)

    def add(self, lease: LeaseEntry) -> None:
        self._index(lease)
        self.effects.append(Moved(lease, lease.state, lease.reason))

    def move(self, lease: LeaseEntry, phase: Phase, reason: Reason, now: float) -> None:
        """Put a lease in another phase. Only `transitions` calls this."""
        lease.phase, lease.reason, lease.changed_at = phase, reason, now
        self.queue.pop(lease.id, None)
        if lease.finished:
            for card in self.cards_of(lease):
                card.remove(lease, now)
            lease.claim = replace(lease.claim, by_gpu=dict.fromkeys(lease.gpus, 0))
            del self.leases[lease.id]
            self.index.remove(lease)
        self.add(lease)

    def amend(self, lease: LeaseEntry) -> None:
        """Record a change that leaves the lease in its phase."""
        self._index(lease)
        self.effects.append(Amended(lease))

    def baseline(self, config_key: str) -> StartBaseline:
        return self.usual.get(config_key, StartBaseline())

    def learn(self, config_key: str, usual: StartBaseline) -> None:
        self.usual.pop(config_key, None)
        self.usual[config_key] = usual
        self.effects.append(Learned(config_key, usual))
        if len(self.usual) > MAX_CONFIGS:
            oldest = next(iter(self.usual))
            del self.usual[oldest]
            self.effects.append(Learned(oldest, None))

    def forget_finished(self, now: float) -> None:
        while self.finished:
            lease = next(iter(self.finished.values()))
            young = now - lease.changed_at < KEEP_FINISHED_SECONDS
            if young and len(self.finished) <= MAX_FINISHED:
                return
            del self.finished[lease.id]
            if self.repeat_of(lease.request) is lease:
                del self._by_key[_key(lease.request)]
            self.effects.append(Forgotten(lease.id))

    def _index(self, lease: LeaseEntry) -> None:
        if lease.request.key:
            self._by_key[_key(lease.request)] = lease
        if lease.finished:
            self.finished[lease.id] = lease
            return
        self.leases[lease.id] = lease
        self.index.put(lease)
        if lease.state is State.QUEUED:
            last = next(reversed(self.queue.values()), lease)
            self.queue[lease.id] = lease
            if lease.order < last.order or lease.adopting:
                self._sort_queue()
        for card in self.cards_of(lease):
            card.index.put(lease)

    def _sort_queue(self) -> None:
        ordered = sorted(self.queue.values(), key=lambda lease: lease.order)
        self.queue = {lease.id: lease for lease in ordered}


def _key(request: Request) -> tuple[int, ProcessId | None, str | None]:
    return request.uid, request.holder, request.key
