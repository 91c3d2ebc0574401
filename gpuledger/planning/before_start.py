"""What the wrapper asks the planner. No call raises, and only `forecast` reads the disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpuledger.engines import Command
from gpuledger.errors import CommandError
from gpuledger.explain.report import gib
from gpuledger.gpus.model import Gpu
from gpuledger.planning import advice
from gpuledger.planning.deadline import read_within
from gpuledger.planning.model.checkpoint import Checkpoint
from gpuledger.planning.model.locate import read_model
from gpuledger.planning.records import StartRecord, record_key, with_records
from gpuledger.planning.vllm.deployment import Deployment
from gpuledger.planning.vllm.footprint import Footprint, estimate_footprint
from gpuledger.planning.vllm.settings import ServeSettings, read_settings
from gpuledger.text import plain
from gpuledger.units import MIB

READ_SECONDS = 2


class Unplanned(NamedTuple):
    reason: str  # one line, with the fix if there is one


class PlannedClaim(NamedTuple):
    claim_bytes: int  # on each GPU, with the margin
    basis: str
    sentence: str


class BudgetCheck(NamedTuple):
    """Only `short` calls for a warning. `tight` is expected to start, but is inside the margin."""

    outcome: Literal["enough", "tight", "short", "unchecked"]
    sentence: str


@dataclass(frozen=True)
class ModelForecast:
    """A command and its model, as far as they could be read."""

    _settings: ServeSettings | None
    _checkpoint: Checkpoint | Unplanned

    @property
    def checkpoint_bytes(self) -> int | None:
        """The figure for this start's `StartRecord`."""
        return self._checkpoint.size_bytes if isinstance(self._checkpoint, Checkpoint) else None

    def key(self, card: Gpu) -> str | None:
        """Return the key of its records. A model that is not downloaded yet has one too."""
        return None if self._settings is None else record_key(self._settings, card)

    def claim(
        self, card: Gpu, requests: int = 1, records: Sequence[StartRecord] = ()
    ) -> PlannedClaim | Unplanned:
        """Return the least claim that serves this many requests of the full context."""
        try:
            footprint = self._footprint(card, records)
            if footprint.unknown:
                return Unplanned(plain(f"its KV cache cannot be worked out: {footprint.unknown}"))
            claim_bytes = -(-footprint.needed_bytes(requests) // MIB) * MIB
            if problem := advice.shortage(footprint, requests, claim_bytes):
                return Unplanned(problem)  # its own flags fix too small a cache
            held = _held(footprint, requests)
            sentence = f"{gib(claim_bytes)} for {held} ({footprint.basis}, with a margin)"
            return PlannedClaim(claim_bytes, footprint.basis, sentence)
        except Exception as error:
            return _unplanned(error)

    def check(
        self, card: Gpu, budget_bytes: int, requests: int = 1, records: Sequence[StartRecord] = ()
    ) -> BudgetCheck:
        """Say whether the engine is expected to start within this budget."""
        try:
            return _check(self._footprint(card, records), budget_bytes, requests)
        except Exception as error:
            return _unchecked(_unplanned(error).reason)

    def _footprint(self, card: Gpu, records: Sequence[StartRecord]) -> Footprint:
        if isinstance(self._checkpoint, Unplanned):
            raise CommandError(self._checkpoint.reason)
        assert self._settings
        estimate = estimate_footprint(Deployment(self._settings, self._checkpoint, card))
        return with_records(estimate, records)


def forecast(
    command: Command, *, seconds: float = READ_SECONDS, may_ask_hub: bool = False
) -> ModelForecast:
    """Read a command's model, and give up after `seconds`."""
    found: list[ServeSettings] = []

    def read() -> Checkpoint:
        found.append(read_settings(command))
        return read_model(found[0].source, may_ask_hub=may_ask_hub)

    checkpoint: Checkpoint | Unplanned
    try:
        checkpoint = read_within(seconds, read)
    except Exception as error:
        checkpoint = _unplanned(error)
    return ModelForecast(next(iter(found), None), checkpoint)


def _check(footprint: Footprint, budget_bytes: int, requests: int) -> BudgetCheck:
    roomy_bytes = budget_bytes + footprint.margin_bytes  # as if the estimate were exact
    fitted = (advice.fitted_context(footprint, requests, n) for n in (budget_bytes, roomy_bytes))
    footprint = next(filter(None, fitted), footprint)
    needed_bytes, basis = footprint.needed_bytes(requests), footprint.basis
    problem = advice.shortage(footprint, requests, budget_bytes)
    if advice.shortage(footprint, requests, roomy_bytes):
        least = "more than" if footprint.unknown else "about"
        return BudgetCheck(
            "short",
            f"its size looks too small ({basis}). {problem} It needs {least} {gib(needed_bytes)}:"
            " `gpuledger plan` lists the ways to fit it",
        )
    if footprint.unknown:
        return _unchecked(plain(f"its weights fit, but {footprint.unknown}"))
    holds = f"{gib(budget_bytes)} should hold {_held(footprint, requests)} ({basis})"
    if problem:
        return BudgetCheck("tight", f"{holds}, but only {gib(needed_bytes)} leaves a margin")
    return BudgetCheck("enough", holds)


def _held(footprint: Footprint, requests: int) -> str:
    has_cache = footprint.blocks_for(requests)
    return f"the model and {advice.load(footprint, requests)}" if has_cache else "the model"


def _unchecked(reason: str) -> BudgetCheck:
    return BudgetCheck("unchecked", f"whether the model fits its size is not known ({reason})")


def _unplanned(error: Exception) -> Unplanned:
    """Another error's text could quote the command, so only its type is given."""
    if isinstance(error, CommandError):
        return Unplanned(plain(str(error)))
    return Unplanned(f"the planner failed with {type(error).__name__}")
