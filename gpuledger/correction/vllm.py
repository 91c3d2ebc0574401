"""The vLLM plugin: takes the neighbours out of each measurement that sizes a worker's cache.

The plugin shifts the baseline that a measurement is compared with, and leaves the measurement
itself alone. So vLLM's own assertion and log lines come out right, and it still sees the true free
memory.
"""

import contextlib
import importlib
import sys
from typing import Any

from gpuledger.correction.hooking import Call, attach, wrap, wrapping
from gpuledger.correction.meter import CannotCorrect, Meter
from gpuledger.units import MIB

_RUNNERS = "vllm.v1.worker."
_NOTICEABLE_BYTES = 64 * MIB

_is_registered = False


def register() -> None:
    """Install the hooks. Every vLLM process calls this, so it opens no GPU and no socket."""
    global _is_registered
    meter = Meter.from_environ()
    if meter and not _is_registered:
        _is_registered = True
        with meter.guard():
            base = importlib.import_module("vllm.v1.worker.worker_base")
            wrap(base.WorkerWrapperBase, "init_device", _init_device)


def _init_device(original: Call, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    rank = None
    if meter := Meter.from_environ():
        meter.join()
        with meter.guard():
            rank = _VllmRank(meter, wrapper.worker)
    if rank is None:
        return original(wrapper, *args, **kwargs)
    return rank.init_device(original, wrapper, *args, **kwargs)


class _VllmRank:
    """One worker's start. Hooks go on the instance, so they cover a custom worker class too."""

    def __init__(self, meter: Meter, worker: Any) -> None:
        self._meter, self._worker = meter, worker
        self._torch = importlib.import_module("torch")
        self._snapshots = importlib.import_module("vllm.utils.mem_utils").MemorySnapshot
        if hasattr(self._snapshots, "process_memory"):
            raise CannotCorrect("this vLLM measures its own process, and needs no help")
        self._baseline: Any = None
        self._shift_bytes = 0  # how far the baseline is shifted now
        self._estimate_bytes = 0  # what had moved at the graph estimate's last read
        self._measured: set[str] = set()
        wrap(worker, "determine_available_memory", self._profile)
        wrap(worker, "compile_or_warm_up_model", self._warm_up)
        if hasattr(worker, "extend_kv_cache"):
            wrap(worker, "extend_kv_cache", self._extend)

    # The worker's steps, in order.

    def init_device(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        with wrapping(self._meter, self._snapshots, "measure", self._take_baseline):
            result = original(*args, **kwargs)
        with self._meter.guard():
            self._expect(self._worker.init_snapshot is self._baseline, "its first snapshot")
        return result

    def _profile(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        meter, runner = self._meter, getattr(self._worker, "model_runner", None)
        if meter.is_finished or not meter.is_correcting:
            return original(*args, **kwargs)
        with contextlib.ExitStack() as hooks:
            hooks.callback(self._shift, 0)
            hooks.enter_context(wrapping(meter, self._snapshots, "measure", self._measure))
            if hasattr(runner, estimate := "profile_cudagraph_memory"):
                hooks.enter_context(wrapping(meter, runner, estimate, self._estimate))
            result = original(*args, **kwargs)
        with meter.guard():
            is_fixed = self._worker.cache_config.kv_cache_memory_bytes
            self._expect(is_fixed or "profile" in self._measured, "its profile")
        return result

    def _estimate(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        accelerator = getattr(self._torch, "accelerator", None)
        with wrapping(self._meter, accelerator, "get_memory_info", self._read_for_estimate):
            estimate_bytes = original(*args, **kwargs)
        with self._meter.guard():
            self._expect(not estimate_bytes or "graphs" in self._measured, "its CUDA graphs")
        return estimate_bytes

    def _warm_up(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self._meter.is_finished or not self._is_extensible():
            result = original(*args, **kwargs)
            self._meter.finish()
            return result
        sizing = sys.modules.get("vllm.v1.worker.extensible_kv_cache")
        with wrapping(self._meter, sizing, "measure_kv_cache_bytes", self._size_after_warm_up):
            result = original(*args, **kwargs)
        with self._meter.guard():
            self._expect("warm-up" in self._measured, "its extensible cache")
        return result

    def _extend(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._meter.finish()
        return result

    # The measurements within them.

    def _take_baseline(self, original: Call, snapshot: Any) -> None:
        with self._meter.guard():
            attach(self._meter, self._worker.device.index)
        self._baseline = snapshot
        self._meter.take_baseline(lambda: _free_bytes(original, snapshot))

    def _measure(self, original: Call, snapshot: Any) -> None:
        room_bytes = None
        with self._meter.guard():
            if not self._is_extensible():  # the extensible cache checks the free memory itself
                free_bytes = self._baseline.free_memory + self._shift_bytes
                room_bytes = int(free_bytes - self._worker.requested_memory)
        sample = self._meter.measure(lambda: _free_bytes(original, snapshot), room_bytes)
        self._measured.add("profile")
        self._shift(sample.moved_bytes)

    def _read_for_estimate(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        """Correct the model runner's reads of the free memory. Other callers get the truth."""
        info = original(*args, **kwargs)
        # The caller is two frames up, past this method and the function that `wrap` made.
        if not sys._getframe(2).f_globals.get("__name__", "").startswith(_RUNNERS):
            return info
        sample = self._meter.measure(lambda: original(*args, **kwargs)[0])
        self._measured.add("graphs")
        if self._meter.is_correcting:  # otherwise keep the last figure, which cancels out
            self._estimate_bytes = sample.moved_bytes
        return (sample.free_bytes + self._estimate_bytes, *info[1:])

    def _size_after_warm_up(self, original: Call, *args: Any, **figures: Any) -> Any:
        meter = self._meter
        with meter.guard():
            device = self._worker.device
            free_bytes, moved_bytes = meter.measure(
                lambda: self._torch.accelerator.get_memory_info(device)[0]
            )
            if meter.is_correcting:

                def size(free_bytes: int, initial_bytes: int) -> Any:
                    read = {"free_memory": free_bytes, "init_free_memory": initial_bytes}
                    return original(*args, **figures | read)

                initial_bytes = self._baseline.free_memory
                size_bytes = size(free_bytes, initial_bytes - moved_bytes)
                # vLLM asks a second time, with all that was free as the budget, only to advise.
                if figures["requested_memory"] == int(self._worker.requested_memory):
                    alone_bytes = size(free_bytes + moved_bytes, initial_bytes)
                    if alone_bytes - size_bytes > _NOTICEABLE_BYTES:
                        meter.give_up_for_room(moved_bytes)
                self._measured.add("warm-up")
                return size_bytes
        return original(*args, **figures)

    def _shift(self, moved_bytes: int) -> None:
        """Set the baseline to what it would have been with the neighbours' present memory."""
        with self._meter.guard():
            baseline, change_bytes = self._baseline, moved_bytes - self._shift_bytes
            # One assignment, so that a missing attribute leaves all three unchanged.
            baseline.free_memory, baseline.cuda_memory, baseline.non_torch_memory = (
                baseline.free_memory - change_bytes,
                baseline.cuda_memory + change_bytes,
                baseline.non_torch_memory + change_bytes,
            )
            self._shift_bytes = moved_bytes

    def _is_extensible(self) -> bool:
        """Whether the extensible cache is on. vLLM may turn it off during the start."""
        config = getattr(self._worker, "cache_config", None)
        return bool(getattr(config, "enable_extensible_kv_cache", False))

    def _expect(self, was_seen: object, what: str) -> None:
        """Give up unless the hooks saw this measurement."""
        if not was_seen:
            raise CannotCorrect(f"this vLLM measures {what} in a way that is not known")


def _free_bytes(measure: Call, snapshot: Any) -> int:
    measure(snapshot)
    return getattr(snapshot, "free_memory", 0)
