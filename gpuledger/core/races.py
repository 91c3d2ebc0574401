"""Audits the starts of engines that nobody wrapped, and estimates what a race cost them.

An engine that first appears on a GPU while the daemon watches is *starting*, until it listens on a
port, holds about its share, or exits.

Such an engine reads the card's free memory twice: when it has its CUDA context, and just before it
allocates its cache. What the neighbours take in between comes out of that cache. The first moment
is about when the engine is first listed. The second is just before its last large step, which is
the freeing of its trial run's memory, or the cache itself. In GiB:

    the engine      0.5   2.3   4.0   5.2   5.2
    its neighbour   0.5   1.4   2.1   2.4   4.4
                                 ^ the last list before that step: it lost about 2.1 - 0.5
"""

from collections.abc import Sequence
from dataclasses import replace

from gpuledger.api.codes import Outcome, Verdict
from gpuledger.core.effects import UnleasedStartEnded
from gpuledger.core.memory import watching
from gpuledger.core.memory.accounts import Holding, Race
from gpuledger.core.memory.audit import Audit, Watch, WatchedTurn, judge
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.memory.unleased import UnleasedStart
from gpuledger.core.readings import KnownEngine, Reading
from gpuledger.core.table import LeaseTable
from gpuledger.units import CONTEXT_BYTES, MIB, STILL_BYTES, format_size

_ABOUT_ALL = 0.95  # of its share
_STEP_BYTES = 512 * MIB  # CUDA graphs come after the cache, in smaller steps than this
_SEEN_LATE = "with no lease, it was watched only from when it was first listed"


def see(card: TrackedGpu, reading: Reading, now: float) -> None:
    """Follow the starts by a reading that the card has taken, and begin those of new engines."""
    starts = card.starts
    if reading.outdated or reading.processes is None:
        return
    if starts.watched_since is None:
        starts.watched_since = now
    for start in starts.by_root.values() if reading.listed else ():
        _follow(card, start, reading)
    engines = {h.process.engine for h in card.accounts.holdings.values() if h.process.engine}
    new = {engine.root: engine for engine in engines if engine.root not in starts.known}
    starts.known = {engine.root for engine in engines}
    starters = [e for e in new.values() if _has_just_begun(card, e, starts.watched_since)]
    for engine in starters:
        starts.add(_begin(card, engine, starters, now))


def check(table: LeaseTable, card: TrackedGpu, now: float) -> None:
    """End the starts that are over, and stop waiting for those that take too long."""
    for root, start in list(card.starts.by_root.items()):
        members = [h for h in card.usage.engines.get(root, ()) if h.listed]
        seconds = start.turn.seconds(now)
        if not members and any(_root_of(h) == root for h in card.usage.leased):
            card.starts.remove(start)  # its wrapper has registered it, and its lease is audited
        elif not members:
            _end(table, card, start, Outcome.FAILED, now)
        elif _is_ready(members, start.share_bytes):
            _end(table, card, start, Outcome.READY, now)
        elif seconds >= table.rules.turn_seconds:
            _end(table, card, start, Outcome.OVERDUE, now)
        elif start.blocks and seconds >= table.rules.unleased_start_seconds:
            card.starts.unblock(start)


def _root_of(holding: Holding) -> object:
    return holding.process.engine and holding.process.engine.root


def _share_bytes(card: TrackedGpu, engine: KnownEngine) -> int | None:
    return None if engine.fraction is None else int(engine.fraction * card.gpu.capacity_bytes)


def _held_bytes(members: Sequence[Holding]) -> int:
    return sum(holding.held_bytes for holding in members)


def _is_ready(members: Sequence[Holding], share_bytes: int | None) -> bool:
    listens = any(h.process.engine and h.process.engine.is_listening for h in members)
    return listens or (share_bytes is not None and _held_bytes(members) >= _ABOUT_ALL * share_bytes)


