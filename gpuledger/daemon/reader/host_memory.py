"""Measures the host memory of a lease's processes, which on unified memory is the GPU's too."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpuledger.linux import proc
from gpuledger.linux.identity import ProcessId

# Finding descendants reads all of /proc, so it is done less often than measuring them.
_RESCAN_SECONDS = 0.2


class HostMemory:
    def __init__(self) -> None:
        self._pids: dict[str, set[int]] = {}
        self._scanned_at = float("-inf")

    def measure(self, roots: Mapping[str, Sequence[ProcessId]]) -> dict[str, int]:
        """For each key, the anonymous resident memory of its roots and their descendants.

        This is an estimate. Pages shared by a fork count twice, and kernel memory is not counted.
        """
        now = time.monotonic()
        if roots.keys() != self._pids.keys() or now - self._scanned_at >= _RESCAN_SECONDS:
            self._pids, self._scanned_at = {key: _tree(roots[key]) for key in roots}, now
        sizes = dict.fromkeys(roots, 0)
        for key, pids in self._pids.items():
            with suppress(OSError):
                sizes[key] = sum(map(proc.anonymous_bytes, pids))
        return sizes


def _tree(roots: Sequence[ProcessId]) -> set[int]:
    pids = {root.pid for root in roots}
    return pids | {process.id.pid for pid in pids for process in proc.descendants(pid)}
