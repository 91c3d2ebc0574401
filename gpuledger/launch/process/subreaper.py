"""The keeper: a small process between the wrapper and the command.

It is the command's parent and subreaper, so its descendants are exactly the command's, however
they detach. It outlives a wrapper that is killed, and then kills them all. And it has one thread,
so it can fork safely at any time, which the wrapper cannot.
"""

import contextlib
import marshal
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from gpuledger.api.environment import KEEPER_NAME
from gpuledger.gpus.nvidia.discovery import Row, discover_gpus
from gpuledger.launch.options import Failure
from gpuledger.launch.process import execution, tree
from gpuledger.launch.process.execution import Inherited
from gpuledger.linux import prctl, proc
from gpuledger.linux.identity import ProcessId

_LEFTOVER_GRACE_SECONDS = 3
_STOP_GRACE_SECONDS = 30
_KILLED = 128 + signal.SIGKILL


class Exit(NamedTuple):
    status: int
    leftovers: int  # how many processes outlived the command, and were stopped


class Subreaper:
    """The wrapper's end. Any thread may send a signal; one thread does everything else."""

    def __init__(self, line: socket.socket, since_ticks: int) -> None:
        self._line = line
        self._sending = threading.Lock()
        self._survey_pending = True  # the keeper makes the first one unasked
        self._program = ""
        self._since_ticks = since_ticks

    @classmethod
    @contextlib.contextmanager
    def fork(cls, inherited: Inherited) -> Iterator["Subreaper"]:
        prctl.adopt_orphans()
        ours, theirs = socket.socketpair()
        since_ticks = proc.now_ticks()
        pid = os.fork()
        if pid == 0:
            try:
                ours.close()
                _Service(theirs, inherited).serve()
            finally:
                os._exit(0)
        theirs.close()
        keeper = cls(ours, since_ticks)
        try:
            yield keeper
        finally:
            ours.close()
            if not keeper._survey_pending:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, 0)

    def discover_gpus(self) -> list[Row] | str:
        """The GPUs in this container, or why they cannot be read."""
        if not self._survey_pending:
            self._order("discover_gpus")
        self._survey_pending = False
        rows: list[Row] | str = self._reply() or "the keeper process has gone"
        return rows

    def start(self, argv: Sequence[str], environ: Mapping[str, str], fds: Sequence[int]) -> None:
        """Start the command with this stdout and stderr. `wait` says what came of it."""
        self._program = argv[0]
        self._order("start", list(argv), dict(environ), fds=fds)

    def signal(self, number: int) -> None:
        self._order("signal", int(number))

    def stop(self) -> None:
        """End the command: SIGTERM, and SIGKILL if that is not enough."""
        self._order("stop")

    def wait(self) -> Exit:
        """Wait until the command and all that it started have gone."""
        if self._survey_pending:
            self.discover_gpus()
        match self._reply():
            case ("exited", status, leftovers):
                return Exit(status, leftovers)
            case ("unstarted", code):
                raise Failure.cannot_execute(self._program, code)
        # Somebody killed the keeper. The command died with it, and its workers came to us.
        return Exit(_KILLED, tree.stop(self.descendants, _LEFTOVER_GRACE_SECONDS))

    def descendants(self) -> list[proc.Stat]:
        """The keeper, the command and all that it started."""
        return proc.descendants(since_ticks=self._since_ticks)

    def _order(self, *message: object, fds: Sequence[int] = ()) -> None:
        with self._sending:
            _send(self._line, message, fds)

    def _reply(self) -> Any:
        return _receive(self._line)[0]


