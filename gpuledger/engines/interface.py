"""What the wrapper asks of an engine's command. The defaults describe an unknown command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuledger.gpus.model import Device, GpuMemory


@dataclass(frozen=True)
class Demand:
    """What the command itself asks for on each GPU. With no figure, it takes the rest."""

    fraction: float | None = None  # of the card's capacity
    free_fraction: float | None = None  # of what is free when it starts
    source: str = ""  # where that was read: "--gpu-memory-utilization 0.20"


@dataclass(frozen=True)
class Setting:
    """The flags and variables that hold an engine to a budget."""

    args: tuple[str, ...] = ()
    environ: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return " ".join([*(f"{k}={v}" for k, v in self.environ.items()), *self.args])


@dataclass(frozen=True)
class Probe:
    """Where an engine answers 200 once it has finished allocating."""

    path: str
    port: int | None = None
    host: str = "127.0.0.1"
    unix_path: str | None = None
    tls: bool = False


class Progress(NamedTuple):
    """What an engine's output has shown so far."""

    allocated: bool = False  # every rank has finished allocating
    kv_cache_bytes: int | None = None  # per GPU; the latest figure is the final one


class Engine:
    """One command line, read as its engine reads it."""

    kind = "command"
    needs_size = False  # it loads on demand, so its start says nothing of its size
    takes_share = False  # its setting is a plain share of the card's capacity
    _probe: Probe | None = None

    @property
    def known(self) -> bool:
        """Whether the engine has a readiness sign of its own. This may change after a `read`."""
        return self._probe is not None

    def name(self) -> str | None:
        """What to call the lease if the user does not: the served model, say."""
        return None

    def demand(self) -> Demand:
        return Demand()

    def default_fraction(self) -> float | None:
        """The least share of the card's capacity that it takes when it is given no size."""
        return None

    def pick(self, visible: Sequence[Device]) -> Sequence[Device] | None:
        """The GPUs that it will use of those CUDA shows it, or None if that cannot be known."""
        return None

    def setting(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> Setting | None:
        """What holds it to this many bytes on each GPU, or None if nothing does."""
        return None

    def suggest(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> str | None:
        """The same for a person to type, rounded down: "--gpu-memory-utilization 0.30"."""
        return None

    def warnings(self, *, shared: bool, sized: bool) -> list[str]:
        """What to say before the start, on a `shared` card or not, with a `setting` or not."""
        return []

    def uncorrectable(self) -> str | None:
        """Why `--exact` cannot correct its measurement, or None if it may."""
        return f"there is no plugin for {self.kind}"

    def rank_count(self) -> int | None:
        """How many of its workers on this node tell the plugin that they have allocated."""
        return None

    def probe(self) -> Probe | None:
        return self._probe

    def read(self, line: str) -> Progress:
        """Take the next line of its output. Called for every line until it is ready."""
        return Progress()

    def configuration(self) -> object:
        """Whatever decides its cache size, as plain values in a fixed order, with no secrets."""
        return None
