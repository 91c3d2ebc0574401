"""A Python program as the owner of a session: what it asks for, and the budget that results."""

import logging
import math
import mmap
import os
import sys
import time
from collections.abc import Callable

from gpuledger import sizing
from gpuledger.api import environment
from gpuledger.api.documents import LeaseState, Status
from gpuledger.api.errors import CannotServe, DaemonUnavailable, LedgerError
from gpuledger.client import gpus
from gpuledger.client.arguments import Terms
from gpuledger.client.runner import Driver
from gpuledger.client.session import Session
from gpuledger.client.socket_lock import SocketLock
from gpuledger.client.ticket import ExitFields, LeaseFields, config_key, is_first_release
from gpuledger.client.waiting import OVER, Flow, Waiter
from gpuledger.gpus.model import GpuMemory
from gpuledger.text import plain
from gpuledger.units import Size, format_size

log = logging.getLogger("gpuledger")

# torchrun's, Slurm's, Open MPI's and MPICH's.
_RANK_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
# With no daemon, nothing says whether the lock's holder is waiting for this program.
_LOCK_SECONDS = 5 * 60
_ADVICE = "Call ready() on the lease as soon as the program has allocated its memory"
_QUIET_SECONDS = 25  # a longer wait is logged as a warning, which shows with no logging set up


