"""Keeps one working reader child, so that one bad card does not make the others unreadable.

A card that hangs or crashes the child is quarantined: the replacement child does not touch it.
A card that only returns errors is skipped until the next discovery.

While any card is in either state, the supervisor runs a trial now and then. A second child starts
NVML afresh and tries the card. If that child can read more GPUs, it replaces the first.

A child that is stuck in the driver may never die. No new child touches the card that one is stuck
on. So there is at most one stuck child for each card, and one for the driver as a whole.
"""

import asyncio
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuledger.core.polling import Ask, Poll
from gpuledger.core.sampling import DriverSample, ListWhen
from gpuledger.daemon.reader.link import ChildFailed, Link
from gpuledger.daemon.reader.messages import Discover, SampleList, Samples, TakeSamples
from gpuledger.gpus.backend import Discovery

# These times are multiples of the reader's deadline, which is 5 s by default.
_STEP_DEADLINES = 0.4  # leaves time to read the other cards through a new child
START_DEADLINES = 4  # without persistence mode, cards take seconds to wake
_REDISCOVERY_DEADLINES = 2
_FIRST_RETRY_DEADLINES = 0.2
_SLOWEST_RETRY_DEADLINES = 12

_NO_GPU = (
    "the NVIDIA driver sees no GPU: check `nvidia-smi -L` and, in a container, that it was given"
    " the GPUs"
)


class _Backoff:
    """Exponential backoff. It resets after a long time without failures."""

    def __init__(self, deadline_seconds: float) -> None:
        self._first_seconds = _FIRST_RETRY_DEADLINES * deadline_seconds
        self._max_seconds = _SLOWEST_RETRY_DEADLINES * deadline_seconds
        self._wait_seconds = self._due_at = 0.0

    def due(self) -> bool:
        return time.monotonic() >= self._due_at

    def fail(self) -> None:
        """Record a failure. The first may be retried at once."""
        now = time.monotonic()
        if now > self._due_at + 2 * self._max_seconds:
            self._wait_seconds = 0
        self._due_at = now + self._wait_seconds
        self._wait_seconds = min(2 * self._wait_seconds or self._first_seconds, self._max_seconds)


class _Trial(NamedTuple):
    link: Link
    card: int | None  # the quarantined card that it tries
    outcome: "asyncio.Task[tuple[Discovery, set[str]] | ChildFailed]"


