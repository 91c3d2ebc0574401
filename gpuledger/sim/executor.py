"""Runs the model engine's workers, one child process for each GPU."""

import multiprocessing
import signal
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from gpuledger.sim.card import OutOfMemory
from gpuledger.sim.log import log
from gpuledger.sim.worker import Worker

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class WorkerFailed(Exception):
    """A worker has died, after logging why if it could."""


class Executor:
    def __init__(self) -> None:
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []

    def start(self, worker: Worker) -> None:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=_work, args=(worker, theirs))
        # A signal between the fork and the append would leave a worker that `stop` does not know.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            process.start()
            self._processes.append(process)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        theirs.close()
        self._pipes.append(ours)

    def call(self, step: str, *args: int) -> list[Any]:
        """Run one of Worker's methods on every GPU at once."""
        try:
            for pipe in self._pipes:
                pipe.send((step, args))
            return [pipe.recv() for pipe in self._pipes]
        except (EOFError, OSError):
            raise WorkerFailed from None

    def watch(self, seconds: float | None) -> None:
        """Sleep for this long, or forever if None. Raises WorkerFailed as soon as a worker dies."""
        if wait([process.sentinel for process in self._processes], seconds):
            raise WorkerFailed

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()


def _work(worker: Worker, pipe: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # The fork left the front end's side of the pipe open here too. So a worker sees no end of file
    # when the front end is killed. It lives on and keeps its memory, as vLLM's workers do.
    while True:
        step, args = pipe.recv()
        try:
            pipe.send(getattr(worker, step)(*args))
        except Exception as error:
            kind = type(error).__name__
            if isinstance(error, OutOfMemory):
                kind = "torch.OutOfMemoryError"
            log(worker.title, f"{kind}: {error}", "ERROR")
            raise SystemExit(1) from None
