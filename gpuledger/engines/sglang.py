"""SGLang. Its fraction is of the memory free before loading, and covers weights and cache."""

import re
from collections import Counter
from collections.abc import Sequence

from gpuledger.engines.interface import Demand, Progress
from gpuledger.engines.messages import sglang as messages
from gpuledger.engines.parsing.flags import Syntax, model_name
from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.engines.parsing.shares import spell
from gpuledger.engines.server import SizedByFraction
from gpuledger.gpus.model import Device, GpuMemory
from gpuledger.gpus.selection import at_ordinals
from gpuledger.text import uncoloured
from gpuledger.units import CONTEXT_BYTES, MARGIN_BYTES

_FRACTION = "--mem-fraction-static"

_RANK = re.compile(r"\b[DPT]P[0-9]+\b")


class Sglang(SizedByFraction):
    kind = "sglang"
    program = "sglang serve"
    measures_card = True
    known = logs_readiness = True
    flag = _FRACTION
    title = "SGLang"
    oldest_with_plugin = (1, 0, 1)
    allows_empty_config = True
    variable_prefixes = ("SGLANG_", "SGL_", "PYTORCH_")
    syntax = Syntax(
        single=(
            _FRACTION,
            "--model-path --model",
            "--served-model-name",
            "--config",
            "--tp-size --tensor-parallel-size",
            "--pp-size --pipeline-parallel-size",
            "--dp-size --data-parallel-size",
            "--base-gpu-id",
            "--gpu-id-step",
            "--nnodes",
            "--host",
            "--port",
            "--api-key",
            "--admin-api-key",
            "--ssl-certfile",
        ),
        switches=("--enable-dp-attention", "--use-ray"),
        abbreviates=True,
    )

    def __init__(self, args: Sequence[str], found: Invocation) -> None:
        super().__init__(args, found)
        host, tls = self.flags.text("--host"), "--ssl-certfile" in self.flags
        self._probe = self.flags.probe("/health", host, 30000, tls=tls)
        self._ready = False
        self._pool_bytes: Counter[str] = Counter()

    def name(self) -> str | None:
        served, model = map(self.flags.text, ("--served-model-name", "--model-path"))
        return model_name(served, model, *self.flags.operands[:1])

    def demand(self) -> Demand:
        if self._fraction is None:
            return Demand(source=f"no {_FRACTION}")
        source = f"{_FRACTION} {spell(self._fraction)} of what is free"
        return Demand(free_fraction=self._fraction, source=source)

    def pick(self, visible: Sequence[Device]) -> Sequence[Device] | None:
        if "--use-ray" in self.flags:
            return None
        tp, pp, dp, nodes, step = (
            self.flags.integer(name, most=4096) or 1
            for name in ("--tp-size", "--pp-size", "--dp-size", "--nnodes", "--gpu-id-step")
        )
        base = self.flags.integer("--base-gpu-id", 0) or 0
        if "--enable-dp-attention" in self.flags:
            dp = 1  # the data-parallel groups share the tensor-parallel ranks
        local_pp, local_tp = max(pp // nodes, 1), max(tp // max(nodes // pp, 1), 1)
        ordinals = (
            base + replica * tp * pp * step + stage * local_tp + rank * step
            for replica in range(dp)
            for stage in range(local_pp)
            for rank in range(local_tp)
        )
        fix = "lower its parallel sizes or --base-gpu-id"
        return at_ordinals(visible, ordinals, self._environ, fix)

    def ratio(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> tuple[int, int]:
        # Activations and graphs come on top of the fraction. SGLang measures the free memory after
        # creating its CUDA context, and every rank uses the smallest measurement.
        return budget_bytes - MARGIN_BYTES, min(room.free_bytes for room in rooms) - CONTEXT_BYTES

    def warnings(self, *, shared: bool, sized: bool) -> list[str]:
        found = super().warnings(shared=shared, sized=sized)
        if shared and not sized and self._fraction is None:
            greedy = "SGLang takes nearly all that is free"
            found.insert(0, f"no {_FRACTION} on a shared card: {greedy}: add --memory")
        return found

    def read(self, line: str) -> Progress:
        if size_bytes := (messages.POOL.find(line) or {}).get("kv_cache_bytes"):
            self._pool_bytes[" ".join(_RANK.findall(uncoloured(line)))] += int(size_bytes)
        self._ready = self._ready or messages.READY.is_in(line)
        return Progress(self._ready, min(self._pool_bytes.values(), default=None))
