"""Runs the steps of a ramp, and watches the card and the engine during each."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from gpuledger.client import Client, LedgerError
from gpuledger.ramp.card import CannotWatch, CardFigures, card_figures, worst
from gpuledger.ramp.load import Completion, EngineClient, EngineFigures, RequestFailed
from gpuledger.ramp.steps import RampStep, RampStop, next_concurrency
from gpuledger.units import format_duration, format_size

_POLL_SECONDS = 0.05
_FRESH_SECONDS = 10  # how long the daemon may take to read the card again


@dataclass(frozen=True)
class RampOptions:
    input_tokens: int
    output_tokens: int
    most: int
    kept_bytes: int
    step_seconds: float


class _Halt(Exception):
    def __init__(self, stop: RampStop) -> None:
        self.stop = stop


class Ramp:
    """`steps` grows as it runs, so that an interrupted ramp still has a result."""

    def __init__(self, options: RampOptions, ledger: Client, lease_id: str | None) -> None:
        self._options, self._ledger, self._lease_id = options, ledger, lease_id
        self.steps: list[RampStep] = []
        self.other_requests = 0  # that were running before the ramp
        self._cards: list[CardFigures] = []  # the readings of the current step
        self._figures: list[EngineFigures] = []

    async def run(self, engine: EngineClient, show: Callable[[RampStep], None]) -> RampStop:
        options = self._options
        try:
            await self._read_card_afresh()
        except _Halt as halt:
            return halt.stop
        idle = self._cards[-1] if self._cards else None
        self.other_requests = int((await engine.figures()).running or 0)
        while True:
            following = next_concurrency(idle, self.steps, options.most, options.kept_bytes)
            if isinstance(following, RampStop):
                return following
            self.steps.append(await self._step(engine, following))
            show(self.steps[-1])

    async def _step(self, engine: EngineClient, concurrency: int) -> RampStep:
        self._cards, self._figures = [], [await engine.figures()]
        done: list[Completion] = []
        stop = None
        try:
            done = await self._watched(engine, concurrency)
            await self._read_engine(engine)
            await self._read_card_afresh()  # torch keeps its peak, so this reading has it
        except _Halt as halt:
            stop = halt.stop
        seconds, written = [c.seconds for c in done], [c.output_tokens for c in done]
        during = self._figures[1:]
        running = [int(f.running) for f in during if f.running is not None]
        return RampStep(
            concurrency,
            worst(self._cards) if self._cards else None,
            statistics.median(seconds) if done else None,
            max(seconds, default=None),
            sum(filter(None, written)) / max(seconds) if any(written) else None,
            done[0].prompt_tokens if done else None,
            # A step too short for any reading to catch it has no figure, and not 0.
            max((f.cache_use for f in during if f.cache_use), default=None),
            self._preemptions(),
            max(running, default=0) or None,
            any(f.waiting and f.running for f in during),
            stop,
        )

    async def _watched(self, engine: EngineClient, concurrency: int) -> list[Completion]:
        """Send the requests together. Leaving closes their connections, which aborts them."""
        options = self._options
        lengths = options.input_tokens, options.output_tokens
        requests = [asyncio.ensure_future(engine.complete(*lengths)) for _ in range(concurrency)]
        everyone = asyncio.gather(*requests)
        watches = [asyncio.ensure_future(self._repeat(lambda: self._read_engine(engine)))]
        watches += [asyncio.ensure_future(self._repeat(self._read_card))]
        tasks: list[asyncio.Future[Any]] = [everyone, *watches]
        try:
            ended, _ = await asyncio.wait(
                tasks, timeout=options.step_seconds, return_when=asyncio.FIRST_COMPLETED
            )
            if not ended:
                took = f"a step took over {format_duration(options.step_seconds)} (--timeout)"
                raise _Halt(RampStop("error", took))
            for task in ended:
                task.result()
            return everyone.result()
        except RequestFailed as error:
            raise _Halt(RampStop("error", f"the engine {error}")) from None
        finally:
            for pending in (*requests, *watches):
                pending.cancel()
            await asyncio.gather(*requests, *tasks, return_exceptions=True)

    async def _repeat(self, read: Callable[[], Awaitable[None]]) -> None:
        while True:
            await read()
            await asyncio.sleep(_POLL_SECONDS)

    async def _read_engine(self, engine: EngineClient) -> None:
        self._figures.append(await engine.figures())
        if self._preemptions():
            raise _Halt(
                RampStop("preemption", "the engine ran out of cache, and pre-empted a request")
            )

    def _preemptions(self) -> int | None:
        counts = [f.preemptions for f in self._figures if f.preemptions is not None]
        return int(max(counts) - counts[0]) if len(counts) > 1 else None

    async def _read_card(self) -> None:
        if self._lease_id is None:
            return
        try:
            card = card_figures(await asyncio.to_thread(self._ledger.status), self._lease_id)
        except (CannotWatch, LedgerError) as error:
            raise _Halt(RampStop("unwatched", str(error))) from None
        self._cards.append(card)
        if card.headroom_bytes < (kept_bytes := self._options.kept_bytes):
            left = f"the card has {format_size(max(0, card.headroom_bytes))} of headroom"
            raise _Halt(RampStop("memory", f"{left}, and --headroom is {format_size(kept_bytes)}"))

    async def _read_card_afresh(self) -> None:
        """Wait for a reading that the daemon took after this call began."""
        began = time.monotonic()
        while self._lease_id:
            waited_seconds = time.monotonic() - began
            await self._read_card()
            if self._cards[-1].age_seconds <= waited_seconds:
                return
            if waited_seconds > _FRESH_SECONDS:
                raise _Halt(RampStop("unwatched", "the daemon has no new reading of its GPU"))
            await asyncio.sleep(_POLL_SECONDS)
