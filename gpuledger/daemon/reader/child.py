"""The loop that answers the reader, in a process of its own. It imports little, to stay small."""

import os
import pickle
import resource
import select
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from gpuledger.core.sampling import Call, DriverSample, Sampler, Sizes
from gpuledger.daemon.reader.wire import (
    LENGTH,
    NO_CARD,
    Discover,
    Discovery,
    Samples,
    TakeSamples,
    frame,
)
from gpuledger.gpus.model import Gpu
from gpuledger.linux import prctl

# Some drivers are reported to use gigabytes of memory under a very high open-files limit.
_MOST_FILES = 4096
# If the daemon is late with its next question, the child keeps a turn watched for a second.
_GLANCE_SECONDS = 0.035
_GLANCES = 30

Visit = Callable[[int], None]
Surveyor = Callable[[frozenset[int], Visit], Discovery]
_T = TypeVar("_T")


class CardError(Exception):
    """One GPU cannot be read. The message is a clause: "it has fallen off the bus"."""


class Source(Protocol):
    def used_bytes(self, uuid: str) -> int: ...

    def processes(self, uuid: str, call: Call) -> Sizes | None: ...


def serve(source: Source, survey: Surveyor) -> None:
    """Answer until the parent goes. `survey` calls its Visit before it touches each card."""
    # A closed socket would not end a child that is stuck in the driver.
    prctl.die_with_parent()
    most_files = min(_MOST_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    trail = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def visit(index: int) -> None:
        os.write(trail, bytes([min(index, NO_CARD)]))

    cards = _Cards(source, survey, visit)
    watched: Collection[str] = ()
    with suppress(ConnectionError), open(0, "rb") as questions, open(os.dup(0), "wb") as answers:
        while header := questions.read(LENGTH.size):
            question = pickle.loads(questions.read(*LENGTH.unpack(header)))
            if isinstance(question, Discover):
                answers.write(frame(cards.discover(question.avoid)))
            else:
                answers.write(frame(cards.sample(question)))
                watched = question.watched
            answers.flush()
            for _ in range(_GLANCES if watched else 0):
                if select.select([questions], [], [], _GLANCE_SECONDS)[0]:
                    break
                cards.glance(watched)


class _Cards:
    """Makes the calls that each GPU's Sampler asks for, and times them."""

    def __init__(self, source: Source, survey: Surveyor, visit: Visit) -> None:
        self._source, self._survey, self._visit = source, survey, visit
        self._gpus: dict[str, Gpu] = {}
        self._samplers: dict[str, Sampler] = {}
        self._seconds: dict[str, float] = defaultdict(float)

    def discover(self, avoid: frozenset[int]) -> Discovery:
        self._visit(NO_CARD)
        began = time.monotonic()
        found = self._survey(avoid, self._visit)
        self._seconds["discovery"] += time.monotonic() - began
        self._gpus = {gpu.uuid: gpu for gpu in found.gpus}
        self._samplers = {uuid: s for uuid, s in self._samplers.items() if uuid in self._gpus}
        return found

    def sample(self, question: TakeSamples) -> Samples:
        samples: list[tuple[str, DriverSample | str]] = []
        for uuid, when in question.asks:
            if uuid not in self._samplers:
                self._samplers[uuid] = Sampler(time.monotonic, lists=question.lists)
            samples.append((uuid, self._run(uuid, self._samplers[uuid].sample(when))))
        seconds = dict(self._seconds)
        self._seconds.clear()
        return Samples(samples, seconds)

    def glance(self, uuids: Collection[str]) -> None:
        for uuid in uuids:
            if sampler := self._samplers.get(uuid):
                self._run(uuid, sampler.glance())

    def _run(self, uuid: str, calls: Generator[Call, Any, _T]) -> _T | str:
        self._visit(self._gpus[uuid].index)
        answer: int | Sizes | None = None
        try:
            while True:
                answer = self._call(uuid, calls.send(answer))
        except StopIteration as stop:
            result: _T = stop.value
            return result
        except CardError as error:
            why = str(error)
        except (OSError, LookupError, ValueError) as error:
            why = f"reading it failed ({error})"
        del self._samplers[uuid]  # so that its next reading starts afresh
        return why

    def _call(self, uuid: str, call: Call) -> int | Sizes | None:
        began = time.monotonic()
        try:
            if call is Call.TOTAL:
                return self._source.used_bytes(uuid)
            return self._source.processes(uuid, call)
        finally:
            self._seconds["total" if call is Call.TOTAL else "list"] += time.monotonic() - began
