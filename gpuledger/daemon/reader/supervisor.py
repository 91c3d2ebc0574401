"""Keeps one working child, and keeps it away from cards that would take the others with them.

A card that hangs or crashes the child is quarantined: the replacement does not touch it. A card
that only gives errors is left alone until the next survey. While any card is in either state, a
second child starts NVML afresh now and then and tries it, and takes over if it does better.

A child that is stuck in the driver may never die. Nothing goes back to where one is still stuck,
so there is at most one for each card, and one for the driver as a whole.
"""

import asyncio
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuledger.core.polling import Ask, Poll
from gpuledger.core.sampling import DriverSample, ListWhen
from gpuledger.daemon.reader.link import Broken, Link
from gpuledger.daemon.reader.wire import Discover, Discovery, Samples, TakeSamples

# A deadline is 5 s by default.
_STEP_DEADLINES = 0.4  # leaves time to read the other cards through a new child
START_DEADLINES = 4  # without persistence mode, cards take seconds to wake
_SURVEY_DEADLINES = 2
_FIRST_RETRY_DEADLINES = 0.2
_SLOWEST_RETRY_DEADLINES = 12

_NO_GPU = (
    "the NVIDIA driver sees no GPU: check `nvidia-smi -L` and, in a container, that it was given"
    " the GPUs"
)


class _Backoff:
    """Waits that double, and start again from the first after a long spell without failures."""

    def __init__(self, deadline_seconds: float) -> None:
        self._first_seconds = _FIRST_RETRY_DEADLINES * deadline_seconds
        self._most_seconds = _SLOWEST_RETRY_DEADLINES * deadline_seconds
        self._wait_seconds = 0.0
        self._due_at = 0.0

    def due(self) -> bool:
        return time.monotonic() >= self._due_at

    def fail(self) -> None:
        """The first failure may be retried at once."""
        now = time.monotonic()
        if now > self._due_at + 2 * self._most_seconds:
            self._wait_seconds = 0
        self._due_at = now + self._wait_seconds
        self._wait_seconds = min(2 * self._wait_seconds or self._first_seconds, self._most_seconds)


class _Trial(NamedTuple):
    link: Link
    card: int | None  # the quarantined card that it tries
    outcome: "asyncio.Task[tuple[Discovery, set[str]] | Broken]"


