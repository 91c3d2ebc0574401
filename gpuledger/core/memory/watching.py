"""Feeds each reading of a GPU to the turns on that GPU, and gets a turn's verdict at its end."""

import math
from collections.abc import Sequence

from gpuledger.api.codes import Outcome
from gpuledger.core.lease import LeaseEntry
from gpuledger.core.memory.accounts import Holding
from gpuledger.core.memory.audit import Audit, Watch, judge
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.readings import Reading
from gpuledger.core.rules import SILENCE_SECONDS, Rules
from gpuledger.units import STILL_BYTES

# Hidden memory takes several lists to confirm, so it may be in doubt for this many gaps.
_DOUBT_GAPS = 4


def check_gap(card: TrackedGpu, reading: Reading, rules: Rules, now: float) -> None:
    """Record a gap in the readings. Call it before the card takes the reading."""
    silence, age = now - card.freshness.read_at, now - card.freshness.current_at
    pause = age if math.isinf(reading.pause_seconds) else reading.pause_seconds
    pause = max(pause, silence if silence > SILENCE_SECONDS else 0)
    for lease in card.usage.starters:
        if (seconds := min(pause, lease.turn.seconds(now))) > rules.max_gap_seconds:
            lease.turn.miss(
                f"the readings had a gap of {seconds * 1000:,.0f} ms or more (--max-gap is"
                f" {rules.max_gap_seconds * 1000:,.0f} ms)"
            )
    if reading.processes is None:
        card.miss("the driver gave no process list for a time")


def see_processes(card: TrackedGpu) -> None:
    """Follow each process's size. Call it when the card's accounts have changed."""
    usage = card.usage
    for lease in usage.starters:
        watch, seen = lease.turn.watches[card.gpu.uuid], lease.id in card.accounts.seen
        watch.see_processes(usage.outside(lease), [usage.party(h) for h in usage.members(lease)])
        if seen and not watch.own_seen:  # the peak so far was an estimate
            watch.own_peak_bytes = 0
        watch.own_seen = seen
        guessed_bytes = sum(holding.guessed_bytes for holding in usage.members(lease))
        watch.guessed_bytes = max(watch.guessed_bytes, guessed_bytes)
        watch.own_peak_bytes = max(watch.own_peak_bytes, usage.share(lease).used_bytes)


def see_hidden(card: TrackedGpu, reading: Reading, rules: Rules, now: float) -> None:
    """Follow the memory that is in no list, by a reading that the card has taken."""
    for lease in card.usage.starters:
        watch, host_bytes = lease.turn.watches[card.gpu.uuid], reading.host_bytes.get(lease.id)
        if watch.host_start_bytes is None:
            watch.host_start_bytes = host_bytes
        if reading.outdated or reading.processes is None:
            continue
        if reading.listed:
            grown = (host_bytes or 0) - (watch.host_start_bytes or 0)
            see_hidden_range(card, watch, card.usage.members(lease), reading, grown)
        if watch.tracker.doubt_seconds(now) > _DOUBT_GAPS * rules.max_gap_seconds:
            lease.turn.miss("for a time it could not be ruled out that hidden memory had moved")


def see_hidden_range(
    card: TrackedGpu, watch: Watch, members: Sequence[Holding], reading: Reading, grown: int = 0
) -> None:
    """Give one watch a new list. `grown` is the rise in the starter's own host memory."""
    least, most = card.accounts.hidden_range(reading)
    own_bytes = sum(holding.held_bytes for holding in members)
    lingering = any(h.lingering_bytes > STILL_BYTES for h in card.accounts.holdings.values())
    watch.see_hidden(least - grown, most - grown, own_bytes, lingering=lingering)


def is_unconfirmed(card: TrackedGpu) -> bool:
    """Whether another list could tell something new, even if the total stands still."""
    unsearched = card.reading is not None and card.reading.unsearched
    watches = [lease.turn.watches[card.gpu.uuid] for lease in card.usage.starters]
    watches += [start.watch for start in card.starts.blocking]
    return unsearched or any(watch.tracker.wants_list for watch in watches)


def conclude(
    cards: Sequence[TrackedGpu], lease: LeaseEntry, outcome: Outcome, rules: Rules, now: float
) -> Audit:
    """End the lease's turn, and judge it."""
    turn = lease.turn
    # A holder that reports ready has waited for a last list. A holder that exits has not.
    limit = SILENCE_SECONDS if outcome is Outcome.READY else rules.max_gap_seconds
    for card in cards:
        if doubt := turn.watches[card.gpu.uuid].drop_doubtful(outcome, unified=card.gpu.unified):
            turn.gap = doubt
        if card.freshness.problem or now - card.freshness.current_at > limit:
            turn.miss("there was no reading at its end")
        elif card.reading and card.reading.unsearched:
            turn.miss("its graphics and MPS lists had yet to be read at its end")
    if outcome in (Outcome.OVERDUE, Outcome.RELEASED):
        turn.miss("the turn was passed on before it had finished")
    # A GPU with no reading since a restart is a gap, and says nothing about attribution.
    attributed = all(card.usage.share(lease).attributed for card in cards if card.reading)
    exact = lease.request.exact and turn.is_start and outcome is Outcome.READY
    turn.ended_at, turn.audit = now, judge(turn, outcome, attributed=attributed, exact=exact)
    for watch in turn.watches.values():
        watch.movers.clear()
    return turn.audit
