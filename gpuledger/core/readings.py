"""What the ledger is told about the node: its GPUs, their memory and who holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuledger.gpus.model import Gpu
from gpuledger.linux.identity import ProcessId


@dataclass(frozen=True, slots=True)
class Process:
    """One process on one GPU. `used_bytes` is None where the driver does not say."""

    id: ProcessId
    used_bytes: int | None
    name: str = ""
    ancestors: tuple[ProcessId, ...] = ()  # its parent first
    container: str | None = None  # for people: "docker 3f2a9c1b7d4e", "unit ollama.service"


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
