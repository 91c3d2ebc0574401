"""Shows each reading of a GPU to the audits of the turns on it."""

import math

from gpuledger.core.lease import LeaseEntry
from gpuledger.core.memory.audit import Watch
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.readings import Reading
from gpuledger.core.rules import SILENCE_SECONDS, Rules
from gpuledger.units import STILL_BYTES

# Hidden memory takes several lists to confirm, so it may be in doubt for this many gaps.
_DOUBT_GAPS = 4


def check_gap(card: TrackedGpu, reading: Reading, rules: Rules, now: float) -> None:
    """Note what the turns have missed. Call it before the card takes the reading."""
    silence = now - card.read_at
    pause = now - card.current_at if math.isinf(reading.pause_seconds) else reading.pause_seconds
    pause = max(pause, silence if silence > SILENCE_SECONDS else 0)
    for lease in card.account.starters:
        assert lease.turn
        if (seconds := min(pause, lease.turn.seconds(now))) > rules.max_gap_seconds:
            lease.turn.miss(
                f"the readings had a gap of {seconds * 1000:,.0f} ms or more (--max-gap is"
                f" {rules.max_gap_seconds * 1000:,.0f} ms)"
            )
    if reading.processes is None:
        card.miss("the driver gave no process list for a time")


def see_processes(card: TrackedGpu) -> None:
    """Follow each process's size. Call it when the card's books have changed."""
    for lease in card.account.starters:
        watch, seen = _watch(card, lease), lease.id in card.books.seen
        watch.see_processes(card.outside(lease), [card.party(h) for h in card.members(lease)])
        if seen and not watch.own_seen:  # the peak so far was an estimate
            watch.own_peak_bytes = 0
        watch.own_seen = seen
        guessed_bytes = sum(holding.guessed_bytes for holding in card.members(lease))
        watch.guessed_bytes = max(watch.guessed_bytes, guessed_bytes)
        watch.own_peak_bytes = max(watch.own_peak_bytes, card.share(lease).used_bytes)


def see_hidden(card: TrackedGpu, reading: Reading, rules: Rules, now: float) -> None:
    """Follow the memory that is in no list, by a reading that the card has taken."""
    for lease in card.account.starters:
        assert lease.turn
        watch, host_bytes = _watch(card, lease), reading.host_bytes.get(lease.id)
        if watch.host_start_bytes is None:
            watch.host_start_bytes = host_bytes
        if reading.outdated or reading.processes is None:
            continue
        if reading.listed:
            grown = (host_bytes or 0) - (watch.host_start_bytes or 0)
            least, most = card.books.hidden_range(reading)
            own_bytes = sum(holding.held_bytes for holding in card.members(lease))
            lingering = any(h.lingering_bytes > STILL_BYTES for h in card.books.holdings.values())
            watch.see_hidden(least - grown, most - grown, own_bytes, lingering=lingering)
        if watch.tracker.doubt_seconds(now) > _DOUBT_GAPS * rules.max_gap_seconds:
            lease.turn.miss("for a time it could not be ruled out that hidden memory had moved")


def is_unconfirmed(card: TrackedGpu) -> bool:
    """Whether another list could tell something new, even if the total stands still."""
    if card.reading and card.reading.unsearched:
        return True
    return any(_watch(card, lease).tracker.wants_list for lease in card.account.starters)


def _watch(card: TrackedGpu, lease: LeaseEntry) -> Watch:
    assert lease.turn
    return lease.turn.watches[card.gpu.uuid]
