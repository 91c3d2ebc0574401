"""The calls on leases. They are served on the Unix socket only."""

import hmac
import secrets
from functools import partial

import msgspec
from aiohttp import web

from gpuledger.api.codes import REFUSALS, ExitOutcome, State
from gpuledger.api.documents import LeaseState, Neighbours, NewLease, PastStarts, StartFigures
from gpuledger.core import scheduler
from gpuledger.core.effects import Rejected
from gpuledger.core.lease import ExitReport, LeaseEntry, Request, Want
from gpuledger.daemon import views
from gpuledger.daemon.http import requests
from gpuledger.daemon.http.auth import Peer
from gpuledger.daemon.http.routing import SERVICE, Route, body, problem, query, reply

_HOLDER = "its holder"


async def create(request: web.Request) -> web.Response:
    """Ask for a lease."""
    service = request.app[SERVICE]
    await service.started.wait()
    key = _idempotency_key(request)
    asked = await body(request, requests.LeaseRequest)
    replaced = await _replaced(request)
    peer = Peer.of(request)
    entry = Request(
        name=asked.name,
        gpus=tuple(asked.gpus),
        uid=peer.uid,
        holder=peer.holder(asked.holder_pid),
        key=key,
        config_key=asked.config_key,
        labels=asked.labels,
        adopt=asked.adopt,
        exact=asked.exact or asked.overlap,
        overlap=asked.overlap,
        priority=asked.priority,
        keep_room_seconds=asked.keep_room_seconds,
        gpu_count=asked.gpu_count,
        placement=asked.placement,
    )
    with service.change() as now:
        lease_id = secrets.token_hex(6)
        if replaced in service.ledger.finished and not service.ledger.repeat_of(entry):
            lease_id = service.ledger.vacate_id(service.ledger.finished[replaced], lease_id)
        lease = service.ledger.create(lease_id, entry, asked.want(), now)
        if asked.adopt and asked.full_bytes:
            service.ledger.recall_full_claims(lease, asked.full_bytes)
        service.watch(lease)
    document = await _first_answer(request, lease)
    if lease.state is State.REFUSED:
        return problem(document["reason_code"], document["reason"], document)
    return reply(request, NewLease(**document, token=service.token(lease)), 201)


async def get(request: web.Request) -> web.Response:
    """Read a lease; with `wait`, as soon as it is no longer queued."""
    lease = _find(request)
    await request.app[SERVICE].events.dequeued(lease, query(request, requests.WaitQuery).wait)
    return reply(request, _view(request, lease))


async def ready(request: web.Request) -> web.Response:
    """End the lease's turn, and get its verdict."""
    service, (lease, _) = request.app[SERVICE], _authorise(request)
    said = await body(request, requests.ReadyRequest)
    await _read_for_verdict(request, lease)
    with service.change() as now:
        service.ledger.ready(
            lease,
            now,
            turn=said.turn,
            kv_cache_bytes=said.kv_cache_bytes,
            claim_bytes=said.bytes,
            hand_to=said.hand_to,
        )
    return reply(request, _view(request, lease))


async def ask_turn(request: web.Request) -> web.Response:
    """Queue a running lease for another turn."""
    service, (lease, _) = request.app[SERVICE], _authorise(request)
    asked = await body(request, requests.TurnRequest)
    want = Want(bytes=asked.bytes, wait_seconds=asked.wait_seconds, wake=asked.wake)
    with service.change() as now:
        caller = Peer.of(request).process() if asked.bound else None
        service.ledger.ask_turn(lease, want, _idempotency_key(request), now, caller)
        service.watch(lease)
    document = await _first_answer(request, lease)
    if lease.reason.code in REFUSALS:
        return problem(document["reason_code"], document["reason"], document)
    return reply(request, document)


async def release_turn(request: web.Request) -> web.Response:
    """Withdraw a request for another turn, or pass on the turn in progress."""
    service, (lease, who) = request.app[SERVICE], _authorise(request)
    await _read_for_verdict(request, lease)
    with service.change() as now:
        service.ledger.release_turn(lease, who, now)
    return reply(request, _view(request, lease))


