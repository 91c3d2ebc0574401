"""Reads the status from several daemons' read-only listeners at once.

Each request has a thread, because a name lookup cannot be interrupted. Nothing waits for a thread
past the timeout, and the threads do not keep the process alive.
"""

import contextlib
import http.client
import socket
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from gpuledger.api.documents import Status
from gpuledger.cli.fleet import replies
from gpuledger.units import MIB, format_duration, format_size

_MAX_BYTES = 4 * MIB

_Connector = Callable[..., http.client.HTTPConnection]


class NodeReply(NamedTuple):
    """A node's status, or why there is none. With neither, its first answer is still awaited."""

    url: str
    status: Status | None = None
    error: str | None = None

    @property
    def address(self) -> str:
        return self.url.removeprefix("http://")


class Fleet:
    def __init__(self, urls: Sequence[str], timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._replies = {url: NodeReply(url) for url in urls}
        self._requests: dict[str, _StatusRequest] = {}
        self._connectors: dict[str, _Connector] = {"http": http.client.HTTPConnection}
        if any(url.startswith("https:") for url in urls):
            import ssl  # the launcher may run on a Python that has none

            context = ssl.create_default_context()  # shared, as it is slow to make
            self._connectors["https"] = partial(http.client.HTTPSConnection, context=context)

    def read(self, wait_seconds: float | None = None) -> list[NodeReply]:
        """Ask each node that is not still being asked, and return the latest word from each.

        It waits until the timeout, or for `wait_seconds`. A late answer shows in the next call.
        """
        self._collect(time.monotonic())
        asked = {url: self._ask(url) for url in self._replies if url not in self._requests}
        self._requests |= asked
        end = time.monotonic() + (self._timeout_seconds if wait_seconds is None else wait_seconds)
        for request in asked.values():
            request.join(min(end, request.deadline) - time.monotonic())
        self._collect(end)
        return list(self._replies.values())

    def _ask(self, url: str) -> "_StatusRequest":
        parts = urlsplit(url)
        connection = self._connectors[parts.scheme](parts.netloc, timeout=self._timeout_seconds)
        return _StatusRequest(connection, f"{parts.path}/v1/status", self._timeout_seconds)

    def _collect(self, now: float) -> None:
        """Replies are parsed here, so that the time for it counts against no node's timeout."""
        for url, request in list(self._requests.items()):
            if not request.is_alive():
                del self._requests[url]
            elif now >= request.deadline:
                request.hang_up()
            else:
                continue
            try:
                self._replies[url] = NodeReply(url, replies.parse(request.body()))
            except ValueError as error:
                self._replies[url] = NodeReply(url, error=str(error))


class _StatusRequest(threading.Thread):
    """http.client follows no redirect and uses no proxy, so only the given host is contacted."""

    def __init__(
        self, connection: http.client.HTTPConnection, path: str, timeout_seconds: float
    ) -> None:
        super().__init__(daemon=True)
        self.deadline = time.monotonic() + timeout_seconds
        self._connection, self._path = connection, path
        self._socket: socket.socket | None = None
        self._outcome: bytes | str = f"timed out after {format_duration(timeout_seconds)}"
        self.start()

    def run(self) -> None:
        outcome: bytes | str
        try:
            with contextlib.closing(self._connection):
                outcome = self._fetch()
        except (OSError, http.client.HTTPException, ValueError) as error:
            outcome = _why(error)
        if time.monotonic() < self.deadline:
            self._outcome = outcome

    def body(self) -> bytes:
        """Return the reply. The ValueError says why there is none."""
        if isinstance(self._outcome, str):
            raise ValueError(self._outcome)
        return self._outcome

    def hang_up(self) -> None:
        """End the request. A socket's timeout is for each read, which a slow sender can outlast."""
        self.deadline = float("-inf")
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _fetch(self) -> bytes:
        self._connection.request("GET", self._path)
        self._socket = self._connection.sock
        with self._connection.getresponse() as response:
            if response.status != 200:
                raise ValueError(f"it replied with HTTP {response.status}")
            body = bytearray()
            # Not `read(n)`: given a chunk of negative size, that reads with no limit.
            while piece := response.read1(1 << 16):
                body += piece
                if len(body) > _MAX_BYTES:
                    raise ValueError(f"its reply is over {format_size(_MAX_BYTES)}")
            return bytes(body)


def _why(error: Exception) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "connection refused (a daemon listens only on loopback unless it has --listen)"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return str(error) if isinstance(error, ValueError) else "its reply is not HTTP"
