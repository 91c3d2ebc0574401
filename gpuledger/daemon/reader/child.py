"""Answers the reader's requests, in a process of its own. It imports little, to stay small."""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Generator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from gpuledger.core.sampling import DriverSample, Sampler
from gpuledger.daemon.reader.messages import NO_CARD, Discover, Samples, TakeSamples
from gpuledger.gpus.backend import Backend, Call, CardError, Discovery, Sizes
from gpuledger.linux import prctl

# While the daemon's next request is late, the child polls the watched GPUs for up to a second.
_WATCH_SECONDS = 0.035
_MAX_WATCH_POLLS = 30

_T = TypeVar("_T")


def serve(backend: Backend) -> None:
    """Answer requests until the parent closes the connection or exits."""
    # A closed connection would not end a child that is stuck in the driver.
    prctl.die_with_parent()
    cards = _Cards(backend, progress_fd=os.dup(1))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a library's output must not pass for progress
    watched: Collection[str] = ()
    with suppress(EOFError, ConnectionError), Connection(os.dup(0)) as parent:
        while True:
            request = parent.recv()
            if isinstance(request, Discover):
                parent.send(cards.discover(request.avoid))
            else:
                parent.send(cards.sample(request))
                watched = request.watched
            for _ in range(_MAX_WATCH_POLLS if watched else 0):
                if parent.poll(_WATCH_SECONDS):
                    break
                cards.poll_totals(watched)


class _Cards:
    """Makes the calls that each GPU's Sampler asks for, and times them."""

    def __init__(self, backend: Backend, progress_fd: int) -> None:
        self._backend, self._progress_fd = backend, progress_fd
        self._indices: dict[str, int] = {}
        self._samplers: dict[str, Sampler] = {}
        self._seconds: dict[str, float] = defaultdict(float)

    def discover(self, avoid: frozenset[int]) -> Discovery:
        self._report_progress(NO_CARD)
        began = time.monotonic()
        found = self._backend.discover(avoid, self._report_progress)
        self._seconds["discovery"] += time.monotonic() - began
        self._indices = {gpu.uuid: gpu.index for gpu in found.gpus}
        self._samplers = {uuid: s for uuid, s in self._samplers.items() if uuid in self._indices}
        return found

    def sample(self, request: TakeSamples) -> Samples:
        samples: list[tuple[str, DriverSample | str]] = []
        for uuid, when in request.asks:
            if uuid not in self._samplers:
                self._samplers[uuid] = Sampler(time.monotonic, lists=request.lists)
            samples.append((uuid, self._run(uuid, self._samplers[uuid].sample(when))))
        seconds, self._seconds = self._seconds, defaultdict(float)
        return Samples(samples, seconds)

    def poll_totals(self, uuids: Collection[str]) -> None:
        for uuid in uuids:
            if sampler := self._samplers.get(uuid):
                self._run(uuid, sampler.glance())
        self._report_progress(NO_CARD)  # or the last card would be blamed if it is killed now

    def _report_progress(self, index: int) -> None:
        os.write(self._progress_fd, bytes([min(index, NO_CARD)]))

    def _run(self, uuid: str, calls: Generator[Call, Any, _T]) -> _T | str:
        """Make each call that the generator yields. Returns its result, or why a call failed."""
        self._report_progress(self._indices[uuid])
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
        del self._samplers[uuid]  # the GPU's next sample starts with no cached lists
        return why

    def _call(self, uuid: str, call: Call) -> int | Sizes | None:
        began = time.monotonic()
        try:
            if call is Call.TOTAL:
                return self._backend.used_bytes(uuid)
            return self._backend.processes(uuid, call)
        finally:
            self._seconds["total" if call is Call.TOTAL else "list"] += time.monotonic() - began
