"""The prctl(2) settings that gpuledger's processes use. Each is best effort."""

import contextlib
import os
import signal

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become a subreaper: a descendant whose parent exits becomes this process's child."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """Have the kernel send SIGKILL to this process when the thread that started it exits."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def set_name(name: str | bytes) -> None:
    """Set the name that `ps` and /proc/PID/stat show. The kernel keeps 15 bytes."""
    _prctl(_PR_SET_NAME, os.fsencode(name))


def _prctl(option: int, value: int | bytes) -> None:
    # The wrapper must still run its command on a Python that was built without ctypes.
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        argument = value if isinstance(value, bytes) else ctypes.c_ulong(value)
        ctypes.CDLL(None).prctl(option, argument, *[ctypes.c_ulong(0)] * 3)
