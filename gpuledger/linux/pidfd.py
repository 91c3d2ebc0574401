"""Watches for processes to exit, through pidfds."""

import ctypes
import os
import resource
import select
from contextlib import suppress

from gpuledger.linux.identity import ProcessId
from gpuledger.linux.proc import identify

_SYS_PIDFD_OPEN = 434  # the same on x86-64, Arm and POWER
_libc = ctypes.CDLL(None, use_errno=True)


def open_pidfd(pid: int) -> int:
    """Like `os.pidfd_open`, which Pythons built for old systems (such as conda's) lack."""
    pidfd: int = _libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    if pidfd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pidfd


class ExitWatch:
    """One descriptor that is readable when any watched process has exited.

    A pidfd cannot always be had: Linux before 5.3, a seccomp filter, or too few descriptors. Such
    a process is polled in /proc at each call of `exited`, so call that on a timer too.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._pidfds: dict[ProcessId, int] = {}
        self._polled: set[ProcessId] = set()

    def fileno(self) -> int:
        return self._epoll.fileno()

    def add(self, process: ProcessId) -> bool:
        """Watch a process. Returns False if it has already exited."""
        if process in self._pidfds or process in self._polled:
            return _may_be_alive(process)
        with suppress(OSError):
            self._pidfds[process] = self._register(process)
            return True
        if not _may_be_alive(process):
            return False
        self._polled.add(process)
        return True

    def discard(self, process: ProcessId) -> None:
        self._polled.discard(process)
        if (pidfd := self._pidfds.pop(process, None)) is not None:
            # Closing is not enough while a child between fork and exec holds a copy.
            self._epoll.unregister(pidfd)
            os.close(pidfd)

    def exited(self) -> list[ProcessId]:
        """The watched processes that have exited. Each is reported once. Never blocks."""
        ready = dict(self._epoll.poll(0, len(self._pidfds) + 1))
        gone = [process for process, pidfd in self._pidfds.items() if pidfd in ready]
        gone += [process for process in self._polled if not _may_be_alive(process)]
        for process in gone:
            self.discard(process)
        return gone

    def close(self) -> None:
        for process in [*self._pidfds, *self._polled]:
            self.discard(process)
        self._epoll.close()

    def _register(self, process: ProcessId) -> int:
        """Open the process's pidfd and add it to the epoll set, or raise OSError."""
        if len(self._pidfds) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
            raise OSError("the other descriptors are kept for clients, and for reading /proc")
        pidfd = open_pidfd(process.pid)
        try:
            # Checked after the open, so that the pidfd is known to be this process's.
            if identify(process.pid) != process:
                raise ProcessLookupError
            self._epoll.register(pidfd, select.EPOLLIN)
        except OSError:
            os.close(pidfd)
            raise
        return pidfd


def _may_be_alive(process: ProcessId) -> bool:
    try:
        return identify(process.pid) == process
    except OSError:
        return os.access(f"/proc/{process.pid}", os.F_OK)  # needs no descriptor
