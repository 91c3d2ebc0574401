"""Keeps the leases and cards, and is the only place where a lease changes state."""

from collections.abc import Iterable
from itertools import count

from gpuledger.core.books import Books
from gpuledger.core.card import Card
from gpuledger.core.effects import Amended, Effect, Forgotten, Learned, Moved, Rejected
from gpuledger.core.lease import NEXT_STATES, Lease, Reason, Request, State
from gpuledger.core.readings import Gpu, ProcessId
from gpuledger.core.rules import KEEP_FINISHED_SECONDS, MAX_FINISHED, Rules
from gpuledger.core.usual import MAX_CONFIGS, Usual

_RESTARTED = "the daemon was restarted"


class Register:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.cards: dict[str, Card] = {}
        self.leases: dict[str, Lease] = {}
        self.queue: dict[str, Lease] = {}  # in arrival order
        self.finished: dict[str, Lease] = {}  # oldest first
        self.usual: dict[str, Usual] = {}  # least lately learned first
        self.effects: list[Effect] = []
        self._by_key: dict[tuple[int, ProcessId | None, str | None], Lease] = {}
        self._places = count(1)
        self._without_cards: list[Lease] = []

    def restore(
        self, books: Iterable[Books], leases: Iterable[Lease], usual: dict[str, Usual], now: float
    ) -> None:
        self.usual = usual
        self.cards = {entry.gpu.uuid: Card(entry, now) for entry in books}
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

    def finish_restoring(self, gpus: Iterable[Gpu], now: float) -> list[Lease]:
        """Take in the stored leases whose GPU's own row was lost. Return those with no such GPU."""
        leases, self._without_cards = self._without_cards, []
        needed = {uuid for lease in leases for uuid in lease.gpus} - self.cards.keys()
        self.cards |= {gpu.uuid: Card(Books(gpu), now) for gpu in gpus if gpu.uuid in needed}
        lost = [lease for lease in leases if set(lease.gpus) - self.cards.keys()]
        for lease in leases:
            if lease not in lost:
                self._index(lease)
                self.amend(lease)
                if lease.turn and lease.state is State.STARTING:
                    lease.turn.miss(_RESTARTED)
        self.queue = dict(sorted(self.queue.items(), key=lambda item: item[1].place))
        return lost

    def find(self, lease_id: str) -> Lease:
        if lease := self.leases.get(lease_id) or self.finished.get(lease_id):
            return lease
        raise Rejected(
            "unknown_lease", "no lease has that id: it ended long ago, or the node has rebooted"
        )

    def repeat_of(self, request: Request) -> Lease | None:
        return self._by_key.get(_key(request))

    def cards_of(self, lease: Lease) -> list[Card]:
        return [self.cards[uuid] for uuid in lease.gpus]

    def add(self, lease: Lease) -> None:
        lease.place = next(self._places)
        self._index(lease)
        self.effects.append(Moved(lease, lease.state, lease.reason))

    def move(self, lease: Lease, state: State, reason: Reason, now: float) -> None:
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

    def amend(self, lease: Lease) -> None:
        self._touch(lease)
        self.effects.append(Amended(lease))

    def learn(self, config_key: str, seconds: float | None, kv_cache_bytes: int | None) -> None:
        usual = self.usual.pop(config_key, Usual()).after(seconds, kv_cache_bytes)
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

    def _index(self, lease: Lease) -> None:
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

    def _touch(self, lease: Lease) -> None:
        for card in self.cards_of(lease):
            card.touch()


def _key(request: Request) -> tuple[int, ProcessId | None, str | None]:
    return request.uid, request.holder, request.key
