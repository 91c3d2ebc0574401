"""Drives flows over the socket: on the caller's thread, or on a thread of their own."""

import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

from gpuledger.api.errors import DaemonUnavailable, LedgerError
from gpuledger.client.http import Client
from gpuledger.client.session import Session
from gpuledger.client.waiting import Flow, Waiter

T = TypeVar("T")

_REPLY_SECONDS = 10


class Driver:
    """Makes a flow's calls and pauses. Each call is tried once, because flows do the retrying."""

    def __init__(self, socket: str | None, connect_seconds: float) -> None:
        # Resolved now: a program may change its folder or its variables while it holds a lease.
        path = socket or os.environ.get("GPULEDGER_SOCKET")
        self.client = Client(path and os.path.abspath(path), patience_seconds=0)
        self._connect_seconds = connect_seconds
        # A frozen daemon accepts connections. Until a daemon has answered, a call must not outlast
        # the connect timeout.
        self._probe_seconds = min(max(connect_seconds, 1), _REPLY_SECONDS)
        self.client.timeout_seconds = self._probe_seconds

    def waiter(self, is_cancelled: Callable[[], object], tell: Callable[[str], None]) -> Waiter:
        return Waiter(time.monotonic, self.client.socket, self._connect_seconds, is_cancelled, tell)

    def run(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                try:
                    reply = self._perform(step)
                except LedgerError as error:
                    step = flow.throw(error)
                else:
                    step = flow.send(reply)
        except StopIteration as stop:
            result: T = stop.value
            return result

    def _perform(self, step: Callable[[Client], Any] | float) -> Any:
        if not callable(step):
            return time.sleep(step)
        try:
            reply = step(self.client)
        except DaemonUnavailable:
            self.client.timeout_seconds = self._probe_seconds
            raise
        self.client.timeout_seconds = _REPLY_SECONDS
        return reply


class Runner:
    """One thread that runs flows in the order of their submission, and polls a session between.

    Other threads only wait for a future, and choose for how long. So a frozen daemon holds up no
    signal or exit, and a call that must arrive goes on after its caller has stopped waiting.
    """

    def __init__(self, driver: Driver, session: Session | None = None) -> None:
        self._driver, self._session = driver, session
        self.pid = os.getpid()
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
                self._driver.run(session.poll())
                continue
            if job is None:
                is_open = False
                continue
            flow, future = job
            try:
                future.set_result(self._driver.run(flow))
            except Exception as error:
                future.set_exception(error)


def result_within(future: Future[T], seconds: float) -> T | None:
    """The future's result, or None if it is not ready in time."""
    return future.result() if futures.wait([future], seconds).done else None
