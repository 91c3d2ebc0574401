"""What the ledger is told about the node: its GPUs, their memory and who holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuledger.gpus.model import Gpu
from gpuledger.linux.identity import ProcessId


@dataclass(frozen=True, slots=True)
class KnownEngine:
    """The engine that a process is part of. `engines/running.py` describes the fields."""

    root: ProcessId  # the process whose command line names the engine
    kind: str
    name: str
    program: str = ""
    fraction: float | None = None
    port: int | None = None
    measures_card: bool = False
    loads_on_demand: bool = False
    is_listening: bool = False  # only looked up while it starts with no lease


@dataclass(frozen=True, slots=True)
class Process:
    """One process on one GPU. `used_bytes` is None where the driver does not say."""

    id: ProcessId
    used_bytes: int | None
    name: str = ""
    ancestors: tuple[ProcessId, ...] = ()  # its parent first
    container: str | None = None  # for people: "docker 3f2a9c1b7d4e", "unit ollama.service"
    engine: KnownEngine | None = None
    uid: int | None = None


@dataclass(frozen=True, slots=True)
class Reading:
    """One GPU at one moment. The total and the process list come from separate driver calls."""

    gpu: Gpu
    used_bytes: int
    # None where the driver has no list, or its PIDs are not this namespace's.
    processes: tuple[Process, ...] | None
    # How far the total moved while the list was read. `used_bytes` is then its highest value.
    torn_bytes: int = 0
    listed: bool = True  # False if `processes` is kept from an earlier reading
    outdated: bool = False  # the total has moved since that earlier reading
    unsearched: bool = False  # a graphics or MPS list that may have a newcomer has yet to be read
    # The longest time since the last reading in which a process could have moved unseen.
    # It is infinite in a reader's first reading.
    pause_seconds: float = 0
    list_seconds: float = 0  # what its lists took
    # On unified memory: the host memory of each starter's processes, by lease id.
    host_bytes: Mapping[str, int] = field(default_factory=dict)

    @property
    def steady(self) -> bool:
        """Whether the list may be subtracted from the total exactly."""
        return not self.torn_bytes and not self.outdated

    def same_as(self, other: "Reading") -> bool:
        """Whether both are steady and show the same memory."""
        same = self.used_bytes == other.used_bytes and self.processes == other.processes
        return same and self.steady and other.steady and self.gpu == other.gpu


@dataclass
class Freshness:
    """How old one GPU's figures are."""

    read_at: float  # the last good reading, even if it was only a total
    current_at: float  # when the figures of the last list were last known to be right
    listed_at: float = float("-inf")
    list_asked_at: float = float("-inf")  # the last list shows all that happened before this
    list_seconds: float = 0  # what the last list took
    behind: bool = False  # the total has moved during or since that list
    wants_list: bool = True  # a decision is waiting for a new list
    problem: str | None = "it has not been read yet"

    def see(self, reading: Reading, asked_at: float, now: float) -> None:
        self.behind = not reading.steady
        if not reading.outdated:
            self.problem, self.current_at = None, now
            if reading.listed:
                self.listed_at, self.list_asked_at, self.wants_list = now, asked_at, False
                self.list_seconds = reading.list_seconds
        if not self.problem:  # a total alone does not end a problem
            self.read_at = now


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A GPU that gave no reading, and why, as a clause: "it has fallen off the bus"."""

    uuid: str
    why: str


class UnseenGpu(NamedTuple):
    """A card that has never given a reading. With no index, it stands for the whole driver."""

    number: int | None
    uuid: str | None
    why: str
