"""Chooses the GPUs of a lease that leaves that to the daemon.

The choice is made afresh whenever the queue is served, and only the grant fixes it. The scheduler
then treats the chosen GPUs like those of any other lease.
"""

from collections.abc import Collection, Sequence

from gpuledger.api.codes import PlacementPolicy
from gpuledger.core import admission
from gpuledger.core.lease import LeaseEntry
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.rules import Rules
from gpuledger.gpus.model import of_one_model

_Rank = tuple[bool, bool, bool, bool, int]


def groups(cards: Sequence[TrackedGpu], count: int) -> list[list[TrackedGpu]]:
    """The sets of one model that are large enough."""
    by_gpu = {card.gpu: card for card in cards}
    return [[by_gpu[gpu] for gpu in group] for group in of_one_model(by_gpu, count)]


def candidates(
    lease: LeaseEntry, cards: Sequence[TrackedGpu], count: int, rules: Rules
) -> list[str]:
    """The GPUs that a lease could ever get. It waits, and holds room, on these only."""
    fits = (admission.fit(card, lease, rules.reserve_bytes) for card in cards)
    large = [x.card for x in fits if not admission.never_fits(x, lease, rules.reserve_bytes)]
    usable = {card for group in groups(large, count) for card in group}
    return [card.gpu.uuid for card in cards if card in usable]


def choose(
    lease: LeaseEntry, cards: Sequence[TrackedGpu], taken: Collection[str], rules: Rules, now: float
) -> Sequence[TrackedGpu]:
    """Return the lease's GPUs. An earlier waiter holds its place on those that are `taken`."""
    count = lease.request.gpu_count
    if count is None:
        return cards
    ranks = {card: _rank(card, lease, taken, rules, now) for card in cards}
    choices = [sorted(group, key=ranks.__getitem__)[:count] for group in groups(cards, count)]
    best = min(choices, key=lambda choice: ranks[choice[-1]], default=cards[:count])
    return sorted(best, key=cards.index)


def _rank(
    card: TrackedGpu, lease: LeaseEntry, taken: Collection[str], rules: Rules, now: float
) -> _Rank:
    """Less is better. A GPU that is free now comes before one with more room, except to pack."""
    fit, usage = admission.fit(card, lease, rules.reserve_bytes), card.usage
    is_short = fit.claim_bytes is None
    packs = lease.request.placement is PlacementPolicy.PACK and not is_short
    turns = [x.turn for x in usage.starters] + [start.turn for start in card.starts.blocking]
    if packs:
        waits = [turn.seconds(now) for turn in turns]
        if not turns and card.gpu.uuid in taken:  # by a waiter that is held up elsewhere
            waits.append(now - lease.changed_at)
        is_busy = any(seconds > rules.place_seconds for seconds in waits)
    else:
        is_busy = not is_short and bool(turns or usage.drainers or card.gpu.uuid in taken)
    available = admission.available_bytes(card, rules.reserve_bytes, lease)
    has_own_room = bool(usage.rooms_for(lease))
    is_stale = card.stale(now) is not None
    return is_stale, is_short, not has_own_room, is_busy, available if packs else -available
