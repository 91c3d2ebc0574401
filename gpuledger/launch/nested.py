"""The locks of wrappers that share one lease, because one wrapped script started them all.

They are flocks on the /proc folders of the nearest keeper above them. So they need no file, end
with the script, and a wrapper inside one of them waits only for its own siblings.
"""

import os
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpuledger.api.environment import KEEPER_NAME
from gpuledger.linux import proc
from gpuledger.linux.folder_lock import FolderLock

_GAP_SECONDS = 2  # a script that has seen one engine come up may be about to start the next


class Locks(NamedTuple):
    unready: FolderLock  # shared, by each that waits or starts
    turn: FolderLock  # exclusive, by the one that starts


def locks_above() -> Locks | None:
    """For a wrapper that has joined a lease. None if it only has a copy of the variables."""
    return _locks(proc.own_ancestors())


class Siblings:
    """The wrappers inside this one's command, as this one sees them."""

    def __init__(self, descendants: Callable[[], list[proc.Stat]]) -> None:
        self._locks = _locks(descendants())
        self._seen_until = 0.0

    def are_starting(self) -> bool:
        if self._locks is None:
            return False
        try:
            if not self._locks.unready.take(shared=False):
                self._seen_until = time.monotonic() + _GAP_SECONDS
        except OSError:
            return False
        finally:
            self._locks.unready.release()
        return time.monotonic() < self._seen_until


def _locks(processes: Iterable[proc.Stat]) -> Locks | None:
    """Those of the first keeper among these."""
    for process in processes:
        if process.name == os.fsdecode(KEEPER_NAME):
            folder = f"/proc/{process.id.pid}"
            return Locks(FolderLock(folder), FolderLock(os.path.join(folder, "task")))
    return None
