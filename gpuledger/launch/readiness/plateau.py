"""Guesses that a command is ready once its GPU memory stops changing. This is the last resort.

Memory is also flat while a command imports, downloads or compiles. So the time for which it must
be still depends on what else is known, and signs of work put the guess off.
"""

import contextlib
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from gpuledger.engines import Engine
from gpuledger.engines.running import recognise
from gpuledger.linux import proc, sockets
from gpuledger.units import CONTEXT_BYTES, MIB, STILL_BYTES

_DOWNLOADING_BYTES = 8 * MIB
_LOGGING_BYTES_PER_SECOND = 4 * MIB  # a command that has loaded may write this much, and be ready
_LOADED_BYTES = CONTEXT_BYTES * 3 // 2
# A command that holds no more than a CUDA context is probably still importing or downloading.
_UNLOADED_FACTOR = 6
_LONGEST_FACTOR = 60


class Stage(Enum):
    """What is known of the command, apart from its memory."""

    UNKNOWN = auto()
    LISTENING = auto()
    LOADING = auto()  # a known engine that will listen, or answer 200, when it is ready
    UNREACHABLE = auto()  # a known engine that has only its log, which may have been silenced


class Work(NamedTuple):
    """What the command's processes have done so far."""

    written_bytes: int
    cpu_seconds: float = 0


class Plateau:
    def __init__(self, seconds: float, now: float) -> None:
        self._seconds = seconds
        self._moved_at = self._busy_at = now
        self._used_bytes, self._work = 0, Work(0)
        self._stage: Stage | None = None

    def reached(self, now: float, used_bytes: int | None, work: Work, stage: Stage) -> bool:
        """Record a sample, and return whether the command has been still for long enough."""
        level_bytes = self._used_bytes if used_bytes is None else used_bytes
        has_advanced = self._stage is Stage.LOADING or (
            stage is Stage.LISTENING and self._stage is not stage
        )
        self._stage = stage
        if has_advanced or abs(level_bytes - self._used_bytes) > STILL_BYTES:
            self._moved_at, self._used_bytes = now, level_bytes
        is_loaded = stage is Stage.LISTENING or (used_bytes or 0) > _LOADED_BYTES
        most_bytes = max(_DOWNLOADING_BYTES, is_loaded * _LOGGING_BYTES_PER_SECOND * self._seconds)
        is_writing = abs(work.written_bytes - self._work.written_bytes) > most_bytes
        is_computing = abs(work.cpu_seconds - self._work.cpu_seconds) > self._seconds / 4
        if self._moved_at == now or is_writing or is_computing:
            self._busy_at, self._work = now, work
        if now - self._moved_at >= self._seconds * _LONGEST_FACTOR:
            return stage is not Stage.LOADING
        needed_seconds = self._seconds * (1 if is_loaded else _UNLOADED_FACTOR)
        return stage in (Stage.UNKNOWN, Stage.LISTENING) and now - self._busy_at >= needed_seconds


def work_done(processes: Sequence[proc.Stat], engine: Engine) -> Work:
    """A known engine's processor time counts, because it compiles. Any other job may just work."""
    with contextlib.suppress(OSError):
        pids = [process.id.pid for process in processes]
        cpu_seconds = sum(map(proc.cpu_seconds, pids)) if engine.known else 0
        return Work(sum(map(proc.written_bytes, pids)), cpu_seconds)
    return Work(0)


def serving_port(processes: Sequence[proc.Stat], engine: Engine) -> int | None:
    """Return a port on which the processes serve, if there is one.

    A known engine's workers listen for each other long before it is ready, on high ports. So a
    high port counts only in the engine's main process.
    """
    if not processes:
        return None
    pids = [process.id.pid for process in processes]
    listening = sockets.listening(pids[-1])
    own, is_hidden = sockets.open_files(pids)
    if is_hidden and not sockets.shares_network(pids[-1], "self"):
        own = set(listening)  # a container's network has no other listeners
    ports = [port for name, port in listening.items() if name in own]
    if engine.known and min(ports, default=0) >= sockets.FIRST_INTERNAL_PORT:
        own, _ = sockets.open_files(pid for pid in pids if _is_main(pid))
        ports = [port for name, port in listening.items() if name in own]
    return min(ports, default=None)


def _is_main(pid: int) -> bool:
    """Whether the process was started as an engine. A worker that it forks has the same words."""
    with contextlib.suppress(OSError):
        process = proc.stat(pid)
        return bool(process and not process.is_fork and recognise(proc.command_line(pid), {}))
    return False
