"""Finds the engine that each GPU process belongs to, and whether a starting engine listens yet.

Reading a process's command line waits for that process's memory lock, which a hung driver can hold.
So the reads are made on a thread, and a reading waits for them only briefly.

Command lines and environments hold API keys. They are reduced to a KnownEngine here.
"""

import asyncio
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpuledger.core.readings import KnownEngine, Process
from gpuledger.daemon.worker import BlockingWorker
from gpuledger.engines.running import recognise
from gpuledger.linux import proc, sockets
from gpuledger.linux.identity import ProcessId

_WAIT_SECONDS = 0.05
_PORT_SECONDS = 0.25
_MAX_BACKLOG = 16


class EngineFinder:
    def __init__(self) -> None:
        self._worker = BlockingWorker("engines")
        # The thread sets items of these, and the loop removes them.
        self._engines: dict[ProcessId, KnownEngine | None] = {}
        self._listening: dict[ProcessId, bool] = {}  # by root
        self._other_sockets: dict[ProcessId, set[str]] = {}  # by root
        self._checked_at = float("-inf")

    async def examine(self, processes: Iterable[Process]) -> None:
        """Recognise the processes that are new. A late answer shows in a later reading."""
        new = [process for process in processes if process.id not in self._engines]
        if new and self._worker.backlog < _MAX_BACKLOG:
            self._engines.update(dict.fromkeys(process.id for process in new))
            is_stuck = self._worker.backlog
            future = asyncio.wrap_future(self._worker.submit(partial(self._recognise, new)))
            await asyncio.wait([future], timeout=0 if is_stuck else _WAIT_SECONDS)

    def check_ports(self, starting: Collection[KnownEngine]) -> None:
        """Find out, in the background, whether these engines listen."""
        now = time.monotonic()
        if starting and now - self._checked_at >= _PORT_SECONDS and not self._worker.backlog:
            self._checked_at = now
            self._worker.submit(partial(self._check_ports, starting))

    def named(self, process: Process) -> Process:
        engine = self._engines.get(process.id)
        if engine and self._listening.get(engine.root):
            engine = replace(engine, is_listening=True)
        return replace(process, engine=engine) if engine else process

    def keep_only(self, processes: Iterable[Process]) -> None:
        for gone in set(self._engines) - {process.id for process in processes}:
            del self._engines[gone]
        roots = {engine.root for engine in list(self._engines.values()) if engine}
        for by_root in (self._listening, self._other_sockets):
            for gone in set(by_root) - roots:
                del by_root[gone]

    def close(self) -> None:
        self._worker.stop()

    def _recognise(self, processes: Iterable[Process]) -> None:
        for process in processes:
            # The outermost engine wins: Ollama's runner is a llama-server, and is Ollama's.
            found = map(_engine_of, reversed((process.id, *process.ancestors)))
            with suppress(OSError):
                self._engines[process.id] = next(filter(None, found), None)

    def _check_ports(self, engines: Iterable[KnownEngine]) -> None:
        for engine in engines:
            if self._listens(engine):
                self._listening[engine.root] = True

    def _listens(self, engine: KnownEngine) -> bool:
        pid, is_first = engine.root.pid, engine.root not in self._other_sockets
        others = self._other_sockets.setdefault(engine.root, set())
        new = {
            name: port
            for name, port in sockets.listening(pid).items()
            if (port == engine.port or port < sockets.FIRST_INTERNAL_PORT) and name not in others
        }
        if not new:
            return False
        others.update(new)
        files, is_hidden = sockets.open_files([pid, *(p.id.pid for p in proc.descendants(pid))])
        if not is_hidden:
            return not files.isdisjoint(new)
        # Another user's sockets have no visible owner. In a container's network, a new one will do.
        return engine.port in new.values() or not (is_first or sockets.shares_hosts_network(pid))


def _engine_of(process: ProcessId) -> KnownEngine | None:
    argv = proc.command_line(process.pid)
    if not recognise(argv, {}):  # the environment of any other program is not read at all
        return None
    found = recognise(argv, proc.environment(process.pid))
    is_same = (now := proc.stat(process.pid)) is not None and now.id == process
    return KnownEngine(process, **found._asdict()) if found and is_same else None
