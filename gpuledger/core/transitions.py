"""The life of a lease: every event that can happen to it, and the phase that follows.

    NEW ---> STARTING ---> RUNNING ---> DRAINING ---> ENDED
     |          ^           |  ^
     v          |           v  |
    REFUSED     +-------- REQUEUED

The picture shows the usual paths, and TRANSITIONS below has them all. An event that the table
does not list for a lease's phase is rejected with `wrong_state`, and changes nothing.

Three rules shape the table.

A lease that has had a grant may hold memory, so it ends only by draining. That is why there are two
queued phases, though the API shows both as `queued`. A NEW lease has no claim, and can be refused
or end at once. A REQUEUED lease waits for a further turn and keeps its claim. If that request is
refused or withdrawn, the lease is RUNNING again.

A turn excludes every other turn on its GPUs, unless both are shared (`--overlap`). So it always
ends: the holder is ready, somebody passes the turn on, it times out, or the holder lets go. Each
way out of STARTING gives the turn a verdict.

Clients retry, and a slow client may report a turn that the daemon has already ended. So some events
are allowed in a phase that they leave unchanged. A late READY still delivers its figures.

To add a transition:

1. Add its Event, and its row in TRANSITIONS.
2. Write a function here. It calls `_next_phase` first, records the event's facts, appends any
   effect that the history and the metrics need (see `effects.py`), and calls `_fire`.
3. If a client causes the event, add `name = transitions.name` to `Ledger`, and give it a route. If
   time or a reading causes it, call the function from `Ledger.advance`.
"""

from dataclasses import replace
from enum import Enum

from gpuledger.api.codes import Code, Outcome, Verdict
from gpuledger.api.documents import StartFigures
from gpuledger.core import admission, claims, exits, reserving
from gpuledger.core.effects import Granted, Measured, Rejected, TurnEnded, TurnRefused, Waiting
from gpuledger.core.lease import ByTtl, Claim, Drain, ExitReport, LeaseEntry, Phase, Reason, Want
from gpuledger.core.memory import watching
from gpuledger.core.memory.audit import WatchedTurn
from gpuledger.core.rules import MAX_JOINED
from gpuledger.core.scheduler import UNREAD, Grant, Refuse, Wait
from gpuledger.core.table import LeaseTable
from gpuledger.linux.identity import ProcessId
from gpuledger.units import MIB, format_duration


class Event(Enum):
    """Each value ends the `wrong_state` message: "chat is queued, so it cannot be ready"."""

    GRANT = "be granted a turn"
    REFUSE = "be refused"
    READY = "be ready"
    PASS_TURN = "give up a turn"
    TURN_TIMEOUT = "run out of time"
    ASK_TURN = "ask for another turn"
    ADOPT = "be adopted"
    JOIN = "be joined"
    RENEW = "be renewed"
    REPORT_EXIT = "say how it ended"
    LET_GO = "be released"
    DRAINED = "finish draining"


NEW, STARTING, RUNNING, REQUEUED, DRAINING, ENDED, REFUSED = Phase

# For each event: the phases in which it may happen, and the phase that follows each.
TRANSITIONS: dict[Event, dict[Phase, Phase]] = {
    Event.GRANT: {NEW: STARTING, REQUEUED: STARTING},
    Event.REFUSE: {NEW: REFUSED, REQUEUED: RUNNING},
    Event.READY: {STARTING: RUNNING, RUNNING: RUNNING},
    Event.PASS_TURN: {STARTING: RUNNING, REQUEUED: RUNNING, RUNNING: RUNNING},
    Event.TURN_TIMEOUT: {STARTING: RUNNING},
    Event.ASK_TURN: {RUNNING: REQUEUED},
    Event.ADOPT: {NEW: NEW, STARTING: STARTING, RUNNING: REQUEUED, REQUEUED: REQUEUED},
    Event.JOIN: {phase: phase for phase in (NEW, STARTING, RUNNING, REQUEUED)},
    Event.RENEW: {phase: phase for phase in (NEW, STARTING, RUNNING, REQUEUED, DRAINING)},
    Event.REPORT_EXIT: {phase: phase for phase in (STARTING, RUNNING, REQUEUED, DRAINING)},
    Event.LET_GO: {NEW: ENDED, STARTING: DRAINING, RUNNING: DRAINING, REQUEUED: DRAINING}
    | {phase: phase for phase in (DRAINING, ENDED, REFUSED)},
    Event.DRAINED: {DRAINING: ENDED},
}

