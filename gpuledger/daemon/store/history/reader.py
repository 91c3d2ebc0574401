"""Runs history queries off the loop, and bounds the memory and the threads that they take."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import msgspec

from gpuledger.api.documents import History
from gpuledger.core.effects import Rejected
from gpuledger.daemon.http.requests import HistoryQuery
from gpuledger.daemon.store.history import queries
from gpuledger.daemon.worker import BlockingWorker

MAX_REQUESTS = 32
_MAX_REPLIES = 3  # being built or sent
_STUCK_SECONDS = 3

_Encode = Callable[[object, type], bytes]  # takes a document and its type


class HistoryReader:
    """One query runs at a time, on a thread that the store's writes do not share."""

    def __init__(self, path: Path, before_query: Callable[[], None]) -> None:
        self._path, self._before_query = path, before_query
        self._worker = BlockingWorker("history")
        self._replies = asyncio.Semaphore(_MAX_REPLIES)
        self._requests = 0

    @contextlib.asynccontextmanager
    async def answer(self, query: HistoryQuery, encode: _Encode) -> AsyncIterator[bytes]:
        """Yield the reply as JSON. Send it inside the block, so that the limits cover it."""
        if self._requests >= MAX_REQUESTS:
            raise Rejected("overloaded", f"{MAX_REQUESTS} history queries are waiting: try again")
        self._requests += 1
        try:
            async with self._replies:
                yield await self._read(query, encode)
        finally:
            self._requests -= 1

    def close(self) -> None:
        self._worker.stop()

    async def _read(self, query: HistoryQuery, encode: _Encode) -> bytes:
        def read() -> bytes:
            self._before_query()
            history = queries.read(self._path, query, lambda *item: msgspec.Raw(encode(*item)))
            return encode(history, History)

        if self._worker.backlog > _MAX_REPLIES:  # queries that timed out are still queued
            raise Rejected("history_unavailable", "the store is still busy with an earlier query")
        try:
            return await self._worker.run(read, _STUCK_SECONDS)
        except (OSError, sqlite3.Error) as error:  # a TimeoutError is an OSError
            raise Rejected("history_unavailable", f"the store cannot be read: {error}") from None
