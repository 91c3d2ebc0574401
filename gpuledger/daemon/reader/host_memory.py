"""The host memory of a lease's processes. On unified memory it comes from the GPU's pool."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from gpuledger.linux.identity import ProcessId

# Finding descendants reads all of /proc, so it is done less often than measuring them.
_RESCAN_SECONDS = 0.2


class HostMemory:
    def __init__(self) -> None:
        self._trees: dict[str, set[psutil.Process]] = {}
        self._scanned_at = float("-inf")

    def measure(self, roots: Mapping[str, Sequence[ProcessId]]) -> dict[str, int]:
        """The anonymous resident memory of each set of roots and their descendants.

        It is an estimate: pages that a fork shares count twice, and the kernel's own not at all.
        """
        now = time.monotonic()
        if roots.keys() != self._trees.keys() or now - self._scanned_at >= _RESCAN_SECONDS:
            self._trees, self._scanned_at = {key: _tree(roots[key]) for key in roots}, now
        return {key: sum(map(_anonymous_bytes, tree)) for key, tree in self._trees.items()}


def _tree(roots: Sequence[ProcessId]) -> set[psutil.Process]:
    tree = set()
    for root in roots:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(root.pid)
            tree |= {process, *process.children(recursive=True)}
    return tree


def _anonymous_bytes(process: psutil.Process) -> int:
    try:
        memory = process.memory_info()
    except (psutil.Error, OSError):
        return 0
    return memory.rss - memory.shared