_UNWATCHED = "it was started before it had a lease"


def _next_phase(lease: LeaseEntry, event: Event) -> Phase:
    """Look an event up in the table. Call it before recording anything, as it may reject."""
    if phase := TRANSITIONS[event].get(lease.phase):
        return phase
    detail = f"{lease.name} is {lease.state.value}, so it cannot {event.value}"
    raise Rejected("wrong_state", f"{detail}: {lease.reason.sentence}")


def _fire(table: LeaseTable, lease: LeaseEntry, event: Event, reason: Reason, now: float) -> None:
    """Move the lease as the table says. If its phase stays the same, so does its reason."""
    if (phase := _next_phase(lease, event)) is not lease.phase:
        table.move(lease, phase, reason, now)


# What the scheduler decides.


def grant(table: LeaseTable, lease: LeaseEntry, decision: Grant, now: float) -> None:
    table.narrow(lease, [fit.card.gpu.uuid for fit in decision.fits], now)
    cards, first = table.cards_of(lease), not lease.turns_granted
    lease.answer.rooms = admission.rooms(cards, lease, table.rules.reserve_bytes)
    lease.answer.warning = admission.tight_fit(decision.fits, lease.answer.rooms)
    if first or any(fit.raises for fit in decision.fits):
        reserving.take(table, lease)
    sizes = {fit.card.gpu.uuid: fit.claim_bytes or 0 for fit in decision.fits}
    lease.claim = Claim(sizes, lease.asked.want.basis) if first else Claim(sizes)
    turn = lease.last_turn = WatchedTurn(lease.turns_granted + 1, now, shared=decision.shared)
    if first:
        lease.first_granted_at = lease.first_granted_at or now
        usual = table.baseline(lease.request.config_key or "")
        lease.usual_seconds, lease.usual_kv_cache_bytes = usual.medians()
        if lease.request.adopt:
            turn.miss(_UNWATCHED)
    which = "a shared" if decision.shared else "the"
    sentence = f"it has {which} turn, and claims {claims.in_words(table, lease)}"
    table.effects.append(Granted(lease, now - lease.changed_at))
    _fire(table, lease, Event.GRANT, Reason(Code.GRANTED, sentence), now)
    for fit in decision.fits:
        turn.watches[fit.card.gpu.uuid] = fit.card.begin_turn(lease)


def refuse(table: LeaseTable, lease: LeaseEntry, decision: Refuse, now: float) -> None:
    table.narrow(lease, decision.gpus, now)
    answer, reason = lease.answer, decision.reason
    answer.rooms, answer.refusal = {}, None
    if table.is_readable(lease, now):
        answer.rooms = admission.rooms(table.cards_of(lease), lease, table.rules.reserve_bytes)
        answer.refusal = decision.refusal
    answer.fits_on = admission.elsewhere(table.cards, lease, table.rules.reserve_bytes, now)
    if answer.fits_on:
        labels = ", ".join(table.cards[uuid].gpu.label for uuid in answer.fits_on)
        reason = replace(reason, sentence=f"{reason.sentence}; there is room on {labels}")
    table.effects.append(TurnRefused(lease, reason))
    _fire(table, lease, Event.REFUSE, reason, now)


