"""Keeps the leases and cards, and is the only place where a lease changes state."""

from collections.abc import Iterable
from itertools import count

from gpuledger.api.codes import State
from gpuledger.core.baselines import MAX_CONFIGS, StartBaseline
from gpuledger.core.effects import Amended, Effect, Forgotten, Learned, Moved, Rejected
from gpuledger.core.lease import NEXT_STATES, LeaseEntry, Reason, Request
from gpuledger.core.memory.accounts import MemoryAccounts
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.rules import KEEP_FINISHED_SECONDS, MAX_FINISHED, Rules
from gpuledger.gpus.model import Gpu
from gpuledger.linux.identity import ProcessId

_RESTARTED = "the daemon was restarted"


class LeaseTable:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.cards: dict[str, TrackedGpu] = {}
        self.leases: dict[str, LeaseEntry] = {}
        self.queue: dict[str, LeaseEntry] = {}  # in arrival order
        self.finished: dict[str, LeaseEntry] = {}  # oldest first
        self.usual: dict[str, StartBaseline] = {}  # least lately learned first
        self.effects: list[Effect] = []
        self._by_key: dict[tuple[int, ProcessId | None, str | None], LeaseEntry] = {}
        self._places = count(1)
        self._without_cards: list[LeaseEntry] = []

    def restore(
        self,
        books: Iterable[MemoryAccounts],
        leases: Iterable[LeaseEntry],
        usual: dict[str, StartBaseline],
        now: float,
    ) -> None:
        self.usual = usual
        self.cards = {entry.gpu.uuid: TrackedGpu(entry, now) for entry in books}
        ordered = sorted(leases, key=lambda lease: lease.place)
        self._places = count(ordered[-1].place + 1 if ordered else 1)
        for lease in ordered:
            if lease.finished or self.cards.keys() >= set(lease.gpus):
                self._index(lease)
            else:
                self._without_cards.append(lease)
        self.finished = dict(sorted(self.finished.items(), key=lambda item: item[1].changed_at))
        ids = {lease.id for lease in ordered}
        for card in self.cards.values():
            card.books.keep_only(ids)
            card.miss(_RESTARTED)

    def finish_restoring(self, gpus: Iterable[Gpu], now: float) -> list[LeaseEntry]:
        """Take in the stored leases whose GPU's own row was lost. Return those with no such GPU."""
        leases, self._without_cards = self._without_cards, []
        needed = {uuid for lease in leases for uuid in lease.gpus} - self.cards.keys()
        self.cards |= {
            gpu.uuid: TrackedGpu(MemoryAccounts(gpu), now) for gpu in gpus if gpu.uuid in needed
        }
        lost = [lease for lease in leases if set(lease.gpus) - self.cards.keys()]
        for lease in leases:
            if lease not in lost:
                self._index(lease)
                self.amend(lease)
                if lease.turn and lease.state is State.STARTING:
                    lease.turn.miss(_RESTARTED)
        self.queue = dict(sorted(self.queue.items(), key=lambda item: item[1].place))
        return lost

    def find(self, lease_id: str) -> LeaseEntry:
        if lease := self.leases.get(lease_id) or self.finished.get(lease_id):
            return lease
        raise Rejected(
            "unknown_lease", "no lease has that id: it ended long ago, or the node has rebooted"
        )

    def repeat_of(self, request: Request) -> LeaseEntry | None:
        return self._by_key.get(_key(request))

    def cards_of(self, lease: LeaseEntry) -> list[TrackedGpu]:
        return [self.cards[uuid] for uuid in lease.gpus]

    def add(self, lease: LeaseEntry) -> None:
        lease.place = next(self._places)
        self._index(lease)
        self.effects.append(Moved(lease, lease.state, lease.reason))

    def move(self, lease: LeaseEntry, state: State, reason: Reason, now: float) -> None:
        assert state in NEXT_STATES[lease.state], (lease.state, state)
        lease.state, lease.reason, lease.changed_at = state, reason, now
        self.queue.pop(lease.id, None)
        if state is State.QUEUED:
            lease.place, lease.unquiet_since = next(self._places), None
            self.queue[lease.id] = lease
        elif lease.finished:
            for card in self.cards_of(lease):
                card.remove(lease, now)
            lease.claims = dict.fromkeys(lease.gpus, 0)
            self.finished[lease.id] = self.leases.pop(lease.id)
        self._touch(lease)
        self.effects.append(Moved(lease, state, reason))

    def amend(self, lease: LeaseEntry) -> None:
        self._touch(lease)
        self.effects.append(Amended(lease))

    def learn(self, config_key: str, seconds: float | None, kv_cache_bytes: int | None) -> None:
        usual = self.usual.pop(config_key, StartBaseline()).after(seconds, kv_cache_bytes)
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
            self._by_key.pop(_key(lease.request), None)
            self.effects.append(Forgotten(lease.id))

    def _index(self, lease: LeaseEntry) -> None:
        if lease.request.key:
            self._by_key[_key(lease.request)] = lease
        if lease.finished:
            self.finished[lease.id] = lease
            return
        self.leases[lease.id] = lease
        if lease.state is State.QUEUED:
            self.queue[lease.id] = lease
        for card in self.cards_of(lease):
            card.enrol(lease)

    def _touch(self, lease: LeaseEntry) -> None:
        for card in self.cards_of(lease):
            card.touch()


def _key(request: Request) -> tuple[int, ProcessId | None, str | None]:
    return request.uid, request.holder, request.key
