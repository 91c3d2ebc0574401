"""The keeper: a small process between the wrapper and the command. It exists for four reasons.

- It is the command's parent and subreaper. So its descendants are exactly the command's, even
  those that detach.
- It outlives a wrapper that is killed, and then kills those descendants and their container.
- It runs on while the wrapper is stopped, and then resumes the engines that the wrapper paused.
- It has one thread, so it can fork safely at any time. The wrapper cannot.
"""

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import NamedTuple

from gpuledger.api.environment import KEEPER_NAME
from gpuledger.errors import Failure
from gpuledger.gpus.nvidia import discovery
from gpuledger.launch.process import execution, tree
from gpuledger.launch.process.execution import Inherited
from gpuledger.launch.process.runtime import ContainerHandle
from gpuledger.linux import prctl, proc
from gpuledger.linux.identity import ProcessId

PAUSE_LAPSE_SECONDS = 5

_LEFTOVER_GRACE_SECONDS = 3
_STOP_GRACE_SECONDS = 30
_KILLED = 128 + signal.SIGKILL


class Exit(NamedTuple):
    status: int
    leftovers: int  # how many processes outlived the command, and were stopped


class Subreaper:
    """The wrapper's end. Any thread may call any method, but only one may `start` and `wait`."""

    def __init__(self, keeper: Connection, since_ticks: int, *, on_terminal: bool) -> None:
        self._keeper, self._since_ticks, self.on_terminal = keeper, since_ticks, on_terminal
        self._sending = threading.Lock()
        self._program = ""
        self._finder = discovery.GpuFinder(lambda fd: self._send("discover_gpus", fds=[fd]))

    @classmethod
    @contextlib.contextmanager
    def fork(cls, inherited: Inherited) -> Iterator["Subreaper"]:
        prctl.adopt_orphans()
        ours, theirs = Pipe()
        since_ticks = proc.now_ticks()
        pid = os.fork()
        if pid == 0:
            try:
                ours.close()
                _Keeper(theirs, inherited).serve()
            finally:
                os._exit(0)
        theirs.close()
        try:
            yield cls(ours, since_ticks, on_terminal=inherited.on_terminal)
        finally:
            ours.close()
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def discover_gpus(self) -> discovery.LocalGpus:
        """The GPUs in this container, or why they cannot be read. The command may be running."""
        return self._finder.find()

    def start(self, argv: Sequence[str], environ: Mapping[str, str], fds: Sequence[int]) -> None:
        """Start the command with this stdout and stderr. `wait` raises if it cannot start."""
        self._program = argv[0]
        self._send("start", list(argv), dict(environ), fds=fds)

    def signal(self, number: int) -> None:
        self._send("signal", int(number))

    def stop(self) -> None:
        """End the command: SIGTERM, and SIGKILL if that is not enough."""
        self._send("stop")

    def guard_container(self, container: ContainerHandle | None) -> None:
        """Have the keeper kill this container if the wrapper dies."""
        self._send("container", container)

    @contextlib.contextmanager
    def guarding_pause(self, process: ProcessId) -> Iterator[None]:
        """Have the keeper resume this process if the wrapper is stopped within the block."""
        self._send("paused", process)
        try:
            yield
        finally:
            self._send("resumed", process)

    def wait(self) -> Exit:
        """Wait until the command and all that it started have gone."""
        with contextlib.suppress(EOFError, OSError):
            match self._keeper.recv():
                case ("exited", status, leftovers):
                    return Exit(status, leftovers)
                case ("unstarted", code):
                    raise Failure.cannot_execute(self._program, code)
        # The keeper was killed. The command died with it, and this process adopted the workers.
        return Exit(_KILLED, tree.stop(self.descendants, _LEFTOVER_GRACE_SECONDS))

    def descendants(self) -> list[proc.Stat]:
        """The keeper, the command and all that it started."""
        return proc.descendants(since_ticks=self._since_ticks)

    def _send(self, *request: object, fds: Sequence[int] = ()) -> None:
        with self._sending, contextlib.suppress(OSError):  # `wait` notices a keeper that has gone
            self._keeper.send((request, len(fds)))
            for fd in fds:
                send_handle(self._keeper, fd, None)


