"""Hides an engine's pause from the parents that would act on it.

A shell with job control takes a stopped child for a finished command, so the script goes on or
exits. `su` and its kind stop themselves, and nobody would resume them. A parent that is stopped
before its child, and resumed after it, never learns that the child was stopped.

No other parent is stopped: it may serve requests, or pass on the output of an engine that starts.
"""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack

from gpuledger.api.environment import KEEPER_NAME
from gpuledger.linux import proc
from gpuledger.linux.identity import ProcessId

_STOP_WITH_CHILD = ("nsenter", "runuser", "script", "su", "sudo", "unshare")
_SHELLS = ("ash", "bash", "busybox", "dash", "fish", "ksh", "sh", "zsh")

_lock = threading.Lock()
_holders: Counter[ProcessId] = Counter()  # one shell may have several paused engines
_stops: dict[ProcessId, ExitStack] = {}


def above(pid: int) -> list[ProcessId]:
    """The ancestors that would notice this process's stop, or each other's. Outermost first."""
    found: list[ProcessId] = []
    for parent in proc.ancestors(pid):
        if not _notices(parent.pid, pid):
            break
        found.insert(0, parent)
        pid = parent.pid
    return found


@contextlib.contextmanager
def holding(
    process: ProcessId, stopping: Callable[[ProcessId], AbstractContextManager[None]]
) -> Iterator[None]:
    """Keep the process within `stopping` for as long as any thread is within this block."""
    with _lock:
        if not _holders[process]:
            stack = ExitStack()
            stack.enter_context(stopping(process))
            _stops[process] = stack
        _holders[process] += 1
    try:
        yield
    finally:
        with _lock:
            _holders[process] -= 1
            if not _holders[process]:
                del _holders[process]
                _stops.pop(process).close()


def _notices(pid: int, child_pid: int) -> bool:
    parent = proc.stat(pid)
    if not parent or parent.name == KEEPER_NAME.decode():
        return False
    if parent.name in _STOP_WITH_CHILD:
        return True
    is_job = os.getpgid(child_pid) != os.getpgid(pid) and os.getsid(child_pid) == os.getsid(pid)
    # A script's process has the script's name, but its first word is the shell.
    return is_job and os.path.basename(proc.command_line(pid)[0]).lstrip("-") in _SHELLS
