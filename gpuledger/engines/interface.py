"""The questions that the wrapper asks about an engine. The defaults suit an unknown command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuledger.gpus.model import Device, GpuMemory


@dataclass(frozen=True)
class Demand:
    """The memory that the command's own flags ask for on each GPU. No figure means the rest."""

    fraction: float | None = None  # of the card's capacity
    free_fraction: float | None = None  # of what is free when it starts
    source: str = ""  # where the figure came from: "--gpu-memory-utilization 0.20"


@dataclass(frozen=True)
class Setting:
    """The flags and variables that limit an engine to a budget."""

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
    """One command line, interpreted as its engine would interpret it."""

    kind = "command"
    program = ""  # how people usually begin its command
    measures_card = False  # it sizes its cache by the whole card, so a neighbour can distort that
    logs_readiness = False  # `read` can tell that it has finished allocating
    may_spill = False  # it leaves the layers that do not fit on the CPU, with no error
    needs_size = False  # it loads models on demand, so the user must give a size
    takes_share = False  # its setting is a plain share of the card's capacity
    _probe: Probe | None = None

    @property
    def known(self) -> bool:
        """Whether the engine has a readiness sign of its own. This may change after a `read`."""
        return self._probe is not None

    def name(self) -> str | None:
        """Return a default name for the lease, such as the served model's."""
        return None

    def demand(self) -> Demand:
        """Return the size that the command's own flags ask for."""
        return Demand()

    def default_fraction(self) -> float | None:
        """Return the least share of the card that the engine takes if it is given no size."""
        return None

    def pick(self, visible: Sequence[Device]) -> Sequence[Device] | None:
        """Return the visible GPUs that the engine will use, or None if that cannot be known."""
        return None

    def setting(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> Setting | None:
        """Return what limits the engine to this budget on each GPU, or None if nothing can."""
        return None

    def unlimited_because(self) -> str | None:
        """Return why there is no `setting` for this command, and what would give it one."""
        return "no flag limits all of its memory"

    def suggest(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> str | None:
        """Return a rounded-down flag for a person to type: "--gpu-memory-utilization 0.30"."""
        return None

    def warnings(self, *, shared: bool, sized: bool) -> list[str]:
        """Return the warnings to print before the start.

        `shared` means that the card has other tenants. `sized` means that the wrapper adds a
        `setting` to the command.
        """
        return []

    def uncorrectable(self) -> str | None:
        """Return why `--exact` cannot correct this engine, or None if it may be able to."""
        return f"there is no plugin for {self.kind}"

    def rank_count(self) -> int | None:
        """Return how many workers on this node will load the `--exact` plugin, if known."""
        return None

    def probe(self) -> Probe | None:
        """Return the address to poll for readiness, if there is one."""
        return self._probe

    def read(self, line: str) -> Progress:
        """Take the next line of output. The wrapper calls this until the engine is ready."""
        return Progress()

    def configuration(self) -> object:
        """Return all that decides the cache size, as plain values in a fixed order.

        The result is hashed into the lease's `config_key`. It must hold no secrets.
        """
        return None
