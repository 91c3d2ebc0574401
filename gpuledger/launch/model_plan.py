"""The wrapper's use of the planner: `--memory auto`, the check of a size, and what a start teaches.

A plan is an estimate, so nothing here refuses a start. The model is read once, within a time limit.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuledger.api.documents import LeaseState, StartFigures
from gpuledger.client.http import Client
from gpuledger.engines import Command, ContainerCommand
from gpuledger.engines.messages.vllm import CACHE_EXTENDED, COLD_COMPILE
from gpuledger.engines.vllm import Vllm
from gpuledger.gpus.model import Gpu
from gpuledger.launch import exits
from gpuledger.launch.command import Permit
from gpuledger.launch.demand import StartRequest
from gpuledger.launch.options import Options
from gpuledger.launch.placement import Placement
from gpuledger.launch.process.log_tail import LogTail
from gpuledger.units import CONTEXT_BYTES, MARGIN_BYTES, Size

if TYPE_CHECKING:
    from gpuledger.planning import BudgetCheck, ModelForecast, StartRecord

_REPLY_SECONDS = 1
_LACKS_CACHE = ("no_kv_memory", "kv_cache_too_small")


class ModelPlan:
    def __init__(self, options: Options) -> None:
        self._requests = options.requests
        self._client = Client(options.socket, patience_seconds=0, timeout_seconds=_REPLY_SECONDS)
        self._forecast: ModelForecast | None = None

    def request(self, options: Options, placement: Placement) -> StartRequest:
        """The request for this placement. Under `--memory auto`, its size is the planned one."""
        forecast = self._read(placement.command)  # now, so that no turn waits for the disk
        if not options.plans_memory or placement.needs_no_gpu:
            return StartRequest(options, placement)
        why, claims = "it plans only a vLLM command that is not in a script or a container", []
        if forecast:
            from gpuledger.planning import Unplanned

            for card in _kinds(placement):
                claim = forecast.claim(card, self._requests, self._records(card))
                if isinstance(claim, Unplanned):
                    why = claim.reason
                else:
                    claims.append(claim)
        if not claims:
            why = placement.unreadable or why
            note = f"warning: --memory auto has no plan, so the command sizes itself: {why}"
            return StartRequest(options, placement, note=note)
        claim_bytes, _, sentence = max(claims)
        sized = options._replace(memory=Size(claim_bytes))
        return StartRequest(sized, placement, note=f"planned {sentence}")

    def check(self, asked: StartRequest, budget_bytes: int | None) -> "BudgetCheck | None":
        """Whether the model fits what the engine will take. None if that is not for the planner."""
        card = next(iter(_kinds(asked.placement)), None)
        size_bytes = _engines_budget(asked, budget_bytes, asked.engine.default_fraction())
        size_bytes = size_bytes or budget_bytes  # the claim must hold a cache that its flags fix
        if not (self._forecast and card and size_bytes):
            return None
        return self._forecast.check(card, size_bytes, self._requests, self._records(card))

    def learn(
        self, asked: StartRequest, permit: Permit, excerpt: LogTail, lease: LeaseState | None
    ) -> None:
        """Tell the daemon what a clean start logged, whether it got its cache or lacked it."""
        forecast, cards = self._forecast, _kinds(asked.placement)
        if not (forecast and len(cards) == 1 and lease and lease["verdict"] == "clean"):
            return
        # No fault here may cost the engine its restart, or the command its exit status.
        with contextlib.suppress(Exception):
            key = forecast.key(cards[0])
            if key and (figures := _figures(asked, permit, excerpt, forecast.checkpoint_bytes)):
                self._client.report_start(lease["id"], permit.token, key, figures)

    def _read(self, command: Command) -> "ModelForecast | None":
        # A container's model is at a path that only the container has.
        is_plannable = command.engine.kind == Vllm.kind and not isinstance(
            command, ContainerCommand
        )
        if is_plannable and not self._forecast:
            from gpuledger.planning import forecast  # slow to import

            self._forecast = forecast(command)
        return self._forecast

    def _records(self, card: Gpu) -> "Sequence[StartRecord]":
        from gpuledger.planning import past_starts

        return past_starts(self._client, self._forecast.key(card) if self._forecast else None)


def _kinds(placement: Placement) -> list[Gpu]:
    """One card of each kind that the command may get."""
    pairs = placement.pool or zip(placement.devices, placement.rooms, strict=True)
    cards = (Gpu("", 0, device.name, room.capacity_bytes, room.unified) for device, room in pairs)
    return list(dict.fromkeys(cards))


def _engines_budget(
    asked: StartRequest, budget_bytes: int | None, default_fraction: float | None
) -> int | None:
    """What the engine will take, which under `--claim` is not the claim."""
    if asked.resizes:
        return budget_bytes
    fraction, rooms = asked.engine.demand().fraction or default_fraction, asked.placement.rooms
    return (
        int(fraction * min(room.capacity_bytes for room in rooms)) if fraction and rooms else None
    )


def _figures(
    asked: StartRequest, permit: Permit, excerpt: LogTail, checkpoint_bytes: int | None
) -> StartFigures | None:
    """Read a start's figures. Of several engines, the one with the least cache counts."""
    report = exits.transcript(excerpt).report()
    lacked = [failure for failure in report.failures if failure.kind in _LACKS_CACHE]
    each = [
        {k: v for k, v in case.figures.items() if isinstance(v, int | float)}
        for case in lacked or ([] if report.failures else report.others)
    ]
    logged = min(each, key=lambda found: found.get("kv_cache_bytes", math.inf), default={})
    budget_bytes = _engines_budget(asked, permit.budget_bytes, None) or logged.get("budget_bytes")
    if not (budget_bytes and (lacked or "kv_cache_bytes" in logged)):
        return None
    granted_bytes = min(room.free_bytes for room in permit.rooms) - CONTEXT_BYTES
    free_bytes = logged.get("free_bytes", granted_bytes)
    # To the extensible cache a budget is only a cap: it also leaves a margin of what is free.
    if any(map(CACHE_EXTENDED.is_in, excerpt.lines())):
        budget_bytes = min(budget_bytes, free_bytes - MARGIN_BYTES)
    elif lacked and budget_bytes > free_bytes:
        return None  # the log does not say which of the two limits it met

    def whole(name: str) -> int | None:
        return round(logged[name]) if name in logged else None

    return StartFigures(
        budget_bytes=round(budget_bytes),
        kv_cache_bytes=whole("kv_cache_bytes"),
        lacked_cache=bool(lacked),
        weights_bytes=whole("weights_bytes"),
        max_concurrency=logged.get("concurrency"),
        request_bytes=whole("needed_bytes") if lacked else None,
        compiled=any(map(COLD_COMPILE.is_in, excerpt.lines())),
        checkpoint_bytes=checkpoint_bytes,
    )
