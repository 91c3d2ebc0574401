"""A lease as a `with` or `async with` block: the public face of the client."""

import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from gpuledger.api import environment
from gpuledger.api.codes import PlacementPolicy, read_name
from gpuledger.api.documents import Disturbance, LeaseState
from gpuledger.api.errors import DaemonUnavailable, LeaseGone, LedgerError, Refused
from gpuledger.client.arguments import (
    GpusLike,
    SizeLike,
    Terms,
    TimeLike,
    read_gpus,
    read_labels,
    read_priority,
    read_seconds,
    read_size,
)
from gpuledger.client.block import Block, await_within
from gpuledger.client.holding import HeldLease
from gpuledger.client.runner import Runner, result_within
from gpuledger.client.turn import LaterTurn
from gpuledger.client.waiting import Flow
from gpuledger.sizing import Sizing
from gpuledger.units import MAX_BYTES, Size


def lease(
    name: str,
    *,
    memory: SizeLike = "rest",
    min_memory: SizeLike | None = None,
    gpus: GpusLike | None = None,
    wait: TimeLike = 10,
    require_daemon: bool = False,
    socket: str | os.PathLike[str] | None = None,
    connect_timeout: TimeLike = 10,
    priority: int = 0,
    labels: Mapping[str, str] | None = None,
    gpu_count: int = 1,
    placement: str = "spread",
) -> "Lease":
    """A claim on GPU memory. Entering it waits for the turn, or raises `Refused`.

    Sizes are for each GPU: "12GiB", "35%", 0.35, an int of bytes, or "rest". `gpus` takes CUDA
    ordinals or UUIDs, or "auto" to let the daemon choose `gpu_count` of them by `placement`.
    `wait` is how long to wait for room. If the daemon cannot serve it, the
    block runs all the same, after a warning, unless `require_daemon` is set.
    """
    is_auto = isinstance(gpus, str) and gpus == "auto"
    if not isinstance(gpu_count, int) or gpu_count < 1 or (gpu_count > 1 and not is_auto):
        raise ValueError(f'gpu_count={gpu_count!r}: give 1 or more, with gpus="auto"')
    return Lease(
        Terms(
            read_name(name),
            Sizing(
                read_size("memory", memory, rest=True),
                None if min_memory is None else read_size("min_memory", min_memory),
            ),
            () if gpus is None or is_auto else read_gpus(gpus),
            read_seconds("wait", wait),
            None if socket is None else os.fspath(socket),
            read_seconds("connect_timeout", connect_timeout),
            require_daemon,
            read_priority(priority),
            read_labels(labels or {}),
            gpu_count if is_auto else None,
            PlacementPolicy(placement).value,
        )
    )


class Lease(Block):
    """Made by `lease()`. A figure that is not known is None."""

    def __init__(self, terms: Terms) -> None:
        self._holding = HeldLease(terms, lambda: self._cancelled.is_set())
        super().__init__(self._holding.driver, self._holding)
        self._is_open = self._is_ready = False
        self._in_turn: set[object] = set()  # the threads and tasks that are in, or await, a turn

    def __repr__(self) -> str:
        return f"<Lease {self._holding.terms.name} id={self.id} bytes={self.bytes}>"

    @property
    def id(self) -> str | None:
        """The lease's id in the ledger, or None if it has no entry there."""
        ticket = self._holding.session.ticket
        return ticket.id if ticket else None

    @property
    def joined(self) -> bool:
        """Whether the lease is that of a `gpuledger run` around this process."""
        return self._holding.joined

    @property
    def gpus(self) -> tuple[str, ...]:
        """The UUIDs of its GPUs, or none if they are not known."""
        return self._holding.gpus

    @property
    def bytes(self) -> int | None:
        """What the process may allocate on each GPU."""
        return self._holding.budget.bytes

    @property
    def fraction(self) -> float | None:
        """The same as a share of each GPU's capacity."""
        return self._holding.budget.fraction

    @property
    def verdict(self) -> str | None:
        """Of its last turn: "clean", "disturbed", "corrected" or "unknown"."""
        lease = self._holding.lease
        return lease["verdict"] if lease else None

    @property
    def disturbances(self) -> list[Disturbance]:
        """Who else moved memory in that turn, and by how much."""
        lease = self._holding.lease
        return list(lease["disturbances"]) if lease else []

    def ready(self, *, kv_cache_bytes: int | None = None) -> str | None:
        """Say that the start has finished allocating. Ends its turn, and returns the verdict."""
        result_within(self._ready(kv_cache_bytes), self._reply_seconds)
        return self.verdict

    async def aready(self, *, kv_cache_bytes: int | None = None) -> str | None:
        """`ready`, without blocking the event loop."""
        await await_within(self._ready(kv_cache_bytes), self._reply_seconds)
        return self.verdict

    def turn(
        self,
        *,
        memory: SizeLike | None = None,
        wait: TimeLike | None = None,
        wake: bool = False,
        hand_to: str | None = None,
    ) -> "Turn":
        """Another turn, as a block. `memory` is the claim from then on; `wait` is the lease's.

        `wake` claims all that the lease had before it slept. `hand_to` keeps what a lower `memory`
        frees for the lease with that name.
        """
        size = None if memory is None else read_size("memory", memory, zero=True)
        if (wake and size) or (hand_to and not size):
            raise ValueError("`wake` takes no `memory`, and `hand_to` needs one")
        seconds = self._holding.terms.wait_seconds if wait is None else read_seconds("wait", wait)
        return Turn(self, size, seconds, wake=wake, hand_to=hand_to and read_name(hand_to))

    def _ready(self, kv_cache_bytes: int | None) -> Future[None]:
        if not self._is_open:
            raise RuntimeError("ready() goes inside the lease's `with` block")
        if kv_cache_bytes is not None and (
            not isinstance(kv_cache_bytes, int) or not 0 <= kv_cache_bytes <= MAX_BYTES
        ):
            raise ValueError(f"kv_cache_bytes={kv_cache_bytes!r} is not a size: give an int")
        self._is_ready = True
        return self._live_runner().submit(self._holding.ready(kv_cache_bytes))

    def _live_runner(self) -> Runner:
        """A forked child has no copy of the parent's thread, so it gets one that does not poll."""
        if self._runner.pid != os.getpid():
            self._runner = Runner(self._driver)
        return self._runner

    def _is_coordinated(self) -> bool:
        return self.id is not None

    def _begin(self) -> Flow[None]:
        yield from self._holding.acquire()
        self._is_open = True

    def _abandon(self) -> Flow[None]:
        return self._end(None)

    def _end(self, error: BaseException | None) -> Flow[None]:
        self._is_open = False
        return self._holding.release(error)


