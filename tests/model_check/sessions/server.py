"""The daemon's real route handlers and the client's real calls, joined without a socket.

A handler is a coroutine that only awaits the service. Here the service's waits are in simulated
time, so the clockwork can run a handler like any other actor.
"""

import json
import re
import types
from dataclasses import dataclass
from http.client import HTTPException
from types import SimpleNamespace
from unittest import mock
from urllib.parse import parse_qsl

import msgspec

from gpuledger.api import documents
from gpuledger.api.codes import State
from gpuledger.api.errors import DaemonUnavailable
from gpuledger.client import http
from gpuledger.core.effects import Rejected
from gpuledger.daemon.http import lease_routes, read_routes, routing
from gpuledger.daemon.service import Service
from tests.model_check.clockwork import Signal
from tests.model_check.daemon import Daemon
from tests.model_check.sessions.lock import Flock

REPLY_SECONDS = 2
_ROUTES = [
    (route.method, re.compile(route.path.replace("{id}", "(?P<id>[^/]+)")), route.handler)
    for route in (*lease_routes.ROUTES, *read_routes.ROUTES)
]


@dataclass
class Exchange:
    """One request, with the attributes that handlers read, and then its response."""

    method: str
    path: str
    query: dict
    headers: dict
    payload: bytes
    wait_seconds: float
    caller: object = None  # the process's id, if the daemon can see it
    has_hung_up: bool = False
    response: object = None


class Requests(http.Client):
    """A client whose methods return their request, instead of sending it."""

    def _call(self, returns, method, path, token=None, body=None, key=None, wait_seconds=0):
        path, _, query = path.partition("?")
        headers = {"Authorization": token and f"Bearer {token}", "Idempotency-Key": key or ""}
        payload = json.dumps(http._given(body or {})).encode()
        return Exchange(method, path, dict(parse_qsl(query)), headers, payload, wait_seconds)


class Peer:
    """What the kernel would say about a caller."""

    uid, operator = 0, True

    def __init__(self, exchange):
        if exchange.has_hung_up:
            raise Rejected("invalid_holder", "the caller has hung up")
        self.process = self.holder = lambda *_: exchange.caller


async def _body(exchange, kind):
    return msgspec.json.decode(exchange.payload, type=kind)


def without_sockets():
    """A context in which the lease routes read an Exchange."""
    return mock.patch.multiple(lease_routes, body=_body, Peer=SimpleNamespace(of=Peer))


class Server(Daemon):
    """The simulated daemon, with the methods of `Service` that the routes use."""

    _secret = b"secret"
    change, token = Service.change, Service.token

    def __init__(self, world, rules, after_step, path):
        def notify(effects):
            after_step(effects)
            if effects:
                self._changed.fire()

        super().__init__(world, rules, notify, path)
        self.lock_holders = {}
        self.events = self.started = self
        self.is_listening = False
        self.loss = 0  # the chance that a reply does not arrive
        self._changed = Signal(world)
        self._open = {}  # by the task of each request in progress: the signal for its caller

    def start(self):
        super().start()
        self.is_listening = True
        lock = Flock(self.lock_holders, self.now)
        self.ledger.adoptions.suspect_all = not lock.take(shared=False)
        lock.release()

    def kill(self):
        super().kill()
        self.is_listening = False
        while self._open:
            task, over = self._open.popitem()
            task.cancel()
            over.fire()

    def send(self, step, caller=None, *, is_deaf=False):
        """Make one call of a flow, and return its document or raise its error, as `Client` does."""
        world, over = self.world, Signal(self.world)
        exchange = step(Requests())
        exchange.caller = caller
        deadline = world.now + exchange.wait_seconds + REPLY_SECONDS
        if self.is_listening:
            task = world.start(self._serve(exchange, lambda: self._open.pop(task).fire()))
            self._open[task] = over
            yield over.wait(deadline - world.now)
        exchange.has_hung_up = True
        if exchange.response is not None and (is_deaf or world.chance(self.loss)):
            exchange.response = None
            yield world.random.choice([0, 0, deadline - world.now])
        if (response := exchange.response) is None:
            raise DaemonUnavailable("no daemon answers")
        try:
            return http._read(SimpleNamespace(status=response.status, read=lambda: response.body))
        except HTTPException as error:
            raise AssertionError(response.body) from error

    def _serve(self, exchange, finish):
        exchange.app = {routing.SERVICE: self, routing.HIDE_PROCESSES: False, routing.IS_UNIX: True}
        yield 0.001
        yield from self._while_frozen()
        handler, exchange.match_info = next(
            (handler, match)
            for method, pattern, handler in _ROUTES
            if method == exchange.method and (match := pattern.fullmatch(exchange.path))
        )
        steps = handler(exchange)
        try:
            while True:
                yield steps.send(None)
                yield from self._while_frozen()
        except StopIteration as stop:
            exchange.response = stop.value
        except Rejected as error:
            exchange.response = routing.problem(error.code, str(error))
        finish()

    def _while_frozen(self):
        while not self.up:
            yield 0.05

    # The rest of `Service`.

    def about(self):
        return documents.Daemon(version="0", driver_version="0", host_pids=True, simulated=None)

    async def wait(self):
        """No request is served before the first reading, so the daemon has started."""

    def watch(self, lease):
        """Every step of the simulated daemon looks for holders that have exited."""

    @types.coroutine
    def read_afresh(self, uuids):
        yield from self._read_afresh(uuids)

    @types.coroutine
    def dequeued(self, lease, seconds):
        until = self.world.now + seconds
        while lease.state is State.QUEUED and self.world.now < until:
            yield self._changed.wait(until - self.world.now)
