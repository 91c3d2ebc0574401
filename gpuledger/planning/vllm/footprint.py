"""What an engine takes on each GPU, and the cache that a budget leaves it."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gpuledger.errors import CommandError
from gpuledger.planning.model.config import UnknownLayout
from gpuledger.planning.vllm.cache import CacheLayout, lay_out
from gpuledger.planning.vllm.deployment import Deployment
from gpuledger.planning.vllm.overhead import Overhead, estimate_overhead, margin_bytes
from gpuledger.planning.vllm.weights import stage_weights


class StageUse(NamedTuple):
    """What one GPU of a pipeline stage takes before any cache. Most engines have one stage."""

    weights_bytes: int
    overhead_bytes: int
    estimate: Overhead  # the parts of the overhead, before any start was seen

    @property
    def fixed_bytes(self) -> int:
        return self.weights_bytes + self.overhead_bytes


@dataclass(frozen=True)
class Footprint:
    deployment: Deployment
    stages: tuple[StageUse, ...]
    margin_bytes: int
    layout: CacheLayout | None
    unknown: str | None = None  # why there is no layout
    basis: Literal["estimated", "measured"] = "estimated"
    # What past starts showed beyond the estimate, which other settings are not expected to cure.
    excess_bytes: int = 0
    is_cache_costlier: bool = False

    @property
    def outside_bytes(self) -> int:
        return max(stage.estimate.outside_bytes for stage in self.stages)

    @property
    def fixed_blocks(self) -> int | None:
        """The pool that the command's own flags fix, whatever its budget."""
        settings = self.deployment.settings
        if settings.cache_blocks is None and settings.cache_bytes and self.layout:
            return settings.cache_bytes // max(*self.layout.block_bytes, 1)
        return settings.cache_blocks

    def shifted(self, weights_bytes: int, overhead_bytes: int) -> "Footprint":
        """Return it with this much more on every stage."""
        stages = tuple(
            StageUse(s.weights_bytes + weights_bytes, s.overhead_bytes + overhead_bytes, s.estimate)
            for s in self.stages
        )
        excess_bytes = self.excess_bytes + weights_bytes + overhead_bytes
        return replace(self, stages=stages, excess_bytes=excess_bytes)

    def blocks_for(self, requests: int) -> int:
        return self.layout.blocks_for(requests) if self.layout else 0

    def tightest(self, blocks: int) -> tuple[StageUse, int]:
        """Return the stage that takes most with a pool of this size, and its bytes of cache."""
        each = self.layout.block_bytes if self.layout else [0] * len(self.stages)
        uses = [(stage, blocks * size) for stage, size in zip(self.stages, each, strict=True)]
        return max(uses, key=lambda use: use[0].fixed_bytes + use[1])

    def needed_bytes(self, requests: int) -> int:
        """Return the least budget, with the margin. With no layout it leaves out the cache."""
        stage, cache_bytes = self.tightest(max(self.blocks_for(requests), self.fixed_blocks or 0))
        return stage.fixed_bytes + cache_bytes + self.margin_bytes

    def blocks_in(self, budget_bytes: int) -> int:
        """Return the pool that a budget gives. Every stage gets that of the poorest."""
        if self.fixed_blocks is not None:
            return self.fixed_blocks
        each = zip(self.stages, self.layout.block_bytes if self.layout else (), strict=False)
        pools = [(budget_bytes - stage.fixed_bytes) // size for stage, size in each if size]
        return max(0, min(pools, default=0))

    def concurrency(self, blocks: int) -> float | None:
        """Return vLLM's "maximum concurrency". None if there is no cache, or an unknown one."""
        if not self.layout or not self.layout.request_blocks:
            return None
        return blocks / self.layout.request_blocks

    def requests_in(self, budget_bytes: int) -> int:
        """Return how many requests of the full context a budget holds, with the margin."""
        blocks = self.blocks_in(budget_bytes - self.margin_bytes)
        return int(self.concurrency(blocks - 1) or 0) if blocks >= self.blocks_for(1) > 0 else 0


def estimate_footprint(deployment: Deployment) -> Footprint:
    """Raises CommandError if the model and its settings cannot go together."""
    if not deployment.splits_over(gpus := deployment.settings.tensor_parallel):
        raise CommandError(f"--tensor-parallel-size {gpus} does not divide the model's heads")
    weights = stage_weights(deployment)
    overheads = [estimate_overhead(deployment, stage) for stage in range(len(weights))]
    stages = tuple(StageUse(w, o.total_bytes, o) for w, o in zip(weights, overheads, strict=True))
    allowance_bytes = margin_bytes(deployment, max(weights))
    try:
        return Footprint(deployment, stages, allowance_bytes, lay_out(deployment))
    except UnknownLayout as error:
        return Footprint(deployment, stages, allowance_bytes, None, str(error))