class ChildSupervisor:
    def __init__(self, argv: Sequence[str], *, lists: bool, deadline_seconds: float) -> None:
        self.discovery = Discovery()
        self.down: str | None = "the driver has not answered yet"
        self.quarantine: dict[int, str] = {}  # the reason, by card index
        self.indices: dict[str, int] = {}  # by UUID, for every known GPU, lost ones too
        self.seconds = dict.fromkeys(("total", "list", "discovery"), 0.0)  # spent in the driver
        self._argv, self._lists, self._deadline_seconds = argv, lists, deadline_seconds
        self._link: Link | None = None
        self._killed: dict[Link, ChildFailed | None] = {}  # children that have yet to exit
        self._failing: set[str] = set()
        self._rediscover_at = 0.0
        self._restarts = _Backoff(deadline_seconds)
        self._trials = _Backoff(deadline_seconds)
        self._trial: _Trial | None = None

    async def sample(self, poll: Poll) -> SampleList:
        """Sample the poll's GPUs. For a GPU that is left out, `why_not` gives the reason."""
        self._killed = {link: why for link, why in self._killed.items() if not link.has_exited()}
        self._advance_trial()
        while self._link or (self._restarts.due() and not self._is_stuck_on(None)):
            try:
                return await self._sample(poll)
            except ChildFailed as failure:
                self._record_failure(failure)
        return ()

    def why_not(self, uuid: str) -> str:
        index = self.indices.get(uuid)
        if index in self.quarantine:
            return self.quarantine[index]
        if self.down:
            return self.down
        if index is None:
            return "this node has no such GPU"
        whys = (card.why for card in self.discovery.cards if card.number == index and card.why)
        return next(whys, "the driver no longer lists it")

    async def close(self) -> None:
        links = [*self._killed, *filter(None, [self._link])]
        if self._trial:
            self._trial.outcome.cancel()
            await asyncio.wait([self._trial.outcome])
            links.append(self._trial.link)
        self._link, self._trial, self._killed = None, None, {}
        await asyncio.gather(*(link.close() for link in links))

    async def _sample(self, poll: Poll) -> SampleList:
        deadlines = _STEP_DEADLINES if self._link else START_DEADLINES
        if self._link is None:
            self._link, self._rediscover_at = Link(self._argv), 0
        if time.monotonic() >= self._rediscover_at:
            self._record(await self._discover(self._link, frozenset(self.quarantine), deadlines))
        present = dict.fromkeys(gpu.uuid for gpu in self.discovery.gpus)
        asks = [ask for ask in poll.asks if ask.uuid in present]
        asked = {ask.uuid for ask in asks}
        asks += [Ask(uuid, ListWhen.NEVER) for uuid in present if poll.sweep and uuid not in asked]
        samples = await self._take(self._link, asks, poll.watched)
        failed = {uuid for uuid, sample in samples if isinstance(sample, str)}
        if failed - self._failing:
            self._rediscover_at = 0  # MIG may have been reconfigured
        self._failing = self._failing - {ask.uuid for ask in asks} | failed
        return samples

    async def _discover(self, link: Link, avoid: frozenset[int], deadlines: float) -> Discovery:
        found: Discovery = await link.ask(Discover(avoid), deadlines * self._deadline_seconds)
        if found.missing or not (found.gpus or found.cards or avoid):
            raise ChildFailed(found.missing or _NO_GPU)
        return found

    async def _take(self, link: Link, asks: list[Ask], watched: Collection[str] = ()) -> SampleList:
        # Plain tuples, so that the child need not import the ledger to unpickle them.
        request = TakeSamples([(ask.uuid, ask.when) for ask in asks], watched, self._lists)
        reply: Samples = await link.ask(request, _STEP_DEADLINES * self._deadline_seconds)
        for call, seconds in reply.seconds.items():
            self.seconds[call] += seconds
        return reply.samples

    def _record(self, found: Discovery) -> None:
        self.discovery, self.down = found, None
        self._rediscover_at = time.monotonic() + _REDISCOVERY_DEADLINES * self._deadline_seconds
        # A card that disappears stays known, as lost. Reconfiguring MIG is different: a destroyed
        # instance is forgotten, and so is a whole card that has been divided.
        healthy = {card.number for card in found.cards if card.why is None}
        divided = {card.uuid for card in found.cards if card.mig}
        self.indices = {
            uuid: index
            for uuid, index in self.indices.items()
            if uuid not in divided and not (uuid.startswith("MIG-") and index in healthy)
        }
        self.indices |= {c.uuid: c.number for c in found.cards if c.uuid and not c.mig}
        self.indices |= {gpu.uuid: gpu.index for gpu in found.gpus}
        self._failing &= {gpu.uuid for gpu in found.gpus}

    def _record_failure(self, failure: ChildFailed) -> None:
        self._kill(self._link, failure)
        self._link = None
        if failure.card is None or failure.card in self.quarantine:
            self.down = failure.why
            self._restarts.fail()
        else:
            self.quarantine[failure.card] = failure.why
            self._trials.fail()

    def _kill(self, link: Link | None, failure: ChildFailed | None = None) -> None:
        if link:
            link.kill()
            self._killed[link] = failure

    def _is_stuck_on(self, card: int | None) -> bool:
        return any(why and why.hung and why.card == card for why in self._killed.values())

    def _readable(self) -> set[str]:
        return {gpu.uuid for gpu in self.discovery.gpus} - self._failing if self._link else set()

    def _advance_trial(self) -> None:
        if self._trial is None:
            if self._link and self._trials.due():
                self._begin_trial()
        elif self._trial.outcome.done():
            trial, self._trial = self._trial, None
            self._trials.fail()  # after a success too, in case the card comes and goes
            self._finish_trial(trial)

    def _begin_trial(self) -> None:
        card = next((card for card in self.quarantine if not self._is_stuck_on(card)), None)
        if self._is_stuck_on(None) or (card is None and not self._has_errors()):
            return
        if card is not None:
            self.quarantine[card] = self.quarantine.pop(card)  # the others go first next time
        try:
            link = Link(self._argv)
        except ChildFailed:
            self._trials.fail()
            return
        outcome = asyncio.create_task(self._try(link, frozenset(self.quarantine.keys() - {card})))
        self._trial = _Trial(link, card, outcome)

    def _has_errors(self) -> bool:
        """Whether a card outside quarantine is unreadable, and restarting NVML might help."""
        hopeless = {card.number for card in self.discovery.cards if card.lasting}
        failing = {card.number for card in self.discovery.cards if card.why}
        failing |= {self.indices[uuid] for uuid in self.indices.keys() - self._readable()}
        return bool(failing - hopeless - self.quarantine.keys())

    async def _try(
        self, link: Link, avoid: frozenset[int]
    ) -> tuple[Discovery, set[str]] | ChildFailed:
        """Read every GPU through a trial's child. Returns what it found, and which GPUs it read."""
        try:
            found = await self._discover(link, avoid, START_DEADLINES)
            samples = await self._take(link, [Ask(gpu.uuid, ListWhen.ALWAYS) for gpu in found.gpus])
        except ChildFailed as failure:
            link.kill()
            return failure
        return found, {uuid for uuid, sample in samples if isinstance(sample, DriverSample)}

    def _finish_trial(self, trial: _Trial) -> None:
        """Replace the working child with the trial's if that did better, or kill the trial's."""
        outcome = trial.outcome.result()
        if isinstance(outcome, ChildFailed):
            self._kill(trial.link, outcome)
            return
        found, readable = outcome
        touched = {card.number for card in found.cards} | {gpu.index for gpu in found.gpus}
        before = self._readable()
        better = readable > before or (readable == before and trial.card is not None)
        # A card that it touched may have been quarantined while the trial ran.
        if not better or touched & self.quarantine.keys() - {trial.card}:
            self._kill(trial.link)
            return
        if trial.card is not None:
            del self.quarantine[trial.card]
        self._kill(self._link)
        self._link, self._failing = trial.link, set()
        self._record(found)
