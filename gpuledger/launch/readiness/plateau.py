"""Guesses that a command is ready once its GPU memory stops changing. This is the last resort."""

import contextlib
from collections.abc import Iterable

from gpuledger.linux import proc
from gpuledger.units import CONTEXT_BYTES, MIB, STILL_BYTES

_DOWNLOADING_BYTES = 8 * MIB
_LOADED_BYTES = CONTEXT_BYTES * 3 // 2
# A command that holds no more than a CUDA context is probably still importing or downloading.
_UNLOADED_FACTOR = 6


class Plateau:
    def __init__(self, seconds: float, now: float) -> None:
        self._seconds = seconds
        self._since = now
        self._used_bytes = self._written_bytes = 0

    def reached(self, now: float, used_bytes: int | None, written_bytes: int) -> bool:
        """Record a sample, and return whether the command has been still for long enough.

        GPU memory is flat during a download too, so a command that writes is not still.
        """
        level_bytes = self._used_bytes if used_bytes is None else used_bytes
        moved = abs(level_bytes - self._used_bytes) > STILL_BYTES
        if moved or abs(written_bytes - self._written_bytes) > _DOWNLOADING_BYTES:
            self._since, self._used_bytes, self._written_bytes = now, level_bytes, written_bytes
        loaded = used_bytes is not None and used_bytes > _LOADED_BYTES
        return now - self._since >= self._seconds * (1 if loaded else _UNLOADED_FACTOR)


def written_bytes(processes: Iterable[proc.Stat]) -> int:
    with contextlib.suppress(OSError):
        return sum(proc.written_bytes(process.id.pid) for process in processes)
    return 0
