"""Tells one rank of an engine how much of the change in free memory was its neighbours'.

CUDA's free memory and the daemon's figures cannot be read at the same instant. Equal figures for
the neighbours before and after CUDA's read would prove nothing, as a neighbour may come and go in
between. But the engine allocates nothing while it measures. So the meter asks for the engine's own
memory before and after the read, and retries until the two figures agree. All other memory that
was not free at that instant belongs to the neighbours:

    moved = (free + own) at the baseline - (free + own) now

For example, the baseline has 70 GiB free and 1 GiB own. After loading, 51 GiB are free and 12 GiB
are own. The neighbours took (70 + 1) - (51 + 12) = 8 GiB.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpuledger.api import environment
from gpuledger.api.documents import Room
from gpuledger.api.errors import ApiError, LedgerError
from gpuledger.client.http import Client
from gpuledger.correction.notes import FOLDER_VARIABLE, UNIFIED_UNCORRECTABLE, Note
from gpuledger.text import plain
from gpuledger.units import MIB, format_size

PATIENCE_SECONDS = 10  # for one measurement; it covers a restart of the daemon

_POLL_SECONDS = 0.003
_SLACK_BYTES = 64 * MIB


class Measurement(NamedTuple):
    free_bytes: int  # as the engine read it
    moved_bytes: int  # taken by others since the baseline; 0 if there is no correction


class CannotCorrect(Exception):
    """The measurement must stay uncorrected. The message says why."""


class Meter:
    """One rank's corrections.

    A method raises only if the engine's own `read` does. After any other problem the meter records
    the reason, and makes no more corrections.
    """

    def __init__(self, folder: str, lease_id: str, token: str | None) -> None:
        self._folder, self._lease_id, self._token = folder, lease_id, token
        self._client = Client(patience_seconds=PATIENCE_SECONDS, timeout_seconds=PATIENCE_SECONDS)
        self._name = os.urandom(8).hex()
        self._note = Note()
        self._gpus: list[str] = []
        self._rooms: dict[str, Room] = {}
        self._held_bytes: Callable[[], int] = lambda: 0
        self._origin_bytes: int | None = None  # free + own, at the baseline

    @classmethod
    def from_environ(cls) -> "Meter | None":
        """Return a meter if a wrapper asked for one. It opens no socket until `join`."""
        folder, wrapper = os.environ.get(FOLDER_VARIABLE), environment.wrapper()
        if not (folder and wrapper and wrapper.lease_id):
            return None
        return cls(folder, wrapper.lease_id, wrapper.token)

    @property
    def is_correcting(self) -> bool:
        return self._note.problem is None

    @property
    def is_finished(self) -> bool:
        return self._note.finished

    def join(self) -> None:
        """Join the lease. Call this before touching the GPU.

        A Ray worker does not descend from the wrapper, so it is not a member until it joins.
        """
        self._publish(self._note._replace(began_at=time.monotonic()))
        with self.guard():
            try:
                lease = self._client.join(self._lease_id, self._token)
            except ApiError as error:
                if error.code != "too_many_members":
                    raise
                lease = self._client.get(self._lease_id)
            self._gpus, self._rooms = lease["gpus"], lease["rooms"]

    def attach(
        self, find: Callable[[list[str]], str | None], held_bytes: Callable[[], int] = lambda: 0
    ) -> None:
        """Choose this rank's GPU.

        `find` picks it from the lease's GPUs. `held_bytes` returns a lower bound on the rank's
        memory there, which is used to check NVML's figure.
        """
        if self.is_correcting:
            with self.guard():
                gpu = find(self._gpus)
                if gpu is None or gpu not in self._gpus:
                    raise CannotCorrect("a rank runs on a GPU outside the lease")
                if self._rooms[gpu].get("unified"):
                    raise CannotCorrect(UNIFIED_UNCORRECTABLE)
                self._note, self._held_bytes = self._note._replace(gpu=gpu), held_bytes

    def take_baseline(self, read: Callable[[], int]) -> int:
        """Return the free memory, and count from now. `read` may be called more than once."""
        free_bytes, own_bytes = self._bracket(read)
        self._origin_bytes = None if own_bytes is None else free_bytes + own_bytes
        return free_bytes

    def count_from_grant(self) -> None:
        """Count from the grant, for an engine whose fraction is of the memory free then."""
        if self.is_correcting:
            with self.guard():
                self._origin_bytes = self._rooms[self._note.gpu or ""]["free_bytes"]

    def measure(self, read: Callable[[], int], room_bytes: int | None = None) -> Measurement:
        """Read the free memory, and work out what the neighbours took since the baseline.

        If they took more than `room_bytes`, the full cache no longer fits, and the meter gives up.
        """
        if self._origin_bytes is None:
            self.give_up("the engine measured with no baseline, in a way that is not known")
        free_bytes, own_bytes = self._bracket(read)
        if own_bytes is None or self._origin_bytes is None:
            return Measurement(free_bytes, 0)
        moved_bytes = self._origin_bytes - free_bytes - own_bytes
        if room_bytes is not None and moved_bytes > max(room_bytes, 0) + _SLACK_BYTES:
            self.give_up_for_room(moved_bytes)
            return Measurement(free_bytes, 0)
        largest_bytes = max(self._note.corrected_bytes, moved_bytes, key=abs)
        self._note = self._note._replace(corrected_bytes=largest_bytes)
        return Measurement(free_bytes, moved_bytes)

    def give_up_for_room(self, moved_bytes: int) -> None:
        self.give_up(f"others took {format_size(moved_bytes)}, so its full cache no longer fits")

    def give_up(self, why: str) -> None:
        if self.is_correcting:
            self._publish(self._note._replace(problem=why))

    def finish(self) -> None:
        """Report that this rank has made its last measurement and its last allocation."""
        self._publish(self._note._replace(finished=True, finished_at=time.monotonic()))

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Give up on any exception in the block, so that our code never stops the engine."""
        try:
            yield
        except (CannotCorrect, LedgerError) as error:
            self.give_up(str(error))
        except Exception as error:
            self.give_up(f"this engine's layout is not known ({type(error).__name__}: {error})")

    def _bracket(self, read: Callable[[], int]) -> tuple[int, int | None]:
        """Return the free memory, and the lease's own memory at that instant if it is known."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        after = self._own_bytes(deadline)
        while True:
            before, free_bytes, after = after, read(), self._own_bytes(deadline)
            if after is None or after == before:
                return free_bytes, after
            if time.monotonic() >= deadline:
                self.give_up("its own memory kept changing while it measured")

    def _own_bytes(self, deadline: float) -> int | None:
        """Poll the daemon until it has a figure for the lease's memory, or until the deadline."""
        while self.is_correcting:
            with self.guard():
                if (own_bytes := self._fetch_own_bytes()) is not None:
                    return own_bytes
                if time.monotonic() >= deadline:
                    raise CannotCorrect("the daemon had no steady reading that shows its memory")
                time.sleep(_POLL_SECONDS)
        return None

    def _fetch_own_bytes(self) -> int | None:
        figures = self._client.neighbours(self._lease_id, self._token)[self._note.gpu or ""]
        if figures["bytes"] is None or figures["used_bytes"] is None:
            if self._client.get(self._lease_id)["attribution"] == "device":
                raise CannotCorrect("NVML does not show the daemon which memory is its own")
            return None
        own_bytes = figures["used_bytes"] - figures["bytes"]
        # If NVML did not list this rank, its weights would be counted as a neighbour's.
        if own_bytes + _SLACK_BYTES < self._held_bytes():
            raise CannotCorrect("NVML shows less of its memory than it has allocated")
        return own_bytes

    def _publish(self, note: Note) -> None:
        """Make this the rank's note, and write it for the wrapper."""
        self._note = note
        try:
            self._note.write(self._folder, self._name)
        except OSError as error:
            if self.is_correcting:
                why = f"cannot write in {self._folder} ({error.strerror})"
                self._note = self._note._replace(problem=why)
                with contextlib.suppress(OSError, ValueError):
                    print(f"gpuledger: not correcting: {plain(why)}", file=sys.stderr)
