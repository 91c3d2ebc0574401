"""The interface to a node's GPUs. `nvidia/nvml.py` and `sim/reader.py` implement it."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import NamedTuple, Protocol

from gpuledger.gpus.model import Gpu

Sizes = Mapping[int, int | None]  # bytes by PID; None where the driver does not say
OnCard = Callable[[int], None]  # takes a card's index


class Call(str, Enum):
    """A kind of driver call: a GPU's total memory in use, or one of its three process lists."""

    TOTAL = "total"
    COMPUTE = "compute"
    GRAPHICS = "graphics"
    MPS = "mps"


class CardError(Exception):
    """One GPU cannot be read. The message is a clause: "it has fallen off the bus"."""


class PhysicalCard(NamedTuple):
    """A whole card, whether or not MIG divides it."""

    number: int  # its index
    uuid: str | None = None
    why: str | None = None  # why it cannot be read, as a clause
    lasting: bool = False  # restarting NVML would not make it readable
    mig: bool = False
    compute_mode: str | None = None


class Discovery(NamedTuple):
    """The readable GPUs, and the physical cards behind them."""

    gpus: tuple[Gpu, ...] = ()
    cards: tuple[PhysicalCard, ...] = ()
    driver_version: str | None = None
    too_old_for_lists: bool = False
    missing: str | None = None  # why the driver cannot be used at all, as "problem: fix"


class Backend(Protocol):
    """Any call may hang or crash, so the daemon and the wrapper use a backend in a child."""

    def discover(self, avoid: frozenset[int], on_card: OnCard) -> Discovery:
        """List the GPUs, without touching the cards whose indices are in `avoid`.

        `on_card` is called before each card is touched, so that a hang can be blamed on that card.
        """

    def used_bytes(self, uuid: str) -> int:
        """All memory in use on a GPU that `discover` listed. Raises CardError."""

    def processes(self, uuid: str, call: Call) -> Sizes | None:
        """One of the GPU's process lists, or None if the whole list cannot be read."""
