"""The ledger's outputs: effects for the daemon to act on, and the error for a rejected request."""

from dataclasses import dataclass

from gpuledger.api.codes import State
from gpuledger.core.baselines import StartBaseline
from gpuledger.core.findings.board import Condition
from gpuledger.core.lease import ExitReport, LeaseEntry, Reason
from gpuledger.core.memory.audit import Audit, Mover
from gpuledger.core.readings import KnownEngine
from gpuledger.core.reservation import ReservationEntry


class Rejected(Exception):
    """The ledger has turned a request down, and nothing has changed."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code


class Effect:
    """Something that has happened. The store, the metrics and the log each take what they need."""


@dataclass(frozen=True)
class Moved(Effect):
    """A lease has entered a state. It must be stored before anyone is told."""

    lease: LeaseEntry
    state: State
    reason: Reason


@dataclass(frozen=True)
class Amended(Effect):
    """A lease has changed within its state, and must be stored."""

    lease: LeaseEntry


@dataclass(frozen=True)
class Waiting(Effect):
    """A waiter's reason code has changed. A restart works it out afresh, so it is not stored."""

    lease: LeaseEntry
    reason: Reason


@dataclass(frozen=True)
class Granted(Effect):
    lease: LeaseEntry
    waited_seconds: float


@dataclass(frozen=True)
class TurnRefused(Effect):
    lease: LeaseEntry
    reason: Reason


@dataclass(frozen=True)
class TurnEnded(Effect):
    lease: LeaseEntry
    number: int
    claims: dict[str, int]
    audit: Audit
    seconds: float


@dataclass(frozen=True)
class UnleasedStartEnded(Effect):
    engine: KnownEngine
    gpu: str
    share_bytes: int | None
    lost_bytes: int | None  # of KV cache, as an estimate; negative if it gained
    audit: Audit
    seconds: float


@dataclass(frozen=True)
class Exited(Effect):
    """A lease that had a turn has ended. `movers` are its neighbours in its last minute."""

    lease: LeaseEntry
    report: ExitReport
    sentence: str
    claims: dict[str, int]
    movers: tuple[Mover, ...]
    seconds_ago: float


@dataclass(frozen=True)
class Measured(Effect):
    """A lease has reported its KV cache after its turn ended."""

    lease: LeaseEntry


@dataclass(frozen=True)
class Reserved(Effect):
    """A reservation has been made or, with a reason, has ended. It must be stored."""

    entry: ReservationEntry
    ended_because: str | None = None


@dataclass(frozen=True)
class Forgotten(Effect):
    lease_id: str


@dataclass(frozen=True)
class Learned(Effect):
    """A configuration's baseline has changed. If `usual` is None, it has been dropped."""

    config_key: str
    usual: StartBaseline | None


@dataclass(frozen=True)
class Found(Effect):
    """A finding has opened or grown more severe. If `open` is false, it has cleared."""

    finding: Condition
    open: bool
