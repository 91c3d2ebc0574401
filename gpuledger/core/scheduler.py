"""Decides, for one waiting lease, between a grant, a refusal and more waiting.

The ledger asks about each waiter in queue order. A lease gets the turn on all of its GPUs or on
none, so there is no deadlock. A waiter that does not fit is passed by later ones. A waiter that
fits and cannot go yet *holds its place* on all of its GPUs, so that later requests cannot starve a
request for several.

Priority comes before all of that. A waiter is never passed by a lower priority on any of its GPUs.
While it waits for room, none is available to lower priorities. They keep what is already theirs:
their claims, and the room that is reserved for them. So a sleep still goes ahead.

A place on an idle GPU wastes that GPU while another of the waiter's GPUs has a slow turn. So the
waiter gives up its place once that turn has lasted `place_seconds`, and also longer than the waiter
had waited when the turn began. The second condition prevents starvation: the waiter's patience at
least doubles each time it is passed, until no turn can outlast it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gpuledger.api.codes import Code
from gpuledger.api.documents import Refusal
from gpuledger.core import admission, placement
from gpuledger.core.admission import Fit
from gpuledger.core.lease import Basis, LeaseEntry, Phase, Reason
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.rules import Rules
from gpuledger.units import CONTEXT_BYTES, format_duration, format_size


@dataclass(frozen=True)
class Grant:
    fits: Sequence[Fit]
    shared: bool


@dataclass(frozen=True)
class Refuse:
    reason: Reason
    refusal: Refusal | None = None
    gpus: tuple[str, ...] = ()  # those that the decision was made for


@dataclass(frozen=True)
class Wait:
    reason: Reason
    holds_place: bool = False
    gpus: tuple[str, ...] = ()  # those that the decision was made for; with none, all


UNREAD = Reason(Code.WAITING_FOR_READING, "waiting for a fresh reading")
_BLOCKED = (Code.WAITING_FOR_TURN, Code.WAITING_FOR_DRAIN)


class Ahead:
    """The waiters that have been dealt with so far, in one pass through the queue."""

    def __init__(self) -> None:
        self.places: dict[str, LeaseEntry] = {}  # by GPU: the first that holds its place
        self._first: dict[str, LeaseEntry] = {}
        self._first_short: dict[str, LeaseEntry] = {}  # the first that waits for room

    def add(self, lease: LeaseEntry, places: Iterable[str]) -> None:
        for uuid in places:
            self.places.setdefault(uuid, lease)
        is_short = lease.reason.code is Code.WAITING_FOR_ROOM
        for uuid in lease.gpus:
            (self._first_short if is_short else self._first).setdefault(uuid, lease)

    def outranking(self, lease: LeaseEntry, uuids: Iterable[str]) -> dict[str, LeaseEntry]:
        """By GPU: the waiter of a higher priority that waits for anything but room."""
        return _higher(self._first, lease, uuids)

    def note_room_held_against(self, lease: LeaseEntry) -> None:
        if self._first_short or lease.asked.room_held_by:  # seldom, and this runs for every waiter
            found = _higher(self._first_short, lease, lease.gpus)
            lease.asked.room_held_by = {uuid: other.name for uuid, other in found.items()}


def _higher(
    waiters: Mapping[str, LeaseEntry], lease: LeaseEntry, uuids: Iterable[str]
) -> dict[str, LeaseEntry]:
    if lease.adopting:  # its engine is already loading
        return {}
    found = ((uuid, waiters.get(uuid)) for uuid in uuids)
    return {uuid: x for uuid, x in found if x and x.request.priority > lease.request.priority}


class SkipUnchanged:
    """Answers for the waiters that `decide` need not look at, so that a long queue is cheap.

    `served` has each card's revision when the queue was last served. Make a new one after a grant.
    """

    def __init__(self, cards: Mapping[str, TrackedGpu], served: Mapping[str, int], now: float):
        self._cards, self._served, self._now = cards, served, now
        self._blocked: dict[tuple[tuple[str, ...], int, bool], Reason | None] = {}

    def known_wait(self, lease: LeaseEntry, ahead: Ahead) -> Reason | None:
        """Why the lease goes on waiting, holding no place. None if `decide` must be asked."""
        gpus, reason, now = lease.request.gpus, lease.reason, self._now
        if reason.code is Code.WAITING_FOR_ROOM and not ahead.outranking(lease, gpus):
            same = all(
                self._cards[uuid].revision == self._served.get(uuid)
                and not self._cards[uuid].stale(now)
                for uuid in gpus
            )
            return reason if same and not _wait_is_over(lease, now) else None
        if reason.code not in _BLOCKED:
            return None
        if (key := (gpus, lease.request.priority, lease.adopting)) not in self._blocked:
            # If each of these GPUs is closed to all later waiters, nobody needs a place on them.
            cards, higher = [self._cards[uuid] for uuid in gpus], ahead.outranking(lease, gpus)
            is_closed = all(
                (card.gpu.uuid in higher or _busy([card], shared=True)) and not card.stale(now)
                for card in cards
            )
            why = _behind(lease, cards, higher) or _busy(cards, shared=True)
            self._blocked[key] = why if is_closed else None
        return self._blocked[key]


def decide(
    lease: LeaseEntry,
    candidates: Sequence[TrackedGpu],
    ahead: Ahead,
    pause: Reason | None,
    rules: Rules,
    now: float,
) -> Grant | Refuse | Wait:
    """Decide for one waiter, on all of its GPUs or those chosen. A `pause` puts off a grant."""
    _time_unleased_wait(lease, candidates, rules, now)
    blockers = ahead.places | ahead.outranking(lease, lease.gpus)
    cards = placement.choose(lease, candidates, blockers, rules, now)
    uuids = tuple(card.gpu.uuid for card in cards)
    fits = [admission.fit(card, lease, rules.reserve_bytes) for card in cards]
    decision: Refuse | Wait | None = _never_fits(lease, fits, rules) or _unreadable(
        cards, rules, now
    )
    if not decision and (reason := _behind(lease, cards, ahead.outranking(lease, uuids))):
        has_room = all(fit.claim_bytes is not None for fit in fits)
        # The turn that holds up the higher priority may be on a GPU that was not chosen.
        is_held_up = len(cards) > 1 and _is_held_up(lease, candidates, rules, now)
        decision = Wait(reason, holds_place=has_room and not is_held_up)
    if not decision and (short := next((fit for fit in fits if fit.claim_bytes is None), None)):
        awaited = [card for card in candidates if not (card.stale(now) or _is_lost(lease, card))]
        decision = _without_room(lease, short, awaited, rules, now)
        if isinstance(decision, Wait):
            return decision  # any of its GPUs may come to have room
    decision = decision or _obstacle(lease, fits, ahead, pause, rules, now)
    return (
        replace(decision, gpus=uuids) if decision else Grant(fits, _is_shared(lease, fits, rules))
    )


def _is_shared(lease: LeaseEntry, fits: Sequence[Fit], rules: Rules) -> bool:
    # Only a start is corrected: a sleep or a wake measures the whole card.
    overlap = lease.request.overlap and lease.phase is Phase.NEW
    return overlap and all(_can_share(fit, lease, rules) for fit in fits)


def _obstacle(
    lease: LeaseEntry,
    fits: Sequence[Fit],
    ahead: Ahead,
    pause: Reason | None,
    rules: Rules,
    now: float,
) -> Wait | None:
    """What keeps a lease that fits from its turn."""
    cards, shared = [fit.card for fit in fits], _is_shared(lease, fits, rules)
    if busy := _busy(cards, shared=shared) or _unleased_start(lease, cards, rules):
        return Wait(busy, holds_place=not _is_held_up(lease, cards, rules, now))
    obstacle = _behind(lease, cards, ahead.places) or pause
    if not obstacle and not shared:
        obstacle = _unquiet(lease, cards, rules, now)
    if not obstacle and not all(card.fresh(lease.changed_at, now) for card in cards):
        obstacle = UNREAD
    return Wait(obstacle, holds_place=True) if obstacle else None


def _never_fits(lease: LeaseEntry, fits: Sequence[Fit], rules: Rules) -> Refuse | None:
    for fit in fits:
        gpu = fit.card.gpu
        most = gpu.capacity_bytes - rules.reserve_bytes
        if admission.never_fits(fit, lease, rules.reserve_bytes):
            sentence = (
                f"{lease.name} can never fit on {gpu.label}: it needs {_sizes(fit, most)} is"
                f" all there is{' beside the reserve' if rules.reserve_bytes else ''}"
            )
            refusal = admission.refusal(fit, lease, rules.reserve_bytes)
            return Refuse(Reason(Code.NEVER_FITS, sentence), refusal)
    return None


def _unreadable(cards: Sequence[TrackedGpu], rules: Rules, now: float) -> Refuse | Wait | None:
    stale = [card for card in cards if card.stale(now)]
    if not stale:
        return None
    card = min(stale, key=lambda card: card.freshness.read_at)
    label, why, seconds = card.gpu.label, card.stale(now), now - card.freshness.read_at
    if seconds >= rules.unreadable_seconds:
        sentence = f"{label} has been unreadable for {format_duration(seconds)}: {why}"
        return Refuse(Reason(Code.GPU_UNREADABLE, sentence))
    reason = Reason(Code.WAITING_FOR_READING, f"waiting for a reading of {label}: {why}")
    return Wait(reason)


def _without_room(
    lease: LeaseEntry, short: Fit, cards: Sequence[TrackedGpu], rules: Rules, now: float
) -> Refuse | Wait:
    busy = _busy(cards, shared=False) or _unleased_start(lease, cards, rules)
    if busy := busy or _unsettled(lease, short.card, rules, now):
        return Wait(busy)
    available = max(0, admission.available_bytes(short.card, rules.reserve_bytes, lease))
    figures = f"on {short.card.gpu.label}: it needs {_sizes(short, available)} is available"
    if holder := lease.asked.room_held_by.get(short.card.gpu.uuid):
        figures += f", as {holder} has a higher priority and waits for room too"
    outdated = short.card.freshness.behind and short.card.freshness.list_asked_at < lease.changed_at
    if not (outdated or _wait_is_over(lease, now)):
        return Wait(Reason(Code.WAITING_FOR_ROOM, f"waiting for room {figures}"))
    if not all(card.fresh(lease.changed_at, now) for card in cards):
        return Wait(UNREAD)
    refusal = admission.refusal(short, lease, rules.reserve_bytes)
    return Refuse(Reason(Code.NO_ROOM, f"no room for {lease.name} {figures}"), refusal)


def _is_lost(lease: LeaseEntry, card: TrackedGpu) -> bool:
    """Whether a GPU that a lease might choose has gone to later requests, after its wait was over.

    A refusal does not wait for those turns: on a busy node, the GPUs are never all idle at once.
    """
    starters = card.usage.starters
    return bool(lease.request.gpu_count and starters and not card.usage.drainers) and all(
        other.asked.place > lease.asked.place
        and _wait_is_over(lease, other.turn.began_at)
        and not other.claim.provisional
        for other in starters
    )


def _wait_is_over(lease: LeaseEntry, now: float) -> bool:
    return now - lease.changed_at >= lease.asked.want.wait_seconds


def _busy(cards: Sequence[TrackedGpu], *, shared: bool) -> Reason | None:
    for card in cards:
        for other in card.usage.starters:
            if not (shared and other.turn.shared):
                doing = "starting" if other.turn.is_start else "its turn"
                sentence = f"waiting for {other.name} to finish {doing}"
                return Reason(Code.WAITING_FOR_TURN, sentence, other.id)
        for other in card.usage.drainers:
            sentence = f"waiting for the memory of {other.name} to leave {card.gpu.label}"
            return Reason(Code.WAITING_FOR_DRAIN, sentence, other.id)
    return None


def _time_unleased_wait(
    lease: LeaseEntry, cards: Sequence[TrackedGpu], rules: Rules, now: float
) -> None:
    """Bound a waiter's whole wait for such starts, which a crash loop would renew for ever."""
    asked = lease.asked
    if any(card.starts.blocking for card in cards):
        asked.unleased_since = now if asked.unleased_since is None else asked.unleased_since
        asked.ignores_unleased = now - asked.unleased_since >= rules.unleased_start_seconds
    elif lease.reason.code is Code.WAITING_FOR_ROOM:
        asked.unleased_since = None


