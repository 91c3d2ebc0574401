"""A thread for calls that can hang, as on a failing disk, so that they cannot block the loop.

It is not a ThreadPoolExecutor, because the interpreter joins those threads before it exits.
"""

import asyncio
import concurrent.futures
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from gpuledger.units import format_duration

T = TypeVar("T")

# A timeout is this many missed polls, not elapsed time, so a suspend does not look like a hang.
_POLLS = 5


class BlockingWorker:
    """Runs calls one at a time, in order."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        thread = threading.Thread(target=self._run, name=name, daemon=True)
        thread.start()
        assert thread.ident
        self._cpu_clock = time.pthread_getcpuclockid(thread.ident)

    @property
    def backlog(self) -> int:
        """The number of calls that have not begun, including cancelled ones."""
        return self._calls.qsize()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    def wait(self, future: Future[Any], seconds: float, *, while_working: bool = False) -> bool:
        """Block for up to `seconds`, and return whether the call has ended.

        With `while_working`, the timeout starts again whenever the thread has used the CPU. That
        tells a slow disk from a hung one.
        """
        missed = 0
        while missed < _POLLS:
            before = self._cpu_ns() if while_working else None
            with contextlib.suppress(concurrent.futures.TimeoutError):
                future.exception(seconds / _POLLS)
                return True
            missed = 0 if while_working and self._cpu_ns() != before else missed + 1
        return False

    async def run(self, call: Callable[[], T], idle_seconds: float) -> T:
        """Await a call. Raises TimeoutError once the thread has used no CPU for `idle_seconds`."""
        future, missed = asyncio.wrap_future(self.submit(call)), 0
        try:
            while missed < _POLLS:
                before = self._cpu_ns()
                await asyncio.wait([future], timeout=idle_seconds / _POLLS)
                if future.done():
                    return future.result()
                missed = 0 if self._cpu_ns() != before else missed + 1
            raise TimeoutError(f"the disk gave no answer in {format_duration(idle_seconds)}")
        finally:
            future.cancel()

    def stop(self) -> None:
        """Let the thread end after the calls that are queued. Does not wait."""
        self._calls.put(None)

    def _cpu_ns(self) -> int:
        return time.clock_gettime_ns(self._cpu_clock)

    def _run(self) -> None:
        while item := self._calls.get():
            _complete(*item)
            del item  # or its result would live until the next call


def _complete(call: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
