"""The client's side of one lease, for the wrapper and the Python API alike.

A session does no I/O. Its steps are flows (see `waiting.py`), and one thread runs them, one after
another. Between flows, that thread runs `poll` every `poll_seconds`.

    acquire   waits for the right to start: a turn from the daemon, or else the start lock
    begin     the engine is loading
    ready     it has finished allocating
    stop      it has been told to shut down
    release   it has gone, or will never start

`begin`, `ready` and `stop` each record a fact. A poll tells the daemon every fact that it has yet
to hear, so a daemon that was away or has lost its store catches up when it returns.

The start lock keeps starts apart when the daemon cannot. It is a flock on the socket's folder.

    exclusive   a start that no daemon has put first. It blocks every other start.
    shared      a start that the daemon knows of. It blocks only starts that have no daemon.
    free        once the start's turn is over, and after 30 minutes at most.
"""

import contextlib
from collections.abc import Mapping
from enum import Enum, auto
from functools import partial
from operator import methodcaller
from typing import Protocol

from gpuledger.api.documents import LeaseState, Status
from gpuledger.api.environment import OuterWrapper
from gpuledger.api.errors import ApiError, CannotServe, DaemonUnavailable, LedgerError
from gpuledger.client.http import RETRY_SECONDS, new_key
from gpuledger.client.reminders import Reminders
from gpuledger.client.ticket import ExitFields, LeaseFields, Ticket, is_first_release, size_covering
from gpuledger.client.waiting import LONG_POLL_SECONDS, OVER, Flow, Waiter, call, turned_away

TURN_SECONDS = 30 * 60  # the daemon's default too: a cold compile takes 13 minutes
REGISTER_SECONDS = 15  # a client that is not stuck registers within a second

_STARTING_POLL_SECONDS = 0.25  # a new daemon must hear of this start before it grants another
_RUNNING_POLL_SECONDS = 2
_REFUSED_POLL_SECONDS = 30
_SHUTDOWN_SECONDS = 10  # an engine that has freed its memory may take this long to exit


class Owner(Protocol):
    """The wrapper or the Python program that a session works for."""

    def request(self, status: Status) -> LeaseFields:
        """What to ask for. Raises CannotServe if this daemon cannot give the start a turn."""

    def adoption(self, status: Status) -> LeaseFields | None:
        """What to register as whenever a running engine has no lease. None if not yet known."""

    def go_without(self, error: DaemonUnavailable) -> None:
        """Warn that the start goes ahead with no lease, or raise to prevent that."""

    def warn(self, words: str) -> None: ...


class StartLock(Protocol):
    @property
    def folder(self) -> str: ...

    def take(self, *, shared: bool) -> bool:
        """Take the lock if it is free. Raises OSError if it can never be had."""

    def share(self) -> None: ...

    def release(self) -> None: ...


class _Phase(Enum):
    IDLE = auto()  # there is no engine, or an operator has released its lease
    LOADING = auto()
    TURN_OVER = auto()  # its turn has ended, but the owner has not said that it is ready
    READY = auto()


