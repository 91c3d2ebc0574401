"""Chooses cards for engines, gives each what it needs, and divides the rest by their shares.

Each engine takes its budget and, outside that, a CUDA context. A margin of each card stays
unclaimed, because the last engine to start would otherwise lose that much cache.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations, islice
from typing import NamedTuple

from gpuledger.errors import CommandError
from gpuledger.gpus.model import Gpu
from gpuledger.gpus.selection import devices_of, find_devices
from gpuledger.planning.candidate import Candidate, Fitting, PastStarts, step_down
from gpuledger.planning.outcome import EnginePlan, Offer, assess
from gpuledger.units import CONTEXT_BYTES, headroom_bytes

MOST_TRIES = 5000  # of places, in the search for an arrangement that holds every engine
_MOST_SETS = 64  # of cards, for one engine at one point of the search

Place = tuple[int, ...]  # positions in the list of cards
Arrangement = dict[int, Place]  # by position in the list of engines


class CardRoom(NamedTuple):
    card: Gpu
    available_bytes: int


def plan_engines(
    candidates: Sequence[Candidate], rooms: Sequence[CardRoom], past_starts: PastStarts
) -> list[EnginePlan]:
    """Return a plan for each engine. If not all fit, those listed first are placed first."""
    board = _Board(candidates, rooms, past_starts)
    places: Arrangement = {}
    everyone = range(len(candidates))
    if (whole := board.arrange(everyone)) is not None:
        places = whole
    else:
        for engine in everyone:
            places = board.arrange([*places, engine]) or places
    budgets = board.divide(places)
    return [
        assess(candidate.wish, *board.offer(engine, places, budgets.get(engine)))
        for engine, candidate in enumerate(candidates)
    ]


class _Board:
    def __init__(
        self, candidates: Sequence[Candidate], rooms: Sequence[CardRoom], past_starts: PastStarts
    ) -> None:
        self._candidates, self._rooms = candidates, rooms
        self._kinds = [(room.card.name, room.card.capacity_bytes) for room in rooms]
        self._allowed = [self._cards_for(candidate) for candidate in candidates]
        self._on = cache(lambda engine, card: candidates[engine].on(rooms[card].card, past_starts))
        self._tries = 0

    def _cards_for(self, candidate: Candidate) -> list[int]:
        wish, cards = candidate.wish, [room.card for room in self._rooms]
        if not wish.gpus:
            return list(range(len(cards)))
        known = devices_of(cards)
        named = {known[device] for entry in wish.gpus for device in find_devices(known, entry)}
        if not named:
            listed = ",".join(wish.gpus)
            raise CommandError(f"{wish.name} is for GPU {listed}, which is not among the cards")
        return [n for n, card in enumerate(cards) if card in named]

    def _fitting(self, engine: int, card: int) -> Fitting:
        fitting: Fitting = self._on(engine, self._kinds.index(self._kinds[card]))
        return fitting

    def _left_bytes(self, card: int, places: Arrangement, *, keeps_margin: bool = True) -> int:
        """What is left of a card once the engines placed on it have their least budgets."""
        here = [self._fitting(engine, card) for engine, place in places.items() if card in place]
        room = self._rooms[card]
        left_bytes = room.available_bytes - sum(f.least_bytes + f.outside_bytes for f in here)
        # Sizes that the user chose may use up the margin. Those that the plan chooses may not.
        if keeps_margin or any(fitting.own_bytes is None for fitting in here):
            left_bytes -= headroom_bytes(unified=room.card.unified) - CONTEXT_BYTES
        return left_bytes

    def _shares(self, card: int, places: Arrangement) -> float:
        here = (
            e for e, place in places.items() if card in place and self._fitting(e, card).can_grow
        )
        return sum(self._candidates[engine].wish.share for engine in here)

    def _places(self, engine: int, places: Arrangement) -> Iterator[Place]:
        """Yield the sets of like cards that also hold an engine, by their room for each share."""
        left = {
            card: self._left_bytes(card, places | {engine: (card,)}, keeps_margin=False)
            for card in self._allowed[engine]
        }
        roomy = sorted(
            (card for card in left if left[card] >= 0),
            key=lambda card: -left[card] / (self._shares(card, places | {engine: (card,)}) or 1),
        )
        seen = set()
        for kind in dict.fromkeys(self._kinds[card] for card in roomy):
            alike = [card for card in roomy if self._kinds[card] == kind]
            sets = combinations(alike, self._candidates[engine].gpu_count)
            for place in islice(sets, _MOST_SETS):
                # Cards that no engine tells apart need only one try.
                looks = kind, *((left[c], *(c in cards for cards in self._allowed)) for c in place)
                if looks not in seen:
                    seen.add(looks)
                    yield tuple(sorted(place))

    def arrange(self, engines: Sequence[int]) -> Arrangement | None:
        """Place all of these engines, the largest first, or return None."""

        def size_bytes(engine: int) -> int:
            least_bytes = self._fitting(engine, self._allowed[engine][0]).least_bytes
            return least_bytes * self._candidates[engine].gpu_count

        self._tries = 0
        return self._extend({}, sorted(engines, key=size_bytes, reverse=True))

    def _extend(self, places: Arrangement, waiting: list[int]) -> Arrangement | None:
        if not waiting:
            return places
        for place in self._places(waiting[0], places):
            self._tries += 1
            if self._tries > MOST_TRIES:
                return None
            if found := self._extend(places | {waiting[0]: place}, waiting[1:]):
                return found
        return None

    def divide(self, places: Arrangement) -> dict[int, int]:
        """Return each placed engine's budget.

        All engines grow at the rates of their shares. When a card fills, those on it stop.
        """
        fittings = {engine: self._fitting(engine, place[0]) for engine, place in places.items()}
        budgets = {engine: float(fitting.least_bytes) for engine, fitting in fittings.items()}
        shares = {e: self._candidates[e].wish.share for e, f in fittings.items() if f.can_grow}
        left = [float(self._left_bytes(card, places)) for card in range(len(self._rooms))]
        while shares := {engine: share for engine, share in shares.items() if share}:
            rates = {
                card: rate
                for card in range(len(left))
                if (rate := sum(share for e, share in shares.items() if card in places[e]))
            }
            time, full = min((max(0, left[card]) / rate, card) for card, rate in rates.items())
            for card, rate in rates.items():
                left[card] -= time * rate
            for engine, share in shares.items():
                budgets[engine] += time * share
            shares = {e: share for e, share in shares.items() if full not in places[e]}
        return {
            engine: step_down(int(budget), self._rooms[places[engine][0]].card)
            if fittings[engine].can_grow
            else fittings[engine].least_bytes
            for engine, budget in budgets.items()
        }

    def offer(
        self, engine: int, places: Arrangement, budget_bytes: int | None
    ) -> tuple[Fitting, Offer]:
        """Describe an engine's place or, if it has none, the best that is left."""
        others = {other: place for other, place in places.items() if other != engine}
        left = {card: self._left_bytes(card, others) for card in self._allowed[engine]}
        count = self._candidates[engine].gpu_count
        ranked = sorted(left, key=lambda card: -left[card])
        by_kind = [[c for c in ranked if self._kinds[c] == self._kinds[card]] for card in ranked]
        best = places.get(engine) or max(by_kind, key=lambda alike: min(len(alike), count))[:count]
        fitting = self._fitting(engine, best[0])
        room_bytes = max(0, min(left[card] for card in best) - fitting.outside_bytes)
        cards = tuple(self._rooms[card].card for card in best)
        return fitting, Offer(cards, count, room_bytes, budget_bytes)