async def join(request: web.Request) -> web.Response:
    """Make the caller, or a container that it has started, a member of the lease."""
    service, (lease, _) = request.app[SERVICE], _authorise(request)
    pid, peer = (await body(request, requests.JoinRequest)).pid, Peer.of(request)
    others = (x for x in service.ledger.leases.values() if x is not lease and x.phase.has_claim)
    member = peer.member(pid, {root for x in others for root in x.roots}) if pid else peer.process()
    with service.change():
        service.ledger.join(lease, member)
    return reply(request, _view(request, lease))


async def renew(request: web.Request) -> web.Response:
    """Keep a lease whose holder the daemon cannot watch."""
    service, (lease, _) = request.app[SERVICE], _authorise(request)
    await body(request, requests.Nothing)
    with service.change() as now:
        service.ledger.renew(lease, now)
    return reply(request, _view(request, lease))


async def report_exit(request: web.Request) -> web.Response:
    """Say how the engine ended: before releasing its lease, or under a lease that goes on."""
    service, (lease, _) = request.app[SERVICE], _authorise(request)
    said = await body(request, requests.ExitRequest)
    with service.change() as now:
        report = ExitReport(said.outcome, said.status, said.signal, said.failure)
        if said.seconds_ago is None:
            service.ledger.report_exit(lease, report)
        else:
            service.ledger.record_exit(lease, report, now - said.seconds_ago, now)
    return reply(request, _view(request, lease))


async def report_start(request: web.Request) -> web.Response:
    """Keep what a clean start logged, under a key of the planner's."""
    service, (lease, _) = request.app[SERVICE], _authorise(request)
    said = await body(request, requests.FiguresRequest)
    with service.change():
        figures = msgspec.convert(msgspec.structs.asdict(said), StartFigures)
        service.ledger.report_start(lease, said.key, figures)
    return reply(request, _view(request, lease))


async def past_starts(request: web.Request) -> web.Response:
    """Read what the latest clean starts with a key logged, oldest first."""
    baseline = request.app[SERVICE].ledger.baseline(query(request, requests.StartsQuery).key)
    return reply(request, PastStarts(starts=list(baseline.figures)))


async def release(request: web.Request) -> web.Response:
    """Leave the queue, or start draining."""
    service, (lease, who) = request.app[SERVICE], _authorise(request)
    asked = query(request, requests.ReleaseQuery)
    await _read_for_verdict(request, lease)
    with service.change() as now:
        if who != _HOLDER and lease.phase.has_claim and not lease.exit:
            service.ledger.report_exit(lease, ExitReport(ExitOutcome.STOPPED))
        keeps_room = asked.keep_room and who == _HOLDER
        service.ledger.release(lease, who, now, freed=asked.freed, keeps_room=keeps_room)
    return reply(request, _view(request, lease))


async def neighbours(request: web.Request) -> web.Response:
    """Read afresh all that is in use on the lease's GPUs and is not its own."""
    service, (lease, _) = request.app[SERVICE], _authorise(request)
    since = service.now()
    await service.read_afresh(lease.gpus)
    if lease.finished:
        raise Rejected("wrong_state", f"{lease.name} is {lease.state.value}")
    cards, now = service.ledger.cards_of(lease), service.now()
    return reply(request, {c.gpu.uuid: views.neighbours(c, lease, since, now) for c in cards})


async def allocated(request: web.Request) -> web.Response:
    """Report that one rank has finished allocating, and what it corrected for."""
    service, (lease, _) = request.app[SERVICE], _authorise(request)
    said = await body(request, requests.AllocatedRequest)
    await _read_for_verdict(request, lease)
    with service.change() as now:
        service.ledger.allocated(lease, said.gpu, said.corrected_bytes, now)
    return reply(request, _view(request, lease))


