"""Locks that order the starts of wrappers inside one wrapped script. They share its lease.

The locks are flocks on the /proc folders of the nearest keeper above those wrappers. So they need
no file, and they end with the script. A wrapper that is nested deeper has a different keeper, and
waits only for its own siblings.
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
    unready: FolderLock  # held shared by every sibling that is waiting or starting
    turn: FolderLock  # held exclusively by the sibling that is starting


def locks_above() -> Locks | None:
    """Return the locks for a wrapper that has joined a lease, or None with no keeper above it."""
    return _locks(proc.own_ancestors())


class Siblings:
    """Lets an outer wrapper see whether any wrapper inside its command is still starting."""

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


def first_keeper(processes: Iterable[proc.Stat]) -> proc.Stat | None:
    return next((p for p in processes if p.name == os.fsdecode(KEEPER_NAME)), None)


def _locks(processes: Iterable[proc.Stat]) -> Locks | None:
    if not (keeper := first_keeper(processes)):
        return None
    folder = f"/proc/{keeper.id.pid}"
    return Locks(FolderLock(folder), FolderLock(os.path.join(folder, "task")))