def keep_waiting(table: LeaseTable, lease: LeaseEntry, decision: Wait, now: float) -> None:
    if (reason := decision.reason) is UNREAD:
        for uuid in decision.gpus or lease.gpus:
            table.cards[uuid].freshness.wants_list = True
    elif reason.code is not Code.WAITING_FOR_QUIET:
        lease.asked.unquiet_since = None
    elif lease.asked.unquiet_since is None:
        lease.asked.unquiet_since = now
    if reason.code is not lease.reason.code:
        table.effects.append(Waiting(lease, reason))
    lease.reason = reason


# What clients ask.


def adopt(table: LeaseTable, lease: LeaseEntry, want: Want, now: float) -> LeaseEntry:
    """Turn a lease into an adoption: its client never got the answer, and started without it.

    The engine has only just begun to load, so it needs a whole first turn. It keeps any claim.
    """
    _next_phase(lease, Event.ADOPT)
    lease.request = replace(lease.request, adopt=True, overlap=False)
    if lease.phase is STARTING:
        lease.changed_at = lease.turn.began_at = now
        lease.turn.miss(_UNWATCHED)
    else:
        lease.asked.want, lease.reason = want, UNREAD
        if lease.last_turn:
            lease.turn.number, lease.turn.overdue = 0, False  # its client never had that turn
    _fire(table, lease, Event.ADOPT, UNREAD, now)
    table.amend(lease)
    return lease


def ready(
    table: LeaseTable,
    lease: LeaseEntry,
    now: float,
    *,
    turn: int | None = None,
    kv_cache_bytes: int | None = None,
    claim_bytes: int | None = None,
    hand_to: str | None = None,
) -> None:
    """End the turn, or take the figures of a turn that has ended. A stale `turn` is ignored."""
    if turn is not None and turn > lease.turns_granted:
        raise Rejected("wrong_state", f"turn {turn} has not been granted: wait for it")
    if turn and (turn < lease.turns_granted or lease.phase not in TRANSITIONS[Event.READY]):
        return
    _next_phase(lease, Event.READY)
    if claim_bytes is not None:
        before = lease.claim.by_gpu
        claims.lower(lease, claim_bytes)
        if hand_to:
            reserving.hand_over(table, lease, before, hand_to, now)
    first_figure = lease.kv_cache_bytes is None and kv_cache_bytes is not None
    if kv_cache_bytes is not None:
        lease.kv_cache_bytes = kv_cache_bytes
    if in_turn := lease.phase is STARTING:
        _finish_turn(table, lease, Event.READY, "it was ready", now)
    elif lease.turn.overdue or (lease.claim.provisional and lease.reason.code is not Code.READY):
        lease.turn.overdue = False
        lease.reason = Reason(Code.READY, "it was ready after its turn had been passed on")
    if first_figure and not in_turn:
        _learn(table, lease, None)
        table.effects.append(Measured(lease))
    table.amend(lease)


def allocated(
    table: LeaseTable, lease: LeaseEntry, gpu: str, corrected_bytes: int | None, now: float
) -> None:
    """Record that one rank has finished allocating. The last rank ends the turn."""
    if gpu not in lease.gpus:
        raise Rejected("unknown_gpu", f"the lease's GPUs are {', '.join(lease.gpus)}")
    if not lease.request.exact:
        raise Rejected("wrong_state", "only a lease that was asked for as exact reports ranks")
    if lease.phase is STARTING:
        lease.turn.corrections[gpu] = corrected_bytes
        table.amend(lease)
        if len(lease.turn.corrections) == len(lease.gpus):
            _finish_turn(table, lease, Event.READY, "its last rank had allocated", now)


def ask_turn(
    table: LeaseTable,
    lease: LeaseEntry,
    want: Want,
    key: str | None,
    now: float,
    caller: ProcessId | None = None,
) -> None:
    """Queue a running lease for another turn. A repeat of the last `key` does nothing."""
    if key is None or key != lease.asked.turn_key:
        _next_phase(lease, Event.ASK_TURN)
        lease.asked, lease.answer.refusal = table.queue_entry(want, key, caller), None
        claims.settle(table, lease, final=True)  # a further turn means that the start is over
        lease.largest_claims = lease.full_claims
        _fire(table, lease, Event.ASK_TURN, UNREAD, now)