_LEASE = "/v1/leases/{id}"
_queuing = partial(Route, "POST", idempotent=True)
_guarded = partial(Route, guarded=True)
ROUTES = (
    _queuing(
        "/v1/leases",
        create,
        NewLease,
        requests.LeaseRequest,
        query=requests.CreateQuery,
        status=201,
    ),
    Route("GET", _LEASE, get, LeaseState, query=requests.WaitQuery),
    _guarded("DELETE", _LEASE, release, LeaseState, query=requests.ReleaseQuery),
    _guarded("POST", f"{_LEASE}/ready", ready, LeaseState, requests.ReadyRequest),
    _queuing(f"{_LEASE}/turn", ask_turn, LeaseState, requests.TurnRequest, guarded=True),
    _guarded("DELETE", f"{_LEASE}/turn", release_turn, LeaseState),
    _guarded("POST", f"{_LEASE}/join", join, LeaseState, requests.JoinRequest),
    _guarded("POST", f"{_LEASE}/renew", renew, LeaseState),
    _guarded("POST", f"{_LEASE}/exit", report_exit, LeaseState, requests.ExitRequest),
    _guarded("POST", f"{_LEASE}/start", report_start, LeaseState, requests.FiguresRequest),
    Route("GET", "/v1/starts", past_starts, PastStarts, query=requests.StartsQuery),
    _guarded("GET", f"{_LEASE}/neighbours", neighbours, dict[str, Neighbours]),
    _guarded("POST", f"{_LEASE}/allocated", allocated, LeaseState, requests.AllocatedRequest),
)


def _find(request: web.Request) -> LeaseEntry:
    return request.app[SERVICE].ledger.find(request.match_info["id"])


def _view(request: web.Request, lease: LeaseEntry) -> LeaseState:
    service = request.app[SERVICE]
    return views.lease(service.ledger, lease, service.now())


def _authorise(request: web.Request) -> tuple[LeaseEntry, str]:
    """Return the lease, and who is changing it. A wrong token is rejected even from an operator."""
    lease = _find(request)
    if request.headers.get("Authorization"):
        if _has_token(request, lease):
            return lease, _HOLDER
        raise Rejected("forbidden", f"that is not the token of {lease.name}")
    if (peer := Peer.of(request)).operator:
        return lease, f"an operator (uid {peer.uid})"
    raise Rejected(
        "forbidden",
        f"changing {lease.name} takes its token (Authorization: Bearer TOKEN), or root or the"
        " daemon's user in the daemon's PID namespace",
    )


def _has_token(request: web.Request, lease: LeaseEntry) -> bool:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    given = token.strip().encode(errors="replace")
    expected = request.app[SERVICE].token(lease).encode()
    return scheme.lower() == "bearer" and hmac.compare_digest(given, expected)


async def _replaced(request: web.Request) -> str | None:
    """The id that a new lease may have. A drain that needs only a reading is ended first."""
    service, lease_id = request.app[SERVICE], query(request, requests.CreateQuery).replaces
    lease = service.ledger.leases.get(lease_id) or service.ledger.finished.get(lease_id)
    if not (lease and _has_token(request, lease)):
        return None
    if lease.state is State.DRAINING:
        await service.read_afresh(lease.gpus)
    return lease_id


def _idempotency_key(request: web.Request) -> str | None:
    key = request.headers.get("Idempotency-Key", "")
    if len(key) > requests.MAX_KEY_CHARACTERS or not key.isascii():
        limit = requests.MAX_KEY_CHARACTERS
        raise Rejected("invalid_request", f"an Idempotency-Key is up to {limit} ASCII characters")
    return key or None


async def _first_answer(request: web.Request, lease: LeaseEntry) -> LeaseState:
    """Return the lease's document. If the decision needs only a reading, wait for that first."""
    if lease.reason == scheduler.UNREAD:
        await request.app[SERVICE].read_afresh(lease.gpus)
    return _view(request, lease)


async def _read_for_verdict(request: web.Request, lease: LeaseEntry) -> None:
    """Read a starter's GPUs, so that its verdict covers the whole turn."""
    if lease.state is State.STARTING:
        await request.app[SERVICE].read_afresh(lease.gpus)