class Turn(Block):
    """Made by `Lease.turn()`."""

    def __init__(
        self,
        lease: Lease,
        size: Size | None,
        wait_seconds: float,
        *,
        wake: bool = False,
        hand_to: str | None = None,
    ) -> None:
        self._wake, self._hand_to = wake, hand_to
        self._lease, self._holding = lease, lease._holding
        # A turn has a thread of its own, so that a long wait does not hold up the lease's polls.
        super().__init__(self._holding.driver)
        self._size, self._wait_seconds = size, wait_seconds
        self._waiter = self._holding.waiter(self._cancelled.is_set)
        self._request: LaterTurn | None = None

    def _admit(self, caller: object) -> None:
        if not (self._lease._is_open and self._lease._is_ready):
            raise RuntimeError("turn() goes inside the lease's `with` block, after ready()")
        if caller in self._lease._in_turn:
            raise RuntimeError("a turn inside a turn would wait for itself: end the first")
        super()._admit(caller)
        self._lease._in_turn.add(caller)

    def _leave(self) -> bool:
        if self._entered_by:
            self._lease._in_turn.discard(self._entered_by[1])
        return super()._leave()

    def _is_coordinated(self) -> bool:
        return self._request is not None

    def _begin(self) -> Flow[None]:
        holding, ticket, size = self._holding, self._holding.session.ticket, self._size
        if ticket and ticket.id:
            request = LaterTurn(
                self._waiter,
                ticket.id,
                ticket.token,
                size,
                self._wait_seconds,
                wake=self._wake,
                hand_to=self._hand_to,
            )
            self._request = request
            try:
                granted = yield from request.take()
                woken = Size(min(granted["claimed_bytes"].values())) if self._wake else None
                return holding.note(granted, size or woken)
            except (DaemonUnavailable, LeaseGone) as error:
                holding.go_without(error, "This turn")
                self._request = None
                self._runner.submit(self._deliver(request.withdraw))
        elif holding.terms.require_daemon and not environment.is_disabled():
            raise DaemonUnavailable(f"{holding.terms.name} has no lease, so it can have no turn")
        if size is not None:
            holding.resize_uncoordinated(size)

    def _abandon(self) -> Flow[None]:
        if self._request:
            yield from self._deliver(self._request.withdraw)

    def _end(self, error: BaseException | None) -> Flow[None]:
        if request := self._request:
            succeeded = error is None
            size = self._size if succeeded else None
            yield from self._deliver(lambda: request.end(succeeded=succeeded), size)
            self._holding.log_verdict()

    def _deliver(
        self, attempt: Callable[[], Flow[LeaseState | None]], size: Size | None = None
    ) -> Flow[None]:
        """Make a call that others are waiting on, however long the daemon is away."""
        try:
            lease = yield from self._holding.waiter(lambda: False).retry(attempt, math.inf)
        except LedgerError as error:
            if not isinstance(error, Refused):
                self._holding.warn(str(error))
        else:
            self._holding.note(lease, size)
            if lease:
                self._holding.session.note_claim(lease)
