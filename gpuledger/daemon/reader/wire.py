"""What the reader and its child say to each other.

Questions and answers are pickles with a length in front, on a socket that only the two hold. On a
separate pipe the child leaves a trail: a byte before each card that it touches. The parent does
not wake for it, and uses it to tell a slow child from a stuck one, and to blame the right card.
"""

import pickle
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gpuledger.core.sampling import DriverSample, ListWhen
from gpuledger.gpus.model import Gpu

LENGTH = struct.Struct("!I")
NO_CARD = 255


class PhysicalCard(NamedTuple):
    """A physical card. `why` says, as a clause, why it cannot be read."""

    number: int
    uuid: str | None = None
    why: str | None = None
    lasting: bool = False  # a fresh start of NVML would not cure `why`
    mig: bool = False
    compute_mode: str | None = None


class Discovery(NamedTuple):
    """The node's devices. `missing` says what keeps NVML from starting, and the fix."""

    gpus: tuple[Gpu, ...] = ()
    cards: tuple[PhysicalCard, ...] = ()
    driver_version: str | None = None
    too_old_for_lists: bool = False
    missing: str | None = None


class Discover(NamedTuple):
    """Asks for a Survey that does not touch the cards with these indices."""

    avoid: frozenset[int]


class TakeSamples(NamedTuple):
    """Asks for Samples of these GPUs, in this order."""

    asks: Sequence[tuple[str, ListWhen]]
    watched: Collection[str]  # the child reads these totals by itself if the next question is late
    lists: bool


class Samples(NamedTuple):
    samples: Sequence[tuple[str, DriverSample | str]] = ()  # a clause says why there is no sample
    seconds: Mapping[str, float] = {}  # in the driver since the last Samples, by kind of call


def frame(message: object) -> bytes:
    body = pickle.dumps(message)
    return LENGTH.pack(len(body)) + body
