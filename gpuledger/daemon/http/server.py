"""The two HTTP servers: the whole API on the Unix socket, and its read-only part on TCP."""

import asyncio
import contextlib
import ipaddress
import resource
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from gpuledger.core.effects import Rejected
from gpuledger.daemon.http import (
    lease_routes,
    openapi,
    page,
    read_routes,
    reservation_routes,
    routing,
)
from gpuledger.daemon.http.requests import MAX_BODY_BYTES
from gpuledger.daemon.http.routing import REQUEST_SECONDS, Route, problems
from gpuledger.daemon.service import Service
from gpuledger.daemon.socket_folder import SocketFolder

MAX_UNIX_CONNECTIONS = 8192
MAX_TCP_CONNECTIONS = 256  # so that the network cannot use up the descriptors that leases need
_IDLE_SECONDS = 75

Listen = Callable[[socket.socket], Awaitable[None]]


@contextlib.asynccontextmanager
async def serving(
    service: Service, folder: SocketFolder, expose_processes: bool, sock: socket.socket
) -> AsyncIterator[Listen]:
    """Serve on `sock`. Yield a function that switches sockets and keeps open connections."""
    unix = sock.family == socket.AF_UNIX
    loopback = not unix and _is_loopback(sock.getsockname()[0])
    middlewares: list[Middleware] = [_mark_busy, problems, *([_check_host] if loopback else [])]
    app = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
    app[routing.SERVICE], app[routing.SOCKET_FOLDER] = service, folder
    app[routing.IS_UNIX] = unix
    app[routing.HIDE_PROCESSES] = not (unix or loopback or expose_processes)
    local_routes = (*lease_routes.ROUTES, *reservation_routes.ROUTES) if unix else ()
    _add_routes(app, (*local_routes, *read_routes.ROUTES))
    app.add_routes(page.routes())

    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        keepalive_timeout=_IDLE_SECONDS,
        shutdown_timeout=0.5,
    )
    await runner.setup()
    handlers, live = runner.server, dict[_LimitedConnection, None]()
    assert handlers
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)  # a quarter of them is for pidfds
    most = min(MAX_UNIX_CONNECTIONS, files // 2) if unix else min(MAX_TCP_CONNECTIONS, files // 16)
    servers: list[asyncio.Server] = []

    async def listen(sock: socket.socket) -> None:
        if servers:
            servers.pop().close()
        server = await asyncio.get_running_loop().create_server(
            lambda: _LimitedConnection(handlers(), live, most), sock=sock, backlog=1024
        )
        servers.append(server)

    try:
        await listen(sock)
        yield listen
    finally:
        for server in servers:
            server.close()
        service.events.close()
        await runner.cleanup()


class _LimitedConnection(asyncio.Protocol):
    """Wraps aiohttp's protocol, to enforce two timeouts and the limit on connections.

    A connection is aborted if its first request is late, or if it stops reading a reply. At the
    limit, a new connection replaces the oldest one that has no request in progress.
    """

    def __init__(
        self, inner: asyncio.Protocol, live: dict["_LimitedConnection", None], most: int
    ) -> None:
        self._inner, self._live, self._most = inner, live, most  # `live` is oldest first
        self.request_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self.busy = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._abort = cast(asyncio.Transport, transport).abort
        self._live[self] = None
        self.request_timer = asyncio.get_running_loop().call_later(REQUEST_SECONDS, self._abort)
        self._inner.connection_made(transport)
        if len(self._live) > self._most:
            oldest_idle = next(connection for connection in self._live if not connection.busy)
            del self._live[oldest_idle]
            oldest_idle._abort()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self.request_timer, self._write_timer)):
            timer.cancel()
        self._live.pop(self, None)
        self._inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._inner.data_received(data)

    def pause_writing(self) -> None:
        self._write_timer = asyncio.get_running_loop().call_later(REQUEST_SECONDS, self._abort)
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
        self._inner.resume_writing()


def _add_routes(app: web.Application, routes: Sequence[Route]) -> None:
    async def specification(_request: web.Request) -> web.Response:
        return web.json_response(openapi.spec(routes))

    app.add_routes(web.route(route.method, route.path, route.handler) for route in routes)
    app.router.add_get("/v1/openapi.json", specification)


@web.middleware
async def _mark_busy(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Cancel the timeout for the first request, and mark the connection as busy meanwhile."""
    connection = request.transport and request.transport.get_protocol()
    if not (isinstance(connection, _LimitedConnection) and connection.request_timer):
        return await handler(request)
    connection.request_timer.cancel()
    connection.busy = True
    try:
        return await handler(request)
    finally:
        connection.busy = False


@web.middleware
async def _check_host(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Block DNS rebinding. A web page can point its name at 127.0.0.1, but cannot forge Host."""
    host = request.headers.get("Host", "localhost").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if name != "localhost" and not _is_loopback(name):
        raise Rejected("forbidden", "on loopback, the Host must be localhost or a loopback address")
    return await handler(request)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
