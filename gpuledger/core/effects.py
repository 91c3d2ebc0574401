"""What the ledger asks of the world, and the requests that it turns down."""

from dataclasses import dataclass

from gpuledger.api.codes import State
from gpuledger.core.baselines import StartBaseline
from gpuledger.core.findings.board import Condition
from gpuledger.core.lease import LeaseEntry, Reason
from gpuledger.core.memory.audit import Audit


class Rejected(Exception):
    """A request that changed nothing."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code


@dataclass(frozen=True)
class Moved:
    """A lease has entered a state. It must be stored before anyone is told."""

    lease: LeaseEntry
    state: State
    reason: Reason


@dataclass(frozen=True)
class Amended:
    """Something else about a lease must be stored."""

    lease: LeaseEntry


@dataclass(frozen=True)
class Waiting:
    """A waiter waits for another kind of thing. That follows from the rest, and is not stored."""

    lease: LeaseEntry
    reason: Reason


@dataclass(frozen=True)
class Granted:
    lease: LeaseEntry
    waited_seconds: float


@dataclass(frozen=True)
class TurnRefused:
    lease: LeaseEntry
    reason: Reason


@dataclass(frozen=True)
class TurnEnded:
    lease: LeaseEntry
    number: int
    claims: dict[str, int]
    audit: Audit
    seconds: float


@dataclass(frozen=True)
class Measured:
    """A lease has reported its KV cache after its turn ended."""

    lease: LeaseEntry


@dataclass(frozen=True)
class Forgotten:
    lease_id: str


@dataclass(frozen=True)
class Learned:
    """What is usual for a configuration has changed, or (None) been forgotten."""

    config_key: str
    usual: StartBaseline | None


@dataclass(frozen=True)
class Found:
    """A finding has opened or grown more severe, or (not `open`) cleared."""

    finding: Condition
    open: bool


Effect = (
    Moved
    | Amended
    | Waiting
    | Granted
    | TurnRefused
    | TurnEnded
    | Measured
    | Forgotten
    | Learned
    | Found
)
