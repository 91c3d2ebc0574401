"""An engine that is to be planned, and the room that it takes on a kind of card."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuledger.engines import Command
from gpuledger.errors import CommandError
from gpuledger.gpus.model import Gpu
from gpuledger.planning.model.checkpoint import Checkpoint
from gpuledger.planning.model.locate import read_model
from gpuledger.planning.records import StartRecord, record_key, with_records
from gpuledger.planning.vllm import releases
from gpuledger.planning.vllm.deployment import Deployment
from gpuledger.planning.vllm.footprint import Footprint, estimate_footprint
from gpuledger.planning.vllm.settings import ServeSettings, read_settings
from gpuledger.units import CONTEXT_BYTES, MARGIN_BYTES, Size

FRACTION_STEPS = 1000  # a plan's fractions have three decimals

PastStarts = Callable[[str], Sequence[StartRecord]]  # by `record_key`


@dataclass(frozen=True)
class Wish:
    """What the user asks for one engine."""

    name: str
    command: Command
    requests: int = 1
    share: float = 0  # of the spare room, in proportion to the others' on the same card
    size: Size | None = None  # in place of the command's own fraction
    gpus: tuple[str, ...] = ()  # indices or UUIDs to choose from; none means any
    version: releases.Version | None = None
    mounts: Mapping[str, str] = field(default_factory=dict)


class Fitting(NamedTuple):
    """An engine on a kind of card. One that is not vLLM has only the size that it was given."""

    footprint: Footprint | None
    own_bytes: int | None  # the size that the user gave, if it stands
    least_bytes: int  # the budget to set aside
    outside_bytes: int

    @property
    def can_grow(self) -> bool:
        """Whether a larger budget would be given to it, and would go to its cache."""
        if self.footprint is None or self.own_bytes is not None:
            return False
        has_cache = self.footprint.unknown or self.footprint.blocks_for(1)
        return bool(has_cache) and self.footprint.fixed_blocks is None


@dataclass(frozen=True)
class Candidate:
    wish: Wish
    model: tuple[ServeSettings, Checkpoint] | None

    @classmethod
    def read(cls, wish: Wish, *, resizes: bool = False) -> "Candidate":
        """Read its model. With `resizes`, a vLLM command's size is worked out afresh."""
        if wish.command.engine.kind != "vllm" and wish.size:
            return cls(wish, None)
        settings = read_settings(wish.command, wish.version, wish.mounts)
        if resizes:
            wish, settings = replace(wish, size=None), replace(settings, fraction=None)
        return cls(wish, (settings, read_model(settings.source, may_ask_hub=True)))

    @property
    def gpu_count(self) -> int:
        if self.model:
            return self.model[0].gpu_count
        return self.wish.command.engine.rank_count() or 1

    def on(self, card: Gpu, past_starts: PastStarts) -> Fitting:
        own_bytes = self.wish.size and self.wish.size.on(card.capacity_bytes)
        if self.model is None:
            return Fitting(None, own_bytes or 0, own_bytes or 0, CONTEXT_BYTES)
        settings, checkpoint = self.model
        try:
            footprint = estimate_footprint(Deployment(settings, checkpoint, card))
        except CommandError as error:
            raise CommandError(f"{self.wish.name}: {error}") from None
        footprint = with_records(footprint, past_starts(record_key(settings, card)))
        outside_bytes = footprint.outside_bytes
        own_bytes = own_bytes or Size(fraction=settings.fraction).on(card.capacity_bytes)
        least_bytes = step_up(footprint.needed_bytes(self.wish.requests), card)
        if own_bytes is None or (footprint.fixed_blocks is not None and own_bytes < least_bytes):
            return Fitting(footprint, None, least_bytes, outside_bytes)
        if footprint.deployment.since(releases.EXTENSIBLE_CACHE) and not self.wish.size:
            # Whatever its fraction, this cache leaves a margin of the card free.
            own_bytes = min(own_bytes, max(0, card.capacity_bytes - outside_bytes - MARGIN_BYTES))
        return Fitting(footprint, own_bytes, own_bytes, outside_bytes)


def fraction_up(size_bytes: int, card: Gpu) -> float:
    """Return the least fraction that gives this budget."""
    return _steps_up(size_bytes, card) / FRACTION_STEPS


def step_up(size_bytes: int, card: Gpu) -> int:
    """Round a budget up to one that a fraction gives."""
    return _steps_up(size_bytes, card) * card.capacity_bytes // FRACTION_STEPS


def step_down(size_bytes: int, card: Gpu) -> int:
    steps = ((size_bytes + 1) * FRACTION_STEPS - 1) // card.capacity_bytes
    return steps * card.capacity_bytes // FRACTION_STEPS


def _steps_up(size_bytes: int, card: Gpu) -> int:
    return -(-size_bytes * FRACTION_STEPS // card.capacity_bytes)
