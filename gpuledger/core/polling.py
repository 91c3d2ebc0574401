"""Decides which GPUs to read next, when, and whether to read their process lists.

Totals are cheap, so a GPU that something waits on is polled every 30 ms and the rest every second.
Process lists hold the driver's global lock, which stalls every CUDA call on the node. So each list
is paid for from a budget, a share of the time:

    turn    9% for each GPU in a turn, and a third at most
    drain   5% for all GPUs with a draining lease
    idle    1.8% for all other GPUs

When a budget runs out, lists wait. An idle GPU then shows its last list's figures for longer, and a
turn's verdict becomes `unknown`. A list that a grant, refusal or verdict waits for is exempt.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuledger.core.card import Card
from gpuledger.core.lease import Code
from gpuledger.core.ledger import Ledger
from gpuledger.core.readings import ProcessId, Reading, Unreadable
from gpuledger.core.sampling import ListWhen

WATCH_SECONDS = 0.03
SWEEP_SECONDS = 1

_LONGEST_DEBT_SECONDS = 2  # so that one list that stalled does not hold up the next for minutes
_TIMED_WAITS = (Code.WAITING_FOR_QUIET, Code.WAITING_FOR_READING, Code.WAITING_FOR_TURN)


class Pace(NamedTuple):
    """How often one class of GPUs is listed."""

    share: float  # of the time, for each GPU
    most_share: float  # for all of them together
    burst_seconds: float  # of lists, which may be spent at once after a quiet spell
    spacing_seconds: float  # the longest that the share of one GPU keeps its lists apart
    refresh_seconds: float  # memory can change hands while the total stands still


TURN = Pace(0.09, 1 / 3, 0.5, 0.06, 1)
DRAIN = Pace(0.05, 0.05, 0.1, 0.25, 1)
IDLE = Pace(0.018, 0.018, 0, 0.25, 10)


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


class Poller:
    """Whoever drives it waits until `due_at`, and reads what `begin` asks for, for `finish`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._requested: set[str] = set()
        self._paid_until = dict.fromkeys((TURN, DRAIN, IDLE), float("-inf"))
        self._swept_at = self._began_at = float("-inf")
        self._payers: dict[str, Pace] = {}
        self._interrupted = False

    def request(self, uuids: Iterable[str]) -> None:
        """List these GPUs in the next poll, which is then due."""
        self._requested.update(uuids)

    def interrupt(self, now: float) -> None:
        """The daemon was not running for a time. The answer to a poll in flight may be that old."""
        self._ledger.interrupt(now)
        self._interrupted, self._swept_at = True, float("-inf")

    def due_at(self) -> float:
        cards = self._ledger.cards.values()
        if self._requested or any(card.wants_list and not card.problem for card in cards):
            return float("-inf")
        times = [self._list_due_at(card) for card in cards if not card.problem]
        if any(map(_is_watched, cards)):
            times.append(self._began_at + WATCH_SECONDS)
        return min([self._swept_at + SWEEP_SECONDS, *times])

    def begin(self, now: float) -> Poll:
        cards = self._ledger.cards
        sweep = now >= self._swept_at + SWEEP_SECONDS
        self._began_at, self._swept_at = now, now if sweep else self._swept_at
        requested, self._requested, self._interrupted = self._requested, set(), False
        watched = [uuid for uuid, card in cards.items() if _is_watched(card)]
        requested |= {
            uuid
            for uuid, card in cards.items()
            if card.wants_list and (sweep or not card.problem or uuid in watched)
        }
        self._payers = {uuid: _pace(card) for uuid, card in cards.items() if uuid not in requested}
        when = dict.fromkeys(watched, ListWhen.NEVER) | self._affordable_lists(now)
        when |= {uuid: ListWhen.ALWAYS for uuid in cards if uuid in requested}
        host_roots = {
            lease.id: lease.roots
            for card in cards.values()
            if card.gpu.unified
            for lease in card.account.starters
        }
        return Poll(self._turns_first(when, now), sweep, watched, host_roots)

    def finish(
        self, poll: Poll, results: Sequence[Reading | Unreadable], down: str | None, now: float
    ) -> None:
        """Give the ledger the results. `down` says why the driver as a whole cannot be asked."""
        ledger = self._ledger
        for result in results:
            if isinstance(result, Reading) and (pace := self._payers.get(result.gpu.uuid)):
                paid_until = self._after(pace, self._paid_until[pace], result.list_seconds)
                self._paid_until[pace] = min(paid_until, now + _LONGEST_DEBT_SECONDS)
        if self._interrupted:
            return
        ledger.observe(results, self._began_at, now)
        if poll.sweep:
            found = {r.gpu.uuid if isinstance(r, Reading) else r.uuid for r in results}
            for uuid in ledger.cards.keys() - found:
                if down:  # it has never listed the GPUs that were restored
                    ledger.observe([Unreadable(uuid, down)], self._began_at, now)
                else:
                    ledger.retire(uuid)

    def _affordable_lists(self, now: float) -> dict[str, ListWhen]:
        """The lists that are due and that the budgets allow, the most overdue first."""
        cards = [self._ledger.cards[uuid] for uuid in self._payers]
        lists: dict[str, ListWhen] = {}
        paid_until = dict(self._paid_until)
        for card in sorted((card for card in cards if not card.problem), key=_wanted_at):
            pace = _pace(card)
            if now >= paid_until[pace] and (when := _list_when(card, now)) is not ListWhen.NEVER:
                lists[card.gpu.uuid] = when
                paid_until[pace] = self._after(pace, paid_until[pace], card.list_seconds)
        return lists

    def _turns_first(self, when: Mapping[str, ListWhen], now: float) -> list[Ask]:
        """Read the GPUs in a turn first, and again between any two lists of other GPUs."""
        cards = self._ledger.cards
        turns = [uuid for uuid in when if cards[uuid].account.starters]
        asks = [Ask(uuid, when[uuid]) for uuid in turns]
        others = [Ask(*pair) for pair in when.items() if pair[0] not in turns]
        asks += [ask for ask in others if ask.when is ListWhen.NEVER]
        again = ListWhen.IF_MOVED if now >= self._paid_until[TURN] else ListWhen.NEVER
        for n, ask in enumerate(ask for ask in others if ask.when is not ListWhen.NEVER):
            asks += [*(Ask(uuid, again) for uuid in turns if n), ask]
        return asks

    def _list_due_at(self, card: Card) -> float:
        return max(_wanted_at(card), self._paid_until[_pace(card)])

    def _after(self, pace: Pace, paid_until: float, list_seconds: float) -> float:
        """When a budget will have paid for one more list. Unspent time is kept, up to a burst."""
        if not list_seconds:
            return paid_until
        gpus = sum(payer is pace for payer in self._payers.values())
        share = min(pace.most_share, pace.share * gpus)
        return max(paid_until, self._began_at - pace.burst_seconds / share) + list_seconds / share