class _Service:
    """The keeper's own end."""

    def __init__(self, line: socket.socket, inherited: Inherited) -> None:
        self._line = line
        self._inherited = inherited
        self._wrapper = os.getppid()
        self._child = 0
        self._kill_at: float | None = None
        self._stuck: set[ProcessId] = set()  # NVML children that may never end
        # At a terminal the command stays in the wrapper's job, so that Ctrl-C, Ctrl-Z and reading
        # stdin work as ever. Elsewhere it gets a group of its own, or a signal to the wrapper's
        # group would reach it twice.
        self._group = os.getpgrp() if inherited.on_terminal else 0
        self._stays = inherited.on_terminal and self._group == os.getsid(0)

    def serve(self) -> None:
        if not self._stays:
            os.setpgid(0, 0)  # out of the way of a SIGKILL for the whole job
        prctl.set_name(KEEPER_NAME)
        prctl.adopt_orphans()
        _send(self._line, discover_gpus())
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})  # the others stay blocked
        poller = select.poll()
        poller.register(woken, select.POLLIN)
        poller.register(self._line, select.POLLIN)
        try:
            while True:
                ready = dict(poller.poll(None if self._kill_at is None else 100))
                if woken in ready:
                    os.read(woken, 4096)
                if self._line.fileno() in ready and not self._obey(*_receive(self._line)):
                    return
                self._tend()
        finally:
            if self._child:
                tree.stop(self._family, grace_seconds=0)
                list(tree.reap())

    def _obey(self, order: Any, fds: list[int]) -> bool:
        match order:
            case None:
                return False
            case ("discover_gpus",):
                _send(self._line, discover_gpus())
            case ("start", argv, environ):
                self._start(argv, environ, fds)
            case ("signal", number):
                self._signal(number)
            case ("stop",) if self._child:
                self._signal(signal.SIGTERM)
                self._kill_at = time.monotonic() + _STOP_GRACE_SECONDS
        return True

    def _signal(self, number: int) -> None:
        if self._child:
            with contextlib.suppress(PermissionError):  # it has become another user
                os.kill(self._child, number)

    def _tend(self) -> None:
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            self._signal(signal.SIGKILL)
        status = dict(tree.reap()).get(self._child)
        if status is not None:
            self._child, self._kill_at = 0, None
            leftovers = 0
            if _has_children():
                leftovers = tree.stop(self._family, _LEFTOVER_GRACE_SECONDS)
                list(tree.reap())
            _send(self._line, ("exited", status, leftovers))

    def _family(self) -> list[proc.Stat]:
        return [process for process in proc.descendants() if process.id not in self._stuck]

    def _start(self, argv: list[str], environ: dict[str, str], fds: list[int]) -> None:
        list(tree.reap())
        self._stuck = {process.id for process in proc.descendants()} if _has_children() else set()
        reader, writer = os.pipe()
        try:
            self._child = os.fork()
            if self._child == 0:
                self._become(argv, environ, fds, writer)
        except OSError as error:
            os.write(writer, bytes([error.errno or 0]))
        for fd in (writer, *fds):
            os.close(fd)
        with open(reader, "rb") as report:
            if code := report.read():
                self._child = 0
                _send(self._line, ("unstarted", code[0]))

    def _become(
        self, argv: list[str], environ: dict[str, str], fds: list[int], report: int
    ) -> NoReturn:
        try:
            prctl.die_with_parent()
            if not self._stays:
                os.setpgid(0, self._group)
            for stream, fd in enumerate(fds, start=1):
                os.dup2(fd, stream)
            if environ.get("LISTEN_PID") == str(self._wrapper):  # systemd's socket activation
                environ["LISTEN_PID"] = str(os.getpid())
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._inherited.blocked)
            execution.execute(argv, environ)
        except OSError as error:
            os.write(report, bytes([error.errno or 0]))
        finally:
            os._exit(127)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _send(line: socket.socket, message: Any, fds: Sequence[int] = ()) -> None:
    body = marshal.dumps(message)
    with contextlib.suppress(OSError):  # the next read finds out that the other end has gone
        socket.send_fds(line, [len(body).to_bytes(4, "big")], fds)
        line.sendall(body)


def _receive(line: socket.socket) -> tuple[Any, list[int]]:
    """The next message with its descriptors, or None once the other end has gone."""
    try:
        head, fds, _, _ = socket.recv_fds(line, 4, 2)
        for fd in fds:
            os.set_inheritable(fd, False)
        body, size = b"", int.from_bytes(head, "big")
        while len(body) < size and (more := line.recv(size - len(body))):
            body += more
        return marshal.loads(body), fds
    except (OSError, EOFError):
        return None, []
