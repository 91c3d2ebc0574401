"""The calls that change nothing. They are served on the Unix socket and on TCP."""

import asyncio
from functools import partial

from aiohttp import web
from prometheus_client.exposition import choose_encoder

from gpuledger.api.documents import (
    Entry,
    FindingEvent,
    History,
    LeaseState,
    ReservationEvent,
    Status,
)
from gpuledger.daemon import views
from gpuledger.daemon.http import routing
from gpuledger.daemon.http.requests import EventsQuery, HistoryQuery
from gpuledger.daemon.http.routing import IS_UNIX, SERVICE, SOCKET_FOLDER, Route, encode, reply

_HEARTBEAT_SECONDS = 15
# A 0.1.0 reader may take any event for one of the first two kinds, so the others are opt-in.
_FIRST_EVENTS = {"lease": LeaseState, "finding": FindingEvent}
_ALL_EVENTS = _FIRST_EVENTS | {"entry": Entry, "reservation": ReservationEvent}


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
    """Follow changes as server-sent events: `lease` and `finding`, or with `all`, every kind."""
    kinds = _ALL_EVENTS if routing.query(request, EventsQuery).all else _FIRST_EVENTS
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
            if name not in kinds:
                continue
            data = encode(request, document, kinds[name])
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
