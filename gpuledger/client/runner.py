"""Drives flows over the socket: on the caller's thread, or on a thread of their own."""

import contextlib
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from gpuledger.api.errors import DaemonUnavailable, LedgerError, SocketDenied
from gpuledger.client.http import Client
from gpuledger.client.waiting import Flow, Waiter

T = TypeVar("T")

_REPLY_SECONDS = 10
_POLL_REPLY_SECONDS = 2  # a poll is repeated anyway, and holds up the flows behind it


class Driver:
    """Makes a flow's calls and pauses. Each call is tried once, because flows do the retrying."""

    def __init__(self, socket: str | None, connect_seconds: float) -> None:
        # Resolved now: a program may change its folder or its variables while it holds a lease.
        path = socket or os.environ.get("GPULEDGER_SOCKET")
        self._path = path and os.path.abspath(path)
        self.client = Client(self._path, patience_seconds=0)
        self.connect_seconds = connect_seconds
        self._has_answered = False

    def waiter(self, is_cancelled: Callable[[], object], tell: Callable[[str], None]) -> Waiter:
        socket = ""
        with contextlib.suppress(SocketDenied):  # the first call raises this again
            socket = self.client.socket
        return Waiter(time.monotonic, socket, self.connect_seconds, is_cancelled, tell)

    def run(self, flow: Flow[T], reply_seconds: float = _REPLY_SECONDS) -> T:
        try:
            step = next(flow)
            while True:
                try:
                    reply = self._perform(step, reply_seconds)
                except LedgerError as error:
                    self._has_answered = not isinstance(error, DaemonUnavailable)
                    step = flow.throw(error)
                else:
                    step = flow.send(reply)
        except StopIteration as stop:
            result: T = stop.value
            return result

    def _perform(self, step: Callable[[Client], Any] | float, reply_seconds: float) -> Any:
        if not callable(step):
            return time.sleep(step)
        # A frozen daemon accepts connections. So until a daemon has answered, a call must not
        # outlast the connect timeout.
        if not self._has_answered:
            reply_seconds = min(max(self.connect_seconds, 1), reply_seconds)
        client = Client(self._path, patience_seconds=0, timeout_seconds=reply_seconds)
        reply = step(client)
        self._has_answered = True
        return reply


class Polled(Protocol):
    @property
    def poll_seconds(self) -> float | None: ...

    def poll(self) -> Flow[None]: ...


class Runner:
    """One thread that runs flows in the order of their submission, and polls a session between.

    Other threads only wait for a future, and choose for how long. So a frozen daemon holds up no
    signal or exit, and a call that must arrive goes on after its caller has stopped waiting.
    """

    def __init__(self, driver: Driver, session: Polled | None = None) -> None:
        self._driver, self._session = driver, session
        self.pid = os.getpid()
        self._has_failed = False
        self._jobs: queue.SimpleQueue[tuple[Flow[Any], Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="gpuledger", daemon=True).start()

    def submit(self, flow: Flow[T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # so that a caller's timeout cannot cancel it
        self._jobs.put((flow, future))
        return future

    def close(self) -> None:
        """End the thread once the daemon has heard all that it must."""
        self._jobs.put(None)

    def _serve(self) -> None:
        session, is_open = self._session, True
        while (seconds := session.poll_seconds if session else None) or is_open:
            try:
                job = self._jobs.get(timeout=seconds)
            except queue.Empty:
                assert session
                self._poll(session)
                continue
            if job is None:
                is_open = False
                continue
            flow, future = job
            try:
                future.set_result(self._driver.run(flow))
            except Exception as error:
                future.set_exception(error)

    def _poll(self, session: Polled) -> None:
        """No error, such as a log handler's, may end the thread that frees the lock."""
        try:
            self._driver.run(session.poll(), _POLL_REPLY_SECONDS)
        except Exception:
            if not self._has_failed:
                self._has_failed = True
                traceback.print_exc()


def result_within(future: Future[T], seconds: float) -> T | None:
    """The future's result, or None if it is not ready in time."""
    return future.result() if futures.wait([future], seconds).done else None