def release_turn(table: LeaseTable, lease: LeaseEntry, who: str, now: float) -> None:
    """Pass on the turn in progress, or withdraw the request for another."""
    if lease.phase is STARTING:
        _finish_turn(table, lease, Event.PASS_TURN, f"{who} passed its turn on", now)
    else:
        reason = Reason(Code.TURN_RELEASED, f"{who} withdrew its request for a turn")
        _fire(table, lease, Event.PASS_TURN, reason, now)


def join(table: LeaseTable, lease: LeaseEntry, process: ProcessId | None) -> None:
    """Make a process a member. If the daemon cannot identify the process, nothing changes."""
    _next_phase(lease, Event.JOIN)
    if process and process not in lease.roots:
        if len(lease.joined) >= MAX_JOINED:
            detail = f"{MAX_JOINED} processes have joined this lease: join their parent instead"
            raise Rejected("too_many_members", detail)
        lease.joined.append(process)
        table.amend(lease)


def renew(table: LeaseTable, lease: LeaseEntry, now: float) -> None:
    _next_phase(lease, Event.RENEW)
    if isinstance(lease.liveness, ByTtl):
        lease.liveness = ByTtl(now)
        table.amend(lease)


def report_exit(table: LeaseTable, lease: LeaseEntry, report: ExitReport) -> None:
    """Keep the account of how the engine ended, for when the lease does. The latest one counts."""
    _next_phase(lease, Event.REPORT_EXIT)
    lease.exit = report
    table.amend(lease)


def record_exit(
    table: LeaseTable, lease: LeaseEntry, report: ExitReport, at: float, now: float
) -> None:
    """Record the exit of an engine whose lease goes on, as under a script that restarts it."""
    _next_phase(lease, Event.REPORT_EXIT)
    own, lease.exit = lease.exit, report
    exits.record(table, lease, Drain(at), now)
    lease.exit = own


def report_start(table: LeaseTable, lease: LeaseEntry, key: str, figures: StartFigures) -> None:
    """Keep what a start logged, for the planner. A start that failed has ended by now."""
    if not _started_cleanly(lease):
        raise Rejected("wrong_state", f"the latest turn of {lease.name} was not a clean start")
    table.learn(key, table.baseline(key).with_figures(figures))


def let_go(table: LeaseTable, lease: LeaseEntry, reason: Reason, now: float, *, gone: bool) -> None:
    """Leave the queue, or start draining. With `gone`, the holder will free nothing more itself."""
    if lease.phase is NEW:
        reason = Reason(reason.code, f"{reason.sentence} while it was queued")
    elif lease.phase is STARTING:
        _end_turn(table, lease, Outcome.FAILED, now)
    _fire(table, lease, Event.LET_GO, reason, now)
    if lease.phase is not DRAINING:
        return
    if lease.drain is None:
        lease.drain = Drain(now)
        for card in table.cards_of(lease):
            card.begin_drain(lease)
    if gone and lease.drain.gone_at is None:
        lease.drain.gone_at = now
        table.amend(lease)


# What time and readings cause.


def check_timers(table: LeaseTable, lease: LeaseEntry, now: float) -> None:
    rules = table.rules
    if isinstance(lease.liveness, ByTtl) and now - lease.liveness.heard_at >= rules.ttl_seconds:
        sentence = f"it was not renewed for {format_duration(rules.ttl_seconds)}"
        let_go(table, lease, Reason(Code.TTL_EXPIRED, sentence), now, gone=True)
    elif lease.phase is STARTING and now - lease.changed_at >= rules.turn_seconds:
        lease.turn.overdue = True
        _finish_turn(table, lease, Event.TURN_TIMEOUT, "its turn ran out", now)
    if lease.phase is RUNNING and lease.claim.provisional and table.is_readable(lease, now):
        if lease.reason.code is Code.READY:
            claims.settle(table, lease, final=True)
        elif now - lease.turn.began_at >= rules.turn_seconds:
            lease.turn.overdue = True  # even if its turn was passed on before the timeout
            claims.settle(table, lease, final=False)
        else:
            claims.track_peaks(table, lease)


