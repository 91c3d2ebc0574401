"""For programs on PyTorch: hold its allocator to a lease's claim, and measure a block's own peak.

Both use the allocator's own counters, which no other process can move.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from gpuledger.client.holding import log
from gpuledger.client.lease import Lease
from gpuledger.correction.torch_devices import leased_gpu

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "the torch helper needs PyTorch: pip install 'gpuledger[torch]'", name="torch"
    ) from None

__all__ = ["Peak", "hold_to_claim", "peak_memory"]


@dataclass
class Peak:
    """How far a block rose above where it began. None until it ends, and without CUDA."""

    allocated_bytes: int | None = None  # in tensors
    reserved_bytes: int | None = None  # taken from the driver, with what the allocator caches


def hold_to_claim(lease: Lease, device: int | None = None) -> dict[int, float]:
    """Make an allocation beyond `lease.bytes` raise OutOfMemoryError, here and not in a neighbour.

    It applies to each of the lease's GPUs that this process sees, or only to the CUDA ordinal
    `device`. Call it again when a turn changes the claim. Returns the fraction set on each ordinal.
    """
    if not lease.gpus or not torch.cuda.is_available():
        log.info("gpuledger: the allocator is not limited, as the lease's GPUs are not known here")
        return {}
    ordinals = range(torch.cuda.device_count()) if device is None else [device]
    leased = [ordinal for ordinal in ordinals if leased_gpu(ordinal, lease.gpus)]
    if not leased:
        seen = "no GPU that torch sees is" if device is None else f"cuda:{device} is not"
        raise ValueError(
            f"{seen} among the lease's ({', '.join(lease.gpus)}): check gpus and"
            " CUDA_VISIBLE_DEVICES"
        )
    fractions = {}
    for ordinal in leased:
        fraction = lease.fraction
        if lease.bytes is not None:
            fraction = lease.bytes / torch.cuda.get_device_properties(ordinal).total_memory
        if fraction is not None:
            fractions[ordinal] = min(fraction, 1.0)
            torch.cuda.set_per_process_memory_fraction(fractions[ordinal], ordinal)
    return fractions


@dataclass(eq=False)
class _Watch:
    ordinal: int
    allocated_bytes: int = 0
    reserved_bytes: int = 0


_watches: list[_Watch] = []


@contextlib.contextmanager
def peak_memory(device: int | None = None) -> Iterator[Peak]:
    """Measure the block on a CUDA ordinal, by default the current one. Blocks may nest.

    It resets torch's peak counters, so code in the block must not.
    """
    peak = Peak()
    if not torch.cuda.is_available():
        yield peak
        return
    torch.cuda.init()
    watch = _Watch(torch.cuda.current_device() if device is None else device)
    _record_peaks(watch.ordinal)
    torch.cuda.reset_peak_memory_stats(watch.ordinal)
    allocated_bytes = torch.cuda.memory_allocated(watch.ordinal)
    reserved_bytes = torch.cuda.memory_reserved(watch.ordinal)
    _watches.append(watch)
    try:
        yield peak
    finally:
        _record_peaks(watch.ordinal)
        _watches.remove(watch)
        peak.allocated_bytes = watch.allocated_bytes - allocated_bytes
        peak.reserved_bytes = watch.reserved_bytes - reserved_bytes


def _record_peaks(ordinal: int) -> None:
    """Torch has one pair of peaks for each device, which every open block must see."""
    allocated_bytes = torch.cuda.max_memory_allocated(ordinal)
    reserved_bytes = torch.cuda.max_memory_reserved(ordinal)
    for watch in _watches:
        if watch.ordinal == ordinal:
            watch.allocated_bytes = max(watch.allocated_bytes, allocated_bytes)
            watch.reserved_bytes = max(watch.reserved_bytes, reserved_bytes)
