"""Audits the starts of engines that nobody wrapped, and estimates what a race cost them.

An engine that first appears on a GPU while the daemon watches is *starting*, until it listens on a
port, holds about its share, or exits. If its port is not known, a minute of stillness ends it too.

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
_STILL_SECONDS = 60
_TOGETHER_TICKS = 20  # engines that were launched this close cannot have started in turn
_SEEN_LATE = "with no lease, it was watched only from when it was first listed"


def see(card: TrackedGpu, reading: Reading, now: float) -> None:
    """Follow the starts by a reading that the card has taken, and begin those of new engines."""
    starts = card.starts
    if reading.outdated or reading.processes is None:
        return
    if starts.watched_since is None:
        starts.watched_since = now
    for start in starts.by_root.values() if reading.listed else ():
        _follow(card, start, reading, now)
    engines = {h.process.engine for h in card.accounts.holdings.values() if h.process.engine}
    new = {engine.root: engine for engine in engines if engine.root not in starts.known}
    starts.known = {engine.root for engine in engines}
    if any(lease.request.holder is None for lease in card.usage.starters):
        return  # a new engine may be that lease's own
    arrivals = [e for e in new.values() if _has_just_come(card, e, starts.watched_since)]
    for engine in arrivals:
        rivals = [x for x in arrivals if x is not engine and _overlap(card, engine, x)]
        if rivals or not _is_ready(card, engine):
            starts.add(_begin(card, engine, rivals, now))


def check(table: LeaseTable, card: TrackedGpu, now: float) -> None:
    """End the starts that are over, and stop waiting for those that take too long."""
    for root, start in list(card.starts.by_root.items()):
        seconds = start.turn.seconds(now)
        is_gone = card.usage.per_process and not _listed(card, start.engine)
        is_still = not start.engine.port and now - start.stepped_at >= _STILL_SECONDS
        if is_gone and any(_root_of(h) == root for h in card.usage.leased):
            card.starts.remove(start)  # its wrapper has registered it, and its lease is audited
        elif is_gone:
            _end(table, card, start, Outcome.FAILED, now)
        elif is_still or _is_ready(card, start.engine):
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


def _listed(card: TrackedGpu, engine: KnownEngine) -> list[Holding]:
    return [holding for holding in card.usage.engines.get(engine.root, ()) if holding.listed]


def _is_ready(card: TrackedGpu, engine: KnownEngine) -> bool:
    members, share_bytes = _listed(card, engine), _share_bytes(card, engine)
    listens = any(h.process.engine and h.process.engine.is_listening for h in members)
    return listens or (share_bytes is not None and _held_bytes(members) >= _ABOUT_ALL * share_bytes)


def _has_just_come(card: TrackedGpu, engine: KnownEngine, watched_since: float) -> bool:
    members = _listed(card, engine)
    is_new = all(holding.since > watched_since and not holding.orphan_of for holding in members)
    return bool(members) and is_new and not engine.loads_on_demand


def _overlap(card: TrackedGpu, one: KnownEngine, other: KnownEngine) -> bool:
    """Whether two engines that first appear in the same list were starting at the same time."""
    apart_ticks = abs(one.root.start_ticks - other.root.start_ticks)
    return apart_ticks <= _TOGETHER_TICKS or not (_is_ready(card, one) or _is_ready(card, other))


def _begin(
    card: TrackedGpu, engine: KnownEngine, rivals: Sequence[KnownEngine], now: float
) -> UnleasedStart:
    usage = card.usage
    members = usage.engines[engine.root]
    own_bytes, outside = _held_bytes(members), usage.apart_from(members)
    # An idle GPU is listed late. Assume that engines which appear together have loaded as fast.
    for other in rivals:
        largest = usage.party(max(usage.engines[other.root], key=lambda h: h.held_bytes))
        outside[largest] = max(0, outside[largest] - max(0, own_bytes - CONTEXT_BYTES))
    watch = Watch.begin(card.gpu.uuid, outside, card.accounts.hidden_bytes)
    watch.own_seen = True
    turn = WatchedTurn(1, now, {card.gpu.uuid: watch}, gap=_SEEN_LATE)
    start = UnleasedStart(engine, turn, watch, _share_bytes(card, engine), own_bytes, now)
    _follow(card, start, None, now)
    return start


def _follow(card: TrackedGpu, start: UnleasedStart, reading: Reading | None, now: float) -> None:
    usage, watch = card.usage, start.watch
    members = usage.engines.get(start.engine.root, [])
    watch.see_processes(usage.apart_from(members), [usage.party(h) for h in members])
    if reading and not card.gpu.unified:  # there, the engine's host memory would count as hidden
        watching.see_hidden_range(card, watch, members, reading)
    step_bytes = _held_bytes(members) - start.own_bytes
    if step_bytes >= _STEP_BYTES or step_bytes < -STILL_BYTES:
        start.lost_bytes = start.moved_bytes
    if step_bytes:
        start.own_bytes, start.stepped_at = start.own_bytes + step_bytes, now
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
    # An estimate of about nothing is too rough to say that the race was harmless.
    is_large = abs(start.lost_bytes or 0) > STILL_BYTES
    lost_bytes = start.lost_bytes if has_figure and is_large else None
    audit = replace(audit, sentence=_in_words(card, engine, audit, lost_bytes))
    if is_raced and (members := _listed(card, engine)):
        advice = f"To prevent that, start it as `gpuledger run -- {engine.program} ...`"
        is_harmful = engine.measures_card and outcome is Outcome.READY
        race = Race(f"{audit.sentence}. {advice}", lost_bytes, is_harmful)
        card.accounts.note_race(members[0], race)
    ended = UnleasedStartEnded(
        engine, card.gpu.uuid, start.share_bytes, lost_bytes, audit, turn.seconds(now)
    )
    table.effects.append(ended)


_ENDINGS = {
    Outcome.READY: "started on {} with no lease",
    Outcome.FAILED: "began to start on {} with no lease, and left before it was ready",
    Outcome.OVERDUE: "began to start on {} with no lease, and was never seen to be ready",
}


def _in_words(card: TrackedGpu, engine: KnownEngine, audit: Audit, lost_bytes: int | None) -> str:
    who = f"{engine.name} ({engine.kind}, pid {engine.root.pid})"
    what = f"{who} {_ENDINGS[audit.outcome].format(card.gpu.label)}"
    if audit.verdict is not Verdict.DISTURBED:
        return f"{what}. Nothing else was seen to move, but its beginning was not watched"
    sentence = f"{what}. Meanwhile {audit.sentence}"
    if lost_bytes is None:
        return sentence
    change = "lost" if lost_bytes > 0 else "gained"
    return f"{sentence}. It {change} about {format_size(abs(lost_bytes))} of KV cache"
