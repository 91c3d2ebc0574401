"""As much of torch as this suite uses, on a simulated card. A rehearsal imports it as `torch`."""

import functools
import os
import time
from types import SimpleNamespace

from gpuledger.sim import SimulatedNode
from gpuledger.units import CONTEXT_BYTES

LAG_SECONDS = 0.3

__version__ = "rehearsal"
version = SimpleNamespace(cuda=None)
uint8 = "uint8"

_books = SimpleNamespace(allocated=0, reserved=0, peak_allocated=0, peak_reserved=0, fraction=1)


class OutOfMemoryError(RuntimeError):
    pass


@functools.cache
def _context():
    node = SimulatedNode.from_environ()
    context = node.open(os.environ["CUDA_VISIBLE_DEVICES"], lag_seconds=LAG_SECONDS)
    context.allocate(CONTEXT_BYTES)
    return context


class empty:
    """A tensor. As in torch, its memory stays with the allocator until `empty_cache`."""

    _size = 0

    def __init__(self, size, dtype, device):
        if _books.reserved + size > _books.fraction * _properties(0).total_memory:
            raise OutOfMemoryError("CUDA out of memory")
        _context().allocate(size)
        self._size = size
        _books.allocated += size
        _books.reserved += size
        _books.peak_allocated = max(_books.peak_allocated, _books.allocated)
        _books.peak_reserved = max(_books.peak_reserved, _books.reserved)

    def numel(self):
        return self._size

    def add_(self, other):
        time.sleep(0.0001)

    def __del__(self):
        _books.allocated -= self._size


def ones(size, dtype):
    """A tensor in host memory."""
    return SimpleNamespace(to=functools.partial(empty, size, dtype))


def _properties(ordinal):
    context = _context()
    return SimpleNamespace(uuid=context.uuid[4:], total_memory=context.mem_get_info()[1])


def _empty_cache():
    _context().free(_books.reserved - _books.allocated)
    _books.reserved = _books.allocated


def _reset_peaks(ordinal):
    _books.peak_allocated, _books.peak_reserved = _books.allocated, _books.reserved


cuda = SimpleNamespace(
    OutOfMemoryError=OutOfMemoryError,
    init=_context,
    synchronize=_context,
    is_available=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_properties=_properties,
    mem_get_info=lambda ordinal: _context().mem_get_info(),
    empty_cache=_empty_cache,
    set_per_process_memory_fraction=lambda fraction, _: setattr(_books, "fraction", fraction),
    reset_peak_memory_stats=_reset_peaks,
    memory_allocated=lambda ordinal: _books.allocated,
    memory_reserved=lambda ordinal: _books.reserved,
    max_memory_allocated=lambda ordinal: _books.peak_allocated,
    max_memory_reserved=lambda ordinal: _books.peak_reserved,
)
