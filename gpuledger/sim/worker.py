"""One GPU's part of the model engine: the steps by which vLLM 0.30 sizes its KV cache."""

import time
from collections.abc import Callable
from typing import Protocol

from gpuledger.correction.meter import Meter
from gpuledger.sim.log import gib, log
from gpuledger.sim.options import EngineOptions

_SHARDS = 4
_PROFILE_SECONDS = 0.1
TOKEN_BYTES = 112 * 1024


class WorkerDevice(Protocol):
    """A process's memory on one GPU, simulated or real."""

    @property
    def uuid(self) -> str: ...
    def allocate(self, size_bytes: int) -> None: ...
    def free(self, size_bytes: int) -> None: ...
    def mem_get_info(self) -> tuple[int, int]: ...


# Makes a CUDA context on the rank-th visible GPU. It is called in the worker's process.
OpenDevice = Callable[[int, EngineOptions], WorkerDevice]


class Worker:
    """The front end calls these methods in the order in which they are defined."""

    def __init__(self, rank: int, options: EngineOptions, open_device: OpenDevice) -> None:
        self.title = "EngineCore" if options.tensor_parallel_size == 1 else f"Worker_TP{rank}"
        self._rank = rank
        self._options = options
        self._open_device = open_device
        self._requests_bytes = 0

    def snapshot(self) -> None:
        """Record the card's free memory. Any later change by a neighbour distorts the cache."""
        name, fraction = self._options.name, self._options.gpu_memory_utilization
        self._log(f"Initializing a V1 LLM engine (v0.30.0) with config: model={name!r}")
        self._meter = Meter.from_environ()  # under --exact, where vLLM would load the plugin
        if self._meter:
            self._meter.join()
        self._device = self._open_device(self._rank, self._options)
        self._initial_free_bytes, total_bytes = self._device.mem_get_info()
        if self._meter:
            self._meter.attach(lambda _: self._device.uuid)
            self._initial_free_bytes = self._meter.take_baseline(self._free_bytes)
        self._requested_bytes = int(total_bytes * fraction)
        self._free_of_total = f"({gib(self._initial_free_bytes)}/{gib(total_bytes)} GiB)"
        self._share = f"({fraction}, {gib(self._requested_bytes)} GiB)"
        if self._initial_free_bytes < self._requested_bytes:
            raise ValueError(
                f"Free memory on device cuda:{self._rank} {self._free_of_total} on startup is less"
                f" than desired GPU memory utilization {self._share}. Decrease GPU memory"
                " utilization or reduce GPU memory used by other processes."
            )

    def load(self) -> None:
        self._log(f"Starting to load model {self._options.name}...")
        began = time.monotonic()
        weights_bytes = self._options.model.weights_bytes
        for shard in range(_SHARDS):
            time.sleep(self._options.sim_load_seconds / _SHARDS)
            self._device.allocate((weights_bytes + shard) // _SHARDS)
        self._loaded = time.monotonic()
        self._log(
            f"Model loading took {gib(weights_bytes)} GiB memory"
            f" and {self._loaded - began:.6f} seconds"
        )

    def profile(self) -> int:
        """Return the bytes left for the cache. Like vLLM, count the card's whole change as ours."""
        activations_bytes = self._options.model.activations_bytes
        self._device.allocate(activations_bytes)
        time.sleep(_PROFILE_SECONDS)
        self._device.free(activations_bytes)
        free_bytes, moved_bytes = self._free_bytes(), 0
        if self._meter:
            room_bytes = self._initial_free_bytes - self._requested_bytes
            free_bytes, moved_bytes = self._meter.measure(self._free_bytes, room_bytes)
        self._consumed_bytes = self._initial_free_bytes - moved_bytes - free_bytes
        if self._consumed_bytes < 0:
            raise AssertionError(
                f"Error in memory profiling. Initial free memory {gib(self._initial_free_bytes)}"
                f" GiB, current free memory {gib(free_bytes)} GiB. This happens when other"
                " processes sharing the same container release GPU memory while vLLM is profiling"
                " during initialization."
            )
        cache_bytes = self._requested_bytes - self._consumed_bytes - activations_bytes
        self._log(f"Available KV cache memory: {gib(cache_bytes)} GiB")
        return cache_bytes

    def allocate_cache(self, cache_bytes: int) -> None:
        """Allocate the cache and warm up. After warm-up, torch keeps the activations' memory."""
        if cache_bytes <= 0:
            raise ValueError(
                "No available memory for the cache blocks. Try increasing"
                " `gpu_memory_utilization` when initializing the engine."
            )
        weights_bytes, activations_bytes = self._options.model
        self._log(f"GPU KV cache size: {cache_bytes // TOKEN_BYTES:,} tokens")
        self._device.allocate(cache_bytes)
        self._device.allocate(activations_bytes)
        self._awake_bytes = weights_bytes + cache_bytes + activations_bytes
        self._log(
            f"Free memory on device {self._free_of_total} on startup. Desired GPU memory"
            f" utilization is {self._share}. Actual usage is {gib(self._consumed_bytes)} GiB for"
            f" consumed memory (weights + non-torch), {gib(activations_bytes)} GiB for peak"
            " activation, and 0.0 GiB for CUDAGraph memory."
        )
        if self._meter:
            self._meter.finish()

    def announce(self) -> None:
        """Log that allocation is over. This is a separate step, so every rank has finished."""
        seconds = time.monotonic() - self._loaded
        self._log(f"init engine (profile, create kv cache, warmup model) took {seconds:.2f} s")

    def serve(self, requests: int) -> None:
        """Make room for this many running requests. Like torch, keep what was once allocated."""
        more_bytes = requests * self._options.sim_request_memory - self._requests_bytes
        if more_bytes > 0:
            self._device.allocate(more_bytes)
            self._requests_bytes += more_bytes

    def sleep(self) -> None:
        self._device.free(self._awake_bytes + self._requests_bytes)
        self._requests_bytes = 0
        free_bytes, total_bytes = self._device.mem_get_info()
        self._log(
            f"Sleep mode freed {gib(self._awake_bytes)} GiB memory,"
            f" {gib(total_bytes - free_bytes)} GiB memory is still in use."
        )

    def wake_up(self) -> None:
        self._device.allocate(self._awake_bytes)

    def _free_bytes(self) -> int:
        return self._device.mem_get_info()[0]

    def _log(self, message: str) -> None:
        if self._rank == 0:
            log(self.title, message)
