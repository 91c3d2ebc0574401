"""The messages between the reader and its child.

Requests and replies travel over a `multiprocessing` connection, which is the child's stdin. The
child also reports progress on its stdout: one byte, a card's index, before it touches that card.
The parent uses those bytes to tell a slow child from a hung one, and to blame the right card.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gpuledger.core.sampling import DriverSample, ListWhen

NO_CARD = 255  # the progress byte for a call to the driver as a whole, and for no call

SampleList = Sequence[tuple[str, DriverSample | str]]  # by UUID: a sample, or why there is none


class Discover(NamedTuple):
    """Asks for a Discovery that does not touch the cards with these indices."""

    avoid: frozenset[int]


class TakeSamples(NamedTuple):
    """Asks for Samples of these GPUs, in this order."""

    asks: Sequence[tuple[str, ListWhen]]
    watched: Collection[str]  # the child polls these GPUs' totals if the next request is late
    lists: bool


class Samples(NamedTuple):
    samples: SampleList
    seconds: Mapping[str, float]  # spent in the driver since the last Samples, by kind of call