def _has_just_begun(card: TrackedGpu, engine: KnownEngine, watched_since: float) -> bool:
    members = card.usage.engines.get(engine.root)
    if not members or engine.loads_on_demand or _is_ready(members, _share_bytes(card, engine)):
        return False
    return all(holding.since > watched_since and not holding.orphan_of for holding in members)


def _begin(
    card: TrackedGpu, engine: KnownEngine, together: Sequence[KnownEngine], now: float
) -> UnleasedStart:
    usage = card.usage
    members = usage.engines[engine.root]
    own_bytes, outside = _held_bytes(members), usage.apart_from(members)
    # An idle GPU is listed late. Assume that engines which appear together have loaded as fast.
    for other in (other for other in together if other is not engine):
        largest = usage.party(max(usage.engines[other.root], key=lambda h: h.held_bytes))
        outside[largest] = max(0, outside[largest] - max(0, own_bytes - CONTEXT_BYTES))
    watch = Watch.begin(card.gpu.uuid, outside, card.accounts.hidden_bytes)
    watch.own_seen = True
    turn = WatchedTurn(1, now, {card.gpu.uuid: watch}, gap=_SEEN_LATE)
    start = UnleasedStart(engine, turn, watch, _share_bytes(card, engine), own_bytes)
    _follow(card, start, None)
    return start


def _follow(card: TrackedGpu, start: UnleasedStart, reading: Reading | None) -> None:
    usage, watch = card.usage, start.watch
    members = usage.engines.get(start.engine.root, [])
    watch.see_processes(usage.apart_from(members), [usage.party(h) for h in members])
    if reading and not card.gpu.unified:  # there, the engine's host memory would count as hidden
        watching.see_hidden_range(card, watch, members, reading)
    step_bytes = _held_bytes(members) - start.own_bytes
    if step_bytes >= _STEP_BYTES or step_bytes < -STILL_BYTES:
        start.lost_bytes = start.moved_bytes
    start.own_bytes += step_bytes
    start.moved_bytes = sum(mover.net_bytes for mover in (*watch.movers.values(), watch.hidden))


def _end(
    table: LeaseTable, card: TrackedGpu, start: UnleasedStart, outcome: Outcome, now: float
) -> None:
    card.starts.remove(start)
    engine, turn = start.engine, start.turn
    turn.ended_at = now
    audit = judge(turn, outcome, attributed=True, exact=False)
    is_raced = audit.verdict is Verdict.DISTURBED
    has_figure = is_raced and engine.measures_card and outcome is Outcome.READY
    lost_bytes = start.lost_bytes if has_figure else None
    audit = replace(audit, sentence=_in_words(card, engine, audit, lost_bytes))
    if is_raced and outcome is not Outcome.FAILED:
        advice = f"To prevent that, start it as `gpuledger run -- {engine.program} ...`"
        race = Race(f"{audit.sentence}. {advice}", lost_bytes, engine.measures_card)
        first = next(holding for holding in card.usage.engines[engine.root] if holding.listed)
        card.accounts.note_race(first, race)
    ended = UnleasedStartEnded(
        engine, card.gpu.uuid, start.share_bytes, lost_bytes, audit, turn.seconds(now)
    )
    table.effects.append(ended)


_ENDINGS = {
    Outcome.READY: "started",
    Outcome.FAILED: "failed to start",
    Outcome.OVERDUE: "was still starting",
}


def _in_words(card: TrackedGpu, engine: KnownEngine, audit: Audit, lost_bytes: int | None) -> str:
    who = f"{engine.name} ({engine.kind}, pid {engine.root.pid})"
    what = f"{who} {_ENDINGS[audit.outcome]} on {card.gpu.label} with no lease"
    if audit.verdict is not Verdict.DISTURBED:
        return f"{what}, and nothing else was seen to move"
    sentence = f"{what}, while {audit.sentence}"
    if lost_bytes is None:
        return sentence
    if abs(lost_bytes) <= STILL_BYTES:
        return f"{sentence}. That seems to have cost it no KV cache this time"
    change = "lost" if lost_bytes > 0 else "gained"
    return f"{sentence}. It {change} about {format_size(abs(lost_bytes))} of KV cache"
