"""This process's descendants: adopting, finding, reaping and stopping them.

PIDs here are /proc's, which are not this process's own where a PID namespace has no /proc mount.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36

# A process that is stuck in the driver outlives SIGKILL. The daemon's draining covers it.
_UNKILLABLE_SECONDS = 10


class Relative(NamedTuple):
    pid: int
    parent: int
    started_ticks: int


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def rename(title: bytes) -> None:
    _prctl(_PR_SET_NAME, title)


def now_ticks() -> int:
    """The time, on the clock that stamps a process's start."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


def descendants(since_ticks: int = 0) -> list[Relative]:
    """The living ones, parents first, through the children that are no older than `since_ticks`.

    An older child came with the process, from a shell that ran `other & exec gpuledger ...`.
    """
    try:
        me = int(os.readlink("/proc/self"))
    except OSError:
        return []
    children: dict[int, list[Relative]] = {}
    for entry in os.listdir("/proc"):
        if entry.isdigit() and (process := _read(int(entry))):
            children.setdefault(process.parent, []).append(process)
    found = [child for child in children.pop(me, []) if child.started_ticks >= since_ticks]
    for process in found:
        found.extend(children.pop(process.pid, []))
    return found


def ancestors() -> Iterator[Relative]:
    """The nearest first."""
    with contextlib.suppress(OSError):
        process = _read(int(os.readlink("/proc/self")))
        while process and (process := _read(process.parent)):
            yield process


def name(process: Relative) -> bytes | None:
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/comm", "rb") as file:
        return file.read().rstrip(b"\n")
    return None


def reap() -> Iterator[tuple[int, int]]:
    """Collect the children that have ended: (PID, exit status, with 128+N for a signal)."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            yield ended[0], code if code >= 0 else 128 - code


def stop(find: Callable[[], list[Relative]], grace_seconds: float) -> int:
    """Send SIGTERM, then SIGKILL, until `find` finds nobody. Returns how many there were."""
    kill_at = time.monotonic() + grace_seconds
    told: set[tuple[int, int]] = set()
    # A process that forks and exits during one pass over /proc can slip through that pass.
    while (left := find() or find()) and time.monotonic() < kill_at + _UNKILLABLE_SECONDS:
        for process in left:
            identity = process.pid, process.started_ticks
            if time.monotonic() >= kill_at:
                _signal(process, signal.SIGKILL)
            elif identity not in told:
                _signal(process, signal.SIGTERM)
                _signal(process, signal.SIGCONT)
            told.add(identity)
        time.sleep(0.02)
    return len(told)


def _signal(process: Relative, number: int) -> None:
    with contextlib.suppress(OSError):
        # An open /proc/PID pins the process, so the signal cannot reach an heir to its number.
        handle = os.open(f"/proc/{process.pid}", os.O_RDONLY)
        try:
            now = _read(process.pid)
            if now and now.started_ticks == process.started_ticks:
                signal.pidfd_send_signal(handle, number)
        except (AttributeError, OSError) as error:
            # An old kernel, a seccomp filter, or a Python that was built without the call.
            same_numbers = os.readlink("/proc/self") == str(os.getpid())
            if same_numbers and not isinstance(error, ProcessLookupError):
                os.kill(process.pid, number)
        finally:
            os.close(handle)


def _read(pid: int) -> Relative | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(4096).rpartition(b")")[2].split()
        # A leader shows as a zombie while its other threads still run, and hold the GPU.
        dead = fields[0] in b"ZX" and int(fields[17]) <= 1
        return None if dead else Relative(pid, int(fields[1]), int(fields[19]))
    except (OSError, IndexError):
        return None


def _prctl(option: int, value: int | bytes) -> None:
    # A Python without ctypes still runs the command, and stops the descendants that it can see.
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        argument = value if isinstance(value, bytes) else ctypes.c_ulong(value)
        ctypes.CDLL(None).prctl(option, argument, *[ctypes.c_ulong(0)] * 3)