class HeldLease:
    """`lease` is as of the last grant or end of a turn. `budget` is what may be allocated."""

    def __init__(self, terms: Terms, is_cancelled: Callable[[], object]) -> None:
        self.terms = terms
        self.driver = Driver(terms.socket, terms.connect_seconds)
        lock = SocketLock(self.driver.client, only_shared=_may_be_a_rank())
        self.session = Session(self, self.waiter(is_cancelled), lock, _LOCK_SECONDS, _ADVICE)
        self.lease: LeaseState | None = None
        self.gpus: tuple[str, ...] = ()
        self.budget = terms.sizing.size
        self.joined = False
        self._capacities_bytes: list[int] = []
        self._size_now = terms.sizing.size  # to register with
        self._is_uncoordinated = False
        # Shared with forked children: whether one has called `ready`, and its cache size or -1.
        self._child_ready = memoryview(mmap.mmap(-1, 16)).cast("q")
        self._pid = 0  # of the process that entered the block

    def waiter(self, is_cancelled: Callable[[], object]) -> Waiter:
        began = time.monotonic()

        def tell(words: str) -> None:
            is_loud = self._is_uncoordinated or time.monotonic() - began >= _QUIET_SECONDS
            level = logging.WARNING if is_loud else logging.INFO
            log.log(level, "gpuledger: %s is %s", self.terms.name, plain(words))

        return self.driver.waiter(is_cancelled, tell)

    # The session's Owner.

    def request(self, status: Status) -> LeaseFields:
        if not status["gpus"]:
            raise CannotServe("the daemon cannot read any GPU", "gpu_unreadable")
        name, asked = self.terms.name, self.terms.sizing
        count = None if self.gpus else self.terms.gpu_count
        if count and is_first_release(status):
            raise CannotServe('the daemon is too old for gpus="auto"')
        uuids = gpus.choose(self.gpus or self.terms.gpus, status, os.environ, every=bool(count))
        self.gpus = () if count else tuple(uuids)
        chosen = [gpu for gpu in status["gpus"] if gpu["uuid"] in uuids]
        memory = [
            GpuMemory(g["capacity_bytes"], g["free_bytes"] or 0, g["unified"]) for g in chosen
        ]
        # A floor above the whole card is left to the daemon, which refuses it with the figures.
        if not asked.is_rest and (problem := asked.floor_problem(memory)):
            raise ValueError(f"min_memory {problem}: lower min_memory")
        cards = [(gpu["name"], gpu["capacity_bytes"]) for gpu in chosen]
        key = config_key(name, *asked.size, asked.floor_bytes(memory), cards[:count])
        return LeaseFields(
            name=name,
            gpus=uuids,
            gpu_count=count,
            placement=self.terms.placement if count else None,
            priority=self.terms.priority or None,
            labels=dict(self.terms.labels),
            bytes=asked.size.bytes,
            fraction=asked.size.fraction,
            min_bytes=asked.min_bytes(memory),
            wait_seconds=self.terms.wait_seconds,
            config_key=None if count and len(set(cards)) > 1 else key,
        )

    def adoption(self, status: Status) -> LeaseFields | None:
        if self.terms.gpu_count and not self.gpus:
            return None  # it began with no daemon, and nothing says which GPU it took
        size = self._size_now
        try:
            return self.request(status) | {"bytes": size.bytes, "fraction": size.fraction}
        except ValueError as error:
            raise CannotServe(str(error)) from None

    def go_without(self, error: LedgerError, what: str = "The start") -> None:
        if self.terms.require_daemon:
            raise error
        self._is_uncoordinated = True
        log.warning(
            "gpuledger: %s. %s of %s goes on uncoordinated, and nothing checks that it fits",
            plain(str(error)),
            what,
            self.terms.name,
        )

    def warn(self, words: str) -> None:
        log.warning("gpuledger: %s: %s", self.terms.name, plain(words))

    # The block's flows.

    def acquire(self) -> Flow[None]:
        self._pid = os.getpid()
        if environment.is_disabled():
            return
        if outer := environment.wrapper():
            yield from self._join(outer)
        if not self.joined:
            yield from self.session.acquire()
            if lease := self.session.lease:
                self._take_grant(lease)
        self.session.begin()

    def ready(self, kv_cache_bytes: int | None) -> Flow[None]:
        if self._pid != os.getpid():  # only the parent can free the lock, or register later
            self._child_ready[1] = -1 if kv_cache_bytes is None else kv_cache_bytes
            self._child_ready[0] = True
        self.note((yield from self.session.ready(kv_cache_bytes, {}, math.inf)))
        self.log_verdict()

    def release(self, error: BaseException | None) -> Flow[None]:
        """Give up the lease. `error` is what ended the block, if anything did."""
        failed = bool(error.code) if isinstance(error, SystemExit) else isinstance(error, Exception)
        ending = ExitFields(outcome="failed" if failed else "stopped")
        self.lease = (yield from self.session.release(ending)) or self.lease

    @property
    def poll_seconds(self) -> float | None:
        return self.session.poll_seconds

    def poll(self) -> Flow[None]:
        has_said, kv_cache_bytes = self._child_ready
        if has_said:
            self._child_ready[0] = False
            yield from self.session.ready(None if kv_cache_bytes < 0 else kv_cache_bytes, {})
        yield from self.session.poll()
        known, lease = self.lease, self.session.lease
        if lease and lease["turn"] == 1 and not (known and known["verdict"]):
            # The start registered late, or another process said that it was ready. The program
            # may still be loading, so its budget must not follow the claim down.
            self.lease = lease
            if self.budget != Size() and (cards := sizing.gpus_of(lease)):
                self._capacities_bytes = [gpu.capacity_bytes for gpu in cards]
                self._set_budget(self.budget.bytes or self._bytes_of(self.budget), self.budget)

    def resize_uncoordinated(self, size: Size) -> None:
        self.budget = self._size_now = size
        self.session.claims = {}

    def note(self, lease: LeaseState | None, size: Size | None = None) -> None:
        """Keep the daemon's reply. The budget follows the claim down, and up to a new `size`."""
        known = self.lease
        if lease is None or (
            known and known["id"] == lease["id"] and lease["turn"] < known["turn"]
        ):
            return
        self.lease, self.gpus = lease, tuple(lease["gpus"])
        if lease["state"] in OVER or not lease["turn"]:
            return
        capacities_bytes = [gpu.capacity_bytes for gpu in sizing.gpus_of(lease)]
        self._capacities_bytes = capacities_bytes or self._capacities_bytes
        budget_bytes = min(lease["claimed_bytes"].values())
        if self.budget.bytes is not None:
            budget_bytes = min(budget_bytes, max(self.budget.bytes, self._bytes_of(size)))
        if size or budget_bytes != self.budget.bytes:
            self._set_budget(budget_bytes, size)

    def log_verdict(self) -> None:
        if self.lease and self.lease["verdict"] == "disturbed":
            self.warn(self.lease["audit"] or "the turn was disturbed")

    def _join(self, outer: environment.OuterWrapper) -> Flow[None]:
        try:
            yield from self.session.join(outer)
        except DaemonUnavailable as error:
            self.go_without(error)
        if not self.session.outer:
            return
        self.joined, self.gpus, self.budget = True, outer.gpus, Size(outer.bytes, outer.fraction)
        self.note(self.session.lease)
        asked_bytes, given_bytes = self._bytes_of(self.terms.sizing.size), self.budget.bytes
        if self.lease and given_bytes is not None and asked_bytes > given_bytes:
            self.warn(
                f"it asks for {format_size(asked_bytes)}, and the wrapper's lease gives it"
                f" {format_size(given_bytes)}: raise --memory"
            )

    def _take_grant(self, lease: LeaseState) -> None:
        asked = self.terms.sizing
        self.note(lease)
        self._set_budget(asked.granted_bytes(lease), asked.size)
        if asked.floor and not asked.is_rest:
            self._size_now = Size(self.budget.bytes)
        if lease["warning"] and not asked.varies:
            self.warn(lease["warning"])

    def _bytes_of(self, size: Size | None) -> int:
        return (size.on(min(self._capacities_bytes, default=0)) or 0) if size else 0

    def _set_budget(self, size_bytes: int, asked: Size | None) -> None:
        fraction = None
        if asked and asked.fraction and self._bytes_of(asked) == size_bytes:
            fraction = asked.fraction
        elif self._capacities_bytes:
            fraction = size_bytes / max(self._capacities_bytes)
        self.budget = Size(size_bytes, fraction)


def _may_be_a_rank() -> bool:
    """A job's ranks wait for each other to load, so they must not exclude each other."""
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = multiprocessing is not None and multiprocessing.parent_process() is not None
    return is_worker or any(name in os.environ for name in _RANK_VARIABLES)
