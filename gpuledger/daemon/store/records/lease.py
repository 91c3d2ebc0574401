"""The records of a lease, and of what is usual for a configuration."""

from __future__ import annotations

from msgspec import Struct, convert, to_builtins

from gpuledger.api.codes import Code, State
from gpuledger.core.baselines import StartBaseline
from gpuledger.core.lease import Drain, LeaseEntry, Reason, Request, Want
from gpuledger.daemon.store.records.books import Identity
from gpuledger.daemon.store.records.turn import AuditRecord, TurnRecord
from gpuledger.linux.identity import ProcessId


class ReasonRecord(Struct, frozen=True):
    code: str
    sentence: str
    blocker_id: str | None

    @classmethod
    def of(cls, x: Reason) -> ReasonRecord:
        return cls(x.code.value, x.sentence, x.blocker_id)

    def load(self) -> Reason:
        return Reason(Code(self.code), self.sentence, self.blocker_id)


class RequestRecord(Struct, frozen=True):
    name: str
    gpus: tuple[str, ...]
    uid: int
    holder: Identity | None
    key: str | None
    config_key: str | None
    labels: dict[str, str]
    adopt: bool
    exact: bool
    overlap: bool

    @classmethod
    def of(cls, x: Request) -> RequestRecord:
        flags = x.adopt, x.exact, x.overlap
        return cls(x.name, x.gpus, x.uid, x.holder, x.key, x.config_key, x.labels, *flags)

    def load(self) -> Request:
        holder, flags = (
            self.holder and ProcessId(*self.holder),
            (self.adopt, self.exact, self.overlap),
        )
        return Request(
            self.name, self.gpus, self.uid, holder, self.key, self.config_key, self.labels, *flags
        )


class WantRecord(Struct, frozen=True):
    bytes: int | None
    fraction: float | None
    free_fraction: float | None
    min_bytes: int | None
    wait_seconds: float

    @classmethod
    def of(cls, x: Want) -> WantRecord:
        return cls(x.bytes, x.fraction, x.free_fraction, x.min_bytes, x.wait_seconds)

    def load(self) -> Want:
        return Want(
            self.bytes, self.fraction, self.free_fraction, self.min_bytes, self.wait_seconds
        )


class RoomRecord(Struct, frozen=True):
    capacity_bytes: int
    free_bytes: int
    available_bytes: int
    suggested_bytes: int
    unified: bool = False


class LargestRecord(Struct, frozen=True):
    pid: int
    name: str
    bytes: int


class TenantRecord(Struct, frozen=True):
    kind: str
    name: str
    bytes: int
    count: int | None
    largest: LargestRecord | None


class RefusalRecord(Struct, frozen=True):
    gpu: str
    needed_bytes: int
    tenants: list[TenantRecord]


class DrainRecord(Struct, frozen=True):
    began_at: float
    gone_at: float | None
    fell_at: float | None
    held_bytes: int

    @classmethod
    def of(cls, x: Drain) -> DrainRecord:
        return cls(x.began_at, x.gone_at, x.fell_at, x.held_bytes)

    def load(self) -> Drain:
        return Drain(self.began_at, self.gone_at, self.fell_at, self.held_bytes)


class LeaseRecord(Struct, frozen=True, kw_only=True):
    id: str
    request: RequestRecord
    reason: ReasonRecord
    state: str
    changed_at: float
    renewed_at: float
    joined: tuple[Identity, ...]
    want: WantRecord
    place: int
    turn_key: str | None
    turn_caller: Identity | None = None
    unquiet_since: float | None
    rooms: dict[str, RoomRecord]
    refusal: RefusalRecord | None
    warning: str | None
    claims: dict[str, int]
    first_granted_at: float | None
    provisional: bool
    turn_number: int
    turn: TurnRecord | None
    audit: AuditRecord | None
    disturbed: AuditRecord | None
    overdue: bool
    kv_cache_bytes: int | None
    usual_kv_cache_bytes: int | None
    usual_seconds: float | None
    drain: DrainRecord | None

    @classmethod
    def of(cls, x: LeaseEntry) -> LeaseRecord:
        return cls(
            id=x.id,
            request=RequestRecord.of(x.request),
            reason=ReasonRecord.of(x.reason),
            state=x.state.value,
            changed_at=x.changed_at,
            renewed_at=x.renewed_at,
            joined=tuple(x.joined),
            want=WantRecord.of(x.want),
            place=x.place,
            turn_key=x.turn_key,
            turn_caller=x.turn_caller,
            unquiet_since=x.unquiet_since,
            rooms=convert(x.rooms, dict[str, RoomRecord]),
            refusal=convert(x.refusal, RefusalRecord | None),
            warning=x.warning,
            claims=x.claims,
            first_granted_at=x.first_granted_at,
            provisional=x.provisional,
            turn_number=x.turn_number,
            turn=TurnRecord.of(x.turn) if x.turn else None,
            audit=AuditRecord.of(x.audit) if x.audit else None,
            disturbed=AuditRecord.of(x.disturbed) if x.disturbed else None,
            overdue=x.overdue,
            kv_cache_bytes=x.kv_cache_bytes,
            usual_kv_cache_bytes=x.usual_kv_cache_bytes,
            usual_seconds=x.usual_seconds,
            drain=DrainRecord.of(x.drain) if x.drain else None,
        )

    def load(self) -> LeaseEntry:
        return LeaseEntry(
            id=self.id,
            request=self.request.load(),
            reason=self.reason.load(),
            state=State(self.state),
            changed_at=self.changed_at,
            renewed_at=self.renewed_at,
            joined=[ProcessId(*process) for process in self.joined],
            want=self.want.load(),
            place=self.place,
            turn_key=self.turn_key,
            turn_caller=self.turn_caller and ProcessId(*self.turn_caller),
            unquiet_since=self.unquiet_since,
            rooms=to_builtins(self.rooms),
            refusal=to_builtins(self.refusal),
            warning=self.warning,
            claims=self.claims,
            first_granted_at=self.first_granted_at,
            provisional=self.provisional,
            turn_number=self.turn_number,
            turn=self.turn.load() if self.turn else None,
            audit=self.audit.load() if self.audit else None,
            disturbed=self.disturbed.load() if self.disturbed else None,
            overdue=self.overdue,
            kv_cache_bytes=self.kv_cache_bytes,
            usual_kv_cache_bytes=self.usual_kv_cache_bytes,
            usual_seconds=self.usual_seconds,
            drain=self.drain.load() if self.drain else None,
        )


class UsualRecord(Struct, frozen=True):
    seconds: tuple[float, ...]
    kv_cache_bytes: tuple[int, ...]

    @classmethod
    def of(cls, x: StartBaseline) -> UsualRecord:
        return cls(x.seconds, x.kv_cache_bytes)

    def load(self) -> StartBaseline:
        return StartBaseline(self.seconds, self.kv_cache_bytes)
