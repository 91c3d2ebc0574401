"""Makes this process's threads cheap in address space, which `ulimit -v` counts."""

import contextlib
import threading

_STACK_BYTES = 2 << 20  # the default is the main thread's limit: 8 MiB or much more
_M_ARENA_MAX = -8


def reserve_little() -> None:
    """Call this before any thread starts. A program that is executed later is not affected."""
    threading.stack_size(_STACK_BYTES)
    # glibc reserves 64 MiB for each thread's own heap. Other C libraries lack the call.
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
