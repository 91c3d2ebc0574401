"""The records of a lease, and of what is usual for a configuration."""

from __future__ import annotations

from msgspec import convert, field, to_builtins

from gpuledger.api.codes import State
from gpuledger.core.baselines import StartBaseline
from gpuledger.core.lease import (
    Answer,
    Basis,
    ByPidfd,
    ByTtl,
    Claim,
    LeaseEntry,
    Phase,
    QueueEntry,
    Request,
)
from gpuledger.core.memory.audit import Audit
from gpuledger.daemon.store.records.base import Identity, Record
from gpuledger.daemon.store.records.turn import AuditRecord, TurnRecord

_PHASES = {phase.state: phase for phase in Phase if phase is not Phase.REQUEUED}


class ReasonRecord(Record, frozen=True):
    code: str
    sentence: str
    blocker_id: str | None


class RequestRecord(Record, frozen=True):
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
    priority: int = 0
    keep_room_seconds: float = 0
    gpu_count: int | None = None
    placement: str = "spread"


class WantRecord(Record, frozen=True):
    bytes: int | None
    fraction: float | None
    free_fraction: float | None
    min_bytes: int | None
    wait_seconds: float
    wake: bool = False


class RoomRecord(Record, frozen=True):
    capacity_bytes: int
    free_bytes: int
    available_bytes: int
    suggested_bytes: int
    unified: bool = False


class LargestRecord(Record, frozen=True):
    pid: int
    name: str
    bytes: int


class TenantRecord(Record, frozen=True):
    kind: str
    name: str
    bytes: int
    count: int | None
    largest: LargestRecord | None


class RefusalRecord(Record, frozen=True):
    gpu: str
    needed_bytes: int
    tenants: list[TenantRecord]


class DrainRecord(Record, frozen=True):
    began_at: float
    gone_at: float | None
    fell_at: float | None
    held_bytes: int


class ExitRecord(Record, frozen=True):
    outcome: str
    status: int | None
    signal: int | None
    failure: str | None


class LeaseRecord(Record, frozen=True, kw_only=True):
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
    peak_bytes: dict[str, int] = field(default_factory=dict)
    exit: ExitRecord | None = None
    largest_claims: dict[str, int] = field(default_factory=dict)
    fits_on: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, x: LeaseEntry) -> LeaseRecord:
        turn, asked = x.last_turn, x.asked
        return cls.copy(
            x,
            request=RequestRecord.copy(x.request, placement=x.request.placement.value),
            reason=ReasonRecord.copy(x.reason, code=x.reason.code.value),
            state=x.state.value,
            renewed_at=x.liveness.heard_at,
            want=WantRecord.copy(asked.want),
            place=asked.place,
            turn_key=asked.turn_key,
            turn_caller=asked.turn_caller,
            unquiet_since=asked.unquiet_since,
            rooms=convert(x.answer.rooms, dict[str, RoomRecord]),
            refusal=convert(x.answer.refusal, RefusalRecord | None),
            warning=x.answer.warning,
            fits_on=x.answer.fits_on,
            claims=x.claim.by_gpu,
            provisional=x.claim.provisional,
            turn_number=x.turns_granted,
            turn=turn and TurnRecord.of(turn),
            audit=turn and turn.audit and AuditRecord.of(turn.audit),
            overdue=bool(turn and turn.overdue),
            disturbed=x.disturbed and AuditRecord.of(x.disturbed),
            drain=x.drain and DrainRecord.copy(x.drain),
            exit=x.exit and ExitRecord.copy(x.exit, outcome=x.exit.outcome.value),
        )

    def _check(self) -> None:
        """Reject a row whose fields contradict each other, because the core relies on them."""
        state, gpus = State(self.state), set(self.request.gpus)
        if not gpus or self.claims.keys() != gpus:
            raise ValueError("its claims are not for its GPUs")
        if self.turn.watches.keys() != gpus if self.turn else _PHASES[state].has_claim:
            raise ValueError("it has had a grant, and has no turn on its GPUs")
        if state is State.DRAINING and not self.drain:
            raise ValueError("it is draining, and has no drain")
        if self.disturbed and not self.disturbed.movers:
            raise ValueError("it was disturbed by nobody")

    def load(self) -> LeaseEntry:
        self._check()
        request, asked = self.request.into(Request), self.into(QueueEntry)
        holder, state = request.holder, State(self.state)
        audit = self.audit.into(Audit) if self.audit else None
        return self.into(
            LeaseEntry,
            request=request,
            liveness=ByPidfd(holder, self.renewed_at) if holder else ByTtl(self.renewed_at),
            claim=Claim(self.claims, asked.want.basis if self.provisional else Basis.FIXED),
            asked=asked,
            phase=Phase.REQUEUED if state is State.QUEUED and self.turn else _PHASES[state],
            answer=Answer(
                to_builtins(self.rooms), to_builtins(self.refusal), self.warning, self.fits_on
            ),
            last_turn=self.turn and self.turn.load(self.turn_number, audit, self.overdue),
        )


class FiguresRecord(Record, frozen=True):
    budget_bytes: int
    kv_cache_bytes: int | None
    lacked_cache: bool
    weights_bytes: int | None
    max_concurrency: float | None
    request_bytes: int | None
    compiled: bool
    checkpoint_bytes: int | None


class UsualRecord(Record, frozen=True):
    seconds: tuple[float, ...]
    kv_cache_bytes: tuple[int, ...]
    figures: tuple[FiguresRecord, ...] = ()

    @classmethod
    def of(cls, x: StartBaseline) -> UsualRecord:
        return cls.copy(x, figures=convert(x.figures, tuple[FiguresRecord, ...]))

    def load(self) -> StartBaseline:
        return self.into(StartBaseline, figures=tuple(to_builtins(self.figures)))