def check_drain(table: LeaseTable, lease: LeaseEntry, drain: Drain, now: float) -> None:
    """End a draining lease once its memory is free, or there is no point in waiting longer."""
    cards, grace = table.cards_of(lease), table.rules.drain_grace_seconds
    held_bytes = sum(card.usage.share(lease).used_bytes for card in cards)
    if held_bytes <= drain.held_bytes - MIB:
        drain.fell_at = now
    drain.held_bytes = held_bytes
    unlisted = [card for card in cards if card.freshness.list_asked_at < drain.began_at]
    for card in unlisted:  # ask at every step: the last request may have met a list in flight
        card.freshness.wants_list = True
    empty = all(card.usage.holds_nothing(lease) for card in cards)
    falling = drain.fell_at is not None and now - drain.fell_at < grace / 2
    abandoned = drain.gone_at is not None and now - drain.gone_at >= grace and not falling
    if not unlisted and table.is_readable(lease, now) and empty:
        why = "its memory is free"
    elif abandoned or now - drain.began_at >= table.rules.drain_limit_seconds:
        why = f"its memory was not seen to go within {format_duration(now - drain.began_at)}"
    else:
        return
    exits.record(table, lease, drain, now)
    reserving.keep_room(table, lease, now)
    reason = Reason(lease.reason.code, f"{lease.reason.sentence}, and {why}")
    _fire(table, lease, Event.DRAINED, reason, now)


# The end of a turn.

_ENDINGS = {
    Event.READY: (Outcome.READY, Code.READY),
    Event.PASS_TURN: (Outcome.RELEASED, Code.TURN_RELEASED),
    Event.TURN_TIMEOUT: (Outcome.OVERDUE, Code.TURN_OVERDUE),
}


def _finish_turn(table: LeaseTable, lease: LeaseEntry, event: Event, what: str, now: float) -> None:
    """End the turn of a lease that goes on running."""
    (outcome, code), after = _ENDINGS[event], format_duration(now - lease.changed_at)
    verdict = _end_turn(table, lease, outcome, now)
    _fire(table, lease, event, Reason(code, f"{what} after {after}; {verdict}"), now)


def _end_turn(table: LeaseTable, lease: LeaseEntry, outcome: Outcome, now: float) -> str:
    """Give the turn in progress its verdict, and return the verdict's sentence."""
    audit = watching.conclude(table.cards_of(lease), lease, outcome, table.rules, now)
    if audit.verdict is not Verdict.UNKNOWN:
        lease.disturbed = audit if audit.verdict is Verdict.DISTURBED else None
    seconds = lease.turn.seconds(now)
    if outcome is Outcome.READY:
        if table.is_readable(lease, now):
            claims.settle(table, lease, final=True)
        _learn(table, lease, seconds)
    table.effects.append(TurnEnded(lease, lease.turn.number, lease.claim.by_gpu, audit, seconds))
    return audit.sentence


def _learn(table: LeaseTable, lease: LeaseEntry, seconds: float | None) -> None:
    """Add a clean start to the baseline of its configuration."""
    if _started_cleanly(lease) and (key := lease.request.config_key):
        table.learn(key, table.baseline(key).after(seconds, lease.kv_cache_bytes))


def _started_cleanly(lease: LeaseEntry) -> bool:
    turn = lease.last_turn
    return bool(turn and turn.is_start and turn.audit and turn.audit.verdict is Verdict.CLEAN)
