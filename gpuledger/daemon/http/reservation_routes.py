"""The calls on reservations. They are served on the Unix socket only."""

from aiohttp import web

from gpuledger.api.documents import Reservation, Reservations
from gpuledger.core.effects import Rejected
from gpuledger.core.reservation import Origin
from gpuledger.daemon import reservations, views
from gpuledger.daemon.http import requests
from gpuledger.daemon.http.auth import Peer
from gpuledger.daemon.http.routing import SERVICE, Route, body, reply

_OPERATOR = "root or the daemon's user, in the daemon's PID namespace"


async def list_reservations(request: web.Request) -> web.Response:
    """List the reservations, kept room included."""
    service = request.app[SERVICE]
    found = views.reservations(service.ledger, service.now())
    return reply(request, Reservations(reservations=found))


async def reserve(request: web.Request) -> web.Response:
    """Make a reservation, or replace the one with its name."""
    service, peer = request.app[SERVICE], Peer.of(request)
    if not peer.operator:
        raise Rejected("forbidden", f"only an operator can reserve memory: {_OPERATOR}")
    asked = await body(request, requests.ReservationRequest)
    await service.started.wait()
    await service.read_afresh(asked.gpus)
    with service.change() as now:
        entry = reservations.make(service.ledger, asked, peer.uid, Origin.OPERATOR, now)
        service.ledger.reserve(entry, now)
        service.watch_reservation(entry)
    return reply(request, views.reservation(service.ledger, entry, now), 201)


async def release_reservation(request: web.Request) -> web.Response:
    """End a reservation. A user may end the room that was kept for their own lease."""
    service, peer = request.app[SERVICE], Peer.of(request)
    entry = service.ledger.reservations.get(request.match_info["id"])
    if entry is None:
        raise Rejected("unknown_reservation", "no reservation has that id: it may have ended")
    if not (peer.operator or (entry.origin.is_for_one_grant and entry.uid == peer.uid)):
        raise Rejected("forbidden", f"only an operator can release {entry.name}: {_OPERATOR}")
    with service.change() as now:
        document = views.reservation(service.ledger, entry, now)
        service.ledger.end_reservation(entry, f"uid {peer.uid} released it")
    return reply(request, document)


_PATH = "/v1/reservations"
ROUTES = (
    Route("GET", _PATH, list_reservations, Reservations),
    Route("POST", _PATH, reserve, Reservation, requests.ReservationRequest, status=201),
    Route("DELETE", _PATH + "/{id}", release_reservation, Reservation),
)
