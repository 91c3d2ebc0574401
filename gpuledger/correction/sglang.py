"""The SGLang plugin: hides the neighbours' changes since the grant from the two sizing reads.

    cache = free after loading - free before loading * (1 - fraction)

The fraction is of the free memory, and the claim was computed from the free memory at the grant.
So both reads are corrected back to the grant. Each rank corrects its own read, before SGLang takes
the minimum over all ranks.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from gpuledger.correction.hooking import Call, attach, wrapping
from gpuledger.correction.meter import CannotCorrect, Meter
from gpuledger.units import GIB, MARGIN_BYTES

_BASELINE = "sglang.srt.distributed.bootstrap.measure_pre_model_load_memory"
_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator"
_SIZING = f"{_CONFIGURATOR}.KVCacheConfigurator._profile_available_bytes"
_PAGED_EXPERTS = "sglang.srt.layers.moe.paged_experts.sizing"  # imported only when in use

_is_registered = False


def register() -> None:
    """Install the hooks. Every SGLang process calls this, so it opens no GPU and no socket."""
    global _is_registered
    meter = Meter.from_environ()
    if meter and not _is_registered:
        _is_registered = True
        with meter.guard():
            hooks, rank = importlib.import_module("sglang.srt.plugins.hook_registry"), _SglangRank()
            hooks.HookRegistry.register(_BASELINE, rank.baseline, hooks.HookType.AROUND)
            hooks.HookRegistry.register(_SIZING, rank.size, hooks.HookType.AROUND)


class _SglangRank:
    """The hooks for the scheduler in this process, if there is one."""

    def __init__(self) -> None:
        self._meter: Meter | None = None

    def baseline(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        # A draft model comes later, and takes its sizes from the target's.
        if kwargs.get("is_draft_worker") or not (meter := Meter.from_environ()):
            return original(*args, **kwargs)
        self._meter = meter
        meter.join()
        with meter.guard():
            variables = importlib.import_module("sglang.srt.environ").envs
            if variables.SGLANG_ENABLE_POST_CAPTURE_KV_SIZING.get():
                raise CannotCorrect("SGLang is set to size its cache again after graph capture")
            attach(meter, _cuda().current_device())
        meter.count_from_grant()
        return _corrected(meter, None, lambda: original(*args, **kwargs))

    def size(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        meter, self._meter = self._meter, None
        if meter is None:
            return original(*args, **kwargs)
        room_bytes = None
        with meter.guard():
            if _PAGED_EXPERTS in sys.modules:
                raise CannotCorrect("SGLang's paged experts measure in a way that is not known")
            fraction = sys.modules[_CONFIGURATOR].get_schedule().mem_fraction_static
            (baseline_gib,) = (*args[1:], *kwargs.values())
            room_bytes = int(baseline_gib * GIB * (1 - fraction)) - MARGIN_BYTES
        result = _corrected(meter, room_bytes, lambda: original(*args, **kwargs))
        meter.finish()
        return result


def _corrected(meter: Meter, room_bytes: int | None, step: Callable[[], Any]) -> Any:
    """Run a measuring step with its reads of the free memory corrected. It must not allocate."""
    samples = []

    def read(original: Call, *args: Any, **kwargs: Any) -> tuple[int, int]:
        samples.append(meter.measure(lambda: original(*args, **kwargs)[0], room_bytes))
        return sum(samples[-1]), original(*args, **kwargs)[1]

    with wrapping(meter, _cuda(), "mem_get_info", read):
        result = step()
    if not samples:
        meter.give_up("this SGLang measures in a way that is not known")
    return result


def _cuda() -> Any:
    return sys.modules["torch"].cuda
