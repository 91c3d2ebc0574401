"""One method for each call of the lease API, retried through a daemon restart."""

import contextlib
import http.client
import json
import os
import socket as sockets
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, cast
from urllib.parse import quote, urlencode

from gpuledger.api.address import denial, socket_path
from gpuledger.api.documents import (
    History,
    LeaseState,
    Neighbours,
    NewLease,
    PastStarts,
    Problem,
    Reservation,
    StartFigures,
    Status,
)
from gpuledger.api.errors import ApiError, DaemonUnavailable, Refused

Document = dict[str, Any]  # public since 0.1.0; replies have the types of api/documents.py
T = TypeVar("T")

RETRY_SECONDS = 0.05
_SILENCE_SECONDS = 45  # an event stream has a heartbeat every 15 s


class Client:
    """Calls the daemon, and returns its JSON as docs/api.md describes it.

    A call is repeated until the daemon answers or `patience_seconds` have passed; every call is
    safe to repeat. One attempt waits `timeout_seconds` for its reply, which must cover the
    daemon's own deadline for NVML. Each call has its own connection, so threads may share a client.
    """

    def __init__(
        self,
        socket: str | None = None,
        *,
        patience_seconds: float = 10,
        timeout_seconds: float = 10,
    ) -> None:
        self._given = socket
        self._patience_seconds = patience_seconds
        self._timeout_seconds = timeout_seconds

    @property
    def socket(self) -> str:
        """The socket's path. It is looked up for each attempt: the daemon may yet create it."""
        return socket_path(self._given)

    def status(self) -> Status:
        return self._call(Status, "GET", "/v1/status")

    def history(self, **query: str | float | None) -> History:
        return self._call(History, "GET", f"/v1/history?{urlencode(_given(query))}")

    def events(self) -> Iterator[tuple[str, str]]:
        """Yield the name and JSON of each event, after an empty `open`, until the stream ends."""
        address, kind = self.socket, ""
        connection = _Connection(address, timeout=_SILENCE_SECONDS)
        with contextlib.closing(connection), _translating_errors(address):
            connection.request("GET", "/v1/events?all=true")
            response = connection.getresponse()
            if response.status != 200:
                _read(response)
            yield "open", ""
            for line in response:
                field, _, value = line.decode().rstrip().partition(": ")
                if field == "event":
                    kind = value
                elif field == "data":
                    yield kind, value

    def create(
        self,
        name: str,
        gpus: Sequence[str],
        *,
        key: str | None = None,
        replaces: tuple[str, str] | None = None,
        **fields: Any,
    ) -> NewLease:
        """Ask for a lease. Pass the same `key` to ask again after DaemonUnavailable.

        `replaces` is the id and token of a lease that has ended, for the new one to have.
        """
        body = {"name": name, "gpus": list(gpus), **fields}
        lease_id, token = replaces or (None, None)
        path = f"/v1/leases?{urlencode(_given({'replaces': lease_id}))}".rstrip("?")
        return self._call(NewLease, "POST", path, token, body, key or new_key())

    def get(self, lease_id: str, *, wait_seconds: float = 0) -> LeaseState:
        path = _path(lease_id, f"?wait={wait_seconds:.3f}")
        return self._call(LeaseState, "GET", path, wait_seconds=wait_seconds)

    def ready(
        self,
        lease_id: str,
        token: str | None = None,
        *,
        turn: int | None = None,
        kv_cache_bytes: int | None = None,
        bytes: int | None = None,  # noqa: A002
        hand_to: str | None = None,
    ) -> LeaseState:
        body = {"turn": turn, "kv_cache_bytes": kv_cache_bytes, "bytes": bytes, "hand_to": hand_to}
        return self._call(LeaseState, "POST", _path(lease_id, "/ready"), token, body)

    def turn(
        self,
        lease_id: str,
        token: str | None = None,
        *,
        bytes: int | None = None,  # noqa: A002
        wait_seconds: float = 0,
        bound: bool = False,
        wake: bool = False,
        key: str | None = None,
    ) -> LeaseState:
        body = {"bytes": bytes, "wait_seconds": wait_seconds, "bound": bound, "wake": wake or None}
        return self._call(
            LeaseState, "POST", _path(lease_id, "/turn"), token, body, key or new_key()
        )

    def release_turn(self, lease_id: str, token: str | None = None) -> LeaseState:
        return self._call(LeaseState, "DELETE", _path(lease_id, "/turn"), token)

    def join(
        self, lease_id: str, token: str | None = None, *, pid: int | None = None
    ) -> LeaseState:
        return self._call(LeaseState, "POST", _path(lease_id, "/join"), token, {"pid": pid})

    def renew(self, lease_id: str, token: str | None = None) -> LeaseState:
        return self._call(LeaseState, "POST", _path(lease_id, "/renew"), token)

    def release(
        self,
        lease_id: str,
        token: str | None = None,
        *,
        freed: bool = False,
        keep_room: bool = True,
    ) -> LeaseState:
        query = {"freed": "true" if freed else None, "keep_room": None if keep_room else "false"}
        path = _path(lease_id, f"?{urlencode(_given(query))}".rstrip("?"))
        return self._call(LeaseState, "DELETE", path, token)

    def report_exit(self, lease_id: str, token: str | None = None, **fields: Any) -> LeaseState:
        """Say how the engine ended. Call it before `release`."""
        return self._call(LeaseState, "POST", _path(lease_id, "/exit"), token, fields)

    def report_start(
        self, lease_id: str, token: str | None, key: str, figures: StartFigures
    ) -> LeaseState:
        body = {"key": key, **figures}
        return self._call(LeaseState, "POST", _path(lease_id, "/start"), token, body)

    def past_starts(self, key: str) -> PastStarts:
        return self._call(PastStarts, "GET", f"/v1/starts?{urlencode({'key': key})}")

    def neighbours(self, lease_id: str, token: str | None = None) -> dict[str, Neighbours]:
        return self._call(dict[str, Neighbours], "GET", _path(lease_id, "/neighbours"), token)

    def allocated(
        self, lease_id: str, token: str | None = None, *, gpu: str, corrected_bytes: int | None
    ) -> LeaseState:
        body = {"gpu": gpu, "corrected_bytes": corrected_bytes}
        return self._call(LeaseState, "POST", _path(lease_id, "/allocated"), token, body)

    def reserve(self, name: str, gpus: Sequence[str], **fields: Any) -> Reservation:
        body = {"name": name, "gpus": list(gpus), **fields}
        return self._call(Reservation, "POST", "/v1/reservations", body=body)

    def release_reservation(self, reservation_id: str) -> Reservation:
        return self._call(
            Reservation, "DELETE", f"/v1/reservations/{quote(reservation_id, safe='')}"
        )

    def _call(
        self,
        returns: type[T],
        method: str,
        path: str,
        token: str | None = None,
        body: Document | None = None,
        key: str | None = None,
        wait_seconds: float = 0,
    ) -> T:
        headers = {"Content-Type": "application/json"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        if key:
            headers["Idempotency-Key"] = key
        payload = None if body is None else json.dumps(_given(body)).encode()
        deadline = time.monotonic() + self._patience_seconds
        while True:
            address = self.socket
            connection = _Connection(address, timeout=wait_seconds + self._timeout_seconds)
            try:
                with contextlib.closing(connection), _translating_errors(address):
                    connection.request(method, path, payload, headers)
                    return cast(T, _read(connection.getresponse()))
            except DaemonUnavailable:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(RETRY_SECONDS)


def new_key() -> str:
    """A fresh idempotency key."""
    return os.urandom(16).hex()


class _Connection(http.client.HTTPConnection):
    def __init__(self, address: str, timeout: float) -> None:
        super().__init__("localhost", timeout=timeout)
        self._address = address

    def connect(self) -> None:
        self.sock = sockets.socket(sockets.AF_UNIX, sockets.SOCK_STREAM)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._address)


@contextlib.contextmanager
def _translating_errors(address: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise denial(address) from None
    except (OSError, http.client.HTTPException) as error:
        why = getattr(error, "strerror", None) or str(error)
        raise DaemonUnavailable(
            f"no daemon answers at {address} ({why}): start `gpuledger serve`, or"
            " point GPULEDGER_SOCKET at its socket"
        ) from None


def _read(response: http.client.HTTPResponse) -> object:
    try:
        document = json.loads(response.read())
    except ValueError:
        document = None
    failed = response.status >= 400
    if response.status >= 500 or not isinstance(document, dict) or failed != ("code" in document):
        raise http.client.HTTPException(f"an unusable reply, HTTP {response.status}")
    if failed:
        raise (Refused if "lease" in document else ApiError)(cast(Problem, document))
    return document


def _path(lease_id: str, rest: str) -> str:
    return f"/v1/leases/{quote(lease_id, safe='')}{rest}"


def _given(fields: Document) -> Document:
    return {name: value for name, value in fields.items() if value is not None}
