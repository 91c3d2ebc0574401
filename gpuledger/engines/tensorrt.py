"""TensorRT-LLM. Its fraction is of the memory that the weights leave, and limits only the cache."""

import math
from collections.abc import Sequence

from gpuledger.engines.interface import Demand
from gpuledger.engines.parsing.config_file import load
from gpuledger.engines.parsing.flags import Flags, Syntax, model_name
from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.engines.parsing.shares import spell
from gpuledger.engines.server import Server
from gpuledger.gpus.model import Device
from gpuledger.gpus.selection import at_ordinals

_FRACTION = "--free_gpu_memory_fraction"
_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")


class TensorRt(Server):
    kind = "tensorrt-llm"
    program = "trtllm-serve"
    measures_card = True
    variable_prefixes = ("TRTLLM_", "TLLM_")
    syntax = Syntax(
        single=(
            f"{_FRACTION} --kv_cache_free_gpu_memory_fraction",
            "--tensor_parallel_size --tp_size",
            "--pipeline_parallel_size --pp_size",
            "--context_parallel_size --cp_size",
            "--gpus_per_node",
            "--config --extra_llm_api_options",
            "--served_model_name",
            "--host",
            "--port",
        ),
        switches=("--grpc", "--trust_remote_code"),
    )

    def __init__(self, args: Sequence[str], found: Invocation) -> None:
        super().__init__(args, found)
        flags = self.flags
        path = flags.text("--config")
        config = load(found.path(path)) if path and found.reads_files else {}
        self._file = Flags([f"--{key}={value}" for key, value in config.items()], self.syntax)
        self._fraction = flags.fraction(_FRACTION)
        if "--grpc" not in flags:
            self._probe = flags.probe("/health", flags.text("--host"), 8000)

    def name(self) -> str | None:
        return model_name(self.flags.text("--served_model_name"), *self.flags.operands[:1])

    def demand(self) -> Demand:
        given = f"{_FRACTION} {spell(self._fraction)}" if self._fraction else _FRACTION
        return Demand(source=f"{given} bounds only the cache")

    def pick(self, visible: Sequence[Device]) -> Sequence[Device] | None:
        # Versions differ on whether the file or the flag wins, so the larger is claimed.
        count = math.prod(
            max(flags.integer(f"--{size}") or 1 for flags in (self.flags, self._file))
            for size in _SIZES
        )
        count = min(count, self.flags.integer("--gpus_per_node") or count)
        return at_ordinals(visible, range(count), self._environ, "lower its parallel sizes")

    def warnings(self, *, shared: bool, sized: bool) -> list[str]:
        if not shared or self._fraction or "--kv_cache_config" in self._file:
            return []
        return [
            f"no {_FRACTION} on a shared card: TensorRT-LLM's cache takes 0.9 of what its weights"
            " leave free, whatever the claim: set it, or kv_cache_config.max_tokens"
        ]

    def configuration(self) -> object:
        return self.flags.configuration(), self._file.configuration(), self._variables
