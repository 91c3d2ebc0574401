"""The steps of a lease's life: what each one records, besides the change of state."""

from gpuledger.api.codes import Code, Outcome, State, Verdict
from gpuledger.core import admission
from gpuledger.core.baselines import StartBaseline
from gpuledger.core.effects import Granted, TurnEnded, TurnRefused, Waiting
from gpuledger.core.lease import Drain, LeaseEntry, Reason
from gpuledger.core.memory.audit import WatchedTurn, judge
from gpuledger.core.rules import SILENCE_SECONDS
from gpuledger.core.scheduler import UNREAD, Grant, Refuse, Wait
from gpuledger.core.table import LeaseTable
from gpuledger.units import format_size


def grant(register: LeaseTable, lease: LeaseEntry, decision: Grant, now: float) -> None:
    cards = register.cards_of(lease)
    _record_rooms(register, lease)
    lease.warning = _tight_fit(lease, decision)
    lease.claims = {fit.card.gpu.uuid: fit.claim_bytes or 0 for fit in decision.fits}
    first = not lease.turn_number
    if first:
        lease.first_granted_at = now
        lease.provisional = not lease.want.sized or lease.want.free_fraction is not None
        usual = register.usual.get(lease.request.config_key or "", StartBaseline())
        lease.usual_seconds, lease.usual_kv_cache_bytes = usual.medians()
    watches = {card.gpu.uuid: card.begin_turn(lease) for card in cards}
    gap = "it was started before it had a lease" if first and lease.request.adopt else None
    lease.turn, lease.audit = WatchedTurn(now, watches, decision.shared, gap), None
    lease.turn_number += 1
    lease.overdue = False
    where = ", ".join(f"{format_size(lease.claims[c.gpu.uuid])} on {c.gpu.label}" for c in cards)
    sentence = f"it has {'a shared' if decision.shared else 'the'} turn, and claims {where}"
    register.effects.append(Granted(lease, now - lease.changed_at))
    register.move(lease, State.STARTING, Reason(Code.GRANTED, sentence), now)


def refuse(register: LeaseTable, lease: LeaseEntry, decision: Refuse, now: float) -> None:
    if any(card.stale(now) for card in register.cards_of(lease)):
        lease.rooms, lease.refusal = {}, None
    else:
        _record_rooms(register, lease)
        lease.refusal = decision.refusal
    register.effects.append(TurnRefused(lease, decision.reason))
    state = State.RUNNING if lease.turn_number else State.REFUSED
    register.move(lease, state, decision.reason, now)


def keep_waiting(register: LeaseTable, lease: LeaseEntry, decision: Wait, now: float) -> None:
    before, reason = lease.reason, decision.reason
    lease.reason = reason
    if reason is UNREAD:
        for card in register.cards_of(lease):
            card.wants_list = True
    elif reason.code is not Code.WAITING_FOR_QUIET:
        lease.unquiet_since = None
    elif lease.unquiet_since is None:
        lease.unquiet_since = now
    if before.code is not reason.code:
        register.effects.append(Waiting(lease, reason))


def end_turn(register: LeaseTable, lease: LeaseEntry, outcome: Outcome, now: float) -> str:
    """Give the turn in progress its verdict, and return that in words."""
    turn, cards = lease.turn, register.cards_of(lease)
    assert turn
    # A holder that says it is ready waits for a last list. One that dies does not.
    limit = SILENCE_SECONDS if outcome is Outcome.READY else register.rules.max_gap_seconds
    for card in cards:
        if doubt := turn.watches[card.gpu.uuid].drop_doubtful(outcome, unified=card.gpu.unified):
            turn.gap = doubt
        if card.problem or now - card.current_at > limit:
            turn.miss("there was no reading at its end")
        elif card.reading and card.reading.unsearched:
            turn.miss("its graphics and MPS lists had yet to be read at its end")
    if outcome in (Outcome.OVERDUE, Outcome.RELEASED):
        turn.miss("the turn was passed on before it had finished")
    turn.ended_at = now
    # A card with no reading since a restart is a gap, and says nothing of attribution.
    attributed = all(card.share(lease).attributed for card in cards if card.reading)
    exact = lease.request.exact and lease.turn_number == 1 and outcome is Outcome.READY
    lease.audit = audit = judge(turn, outcome, attributed=attributed, exact=exact)
    if audit.verdict is not Verdict.UNKNOWN:
        lease.disturbed = audit if audit.verdict is Verdict.DISTURBED else None
    for watch in turn.watches.values():
        watch.movers.clear()
    if outcome is Outcome.READY:
        settle_claim(register, lease, now)
        learn(register, lease, turn.seconds(now), lease.kv_cache_bytes)
    ended = TurnEnded(lease, lease.turn_number, dict(lease.claims), audit, turn.seconds(now))
    register.effects.append(ended)
    return audit.sentence


def learn(
    register: LeaseTable, lease: LeaseEntry, seconds: float | None, cache: int | None
) -> None:
    """Count a lease's start towards what is usual, if it was a clean one."""
    clean = lease.audit is not None and lease.audit.verdict is Verdict.CLEAN
    if clean and lease.turn_number == 1 and lease.request.config_key:
        register.learn(lease.request.config_key, seconds, cache)


def settle_claim(register: LeaseTable, lease: LeaseEntry, now: float) -> None:
    """A claim that had no size of its own becomes its peak use, once that can be read."""
    if not lease.provisional or any(card.stale(now) for card in register.cards_of(lease)):
        return
    assert lease.turn
    for card in register.cards_of(lease):
        uuid = card.gpu.uuid
        peak = max(lease.turn.watches[uuid].own_peak_bytes, card.share(lease).used_bytes)
        lease.claims[uuid] = max(peak, lease.claims[uuid]) if lease.want.sized else peak
    lease.provisional = False
    register.amend(lease)


def let_go(
    register: LeaseTable, lease: LeaseEntry, reason: Reason, now: float, *, gone: bool
) -> None:
    """The holder has let go of a lease. `gone`: it will free nothing more itself."""
    if lease.finished:
        return
    if not lease.turn_number:
        left = Reason(reason.code, f"{reason.sentence} while it was queued")
        register.move(lease, State.ENDED, left, now)
        return
    if lease.drain is None:
        if lease.state is State.STARTING:
            end_turn(register, lease, Outcome.FAILED, now)
        lease.drain = Drain(now)
        register.move(lease, State.DRAINING, reason, now)
        for card in register.cards_of(lease):
            card.begin_drain(lease)
    if gone and lease.drain.gone_at is None:
        lease.drain.gone_at = now
        register.amend(lease)


def _record_rooms(register: LeaseTable, lease: LeaseEntry) -> None:
    reserve = register.rules.reserve_bytes
    lease.rooms = {c.gpu.uuid: admission.room(c, lease, reserve) for c in register.cards_of(lease)}


def _tight_fit(lease: LeaseEntry, decision: Grant) -> str | None:
    for fit in decision.fits:
        room = lease.rooms[fit.card.gpu.uuid]
        if fit.raises and fit.least_bytes > room["suggested_bytes"]:
            host = "its host memory, " if room["unified"] else ""
            return (
                f"it leaves only {format_size(room['available_bytes'] - fit.least_bytes)} on"
                f" {fit.card.gpu.label}, and {host}CUDA contexts and the engine's margin, which sit"
                " outside a claim, may need more"
            )
    return None
