"""Finds the known engines among the command's descendants, and notices when each exits."""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gpuledger.engines import ContainerCommand, Engine, read_command
from gpuledger.errors import CommandError
from gpuledger.launch.nested import first_keeper
from gpuledger.linux import proc
from gpuledger.linux.identity import ProcessId

# The least and the longest pause between scans, and between those, the share of a core to take.
_EAGER = 0.02, 0.05, 0.1
_CALM = 0.25, 2, 0.002
_NO_START = {"-h", "--help", "--version", "--usage", "--list-devices"}


@dataclass(eq=False)
class EngineProcess:
    id: ProcessId
    argv: list[str] = field(repr=False)  # it may hold API keys
    gone: threading.Event = field(default_factory=threading.Event)

    def family(self) -> list[proc.Stat]:
        return [] if self.gone.is_set() else proc.family(self.id.pid)


class EngineScanner:
    """Lists /proc, and reads only the processes that are new or may yet become an engine."""

    def __init__(
        self, descendants: Callable[[], list[proc.Stat]], warn: Callable[[str], None]
    ) -> None:
        self._warn, keeper = warn, first_keeper(descendants())
        self._keeper_pid = keeper.id.pid if keeper else None
        self._listed: set[str] = set()
        # The descendants that are outside any engine, with their last words.
        self._watched: dict[int, bytes] = {}
        self._engines: dict[EngineProcess, int | None] = {}  # each with its pidfd
        self._has_warned = False
        self.exited_at: float | None = None  # of the engine that last did

    @property
    def has_engines(self) -> bool:
        return bool(self._engines)

    def engines(
        self, is_eager: Callable[[], bool], is_over: Callable[[], bool]
    ) -> Iterator[EngineProcess]:
        """Yield each engine as it appears. By then, those that exited before it are `gone`."""
        spent_at = time.thread_time()
        while not is_over():
            found: list[EngineProcess] = []
            with contextlib.suppress(OSError):  # a shortage of descriptors or memory
                self._list()
                found += self._look()
            self._note_exits(everyone=False)
            yield from found
            least_seconds, most_seconds, share = _EAGER if is_eager() else _CALM
            cost_seconds, spent_at = time.thread_time() - spent_at, time.thread_time()
            self._sleep(min(max(least_seconds, cost_seconds / share), most_seconds))
        self._note_exits(everyone=True)

    def _list(self) -> None:
        listed = set(os.listdir("/proc"))
        new = filter(None, (proc.stat(int(n)) for n in listed - self._listed if n.isdigit()))
        for process in sorted(new, key=lambda process: process.id[::-1]):  # parents first
            if process.parent_pid == self._keeper_pid or process.parent_pid in self._watched:
                self._watched[process.id.pid] = b""
        self._listed = listed

    def _look(self) -> Iterator[EngineProcess]:
        for pid, before in list(self._watched.items()):
            if str(pid) not in self._listed:
                del self._watched[pid]
            elif (words := proc.read_file(pid, "cmdline")) != before:
                self._watched[pid] = words
                yield from self._examine(pid)

    def _examine(self, pid: int) -> Iterator[EngineProcess]:
        process, argv = proc.stat(pid), proc.command_line(pid)
        if not process or process.is_fork:  # such as the orphaned worker of an engine
            self._watched[pid] = b""
            return
        if not self._is_engine(argv):
            return
        above = [proc.stat(parent.pid) for parent in proc.ancestors(pid)]
        keeper = first_keeper(filter(None, above))
        del self._watched[pid]
        engines = {engine.id for engine in self._engines}
        is_part = any(parent and parent.id in engines for parent in above)
        # An inner wrapper's engine is that wrapper's to start.
        if not (is_part or (keeper and keeper.id.pid != self._keeper_pid)):
            engine = EngineProcess(process.id, argv)
            self._engines[engine] = _open_pidfd(pid)
            yield engine

    def _is_engine(self, argv: list[str]) -> bool:
        try:
            command = read_command(argv, {}, reads_files=False)
        except CommandError:
            command = None
        is_run = os.path.basename(argv[0]) in ("docker", "podman") and "run" in argv[1:3]
        if is_run or isinstance(command, ContainerCommand):
            if not self._has_warned:
                self._warn("a container that a script starts is outside the lease: wrap its `run`")
            self._has_warned = True
            return False
        if not command:
            return False
        is_known = command.engine.kind != Engine.kind
        return is_known and command.is_direct and _NO_START.isdisjoint(argv)

    def _note_exits(self, *, everyone: bool) -> None:
        for engine, pidfd in list(self._engines.items()):
            with contextlib.suppress(OSError):
                if everyone or proc.identify(engine.id.pid) != engine.id:
                    del self._engines[engine]
                    self.exited_at = time.monotonic()
                    engine.gone.set()
                    if pidfd is not None:
                        os.close(pidfd)

    def _sleep(self, seconds: float) -> None:
        """An engine's exit cuts the pause short, since a restart may follow at once."""
        poller = select.poll()
        for pidfd in filter(None, self._engines.values()):
            poller.register(pidfd, select.POLLIN)
        poller.poll(seconds * 1000)


def _open_pidfd(pid: int) -> int | None:
    """None on an old kernel, on a Python without the call, or if /proc is another namespace's."""
    with contextlib.suppress(AttributeError, OSError):
        if proc.own_pid() == os.getpid():
            return os.pidfd_open(pid)
    return None