def _unleased_start(lease: LeaseEntry, cards: Sequence[TrackedGpu], rules: Rules) -> Reason | None:
    """The wait for an engine that nobody wrapped."""
    engine = next((start.engine for card in cards for start in card.starts.blocking), None)
    if not engine or lease.adopting or lease.asked.ignores_unleased:
        return None
    sentence = (
        f"waiting for {engine.name} (pid {engine.root.pid}), which has no lease, to finish"
        f" starting, for {format_duration(rules.unleased_start_seconds)} at most"
    )
    return Reason(Code.WAITING_FOR_TURN, sentence)


def _unsettled(lease: LeaseEntry, card: TrackedGpu, rules: Rules, now: float) -> Reason | None:
    """The wait for a claim on the rest to fall, after its turn was passed on early."""
    for other in (share.lease for share in card.usage.shares.values()):
        is_rest = other is not lease and other.claim.basis is Basis.REST
        if is_rest and now - other.turn.began_at < rules.turn_seconds:
            sentence = f"waiting for {other.name} to be ready: until then it claims all the rest"
            return Reason(Code.WAITING_FOR_TURN, sentence, other.id)
    return None


def _is_held_up(lease: LeaseEntry, cards: Sequence[TrackedGpu], rules: Rules, now: float) -> bool:
    """Whether a turn on one of its several GPUs has outlasted the lease's patience."""
    if len(cards) == 1:
        return False
    began = [x.turn.began_at for c in cards for x in c.usage.starters]
    began += [start.turn.began_at for card in cards for start in card.starts.blocking]
    return any(now - at > max(rules.place_seconds, at - lease.changed_at) for at in began)


