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

from gpuledger.launch.process import tree
from gpuledger.launch.process.subreaper import PAUSE_LAPSE_SECONDS, Subreaper
from gpuledger.linux import exit_signal, proc
from gpuledger.linux.identity import ProcessId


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
                os.kill(root.pid, 0)
                self._stop(root)
                self.holds = True
        for process in proc.descendants(root.pid) if self.holds else ():
            with contextlib.suppress(OSError):
                self._stop(process.id)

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
        for process in self._processes:
            tree.send(process, signal.SIGCONT)
        self._processes.clear()
        self._guards.close()

    def _stop(self, process: ProcessId) -> None:
        self._guards.enter_context(exit_signal.on_exit(process.pid, signal.SIGCONT))
        self._guards.enter_context(self._keeper.guarding_pause(process))
        self._processes.append(process)
        tree.send(process, signal.SIGSTOP)
