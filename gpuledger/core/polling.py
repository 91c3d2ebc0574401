"""Decides which GPUs to read next, when, and whether to read their process lists.

Totals are cheap, so a GPU that something waits on is polled every 30 ms and the rest every second.
Process lists hold the driver's global lock, which stalls allocations on the whole node. So each
list is paid for from a budget, a share of the time, and a poll has at most one paid list. When a
budget runs out, lists wait. An idle GPU then shows its last list's figures for longer, and a turn's
verdict becomes `unknown`.

A list that a request waits for is outside the budgets, and so is the first list of a drain.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuledger.api.codes import Code
from gpuledger.core.ledger import Ledger
from gpuledger.core.memory import watching
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.readings import KnownEngine, Reading, Unreadable
from gpuledger.core.sampling import ListWhen
from gpuledger.linux.identity import ProcessId

WATCH_SECONDS = 0.03
SWEEP_SECONDS = 1

# A GPU's lists are spaced to take this share of the time, as far as a turn's gaps allow.
_SPACING_SHARE = 0.09
_SPACING_GAPS = 0.6
_LONGEST_DEBT_SECONDS = 5
_STALL_FACTOR = 4  # a list is charged at most this many times the cost of the previous list
_LEAST_SECONDS = 0.005
_PATIENCE_SECONDS = 10
_RETRY_SECONDS = 10  # after a list that failed
_UNHURRIED_GPUS = 3  # with more GPUs in a turn, searches would leave the last one with a gap
_TIMED_WAITS = (Code.WAITING_FOR_QUIET, Code.WAITING_FOR_READING, Code.WAITING_FOR_TURN)


class Budget(NamedTuple):
    """What one class of GPUs may spend on lists, all together."""

    share: float  # of the time
    burst_seconds: float  # list time that may be spent at once after a quiet spell
    refresh_seconds: float  # list this often anyway: memory can change hands at a steady total


CLEAN_TURN = Budget(0.5, 0.5, 1)  # the turn can still be clean, so every look counts
SPOILED_TURN = Budget(0.09, 0.02, 1)  # it has a mover or a gap: lists only name further movers
DRAIN = Budget(0.09, 0.2, 1)
IDLE = Budget(0.018, 0, 30)
_BUDGETS = (CLEAN_TURN, SPOILED_TURN, DRAIN, IDLE)  # the most urgent first


class Ask(NamedTuple):
    uuid: str
    when: ListWhen


@dataclass(frozen=True)
class Poll:
    """One request to the reader."""

    asks: Sequence[Ask] = ()  # in order; a GPU may come more than once
    sweep: bool = False  # then read the total of every other GPU, new ones too
    watched: Collection[str] = ()  # go on reading these totals if the next poll is late
    host_roots: Mapping[str, Sequence[ProcessId]] = field(default_factory=dict)  # by lease id
    starting: Collection[KnownEngine] = ()  # find out whether these listen yet


class Poller:
    """Plans polls. Wait until `due_at`, read what `begin` asks for, and pass it to `finish`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._requested: set[str] = set()
        self._paid_until = dict.fromkeys(_BUDGETS, float("-inf"))
        self._swept_at = self._began_at = float("-inf")
        self._payers: dict[str, Budget] = {}
        self._interrupted = False

    def request(self, uuids: Iterable[str]) -> None:
        """List these GPUs in the next poll, which is then due."""
        self._requested.update(uuids)

    def interrupt(self, now: float) -> None:
        """Discard the poll in flight, because the daemon was paused and its answer may be old."""
        self._ledger.interrupt(now)
        self._interrupted, self._swept_at = True, float("-inf")

    def due_at(self) -> float:
        cards = self._ledger.cards.values()
        readable = [card for card in cards if not card.freshness.problem]
        if self._requested or any(card.freshness.wants_list for card in readable):
            return float("-inf")
        if any(map(_is_watched, cards)):
            times = [self._began_at + WATCH_SECONDS, *map(self._list_due_at, readable)]
        else:
            times = [self._list_due_at(card) + _patience_seconds(card) for card in readable]
        return min([self._swept_at + SWEEP_SECONDS, *times])

    def begin(self, now: float) -> Poll:
        cards = self._ledger.cards
        sweep = now >= self._swept_at + SWEEP_SECONDS
        self._began_at, self._swept_at = now, now if sweep else self._swept_at
        requested, self._requested, self._interrupted = self._requested, set(), False
        watched = [uuid for uuid, card in cards.items() if _is_watched(card)]
        wanted = [uuid for uuid, card in cards.items() if card.freshness.wants_list]
        requested |= {u for u in wanted if sweep or u in watched or not cards[u].freshness.problem}
        self._payers = {uuid: _budget(c) for uuid, c in cards.items() if uuid not in requested}
        lists = [Ask(uuid, ListWhen.ALWAYS) for uuid in cards if uuid in requested]
        asks = self._turns_first([*lists, *self._next_paid_list(now)], watched, now)
        starters = (x for card in cards.values() if card.gpu.unified for x in card.usage.starters)
        host_roots = {lease.id: lease.roots for lease in starters}
        starting = {start.engine for c in cards.values() for start in c.starts.by_root.values()}
        return Poll(asks, sweep, watched, host_roots, starting)

    def finish(
        self, poll: Poll, results: Sequence[Reading | Unreadable], down: str | None, now: float
    ) -> None:
        """Give the ledger the results. `down` says why the driver as a whole cannot be asked."""
        ledger = self._ledger
        for result in results:
            if isinstance(result, Reading) and result.list_seconds:
                self._pay(result, now)
        if self._interrupted:
            return
        ledger.observe(results, self._began_at, now)
        if poll.sweep:
            found = {r.gpu.uuid if isinstance(r, Reading) else r.uuid for r in results}
            for uuid in ledger.cards.keys() - found:
                if down:  # a driver that never answered has not listed the restored GPUs
                    ledger.observe([Unreadable(uuid, down)], self._began_at, now)
                else:
                    ledger.retire(uuid)

    def _next_paid_list(self, now: float) -> list[Ask]:
        """The most urgent list that is due and that its budget allows, if there is one."""
        cards = [self._ledger.cards[uuid] for uuid in self._payers]
        due = [c for c in cards if not c.freshness.problem and self._list_due_at(c) <= now]
        if not due:
            return []
        card = min(due, key=self._urgency)
        turns = [other for other in cards if _budget(other) is CLEAN_TURN]
        behind = [other for other in turns if other.freshness.behind]
        hurried = card in behind and len(behind) > 1 and len(turns) > _UNHURRIED_GPUS
        return [Ask(card.gpu.uuid, ListWhen.HURRIED if hurried else ListWhen.ALWAYS)]

    def _urgency(self, card: TrackedGpu) -> tuple[int, bool, float]:
        budget = _budget(card)
        if budget is CLEAN_TURN:  # whichever has gone longest without a look
            return 0, not card.freshness.behind, card.freshness.current_at
        return _BUDGETS.index(budget), False, self._wanted_at(card)

    def _turns_first(self, lists: Sequence[Ask], watched: Sequence[str], now: float) -> list[Ask]:
        """Put the GPUs in a turn first, and read them again between any two lists of others."""
        cards, listed = self._ledger.cards, {ask.uuid for ask in lists}
        asks = [ask for ask in lists if cards[ask.uuid].usage.starters]
        others = [ask for ask in lists if ask not in asks]
        totals = [uuid for uuid in watched if uuid not in listed]
        asks += [Ask(uuid, ListWhen.NEVER) for uuid in totals]
        again = ListWhen.IF_MOVED if now >= self._paid_until[CLEAN_TURN] else ListWhen.NEVER
        turns = [Ask(uuid, again) for uuid in totals if self._payers[uuid] is CLEAN_TURN]
        for n, ask in enumerate(others):
            asks += [*turns, ask] if n else [ask]
        return asks

    def _list_due_at(self, card: TrackedGpu) -> float:
        return max(self._wanted_at(card), self._paid_until[_budget(card)])

    def _wanted_at(self, card: TrackedGpu) -> float:
        """When its next list should be read, if the budget allows."""
        if not _has_news(card):
            seconds = _budget(card).refresh_seconds
            if not card.usage.per_process:
                seconds = min(seconds, _RETRY_SECONDS)
            return card.freshness.list_asked_at + seconds
        widest_seconds = _SPACING_GAPS * self._ledger.rules.max_gap_seconds
        spacing_seconds = min(widest_seconds, card.freshness.list_seconds / _SPACING_SHARE)
        return card.freshness.list_asked_at + max(WATCH_SECONDS, spacing_seconds)

    def _pay(self, reading: Reading, now: float) -> None:
        if budget := self._payers.get(reading.gpu.uuid):
            saved_since = self._began_at - budget.burst_seconds / budget.share
            paid_until = max(self._paid_until[budget], saved_since)
            # A list that stalled once says nothing of what the next will cost.
            usual_seconds = self._ledger.cards[reading.gpu.uuid].freshness.list_seconds
            seconds = min(reading.list_seconds, _STALL_FACTOR * max(usual_seconds, _LEAST_SECONDS))
            paid_until += seconds / budget.share
            self._paid_until[budget] = min(paid_until, now + _LONGEST_DEBT_SECONDS)


def _budget(card: TrackedGpu) -> Budget:
    if starters := card.usage.starters:
        spoiled = all(lease.turn.spoiled for lease in starters)
        return SPOILED_TURN if spoiled else CLEAN_TURN
    if card.starts.blocking:  # a start with no lease is never clean
        return SPOILED_TURN
    return DRAIN if card.usage.drainers else IDLE


def _has_news(card: TrackedGpu) -> bool:
    return card.freshness.behind or watching.is_unconfirmed(card)


def _patience_seconds(card: TrackedGpu) -> float:
    """How long a list that is due may wait for a sweep to join. A poll costs more than its list."""
    return 0 if _has_news(card) else _PATIENCE_SECONDS


def _is_watched(card: TrackedGpu) -> bool:
    """Whether a GPU needs fast polls. A wait for room does not, as it may take hours."""
    if card.usage.starters or card.usage.drainers or card.starts.blocking:
        return True
    timed = (lease.reason.code in _TIMED_WAITS for lease in card.leases.values())
    return not card.freshness.problem and any(timed)
