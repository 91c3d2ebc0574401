"""The card that the demo runs on, simulated or real, and the two engines' commands for it."""

import importlib.util
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpuledger.gpus.model import Gpu
from gpuledger.sim import REPORT_CAPACITY_BYTES, SimulatedNode
from gpuledger.sim.models import MODELS, REPORT_FRACTIONS
from gpuledger.sim.node import engine_environ, install_engine
from gpuledger.units import HEADROOM_BYTES, MIB, format_size

# A CUDA context does not shrink with the models. Below this scale, it would kill both engines.
_SMALLEST_SCALE = 0.25


class DemoError(Exception):
    """The demo cannot continue. The message is one line for the user."""


@dataclass(frozen=True)
class DemoStage:
    folder: Path
    gpu: Gpu
    simulated: bool
    environ: dict[str, str]
    used_bytes: Callable[[], int]
    scale: float = 1  # relative to the models and budgets in vLLM issue 55827

    @property
    def tolerance_bytes(self) -> int:
        """How far two caches may differ and still count as the same."""
        return 0 if self.simulated else 64 * MIB

    def fraction(self, name: str) -> float:
        ratio = REPORT_CAPACITY_BYTES / self.gpu.capacity_bytes
        return round(REPORT_FRACTIONS[name] * self.scale * ratio, 4)

    def command(self, name: str, port: int = 0) -> list[str]:
        command = ["vllm", "serve", name, "--gpu-memory-utilization", str(self.fraction(name))]
        if self.scale != 1:
            weights, activations = (f"{size * self.scale:.0f}B" for size in MODELS[name])
            command += ["--sim-weights", weights, "--sim-activations", activations]
        return [*command, "--port", str(port)]  # 0 is any free port


def simulated_stage(folder: Path) -> DemoStage:
    node = SimulatedNode.create(folder, [REPORT_CAPACITY_BYTES])
    (gpu,) = node.gpus()
    return DemoStage(folder, gpu, True, node.environ(_environ()), lambda: node.used_bytes(gpu.uuid))


def real_stage(folder: Path, index: int) -> DemoStage:
    """Use the GPU with this NVML index, and scale the models to its free memory."""
    gpu, used_bytes = _real_gpu(index)
    if importlib.util.find_spec("torch") is None:
        raise DemoError("--gpu needs torch: install it, or leave --gpu out for a simulated card")
    free_bytes = gpu.capacity_bytes - used_bytes()
    budgets_bytes = sum(REPORT_FRACTIONS.values()) * REPORT_CAPACITY_BYTES
    headroom_bytes = len(MODELS) * HEADROOM_BYTES
    scale = min(1, math.floor(100 * (free_bytes - headroom_bytes) / budgets_bytes) / 100)
    if scale < _SMALLEST_SCALE:
        needed = format_size(_SMALLEST_SCALE * budgets_bytes + headroom_bytes)
        raise DemoError(
            f"{gpu.label} has {format_size(free_bytes)} free and the demo needs {needed}:"
            " choose another, or leave --gpu out for a simulated card"
        )
    install_engine(folder, "gpuledger.sim.torch_engine")
    environ = engine_environ(folder, _environ()) | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
    return DemoStage(folder, gpu, False, environ, used_bytes, scale)


def _real_gpu(index: int) -> tuple[Gpu, Callable[[], int]]:
    """Return the GPU, and a function that reads its used bytes and may raise CardError."""
    from gpuledger.gpus.nvidia.nvml import NvmlBackend

    backend = NvmlBackend()
    found = backend.discover(frozenset(), lambda _index: None)
    if gpu := next((gpu for gpu in found.gpus if gpu.index == index), None):
        return gpu, partial(backend.used_bytes, gpu.uuid)
    count = len(found.cards)
    if index >= count and not found.missing:
        raise DemoError(f"there is no GPU {index}: this machine has {count}, numbered from 0")
    why = found.missing or found.cards[index].why or "it has no MIG instance"
    raise DemoError(f"cannot read GPU {index} ({why}): leave --gpu out for a simulated card")


def _environ() -> dict[str, str]:
    """Copy the environment, without the variables for the user's daemon, GPUs and systemd."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GPULEDGER_")
        and name not in ("CUDA_VISIBLE_DEVICES", "NOTIFY_SOCKET")
    }