class _Keeper:
    """The keeper's own end."""

    def __init__(self, wrapper: Connection, inherited: Inherited) -> None:
        self._wrapper, self._wrapper_pid = wrapper, os.getppid()
        self._inherited = inherited
        self._child = 0
        self._kill_at: float | None = None
        self._stuck: set[ProcessId] = set()  # earlier processes that SIGKILL did not end
        self._container: ContainerHandle | None = None
        self._paused: set[ProcessId] = set()
        self._wrapper_ran_at = 0.0
        # At a terminal the command stays in the wrapper's process group, so that Ctrl-C, Ctrl-Z and
        # reading stdin work as usual. Elsewhere it gets its own group. Otherwise a signal to the
        # wrapper's group would reach it twice.
        self._group = os.getpgrp() if inherited.on_terminal else 0
        self._stays = inherited.on_terminal and self._group == os.getsid(0)

    def serve(self) -> None:
        """Handle requests until the wrapper has gone, which raises EOFError or OSError."""
        if not self._stays:
            os.setpgid(0, 0)  # so that a SIGKILL for the wrapper's group spares the keeper
        prctl.set_name(KEEPER_NAME)
        prctl.adopt_orphans()
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})  # the others stay blocked
        poller = select.poll()
        poller.register(woken, select.POLLIN)
        poller.register(self._wrapper, select.POLLIN)
        try:
            while True:
                ready = dict(poller.poll(100 if self._kill_at or self._paused else None))
                if woken in ready:
                    os.read(woken, 4096)
                if self._wrapper.fileno() in ready:
                    self._handle_request()
                self._check_command()
                self._check_wrapper()
        finally:
            if self._child:
                tree.stop(self._workers, grace_seconds=0)
                list(tree.reap())
            if self._container:
                self._container.close()

    def _handle_request(self) -> None:
        request, fd_count = self._wrapper.recv()
        fds = [recv_handle(self._wrapper) for _ in range(fd_count)]
        for fd in fds:
            os.set_inheritable(fd, False)
        match request:
            case ("discover_gpus",):
                discovery.fork_child(*fds)
            case ("start", argv, environ):
                self._start(argv, environ, fds)
            case ("signal", number):
                self._signal(number)
            case ("container", container):
                self._container = container
            case ("paused", process):
                self._paused.add(process)
                self._wrapper_ran_at = time.monotonic()
            case ("resumed", process):
                self._paused.discard(process)
            case ("stop",) if self._child:
                self._signal(signal.SIGTERM)
                self._kill_at = time.monotonic() + _STOP_GRACE_SECONDS

    def _signal(self, number: int) -> None:
        if self._child:
            with contextlib.suppress(PermissionError):  # the command has changed its user
                os.kill(self._child, number)

    def _check_command(self) -> None:
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            self._signal(signal.SIGKILL)
        status = dict(tree.reap()).get(self._child)
        if status is not None:
            self._child, self._kill_at = 0, None
            leftovers = 0
            if _has_children():
                leftovers = tree.stop(self._workers, _LEFTOVER_GRACE_SECONDS)
                list(tree.reap())
            self._wrapper.send(("exited", status, leftovers))

    def _check_wrapper(self) -> None:
        """At a terminal, a stopped wrapper is part of a job that the user will resume."""
        if not self._paused or self._inherited.on_terminal:
            return
        with contextlib.suppress(OSError):
            if not ((wrapper := proc.stat(self._wrapper_pid)) and wrapper.is_stopped):
                self._wrapper_ran_at = time.monotonic()
        if time.monotonic() - self._wrapper_ran_at >= PAUSE_LAPSE_SECONDS:
            children_first = sorted(self._paused, key=lambda process: process[::-1], reverse=True)
            for process in children_first:
                tree.send(process, signal.SIGCONT)

    def _workers(self) -> list[proc.Stat]:
        """The command and its descendants. The NVML child is not the command's."""
        found = proc.descendants()
        return [p for p in found if p.id not in self._stuck and p.name != discovery.CHILD_NAME]

    def _start(self, argv: list[str], environ: dict[str, str], fds: list[int]) -> None:
        list(tree.reap())
        self._stuck = {process.id for process in proc.descendants()} if _has_children() else set()

        def prepare() -> None:
            prctl.die_with_parent()
            if not self._stays:
                os.setpgid(0, self._group)
            for stream, fd in enumerate(fds, start=1):
                os.dup2(fd, stream)
            if environ.get("LISTEN_PID") == str(self._wrapper_pid):  # systemd's socket activation
                environ["LISTEN_PID"] = str(os.getpid())

        try:
            self._child = execution.spawn(argv, environ, self._inherited, prepare)
        except OSError as error:
            self._wrapper.send(("unstarted", error.errno))
        for fd in fds:
            os.close(fd)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
