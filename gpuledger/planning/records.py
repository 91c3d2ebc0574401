"""What past starts showed, and how that replaces the estimate.

A start shows what the engine took beside its cache: its budget less the cache that it logged.
That does not depend on the budget, so one start at any size serves for every other size.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, cast

from gpuledger.api.errors import LedgerError
from gpuledger.client.http import Client
from gpuledger.gpus.model import Gpu
from gpuledger.planning.vllm import releases
from gpuledger.planning.vllm.cache import CacheLayout
from gpuledger.planning.vllm.footprint import Footprint
from gpuledger.planning.vllm.settings import ServeSettings
from gpuledger.units import GIB, MIB

MOST_RECORDS = 8  # the latest ones count
MEASURED_MARGIN_BYTES = GIB // 4
_LOGGED_BYTES = GIB // 100  # vLLM logs sizes to this step, and concurrency to 0.01
_AGREES_WITHIN = 0.02


@dataclass(frozen=True)
class StartRecord:
    """What one start showed. Sizes are for one GPU. A disturbed start must have no record."""

    budget_bytes: int
    kv_cache_bytes: int | None  # the final figure in the log; below 0 if there was no room
    lacked_cache: bool = False  # it failed for want of cache
    weights_bytes: int | None = None  # "Model loading took"
    max_concurrency: float | None = None
    request_bytes: int | None = None  # a failed start's "KV cache is needed"
    compiled: bool = False  # the log shows a cold compile
    checkpoint_bytes: int | None = None  # to notice that other weights have taken the same name


def past_starts(client: Client, key: str | None) -> list[StartRecord]:
    """Ask the daemon. There are none if it is away, or is too old to keep them."""
    try:
        starts = client.past_starts(key)["starts"] if key else []
    except LedgerError:
        return []
    known = {field.name for field in fields(StartRecord)}
    return [StartRecord(**cast(Any, {k: v for k, v in x.items() if k in known})) for x in starts]


def record_key(settings: ServeSettings, card: Gpu) -> str:
    """Name this model with these settings on this kind of card, at any size."""
    described = ascii((settings.fingerprint, card.name, card.capacity_bytes))
    return hashlib.sha256(described.encode()).hexdigest()[:32]


def with_records(footprint: Footprint, records: Sequence[StartRecord]) -> Footprint:
    """Correct an estimate by past starts, which come oldest first. The costliest start rules."""
    settings, checkpoint = footprint.deployment.settings, footprint.deployment.checkpoint
    if settings.cache_bytes or settings.cache_blocks is not None:
        return footprint  # such a cache says nothing about the rest of the budget
    if not footprint.deployment.since(releases.OWN_MEMORY_ONLY):
        return footprint
    same = [r for r in records if r.checkpoint_bytes in (None, checkpoint.size_bytes)]
    same = same[-MOST_RECORDS:]
    footprint = _with_request_size(footprint, same)
    shown = [(r.budget_bytes - r.kv_cache_bytes, r) for r in same if r.kv_cache_bytes is not None]
    if shown := [(spent_bytes, record) for spent_bytes, record in shown if spent_bytes > 0]:
        footprint = _measured(footprint, *max(shown, key=lambda pair: pair[0]))
    for record in same:
        if record.lacked_cache and record.kv_cache_bytes is None:
            # No figure, but it took more than what one request would have left of this budget.
            stage, cache_bytes = footprint.tightest(max(0, footprint.blocks_for(1) - 1))
            more_bytes = record.budget_bytes - cache_bytes - stage.fixed_bytes
            footprint = footprint.shifted(0, max(0, more_bytes))
    return footprint


def _measured(estimate: Footprint, spent_bytes: int, record: StartRecord) -> Footprint:
    """The next start may be cold though this one was warm, so room is kept for the compile."""
    stage = estimate.stages[0]  # a pipeline's log may show no other, and the others may take more
    logged_bytes = record.weights_bytes if len(estimate.stages) == 1 else None
    weights_bytes = min(logged_bytes or stage.weights_bytes, spent_bytes)
    compile_bytes = 0 if record.compiled else max(s.estimate.compile_bytes for s in estimate.stages)
    allowance_bytes = MEASURED_MARGIN_BYTES + compile_bytes
    margin_bytes = min(allowance_bytes, estimate.margin_bytes - MEASURED_MARGIN_BYTES)
    overhead_bytes = spent_bytes - weights_bytes + allowance_bytes - margin_bytes
    moves = weights_bytes - stage.weights_bytes, overhead_bytes - stage.overhead_bytes
    return replace(estimate.shifted(*moves), margin_bytes=margin_bytes, basis="measured")


def _with_request_size(footprint: Footprint, records: Sequence[StartRecord]) -> Footprint:
    """Use the logged cost of a request, where the layout is unknown or turned out to be wrong."""
    if footprint.deployment.settings.fits_context:
        return footprint  # each start chose its own context
    if len(footprint.stages) > 1 and footprint.layout:
        return footprint  # the logged cache is one stage's, and the concurrency may be another's
    request_bytes = next(filter(None, map(_request_bytes, reversed(records))), None)
    if request_bytes is None:
        return footprint
    layout = footprint.layout
    if layout is None or not layout.request_blocks:
        layout = CacheLayout((MIB,) * len(footprint.stages), 0)
    block_bytes = max(layout.block_bytes)
    expected_bytes = layout.request_blocks * block_bytes
    if math.isclose(request_bytes, expected_bytes, rel_tol=_AGREES_WITHIN, abs_tol=_LOGGED_BYTES):
        return footprint
    layout = replace(layout, request_blocks=math.ceil(request_bytes / block_bytes))
    is_costlier = request_bytes > expected_bytes
    return replace(footprint, layout=layout, unknown=None, is_cache_costlier=is_costlier)


def _request_bytes(record: StartRecord) -> float | None:
    if record.max_concurrency and record.kv_cache_bytes and record.kv_cache_bytes > 0:
        return record.kv_cache_bytes / record.max_concurrency
    return record.request_bytes