def _pace(card: Card) -> Pace:
    return TURN if card.account.starters else DRAIN if card.account.drainers else IDLE


def _spaced_at(card: Card) -> float:
    """The earliest time for its next list. Cheap lists may come closer together."""
    pace = _pace(card)
    spacing_seconds = min(pace.spacing_seconds, card.list_seconds / pace.share)
    return card.list_asked_at + max(WATCH_SECONDS, spacing_seconds)


def _wanted_at(card: Card) -> float:
    """When its next list should be read, if the budget allows."""
    if card.outdated or card.unconfirmed:
        return _spaced_at(card)
    return card.list_asked_at + _pace(card).refresh_seconds


def _list_when(card: Card, now: float) -> ListWhen:
    pace = _pace(card)
    if now >= card.list_asked_at + pace.refresh_seconds:
        return ListWhen.ALWAYS
    if now < _spaced_at(card):
        return ListWhen.NEVER
    if card.unconfirmed:
        return ListWhen.ALWAYS
    return ListWhen.IF_MOVED if card.outdated or pace is TURN else ListWhen.NEVER


def _is_watched(card: Card) -> bool:
    """Whether something on it is timed by its readings. A wait for room may take hours."""
    if card.account.starters or card.account.drainers:
        return True
    return not card.problem and any(x.reason.code in _TIMED_WAITS for x in card.leases.values())
