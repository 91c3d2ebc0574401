"""Pauses an engine while it waits for its turn. No failure may leave it paused.

the wrapper dies, with or without its keeper   the kernel sends SIGCONT
the wrapper is stopped                         the keeper does, after 5 s
the keeper dies                                the wrapper ends the command
the daemon dies or is stopped                  the wait ends, as every wait for it does
"""

import contextlib
import os
import signal
import time
from collections.abc import Iterator

from gpuledger.launch.process import onlookers, tree
from gpuledger.launch.process.subreaper import PAUSE_LAPSE_SECONDS, Subreaper
from gpuledger.linux import exit_signal, proc
from gpuledger.linux.identity import ProcessId

_HALT_SECONDS = 1  # for a parent to take its SIGSTOP


class Pause:
    """Stops a process and its descendants at once. One thread uses it, and must call `end`."""

    def __init__(self, root: ProcessId, keeper: Subreaper) -> None:
        self._root, self._keeper = root, keeper
        self._processes: list[ProcessId] = []
        self._guards = contextlib.ExitStack()
        self._renewed_at = time.monotonic()
        self.holds = False
        # It may be another user's. And where /proc is another namespace's, its PID is not known.
        with contextlib.suppress(OSError):
            if proc.own_pid() == os.getpid():
                parents = onlookers.above(root.pid)
                for process in (*parents, root):
                    os.kill(process.pid, 0)
                for parent in parents:
                    self._guards.enter_context(onlookers.holding(parent, self._stopping))
                    self._processes.append(parent)
                    _wait_until_stopped(parent)
                self._stop(root)
                self.holds = True
        if not self.holds:
            self.end()
        for child in proc.descendants(root.pid) if self.holds else ():
            with contextlib.suppress(OSError):
                self._stop(child.id)

    def renew(self) -> None:
        """Call it several times a second. It undoes a SIGCONT that was meant for the whole job."""
        was_away = time.monotonic() - self._renewed_at >= PAUSE_LAPSE_SECONDS
        self._renewed_at = time.monotonic()
        if self.holds and (root := proc.stat(self._root.pid)) and not root.is_stopped:
            if was_away and not self._keeper.on_terminal:
                return self.end()  # the keeper has resumed it, and it may be serving by now
            for process in self._processes:
                tree.send(process, signal.SIGSTOP)
        return None

    def end(self) -> None:
        self.holds = False
        self._processes.clear()
        self._guards.close()  # children first

    def _stop(self, process: ProcessId) -> None:
        self._guards.enter_context(self._stopping(process))
        self._processes.append(process)

    @contextlib.contextmanager
    def _stopping(self, process: ProcessId) -> Iterator[None]:
        with exit_signal.on_exit(process.pid, signal.SIGCONT), self._keeper.guarding_pause(process):
            tree.send(process, signal.SIGSTOP)
            try:
                yield
            finally:
                tree.send(process, signal.SIGCONT)


def _wait_until_stopped(process: ProcessId) -> None:
    deadline = time.monotonic() + _HALT_SECONDS
    while time.monotonic() < deadline and (found := proc.stat(process.pid)):
        if found.is_stopped or found.exited:
            return
        time.sleep(0.001)
