"""A `with` block that is also an `async with` block, over flows that run on their own thread.

The caller only ever waits for a future. So an event loop is never blocked, and an interrupt cannot
land in the middle of a call to the daemon.
"""

import os
import sys
import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import TypeVar

from gpuledger.client.runner import Driver, Polled, Runner, result_within
from gpuledger.client.waiting import Flow

B = TypeVar("B", bound="Block")

_GOODBYE_SECONDS = 2  # how long an interrupt waits for the request to be withdrawn
_UNLOCK_SECONDS = 0.1  # enough to free the start lock, unless a frozen daemon is being polled


async def await_within(future: Future[None], seconds: float) -> None:
    import asyncio  # which is slow to import, and most programs do not need

    await asyncio.wait([asyncio.wrap_future(future)], timeout=seconds)


class Block(ABC):
    _runner: Runner

    def __init__(self, driver: Driver, polled: Polled | None = None) -> None:
        self._driver, self._polled = driver, polled
        self._cancelled = threading.Event()
        self._entered_by: tuple[int, object] | None = None  # a PID, and its thread or task

    def __enter__(self: B) -> B:
        self._admit(threading.current_thread())
        try:
            self._runner.submit(self._begin()).result()
        except BaseException:
            result_within(self._cancel(), _GOODBYE_SECONDS)
            raise
        return self

    async def __aenter__(self: B) -> B:
        import asyncio

        self._admit(asyncio.current_task())
        try:
            await asyncio.wrap_future(self._runner.submit(self._begin()))
        except BaseException:
            await await_within(self._cancel(), _GOODBYE_SECONDS)
            raise
        return self

    def __exit__(self, _kind: object, error: BaseException | None, *_: object) -> None:
        if self._leave():
            seconds = self._reply_seconds
            result_within(self._finish(self._end(error)), seconds)

    async def __aexit__(self, _kind: object, error: BaseException | None, *_: object) -> None:
        if self._leave():
            seconds = self._reply_seconds
            await await_within(self._finish(self._end(error)), seconds)

    @abstractmethod
    def _is_coordinated(self) -> bool:
        """Whether the daemon knows of this block, so that its replies are worth waiting for."""

    @abstractmethod
    def _begin(self) -> Flow[None]:
        """Wait for the turn, until `_cancelled` is set."""

    @abstractmethod
    def _abandon(self) -> Flow[None]:
        """Undo `_begin`, however far it got. The block will not run."""

    @abstractmethod
    def _end(self, error: BaseException | None) -> Flow[None]:
        """The block has run, and has raised `error` if that is not None."""

    @property
    def _reply_seconds(self) -> float:
        if sys.is_finalizing():  # the session's thread no longer runs
            return 0
        if not self._is_coordinated():
            return _UNLOCK_SECONDS
        return max(self._driver.connect_seconds, _GOODBYE_SECONDS)

    def _admit(self, caller: object) -> None:
        if self._entered_by:
            kind = type(self).__name__.lower()
            raise RuntimeError(f"a {kind} is entered once: call {kind}() again for another")
        self._runner = Runner(self._driver, self._polled)
        self._entered_by = os.getpid(), caller

    def _leave(self) -> bool:
        """Return whether this process entered the block. A forked child only passes through."""
        return self._entered_by is not None and self._entered_by[0] == os.getpid()

    def _cancel(self) -> Future[None]:
        self._cancelled.set()
        self._leave()
        return self._finish(self._abandon())

    def _finish(self, flow: Flow[None]) -> Future[None]:
        future = self._runner.submit(flow)
        self._runner.close()
        return future
