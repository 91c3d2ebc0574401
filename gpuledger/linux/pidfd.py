"""Watches for processes to exit, through pidfds."""

import ctypes
import os
import resource
import select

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
        self._by_pidfd: dict[int, ProcessId] = {}
        self._polled: set[ProcessId] = set()

    def fileno(self) -> int:
        return self._epoll.fileno()

    def add(self, process: ProcessId) -> bool:
        """Watch a process. Returns False if it has already exited."""
        if process in self._pidfds or process in self._polled:
            return _may_be_alive(process)
        pidfd = self._register(process.pid)
        if pidfd is not None:
            try:
                # Checked after the open, so that the pidfd is known to be this process's.
                if identify(process.pid) == process:
                    self._pidfds[process] = pidfd
                    self._by_pidfd[pidfd] = process
                    return True
            except OSError:
                pass  # the pidfd took the last descriptor
            self._unregister(pidfd)
        if not _may_be_alive(process):
            return False
        self._polled.add(process)
        return True

    def discard(self, process: ProcessId) -> None:
        self._polled.discard(process)
        pidfd = self._pidfds.pop(process, None)
        if pidfd is not None:
            del self._by_pidfd[pidfd]
            self._unregister(pidfd)

    def exited(self) -> list[ProcessId]:
        """The watched processes that have exited. Each is reported once. Never blocks."""
        events = self._epoll.poll(0, len(self._pidfds) + 1)
        gone = [self._by_pidfd[pidfd] for pidfd, _ in events]
        gone += [process for process in self._polled if not _may_be_alive(process)]
        for process in gone:
            self.discard(process)
        return gone

    def close(self) -> None:
        for process in [*self._pidfds, *self._polled]:
            self.discard(process)
        self._epoll.close()

    def _register(self, pid: int) -> int | None:
        if len(self._pidfds) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
            return None  # the other descriptors are kept for clients, and for reading /proc
        try:
            pidfd = open_pidfd(pid)
        except OSError:
            return None
        try:
            self._epoll.register(pidfd, select.EPOLLIN)
        except OSError:
            os.close(pidfd)
            return None
        return pidfd

    def _unregister(self, pidfd: int) -> None:
        # Closing is not enough while a child between fork and exec holds a copy.
        self._epoll.unregister(pidfd)
        os.close(pidfd)


def _may_be_alive(process: ProcessId) -> bool:
    try:
        return identify(process.pid) == process
    except OSError:
        return os.access(f"/proc/{process.pid}", os.F_OK)  # needs no descriptor