class Driver:
    def __init__(self, argv: Sequence[str], *, lists: bool, deadline_seconds: float) -> None:
        self.survey = Discovery()
        self.down: str | None = "the driver has not answered yet"
        self.quarantine: dict[int, str] = {}
        self.cards: dict[str, int] = {}  # every GPU that is known, lost ones too
        self.seconds = dict.fromkeys(("total", "list", "discovery"), 0.0)  # spent in the driver
        self._argv, self._lists, self._deadline_seconds = argv, lists, deadline_seconds
        self._link: Link | None = None
        self._dying: list[tuple[Link, Broken | None]] = []
        self._failing: set[str] = set()
        self._survey_at = 0.0
        self._restarts = _Backoff(deadline_seconds)
        self._trials = _Backoff(deadline_seconds)
        self._trial: _Trial | None = None

    async def sample(self, poll: Poll) -> Sequence[tuple[str, DriverSample | str]]:
        """Samples of those of the poll's GPUs that can be asked. `why_not` speaks for the rest."""
        self._dying = [(link, broken) for link, broken in self._dying if not link.has_gone()]
        self._tend_trial()
        while self._link or (self._restarts.due() and not self._stuck_on(None)):
            try:
                return await self._sample(poll)
            except Broken as broken:
                self._abandon(broken)
        return ()

    def why_not(self, uuid: str) -> str:
        index = self.cards.get(uuid)
        if index in self.quarantine:
            return self.quarantine[index]
        if self.down:
            return self.down
        if index is None:
            return "this node has no such GPU"
        whys = (card.why for card in self.survey.cards if card.number == index and card.why)
        return next(whys, "the driver no longer lists it")

    async def close(self) -> None:
        links = [link for link, _ in self._dying] + ([self._link] if self._link else [])
        if self._trial:
            self._trial.outcome.cancel()
            await asyncio.wait([self._trial.outcome])
            links.append(self._trial.link)
        self._link, self._trial, self._dying = None, None, []
        await asyncio.gather(*(link.close() for link in links))

    async def _sample(self, poll: Poll) -> Sequence[tuple[str, DriverSample | str]]:
        patience = _STEP_DEADLINES if self._link else START_DEADLINES
        if self._link is None:
            self._link, self._survey_at = Link(self._argv), 0
        if time.monotonic() >= self._survey_at:
            self._record(await self._take_survey(self._link, frozenset(self.quarantine), patience))
        present = dict.fromkeys(gpu.uuid for gpu in self.survey.gpus)
        asks = [ask for ask in poll.asks if ask.uuid in present]
        asked = {ask.uuid for ask in asks}
        asks += [Ask(uuid, ListWhen.NEVER) for uuid in present if poll.sweep and uuid not in asked]
        samples = await self._take(self._link, asks, poll.watched)
        failed = {uuid for uuid, sample in samples if isinstance(sample, str)}
        if failed - self._failing:
            self._survey_at = 0  # MIG may have been reconfigured
        self._failing = self._failing - {ask.uuid for ask in asks} | failed
        return samples

    async def _take_survey(self, link: Link, avoid: frozenset[int], patience: float) -> Discovery:
        survey: Discovery = await link.ask(Discover(avoid), patience * self._deadline_seconds)
        if survey.missing or not (survey.gpus or survey.cards or avoid):
            raise Broken(survey.missing or _NO_GPU)
        return survey

    async def _take(
        self, link: Link, asks: Sequence[Ask], watched: Collection[str] = ()
    ) -> Sequence[tuple[str, DriverSample | str]]:
        # Plain tuples, so that the child need not import the ledger to unpickle them.
        question = TakeSamples([(ask.uuid, ask.when) for ask in asks], watched, self._lists)
        answer: Samples = await link.ask(question, _STEP_DEADLINES * self._deadline_seconds)
        for call, seconds in answer.seconds.items():
            self.seconds[call] += seconds
        return answer.samples

    def _record(self, survey: Discovery) -> None:
        self.survey, self.down = survey, None
        self._survey_at = time.monotonic() + _SURVEY_DEADLINES * self._deadline_seconds
        # A card that vanishes is lost, but what MIG has been told to undo is simply no more.
        sound = {card.number for card in survey.cards if card.why is None}
        split = {card.uuid for card in survey.cards if card.mig}
        self.cards = {
            uuid: index
            for uuid, index in self.cards.items()
            if uuid not in split and not (uuid.startswith("MIG-") and index in sound)
        }
        self.cards |= {
            card.uuid: card.number for card in survey.cards if card.uuid and not card.mig
        }
        self.cards |= {gpu.uuid: gpu.index for gpu in survey.gpus}
        self._failing &= {gpu.uuid for gpu in survey.gpus}

    def _abandon(self, broken: Broken) -> None:
        self._bury(self._link, broken)
        self._link = None
        if broken.card is None or broken.card in self.quarantine:
            self.down = broken.why
            self._restarts.fail()
        else:
            self.quarantine[broken.card] = broken.why
            self._trials.fail()

    def _bury(self, link: Link | None, broken: Broken | None = None) -> None:
        if link:
            link.kill()
            self._dying.append((link, broken))

    def _stuck_on(self, card: int | None) -> bool:
        return any(broken and broken.hung and broken.card == card for _, broken in self._dying)

    def _readable(self) -> set[str]:
        return {gpu.uuid for gpu in self.survey.gpus} - self._failing if self._link else set()

    def _tend_trial(self) -> None:
        if self._trial is None:
            if self._link and self._trials.due():
                self._begin_trial()
        elif self._trial.outcome.done():
            trial, self._trial = self._trial, None
            self._trials.fail()  # after a success too, in case the card comes and goes
            self._judge(trial)

    def _begin_trial(self) -> None:
        card = next((card for card in self.quarantine if not self._stuck_on(card)), None)
        if self._stuck_on(None) or (card is None and not self._has_errors()):
            return
        if card is not None:
            self.quarantine[card] = self.quarantine.pop(card)  # the others go first next time
        link = Link(self._argv)
        outcome = asyncio.create_task(self._try(link, frozenset(self.quarantine.keys() - {card})))
        self._trial = _Trial(link, card, outcome)

    def _has_errors(self) -> bool:
        """Whether a fresh start of NVML might read a card that is not quarantined."""
        hopeless = {card.number for card in self.survey.cards if card.lasting}
        erring = {card.number for card in self.survey.cards if card.why}
        erring |= {self.cards[uuid] for uuid in self.cards.keys() - self._readable()}
        return bool(erring - hopeless - self.quarantine.keys())

    async def _try(self, link: Link, avoid: frozenset[int]) -> tuple[Discovery, set[str]] | Broken:
        try:
            survey = await self._take_survey(link, avoid, START_DEADLINES)
            samples = await self._take(
                link, [Ask(gpu.uuid, ListWhen.ALWAYS) for gpu in survey.gpus]
            )
        except Broken as broken:
            link.kill()
            return broken
        return survey, {uuid for uuid, sample in samples if isinstance(sample, DriverSample)}

    def _judge(self, trial: _Trial) -> None:
        outcome = trial.outcome.result()
        if isinstance(outcome, Broken):
            self._bury(trial.link, outcome)
            return
        survey, readable = outcome
        touched = {card.number for card in survey.cards} | {gpu.index for gpu in survey.gpus}
        before = self._readable()
        better = readable > before or (readable == before and trial.card is not None)
        if not better or touched & self.quarantine.keys() - {trial.card}:
            self._bury(trial.link)
            return
        if trial.card is not None:
            del self.quarantine[trial.card]
        self._bury(self._link)
        self._link, self._failing = trial.link, set()
        self._record(survey)