def _behind(
    lease: LeaseEntry, cards: Sequence[TrackedGpu], ahead: Mapping[str, LeaseEntry]
) -> Reason | None:
    """The wait behind another waiter. Its blocker is whoever holds up that waiter."""
    for card in cards:
        if other := ahead.get(card.gpu.uuid):
            cause, priority = other.reason, other.request.priority
            why = f" by its priority of {priority}" if priority > lease.request.priority else ""
            sentence = f"waiting behind {other.name}, which is next on {card.gpu.label}{why} and is"
            blocker_id = cause.blocker_id or other.id
            return Reason(Code.WAITING_FOR_TURN, f"{sentence} {cause.sentence}", blocker_id)
    return None


def _unquiet(
    lease: LeaseEntry, cards: Sequence[TrackedGpu], rules: Rules, now: float
) -> Reason | None:
    since = lease.asked.unquiet_since
    if since is None or now - since < rules.quiet_limit_seconds:
        for card in cards:
            if not card.motion.still(rules.quiet_seconds, now):
                sentence = f"waiting for the memory on {card.gpu.label} to stop moving"
                return Reason(Code.WAITING_FOR_QUIET, sentence)
    return None


def _can_share(fit: Fit, lease: LeaseEntry, rules: Rules) -> bool:
    """Whether the start can be corrected, and fits even once every starter has its context."""
    card = fit.card
    if card.gpu.unified or any(holding.unsized for holding in card.accounts.holdings.values()):
        return False
    spare = admission.available_bytes(card, rules.reserve_bytes, lease) - fit.least_bytes
    contexts = (len(card.usage.starters) + 1) * CONTEXT_BYTES
    return spare >= contexts and card.usage.share(lease).attributed


def _sizes(fit: Fit, there_bytes: int) -> str:
    """Format both figures, with as many decimals as it takes to tell them apart."""
    for decimals in (1, 2, 3):
        needed, there = (format_size(n, decimals) for n in (fit.least_bytes, there_bytes))
        if needed != there:
            return f"{needed} and {there}"
    return f"{fit.least_bytes} bytes and {there_bytes}"
