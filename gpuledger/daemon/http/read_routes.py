"""The calls that change nothing. They are served on the Unix socket and on TCP."""

import asyncio
from functools import partial

from aiohttp import web
from prometheus_client.exposition import choose_encoder

from gpuledger.api.documents import Entry, FindingEvent, History, LeaseState, Status
from gpuledger.daemon import views
from gpuledger.daemon.http import routing
from gpuledger.daemon.http.requests import EventsQuery, HistoryQuery
from gpuledger.daemon.http.routing import IS_UNIX, SERVICE, SOCKET_FOLDER, Route, encode, reply

_HEARTBEAT_SECONDS = 15
_EVENT_TYPES = {"lease": LeaseState, "finding": FindingEvent, "entry": Entry}


async def status(request: web.Request) -> web.Response:
    """Read the whole ledger."""
    service = request.app[SERVICE]
    if request.app[IS_UNIX]:  # the status page answers even while the driver is starting
        await service.started.wait()
    return reply(request, views.status(service.ledger, service.about(), service.now()), kind=Status)


async def past(request: web.Request) -> web.StreamResponse:
    """Read past turns, exits and findings, newest first; with `points`, memory over time."""
    asked = routing.query(request, HistoryQuery)
    async with request.app[SERVICE].history.answer(asked, partial(encode, request)) as payload:
        return await routing.send(request, payload)


async def events(request: web.Request) -> web.StreamResponse:
    """Follow changes as server-sent events: `lease`, `finding`, and on request `entry`."""
    wants_entries = routing.query(request, EventsQuery).entries
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-store"}
    with request.app[SERVICE].events.stream() as stream:
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        await response.write(b": listening\n\n")
        while True:
            try:
                event = await asyncio.wait_for(stream.get(), _HEARTBEAT_SECONDS)
            except asyncio.TimeoutError:
                await response.write(b": still here\n\n")
                continue
            if event is None:
                return response
            name, document = event
            if name == "entry" and not wants_entries:
                continue
            data = encode(request, document, _EVENT_TYPES[name])
            await response.write(b"event: %s\ndata: %s\n\n" % (name.encode(), data))


async def metrics(request: web.Request) -> web.Response:
    """Read the Prometheus metrics. A scrape never waits for NVML."""
    encoder, content_type = choose_encoder(request.headers.get("Accept", ""))
    payload = encoder(request.app[SERVICE].metrics.registries[request.app[routing.HIDE_PROCESSES]])
    return web.Response(body=payload, headers={"Content-Type": content_type})


async def healthz(request: web.Request) -> web.Response:
    """Succeeds while the loop runs and the socket is in place, whatever the driver or disk does."""
    if request.app[SOCKET_FOLDER].is_reachable():
        return web.Response(text="ok\n")
    return web.Response(text="the daemon's socket is not in place: see its log\n", status=503)


async def readyz(request: web.Request) -> web.Response:
    """Succeeds while the daemon is healthy and any GPU can be read, and is 503 otherwise."""
    service = request.app[SERVICE]
    now = service.now()
    if any(not card.stale(now) for card in service.ledger.cards.values()):
        return await healthz(request)
    return web.Response(text="no GPU can be read: see `gpuledger doctor`\n", status=503)


ROUTES = (
    Route("GET", "/v1/status", status, Status),
    Route("GET", "/v1/history", past, History, query=HistoryQuery),
    Route("GET", "/v1/events", events, query=EventsQuery, media_type="text/event-stream"),
    Route("GET", "/metrics", metrics, media_type="text/plain"),
    Route("GET", "/healthz", healthz, probe=True, media_type="text/plain"),
    Route("GET", "/readyz", readyz, probe=True, media_type="text/plain"),
)
