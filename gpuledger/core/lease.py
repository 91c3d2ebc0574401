"""A lease as the ledger keeps it. `transitions.py` has the rules by which it changes."""

from dataclasses import dataclass, field
from enum import Enum, auto

from gpuledger.api.codes import Code, ExitOutcome, PlacementPolicy, State
from gpuledger.api.documents import Refusal, Room
from gpuledger.core.memory.audit import Audit, WatchedTurn
from gpuledger.linux.identity import ProcessId


class Phase(Enum):
    """Where a lease is in its life: the state that the API shows, and whether it has a claim."""

    NEW = State.QUEUED, False
    STARTING = State.STARTING, True
    RUNNING = State.RUNNING, True
    REQUEUED = State.QUEUED, True
    DRAINING = State.DRAINING, True
    ENDED = State.ENDED, False
    REFUSED = State.REFUSED, False

    def __init__(self, state: State, has_claim: bool) -> None:
        self.state, self.has_claim = state, has_claim


@dataclass(frozen=True)
class Reason:
    code: Code
    sentence: str
    blocker_id: str | None = None


@dataclass(frozen=True)
class Request:
    """Who asks for a lease, and on which GPUs."""

    name: str
    gpus: tuple[str, ...]
    uid: int = 0
    holder: ProcessId | None = None  # None if the daemon cannot tell which processes are its own
    key: str | None = None
    config_key: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    adopt: bool = False
    exact: bool = False
    overlap: bool = False
    priority: int = 0
    keep_room_seconds: float = 0
    gpu_count: int | None = None  # until they are chosen: how many of `gpus` the daemon chooses
    placement: PlacementPolicy = PlacementPolicy.SPREAD


@dataclass(frozen=True)
class ByPidfd:
    """The lease lives until its holder exits."""

    holder: ProcessId
    heard_at: float


@dataclass(frozen=True)
class ByTtl:
    """The lease lives for as long as it is renewed in time."""

    heard_at: float


Liveness = ByPidfd | ByTtl


class Basis(Enum):
    """What a claim's size rests on. Any but FIXED is provisional until the start is over."""

    FIXED = auto()
    REST = auto()  # all that was available; it becomes the peak use
    SHARE_OF_FREE = auto()  # it rises to the peak use, if that is higher


@dataclass(frozen=True)
class Claim:
    by_gpu: dict[str, int]
    basis: Basis = Basis.FIXED

    @property
    def provisional(self) -> bool:
        return self.basis is not Basis.FIXED


@dataclass(frozen=True)
class Want:
    """The size that one turn asks for. A first turn with no size asks for the rest."""

    bytes: int | None = None
    fraction: float | None = None
    free_fraction: float | None = None
    min_bytes: int | None = None
    wait_seconds: float = 0
    wake: bool = False  # a further turn that asks for the lease's full claim

    @property
    def basis(self) -> Basis:
        """The basis of the claim that a first turn gets."""
        if self.free_fraction is not None:
            return Basis.SHARE_OF_FREE
        return Basis.REST if self.bytes is None and self.fraction is None else Basis.FIXED


@dataclass
class QueueEntry:
    """A lease's latest request for a turn. It is kept after the answer, to recognise a retry."""

    want: Want
    place: int
    turn_key: str | None = None
    turn_caller: ProcessId | None = None  # the turn is given up if this process exits
    unquiet_since: float | None = None  # when it began to wait for memory to stop moving
    unleased_since: float | None = None  # when it began to wait for starts that have no lease
    ignores_unleased: bool = False  # that wait has reached its bound
    # By GPU, as of the latest decision: the waiter of a higher priority that holds the room.
    room_held_by: dict[str, str] = field(default_factory=dict)


@dataclass
class Answer:
    """The figures behind the latest grant or refusal."""

    rooms: dict[str, Room] = field(default_factory=dict)
    refusal: Refusal | None = None
    warning: str | None = None
    fits_on: list[str] = field(default_factory=list)  # after a refusal: other GPUs with room


@dataclass
class Drain:
    began_at: float
    gone_at: float | None = None  # when the holder exited, or said that it would free no more
    fell_at: float | None = None
    held_bytes: int = 0


@dataclass(frozen=True)
class ExitReport:
    """How the engine ended, by its holder's account."""

    outcome: ExitOutcome
    status: int | None = None
    signal: int | None = None
    failure: str | None = None  # the kind of failure that `explain` found in its output


@dataclass
class LeaseEntry:
    id: str
    request: Request
    liveness: Liveness
    claim: Claim
    asked: QueueEntry
    reason: Reason
    changed_at: float  # when it entered its phase
    phase: Phase = Phase.NEW
    joined: list[ProcessId] = field(default_factory=list)
    answer: Answer = field(default_factory=Answer)
    first_granted_at: float | None = None
    last_turn: WatchedTurn | None = None  # the turn in progress, or else the one before
    disturbed: Audit | None = None  # its last disturbed turn, until it has a clean one
    kv_cache_bytes: int | None = None
    usual_kv_cache_bytes: int | None = None
    usual_seconds: float | None = None
    drain: Drain | None = None
    peak_bytes: dict[str, int] = field(default_factory=dict)  # by GPU, where it was measured
    exit: ExitReport | None = None
    largest_claims: dict[str, int] = field(default_factory=dict)  # before any further turn

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def gpus(self) -> tuple[str, ...]:
        return self.request.gpus

    @property
    def state(self) -> State:
        return self.phase.state

    @property
    def finished(self) -> bool:
        return self.phase in (Phase.ENDED, Phase.REFUSED)

    @property
    def adopting(self) -> bool:
        """Whether its engine is already running, and it has yet to get its first turn."""
        return self.request.adopt and self.state is State.QUEUED and not self.turns_granted

    @property
    def order(self) -> tuple[bool, int, int]:
        """The queue's one ordering key: adoptions, then the highest priority, then arrival."""
        return not self.adopting, -self.request.priority, self.asked.place

    @property
    def full_claims(self) -> dict[str, int]:
        """The largest claim that it has had on each GPU since its start."""
        claims = self.claim.by_gpu.items()
        return {uuid: max(n, self.largest_claims.get(uuid, 0)) for uuid, n in claims}

    @property
    def asleep(self) -> bool:
        """Whether a further turn has lowered its claim to less than half of the full one."""
        return self.phase.has_claim and 2 * sum(self.claim.by_gpu.values()) < sum(
            self.full_claims.values()
        )

    @property
    def turn(self) -> WatchedTurn:
        """`last_turn`, for a lease that is known to have had a grant."""
        assert self.last_turn
        return self.last_turn

    @property
    def turns_granted(self) -> int:
        return self.last_turn.number if self.last_turn else 0

    @property
    def roots(self) -> list[ProcessId]:
        """The processes that are members together with their descendants."""
        return [self.request.holder, *self.joined] if self.request.holder else self.joined
