"""A lease, and the states that it passes through.

    queued -> starting -> running -> draining -> ended
       |  ^                  |
       |  +-- another turn --+
       +-> refused

A lease that has never had a turn has no claim, so it leaves the queue straight to `ended` or
`refused`. One that has had a turn may hold memory: whatever becomes of a later request, it goes
back to `running`, and it ends only by draining.
"""

from dataclasses import dataclass, field

from gpuledger.api.codes import Code, State
from gpuledger.api.documents import Refusal, Room
from gpuledger.core.memory.audit import Audit, WatchedTurn
from gpuledger.linux.identity import ProcessId

NEXT_STATES = {
    State.QUEUED: {State.STARTING, State.REFUSED, State.ENDED, State.RUNNING, State.DRAINING},
    State.STARTING: {State.RUNNING, State.DRAINING},
    State.RUNNING: {State.QUEUED, State.DRAINING},
    State.DRAINING: {State.ENDED},
    State.ENDED: set(),
    State.REFUSED: set(),
}


@dataclass(frozen=True)
class Reason:
    code: Code
    sentence: str
    blocker_id: str | None = None


@dataclass(frozen=True)
class Request:
    """Who asks for a lease, and where. `holder` is None if the daemon cannot identify it."""

    name: str
    gpus: tuple[str, ...]
    uid: int = 0
    holder: ProcessId | None = None
    key: str | None = None
    config_key: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    adopt: bool = False
    exact: bool = False
    overlap: bool = False


@dataclass(frozen=True)
class Want:
    """The size that one turn asks for. A first turn with no size asks for the rest."""

    bytes: int | None = None
    fraction: float | None = None
    free_fraction: float | None = None
    min_bytes: int | None = None
    wait_seconds: float = 0

    @property
    def sized(self) -> bool:
        return (self.bytes, self.fraction, self.free_fraction) != (None, None, None)


@dataclass
class Drain:
    began_at: float
    gone_at: float | None = None  # when its holder went, or said that it would free no more
    fell_at: float | None = None
    held_bytes: int = 0


@dataclass
class LeaseEntry:
    id: str
    request: Request
    reason: Reason
    state: State = State.QUEUED
    changed_at: float = 0
    renewed_at: float = 0
    joined: list[ProcessId] = field(default_factory=list)

    # Its latest request for a turn.
    want: Want = Want()
    place: int = 0
    turn_key: str | None = None
    turn_caller: ProcessId | None = None  # the turn is given up if this process goes
    unquiet_since: float | None = None
    rooms: dict[str, Room] = field(default_factory=dict)
    refusal: Refusal | None = None
    warning: str | None = None

    # Its claim.
    claims: dict[str, int] = field(default_factory=dict)
    first_granted_at: float | None = None
    provisional: bool = False  # the claim is to be settled by the turn's peak use

    # Its turns.
    turn_number: int = 0
    turn: WatchedTurn | None = None  # the one in progress, or the last
    audit: Audit | None = None  # of that turn, once it has ended
    disturbed: Audit | None = None  # its last disturbed turn, until it has a clean one
    overdue: bool = False
    kv_cache_bytes: int | None = None
    usual_kv_cache_bytes: int | None = None
    usual_seconds: float | None = None

    drain: Drain | None = None

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def gpus(self) -> tuple[str, ...]:
        return self.request.gpus

    @property
    def finished(self) -> bool:
        return self.state in (State.ENDED, State.REFUSED)

    @property
    def roots(self) -> list[ProcessId]:
        """The processes that are members together with their descendants."""
        return [self.request.holder, *self.joined] if self.request.holder else self.joined
