"""What every route shares: typed input, JSON output, and errors as problem+json."""

import asyncio
import errno
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from gpuledger.api.documents import LeaseState, Problem
from gpuledger.core.effects import Rejected
from gpuledger.daemon.http.redaction import redact
from gpuledger.daemon.http.requests import MAX_BODY_BYTES
from gpuledger.daemon.service import Service
from gpuledger.daemon.socket_folder import SocketFolder

T = TypeVar("T")

SERVICE = web.AppKey("service", Service)
SOCKET_FOLDER = web.AppKey("socket_folder", SocketFolder)
IS_UNIX = web.AppKey("is_unix", bool)
HIDE_PROCESSES = web.AppKey("hide_processes", bool)

REQUEST_SECONDS = 10
_PIECE_BYTES = 64 * 1024
STATUS_OF = {
    "invalid_request": 400,
    "forbidden": 403,
    "unknown_lease": 404,
    "unknown_reservation": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "no_room": 409,
    "never_fits": 409,
    "gpu_unreadable": 409,
    "wrong_state": 409,
    "history_unavailable": 409,
    "body_too_large": 413,
    "unknown_gpu": 422,
    "invalid_holder": 422,
    "too_many_leases": 429,
    "too_many_reservations": 429,
    "too_many_members": 429,
    "too_many_streams": 429,
    "internal_error": 500,
    "overloaded": 503,
}

log = structlog.get_logger()


@dataclass(frozen=True)
class Route:
    """One call of the API. The router and the OpenAPI spec are both built from routes."""

    method: str
    path: str
    handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    returns: Any = None
    body: Any = None
    query: Any = None
    status: int = 200
    guarded: bool = False  # tells OpenAPI that it takes a token; the handler does the checking
    idempotent: bool = False  # takes an Idempotency-Key
    probe: bool = False  # a health check: it fails with a plain 503, and not a Problem
    media_type: str = "application/json"


async def body(request: web.Request, kind: type[T]) -> T:
    """Decode the body as JSON. Content-Type is ignored, because `curl -d` sends a form's."""
    try:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        data = await asyncio.wait_for(request.read(), REQUEST_SECONDS)
        return msgspec.json.decode(data or b"{}", type=kind)
    except web.HTTPRequestEntityTooLarge:
        raise Rejected("body_too_large", f"a body is at most {MAX_BODY_BYTES} bytes") from None
    except asyncio.TimeoutError:
        raise Rejected("request_timeout", f"the body took over {REQUEST_SECONDS} s") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise Rejected("invalid_request", "the body is not encoded as its headers say") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Rejected("invalid_request", f"bad body: {error!s:.300}") from None


def query(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query), kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Rejected("invalid_request", f"bad query: {error!s:.300}") from None


def encode(request: web.Request, document: object, kind: type | None) -> bytes:
    """Encode a document of the type `kind`, redacted if this listener hides processes."""
    return msgspec.json.encode(redact(document, kind) if request.app[HIDE_PROCESSES] else document)


def reply(
    request: web.Request, document: object, status: int = 200, *, kind: type | None = None
) -> web.Response:
    """Reply with JSON. A route that TCP serves must give `kind`, or all of it is withheld."""
    payload = encode(request, document, kind) + b"\n"
    return web.Response(body=payload, status=status, content_type="application/json")


async def send(request: web.Request, payload: bytes) -> web.StreamResponse:
    """Send a large JSON reply in pieces, so that the transport never holds a copy of it."""
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    response.content_length = len(payload) + 1
    await response.prepare(request)
    if request.method != "HEAD":
        for start in range(0, len(payload), _PIECE_BYTES):
            await response.write(payload[start : start + _PIECE_BYTES])
        await response.write(b"\n")
    return response


def problem(code: str, detail: str, lease: LeaseState | None = None) -> web.Response:
    status = HTTPStatus(STATUS_OF[code])
    detail = detail.encode(errors="backslashreplace").decode()
    document = Problem(
        type="about:blank", title=status.phrase, status=status.value, code=code, detail=detail
    )
    if lease:
        document["lease"] = lease
    payload = msgspec.json.encode(document) + b"\n"
    return web.Response(body=payload, status=status, content_type="application/problem+json")


@web.middleware
async def problems(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turn a handler's exception into a problem+json reply."""
    try:
        return await handler(request)
    except Rejected as error:
        return problem(error.code, str(error))
    except web.HTTPNotFound:
        return problem("not_found", "nothing is served at that path: see /v1/openapi.json")
    except web.HTTPMethodNotAllowed as error:
        allowed = ", ".join(sorted(error.allowed_methods))
        response = problem("method_not_allowed", f"that path takes {allowed}")
        response.headers["Allow"] = allowed
        return response
    except ConnectionError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            return problem("overloaded", "the daemon has no file descriptor to spare: try again")
        log.exception("request_failed", method=request.method, path=request.path)
        return problem("internal_error", "the daemon failed on this request: see its log")
