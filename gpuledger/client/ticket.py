"""A client's entry in the ledger: asking for it, reading it, and giving it up."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from gpuledger.api.documents import LeaseState, Status
from gpuledger.api.errors import ApiError, CannotServe, Refused
from gpuledger.client.http import new_key
from gpuledger.client.waiting import OVER, Flow, call, turned_away


class LeaseFields(TypedDict, total=False):
    """The body of `POST /v1/leases`. The client leaves out each field that is None."""

    name: str
    gpus: list[str]
    bytes: int | None
    fraction: float | None
    free_fraction: float | None
    min_bytes: int | None
    wait_seconds: float
    config_key: str | None
    labels: dict[str, str]
    adopt: bool
    exact: bool
    overlap: bool
    priority: int | None
    keep_room_seconds: float | None
    gpu_count: int | None
    placement: str | None
    full_bytes: dict[str, int] | None
    replaces: tuple[str, str]  # an id and its token, which go outside the body


class ExitFields(TypedDict, total=False):
    """The body of `POST /v1/leases/{id}/exit`."""

    outcome: str
    status: int | None
    signal: int | None
    failure: str | None
    seconds_ago: float


def is_first_release(status: Status) -> bool:
    """Whether the daemon is 0.1.0, which rejects the fields for priorities, room and placement."""
    return "reservations" not in status


def config_key(*settings: object) -> str:
    """A digest of what decides a start's KV cache. Starts with the same key are compared."""
    return hashlib.sha256(ascii(settings).encode()).hexdigest()[:32]


def size_covering(claims: Mapping[str, int], capacities: Mapping[str, int]) -> LeaseFields:
    """The bytes or the fraction, whichever is less in all, that covers the claim on every GPU."""
    size_bytes = max(1, *claims.values())  # a claim can be lowered to 0, but not asked for as 0
    known = {uuid: capacities[uuid] for uuid in claims if capacities.get(uuid)}
    # The half byte keeps the daemon's rounding from falling short.
    fraction = max(((claims[uuid] + 0.5) / known[uuid] for uuid in known), default=1)
    if len(known) > 1 and fraction * sum(known.values()) < (size_bytes - 1) * len(known):
        return {"bytes": None, "fraction": min(fraction, 1)}
    return {"bytes": size_bytes, "fraction": None}


@dataclass
class Ticket:
    """One request for a lease. `id` is None until the daemon's reply has arrived.

    A ticket has one idempotency key, so sending it twice gets the same lease.
    """

    fields: LeaseFields
    clock: Callable[[], float]
    id: str | None = None
    token: str | None = None
    lease: LeaseState | None = None  # as the daemon last gave it; replaced whole, never changed
    is_lost: bool = False  # the daemon has refused it, forgotten it, or let it expire
    key: str = field(default_factory=new_key)
    exit: ExitFields | None = None  # how its engine ended, to be sent with the release
    keeps_room: bool = True  # if it asked for that
    _renewed_at: float = 0

    @property
    def renew_seconds(self) -> float:
        """How often to renew a lease that has a TTL."""
        ttl_seconds = self.lease and self.lease["ttl_seconds"]
        return min(ttl_seconds / 6, 10) if ttl_seconds else 10

    def send(self) -> Flow[LeaseState]:
        try:
            lease = yield from call(lambda api: api.create(**self.fields, key=self.key))
        except ApiError as error:
            self.is_lost = True
            if isinstance(error, Refused):
                turned_away(error.lease)
            if error.code == "unknown_gpu":
                why = f"the daemon does not know this container's GPUs ({error})"
                raise CannotServe(why, error.code) from None
            raise
        self.id, self.token, self.lease = lease["id"], lease["token"], lease
        self._renewed_at = self.clock()
        return lease

    def refresh(self, wait_seconds: float = 0) -> Flow[LeaseState | None]:
        """Read the lease, and renew it if that is due. Return None if it is lost."""
        lease_id, wait_seconds = self.id, min(wait_seconds, self.renew_seconds)
        if self.is_lost:
            return None
        if lease_id is None:
            return (yield from self.send())
        try:
            lease = yield from call(lambda api: api.get(lease_id, wait_seconds=wait_seconds))
        except ApiError as error:
            if error.code != "unknown_lease":
                raise
            self.is_lost = True
            return None
        self.lease, self.is_lost = lease, lease["reason_code"] in ("ttl_expired", "holder_gone")
        is_due = lease["ttl_seconds"] and self.clock() - self._renewed_at >= self.renew_seconds
        if is_due and lease["state"] not in OVER:
            with contextlib.suppress(ApiError):  # it has just expired, which the next read shows
                yield from call(lambda api: api.renew(lease_id, self.token))
            self._renewed_at = self.clock()
        return None if self.is_lost else lease

    def report_exit(self, fields: ExitFields) -> Flow[None]:
        if lease_id := self.id:
            with contextlib.suppress(ApiError):  # a 0.1.0 daemon has no such call
                yield from call(lambda api: api.report_exit(lease_id, self.token, **fields))

    def release(self, *, freed: bool) -> Flow[None]:
        """Give the lease up. If the reply to the request was lost, the key finds the lease."""
        with contextlib.suppress(ApiError, CannotServe):  # a rejected release is not retried
            if not self.is_lost:
                lease_id = self.id or (yield from self.send())["id"]
                if self.exit:
                    yield from self.report_exit(self.exit)
                keep = self.keeps_room or not self.fields.get("keep_room_seconds")
                self.lease = yield from call(
                    lambda api: api.release(lease_id, self.token, freed=freed, keep_room=keep)
                )