class Session:
    """Other threads may read `ticket`, `lease` and `outer`, and update `claims`."""

    def __init__(
        self,
        owner: Owner,
        waiter: Waiter,
        lock: StartLock,
        lock_seconds: float = TURN_SECONDS,
        advice: str = "",
    ) -> None:
        self._advice = advice  # how to end a turn, for a holder that keeps others waiting
        self._lock_seconds = lock_seconds  # the longest wait for the lock with no daemon
        self._owner, self._waiter, self._lock, self._clock = owner, waiter, lock, waiter.clock
        self._abandoned: list[Ticket] = []  # to be released before anything new is asked for
        self._reset()

    def _reset(self) -> None:
        self.ticket: Ticket | None = None
        self.outer: OuterWrapper | None = None  # set if the lease is that of a wrapper around us
        # A request that this start went ahead without. The daemon may still have its lease.
        self._former: Ticket | None = None
        self._phase = _Phase.IDLE
        self._began_at = 0.0
        self._figures: tuple[int | None, Mapping[str, int]] = None, {}
        self._reported: Ticket | None = None  # the ticket for which `ready` was acknowledged
        self.claims: dict[str, int] = {}  # by GPU, to register with: see `note_claim`
        self._full_claims: dict[str, int] | None = None  # to register with too, while it sleeps
        self._is_stopping = False
        self._member_pid: int | None = None
        self._member_of: Ticket | None = None  # the ticket for which the daemon has heard of it
        self._reminders = Reminders(self._owner.warn, self._advice)
        self._drained_at: float | None = None
        self._refusal_code: str | None = None  # why the daemon last refused to register it

    @property
    def lease(self) -> LeaseState | None:
        ticket = self.ticket
        return ticket.lease if ticket and not ticket.is_lost else None

    @property
    def poll_seconds(self) -> float | None:
        """The time until the next poll, or None if there is nothing to poll for."""
        if self._phase is _Phase.IDLE:
            return _STARTING_POLL_SECONDS if self._abandoned else None
        if self._refusal_code not in (None, "gpu_unreadable"):
            return _REFUSED_POLL_SECONDS
        lease = self.lease
        is_running = lease["state"] == "running" if lease else self._phase is not _Phase.LOADING
        seconds = _RUNNING_POLL_SECONDS if is_running else _STARTING_POLL_SECONDS
        return min(seconds, self.ticket.renew_seconds) if self.ticket else seconds

    # Before the start.

    def join(self, outer: OuterWrapper, seconds: float | None = None) -> Flow[None]:
        """Join the lease of a wrapper around this process, and set `outer`.

        A second lease would wait for the wrapper's turn, which waits for this process. So `outer`
        stays None only if the wrapper's variables were copied and its lease has gone.
        """
        self.outer, lease_id = outer, outer.lease_id
        if lease_id is None:
            raise CannotServe("the wrapper started this process without a lease")
        ticket = self.ticket = Ticket({}, self._clock, lease_id, outer.token)
        try:
            ticket.lease = yield from self._waiter.ask(
                lambda api: api.join(lease_id, outer.token), seconds
            )
        except ApiError as error:
            if error.code == "too_many_members":
                yield from self._waiter.retry(ticket.refresh, seconds)
                return
            self._reset()
            if outer.is_ancestor:
                self.outer = outer._replace(lease_id=None, token=None)
                raise CannotServe("the lease that the wrapper exported is gone") from None

    def acquire(self) -> Flow[None]:
        """Return once the engine may start. `lease` is then None if it starts without one."""
        try:
            status = yield from self._waiter.ask(lambda api: api.status())
            return (yield from self._take_turn(status))
        except DaemonUnavailable as error:
            has_daemon = isinstance(error, CannotServe)
            self._former, self.ticket = self.ticket, None
            self._owner.go_without(error)
        has_waited = yield from self._lock_alone()
        if has_daemon:
            return self._lock.share()  # a start on a bad GPU must not hold up those on good ones
        if not has_waited:
            return None
        try:  # a daemon may have come during the wait for the lock
            status = yield from call(lambda api: api.status())
        except DaemonUnavailable:
            return None
        self._lock.release()
        self._abandon()
        try:
            yield from self._take_turn(status)
        except DaemonUnavailable:
            self._former, self.ticket = self.ticket, None
            yield from self._lock_alone()

    def wait_for_lock(
        self, lock: StartLock, seconds: float, words: str = "", *, shared: bool
    ) -> Flow[bool]:
        """Take a lock, and keep the lease alive meanwhile. Return False after `seconds`."""
        began = self._clock()
        words = words or f"waiting for another start, which has locked {lock.folder}"
        while not lock.take(shared=shared):
            waited_seconds = self._clock() - began
            if waited_seconds >= seconds:
                if seconds > 0:
                    self._owner.warn("the other start is overdue, so this one goes ahead")
                return False
            if waited_seconds >= RETRY_SECONDS:  # another process's brief check is not worth a line
                self._waiter.report(words, words)
            yield from self._check_in()
            yield from self._waiter.pause()
        return True

    def _take_turn(self, status: Status) -> Flow[None]:
        fields = self._supported(self._owner.request(status), status)
        words = "waiting for a start that began with no daemon to register"
        has_registered = yield from self._lock_shared(REGISTER_SECONDS, words)
        self._lock.release()
        # The total wait for the lock after a grant, however often this start queues again.
        lock_seconds = TURN_SECONDS if has_registered else 0.0
        while True:
            lease = yield from self._queue(fields)
            if self.ticket and self.ticket.fields.get("gpu_count") and "gpu_count" not in lease:
                self._abandon()  # the daemon was rolled back, and took the candidates for the GPUs
                fields = yield from self._waiter.retry(partial(self._renewed, fields))
                continue
            if lease["state"] == "starting":
                # A start that lost the daemon while this one was queued goes first.
                began = self._clock()
                yield from self._lock_shared(lock_seconds)
                lock_seconds -= self._clock() - began
                # The grant may be old: the lock may have taken long, or this process been stopped.
                assert self.ticket
                yield from self._waiter.retry(self.ticket.refresh)
            if self.lease and self.lease["state"] == "starting":
                return
            if self.lease and self.lease["state"] in OVER:
                turned_away(self.lease)
            self._owner.warn("its turn was passed on before it could start, so it queues again")
            self._lock.release()
            self._abandon()

    def _supported(self, fields: LeaseFields, status: Status) -> LeaseFields:
        if is_first_release(status) and (fields.get("priority") or fields.get("keep_room_seconds")):
            self._owner.warn("the daemon is too old for priorities and kept room: upgrade it")
            return fields | {"priority": None, "keep_room_seconds": None}
        return fields

    def _renewed(self, fields: LeaseFields) -> Flow[LeaseFields]:
        """The request for another daemon, which may be of another release."""
        if not any(fields.get(name) for name in ("gpu_count", "priority", "keep_room_seconds")):
            return fields
        status = yield from call(lambda api: api.status())
        return self._supported(self._owner.request(status), status)

    def _queue(self, fields: LeaseFields) -> Flow[LeaseState]:
        """Ask for a lease, and follow it until it has left the queue."""

        def look() -> Flow[LeaseState]:
            yield from self._release_abandoned()
            if self.ticket and (lease := (yield from self.ticket.refresh(LONG_POLL_SECONDS))):
                return lease
            asked = (yield from self._renewed(fields)) if self.ticket else fields
            self.ticket = Ticket(asked, self._clock)
            return (yield from self.ticket.send())

        lease = yield from self._waiter.retry(look)
        while lease["state"] == "queued":
            lease = yield from self._waiter.in_queue(look)
            self._waiter.report_queued(lease)
        return lease

    def _check_in(self) -> Flow[None]:
        if self.ticket:
            with contextlib.suppress(LedgerError):
                yield from self.ticket.refresh()

    def _lock_shared(self, seconds: float, words: str = "") -> Flow[bool]:
        try:
            return (yield from self.wait_for_lock(self._lock, seconds, words, shared=True))
        except OSError:
            return True  # the daemon alone keeps starts apart

    def _lock_alone(self) -> Flow[bool]:
        """Take the lock exclusively. Return whether that took any waiting."""
        began = self._clock()
        try:
            yield from self.wait_for_lock(self._lock, self._lock_seconds, shared=False)
        except OSError as error:
            self._owner.warn(
                f"cannot lock {self._lock.folder} ({error.strerror}), so starts may"
                " overlap: mount the daemon's folder there"
            )
        return self._clock() - began >= RETRY_SECONDS

    # From the start on.

    def begin(self) -> None:
        self._phase, self._began_at = _Phase.LOADING, self._clock()

    def ready(
        self, kv_cache_bytes: int | None, corrections: Mapping[str, int], seconds: float = 0
    ) -> Flow[LeaseState | None]:
        """End the turn. Return the lease with its verdict, if a daemon answers within `seconds`."""
        if self._phase is not _Phase.IDLE:
            self._phase, self._reported = _Phase.READY, None
            self._figures = kv_cache_bytes, corrections
            self._lock.release()
            try:
                yield from self._waiter.retry(self._report_ready, seconds)
            except LedgerError as error:  # the engine is loaded, so nothing may stop it now
                if not isinstance(error, DaemonUnavailable):
                    self._owner.warn(f"cannot tell the daemon that it is ready: {error}")
        return self.lease if self._reported is self.ticket else None

    def pass_turn(self) -> Flow[None]:
        """End the turn of a start that will not be ready, or that must not be called clean."""
        if self._phase is _Phase.LOADING:
            self._phase = _Phase.TURN_OVER
            yield from self.poll()

    def add_member(self, pid: int) -> Flow[None]:
        """Make a container's first process a member of this lease, and of any that replaces it."""
        self._member_pid = pid
        yield from self.poll()

    def stop(self) -> Flow[None]:
        """Begin the drain. An engine that is loading may defer the signal, so it keeps its turn."""
        self._is_stopping = True
        yield from self.poll()

    def release(
        self, ending: ExitFields | None = None, *, keeps_room: bool = True
    ) -> Flow[LeaseState | None]:
        """Give up the lease and the lock, and return the lease if a daemon answers at once."""
        ticket = None if self.outer else self.ticket
        if ticket and self._phase is not _Phase.IDLE:
            ticket.exit, ticket.keeps_room = ending, keeps_room
        self._lock.release()
        self._abandon()
        self._reset()
        with contextlib.suppress(LedgerError):  # later polls try again
            yield from self._release_abandoned()
            return ticket.lease if ticket else None
        return None

    def poll(self) -> Flow[None]:
        """Bring the daemon up to date, and then the lock."""
        try:
            yield from self._update_daemon()
            # While other leases may be granted first, only the lock keeps them from this start.
            code = self.lease and self.lease["reason_code"]
            if code not in ("waiting_for_turn", "waiting_for_drain"):
                self._lock.share()
        except LedgerError as error:
            if isinstance(error, CannotServe) or not isinstance(error, DaemonUnavailable):
                self._lock.share()
                self._note_refusal(error)
        finally:
            if self._phase is not _Phase.LOADING or self._clock() - self._began_at >= TURN_SECONDS:
                self._lock.release()

    def _update_daemon(self) -> Flow[None]:
        yield from self._release_abandoned()
        if self._phase is _Phase.IDLE:
            return
        lease = (yield from self.ticket.refresh()) if self.ticket else None
        if self.outer:
            yield from self._report_member()
            yield from self._report_ready()
        elif self._drained_at is not None:
            self._follow_drain(lease, self._drained_at)
        elif lease is None or lease["state"] == "refused":
            yield from self._adopt()
        elif lease["state"] in OVER and self._is_stopping and self._phase is not _Phase.LOADING:
            self._drained_at = self._clock()  # the reply to this session's own release was lost
        elif lease["state"] in OVER:
            self._owner.warn("the lease was released. The engine runs on, with no claim")
            self._phase = _Phase.IDLE
        else:
            yield from self._follow(lease)

    def _follow(self, lease: LeaseState) -> Flow[None]:
        ticket = self.ticket
        assert ticket
        is_starting = (lease["turn"], lease["state"]) == (1, "starting")
        yield from self._report_member()
        self.note_claim(lease)
        if lease["state"] == "running" or is_starting:
            self._reminders.check_use(lease)
        if self._phase is _Phase.LOADING and lease["turn"] and not is_starting:
            self._phase = _Phase.TURN_OVER
        elif self._phase is _Phase.TURN_OVER and is_starting:  # an adoption gave it a second turn
            yield from call(lambda api: api.release_turn(lease["id"], ticket.token))
        yield from self._report_ready()
        yield from self._reminders.check_turn(self.lease)
        if self._is_stopping and self._phase is not _Phase.LOADING:
            ticket.exit = {"outcome": "stopped"}
            yield from ticket.release(freed=False)
            self._drained_at = self._clock()

    def _follow_drain(self, lease: LeaseState | None, since: float) -> None:
        """An engine that outlives its drain has survived the signal, and must register again."""
        is_draining = lease and lease["state"] == "draining"
        if not is_draining and self._clock() - since >= _SHUTDOWN_SECONDS:
            self.ticket, self._drained_at, self._is_stopping = None, None, False

    def _report_member(self) -> Flow[None]:
        ticket, lease, pid = self.ticket, self.lease, self._member_pid
        if pid and ticket and lease and self._member_of is not ticket:
            try:
                yield from call(lambda api: api.join(lease["id"], ticket.token, pid=pid))
            except ApiError as error:
                why = "upgrade the daemon" if error.code == "invalid_request" else error
                self._owner.warn(f"its container's memory counts as unleased: {why}")
            self._member_of = ticket

    def _report_ready(self) -> Flow[None]:
        ticket, (kv_cache_bytes, corrections) = self.ticket, self._figures
        if self._phase is not _Phase.READY or not ticket or self._reported is ticket:
            return
        lease_id, token, lease = ticket.id, ticket.token, ticket.lease
        if lease_id is None or ticket.is_lost or (lease and not lease["turn"]):
            return
        with contextlib.suppress(ApiError):  # the next poll shows why
            for gpu, size in corrections.items() if ticket.fields.get("exact") else ():
                yield methodcaller("allocated", lease_id, token, gpu=gpu, corrected_bytes=size)
            # Turn 1 is the start. A later turn belongs to whoever asked for it.
            ticket.lease = yield from call(
                lambda api: api.ready(lease_id, token, turn=1, kv_cache_bytes=kv_cache_bytes)
            )
            self._reported = ticket
            self.note_claim(ticket.lease)

    def note_claim(self, lease: LeaseState) -> None:
        """Keep the claim for an adoption. Until the start is ready, it may be a provisional one."""
        if lease["state"] not in OVER and (lease["reason_code"] == "ready" or lease["turn"] > 1):
            self.claims = lease["claimed_bytes"]
            self._full_claims = lease["full_bytes"] if lease.get("asleep") else None

    def _adopt(self) -> Flow[None]:
        """Register an engine that is already running. The daemon never calls such a start clean."""
        self.ticket = None
        status = yield from call(lambda api: api.status())
        fields = self._owner.adoption(status)
        if fields is None:
            return
        stale = {gpu["uuid"] for gpu in status["gpus"] if gpu["stale"]}
        if self._refusal_code == "gpu_unreadable" and stale.intersection(fields["gpus"]):
            return  # asking again would only fill the daemon's log with refusals
        fields = self._supported(fields, status) | {"adopt": True, "exact": False, "overlap": False}
        fields |= {"min_bytes": None, "free_fraction": None}
        fields["full_bytes"] = None if is_first_release(status) else self._full_claims
        if (size_bytes := fields.get("bytes")) is not None or self.claims:
            claims = self.claims or dict.fromkeys(fields["gpus"], size_bytes or 0)
            capacities = {gpu["uuid"]: gpu["capacity_bytes"] for gpu in status["gpus"]}
            fields |= size_covering(claims, capacities)
        # Under the former key, the daemon turns that lease into the adoption. Releasing it instead
        # would start a drain that waits for this engine's own memory.
        key, self._former = self._former.key if self._former else new_key(), None
        self.ticket = Ticket(fields, self._clock, key=key)
        lease = yield from self.ticket.send()
        self._refusal_code = None
        self._owner.warn(f"registered {fields['name']} with the daemon, after its start")
        yield from self._follow(lease)

    def _note_refusal(self, error: LedgerError) -> None:
        """Warn once for each kind of refusal. The words may hold a figure that keeps changing."""
        code = getattr(error, "code", type(error).__name__)
        if not self.lease:
            if code != self._refusal_code:
                self._owner.warn(f"the engine runs on, with no lease: {error}")
            self._refusal_code = code

    def _abandon(self) -> None:
        if not self.outer:
            self._abandoned += filter(None, [self._former, self.ticket])
        self._former = self.ticket = None

    def _release_abandoned(self) -> Flow[None]:
        while self._abandoned:
            yield from self._abandoned[0].release(freed=True)
            del self._abandoned[0]
