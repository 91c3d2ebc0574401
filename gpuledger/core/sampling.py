"""Decides which driver calls make up one reading of one GPU.

A GPU's total is cheap. A process list holds the driver's global lock for milliseconds, and there
are three: compute, graphics and MPS. So a list is read only when it can tell something new:

- The compute list is read when the total differs from the total at the last list.
- The other two are read when the compute list does not explain the total. One that was empty is
  read only if enough memory has appeared for a process to have come to it. That is a *search*.

A *look* is a moment at which every process's size was known: a list, or a total that was still that
of the last list. Each sample reports the longest pause between looks, so the audit knows what it
may have missed.

A search can be deferred while other GPUs wait for their lists. If the unexplained memory is still
there when the search is made, the search finds its owner, so the looks in between still count.

There is no I/O here. A sample is a generator that yields each call and is sent its result, so the
NVML child and the simulator run the same code.
"""

import math
from collections.abc import Callable, Generator, Mapping
from enum import Enum
from typing import Any, NamedTuple

from gpuledger.core.readings import Process, Reading
from gpuledger.gpus.backend import Call, Sizes
from gpuledger.gpus.model import Gpu
from gpuledger.units import MIB

# Unlisted memory must rise by this much to cause a search, as each new context adds up to 10 MiB.
# It is half of what a verdict ignores, because a remembered level may be this much too high.
_SEARCH_BYTES = 32 * MIB


class ListWhen(Enum):
    NEVER = "never"  # except for a GPU's first reading
    HURRIED = "if the total has moved, and with no search"
    IF_MOVED = "if the total has moved"
    ALWAYS = "always"


class DriverSample(NamedTuple):
    """The fields mean what they do in a Reading."""

    used_bytes: int
    sizes: Sizes | None
    torn_bytes: int = 0
    listed: bool = False
    outdated: bool = False
    unsearched: bool = False
    pause_seconds: float = 0
    list_seconds: float = 0

    def reading(
        self, gpu: Gpu, processes: tuple[Process, ...] | None, host_bytes: Mapping[str, int]
    ) -> Reading:
        figures = self._asdict()
        del figures["sizes"]
        return Reading(gpu, processes=processes, host_bytes=host_bytes, **figures)


class _DeferredSearch(NamedTuple):
    """A search that has yet to be made."""

    looked_at: float | None  # the last look before it
    unlisted_bytes: int  # the most that has been unlisted since


class Sampler:
    """Reads one GPU, and remembers its last lists."""

    def __init__(self, clock: Callable[[], float], *, lists: bool) -> None:
        self._clock, self._lists = clock, lists
        self._sizes: Sizes | None = None
        self._listed_total: int | None = None  # None if it moved during the list
        self._others: dict[Call, Sizes] = {Call.GRAPHICS: {}, Call.MPS: {}}
        self._unlisted_bytes = 0  # the total less the last lists
        # The unlisted memory at each search, in rising order. A level is dropped when memory falls
        # below it: a new process may have arrived just as an allocation in flight was listed.
        self._searched_bytes = [0]
        self._deferred: _DeferredSearch | None = None
        self._looked_at: float | None = None
        self._pause_seconds = 0.0

    def sample(self, when: ListWhen) -> Generator[Call, Any, DriverSample]:
        first = self._looked_at is None
        total = yield from self.glance()
        moved = total != self._listed_total
        if not self._lists:
            sample = DriverSample(total, None, listed=True)  # no list could tell more
        elif first or when is ListWhen.ALWAYS or (moved and when is not ListWhen.NEVER):
            sample = yield from self._list(total, hurried=when is ListWhen.HURRIED)
        else:
            sample = DriverSample(total, self._sizes, outdated=moved)
        self._note_pause(self._looked_at)
        pause_seconds, self._pause_seconds = self._pause_seconds, 0
        return sample._replace(pause_seconds=pause_seconds, unsearched=self._deferred is not None)

    def glance(self) -> Generator[Call, Any, int]:
        """Read the total alone. If it has not moved, that counts as a look."""
        began = self._clock()
        total: int = yield Call.TOTAL
        if total == self._listed_total or not self._lists:
            self._note_pause(self._looked_at)
            self._looked_at = began
        return total

    def _list(self, before: int, *, hurried: bool) -> Generator[Call, Any, DriverSample]:
        began = self._clock()
        compute: Sizes | None = yield Call.COMPUTE
        totals = [before, (yield Call.TOTAL)]
        self._sizes = None
        if compute is not None:
            self._sizes = yield from self._complete(compute, totals, hurried=hurried)
        if self._sizes is None:
            del totals[:-1]
        torn_bytes, seconds = max(totals) - min(totals), self._clock() - began
        self._listed_total = None if torn_bytes else totals[0]
        self._note_pause(self._looked_at)
        self._looked_at = began
        return DriverSample(max(totals), self._sizes, torn_bytes, listed=True, list_seconds=seconds)

    def _complete(
        self, compute: Sizes, totals: list[int], *, hurried: bool
    ) -> Generator[Call, Any, Sizes | None]:
        """Add the graphics and MPS processes, reading their lists only as far as need be."""

        def unlisted() -> list[int]:
            """Each total less the lists. If the total moved only once, one of these is right."""
            return [total - _sum(self._merged(compute)) for total in totals]

        while self._searched_bytes[-1] > max(0, *unlisted()) + _SEARCH_BYTES:
            self._searched_bytes.pop()
        if self._deferred and max(unlisted()) < self._deferred.unlisted_bytes - _SEARCH_BYTES:
            self._note_pause(self._deferred.looked_at)  # the memory left before it was traced
            self._deferred = None
        for call in sorted(self._others, key=lambda call: not self._others[call]):
            if self._unlisted_bytes in unlisted() and not self._deferred:
                return self._merged(compute)
            if not self._others[call]:
                if max(unlisted()) <= self._searched_bytes[-1] + _SEARCH_BYTES:
                    break
                if hurried:
                    since, most = self._deferred or (self._looked_at, 0)
                    self._deferred = _DeferredSearch(since, max(most, min(unlisted())))
                    return self._merged(compute)
            sizes: Sizes | None = yield call
            totals.append((yield Call.TOTAL))
            if sizes is None:
                return None
            # A process in several lists has its whole use in each.
            self._others[call] = {p: n for p, n in sizes.items() if compute.get(p) is None}
        else:
            if min(unlisted()) > self._searched_bytes[-1] + _SEARCH_BYTES:
                self._searched_bytes.append(min(unlisted()))
        self._deferred = None
        self._unlisted_bytes = min(unlisted(), key=lambda n: abs(n - self._searched_bytes[-1]))
        return self._merged(compute)

    def _merged(self, compute: Sizes) -> Sizes:
        merged = {**self._others[Call.GRAPHICS], **self._others[Call.MPS]}
        return merged | {p: n for p, n in compute.items() if n is not None or p not in merged}

    def _note_pause(self, since: float | None) -> None:
        seconds = math.inf if since is None else self._clock() - since
        self._pause_seconds = max(self._pause_seconds, seconds)


def _sum(sizes: Sizes) -> int:
    return sum(filter(None, sizes.values()))
