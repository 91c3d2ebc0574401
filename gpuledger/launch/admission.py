"""Waits for the right to start: a turn from the daemon or, failing that, the start lock."""

import contextlib
import os
import time
from collections.abc import Callable

from gpuledger.api import environment
from gpuledger.api.address import private_folder
from gpuledger.client import ApiError, Client, DaemonUnavailable, Document, LedgerError, Refused
from gpuledger.client.waiting import ABSENCE_SECONDS, REMINDER_SECONDS
from gpuledger.launch import nested, report
from gpuledger.launch.console import Console
from gpuledger.launch.options import (
    MISCONFIGURED,
    NO_DAEMON,
    NO_ROOM,
    TURN_SECONDS,
    Failure,
    Options,
)
from gpuledger.launch.plan import Permit, Plan
from gpuledger.launch.tenure import Tenure
from gpuledger.linux.folder_lock import FolderLock
from gpuledger.units import format_duration, format_size

_REGISTERING_SECONDS = 15  # a wrapper that is not stuck registers within a second
_POLL_SECONDS = 0.05


class _Unserved(Exception):
    """The daemon cannot give this start a turn. The message says why."""


class Admission:
    """One start's wait. Call `release_lock` once the command is ready, or has gone."""

    def __init__(self, options: Options, client: Client, tenure: Tenure, console: Console) -> None:
        self._options, self._client = options, client
        self._tenure, self._console = tenure, console
        # A frozen daemon accepts connections, so a first call must not outlast --connect-timeout.
        timeout_seconds = min(max(options.connect_seconds, 1), 10)
        self._first = Client(options.socket, patience_seconds=0, timeout_seconds=timeout_seconds)
        self._said: tuple[object, float] = (None, 0)
        self._told: set[str] = set()
        self._plan: Plan | None = None
        self._status_seen: Document | None = None
        self._start_lock: FolderLock | None = None
        self._sibling_locks: nested.Locks | None = None
        self._is_unreadable = False
        self.has_waited = False

    def wait(self, make_plan: Callable[[Document | None], Plan]) -> tuple[Plan, Permit]:
        """Return once the command may start. `make_plan` takes the daemon's status, if any."""
        if nested := self._nested(make_plan):
            return nested
        try:
            return self._from_daemon(make_plan, self._options.connect_seconds)
        except (DaemonUnavailable, _Unserved) as error:
            if self._options.require_daemon:
                raise Failure(NO_DAEMON, f"{error} (--require-daemon)") from None
            plan = self._plan = self._plan or self._announce(make_plan(None), None)
            _check_capacity(plan)
            self._console.say(
                f"WARNING: {error}",
                f"starting {plan.name} WITHOUT a lease, one at a time with other such wrappers."
                " Nothing checks that it fits. It registers as soon as it can.",
            )
            self._take_lock()
            if isinstance(error, DaemonUnavailable) and (status := self._status()):
                self.release_lock()
                with contextlib.suppress(DaemonUnavailable, _Unserved):
                    return self._from_daemon(make_plan, 0, status)
                self._take_lock()
            if isinstance(error, _Unserved):
                self.share_lock()
        # The GPUs have changed if somebody started in the meantime, but a hung NVML will not say.
        if self.has_waited and not (self._is_unreadable or plan.placement.unreadable):
            plan = make_plan(self._status_seen)
        return plan, Permit(self._client.socket)

    def share_lock(self) -> None:
        """Let the wrappers that have a daemon go by its word. The others wait as before."""
        if self._start_lock:
            self._start_lock.share()

    def release_lock(self) -> None:
        for lock in (self._start_lock, *(self._sibling_locks or ())):
            if lock:
                lock.release()

    def _nested(self, make_plan: Callable[[Document | None], Plan]) -> tuple[Plan, Permit] | None:
        """Inside another wrapper, to ask for a second turn would be to wait for oneself."""
        wrapper, lease = environment.wrapper(), None
        if wrapper is None:
            return None
        try:
            if wrapper.lease_id:
                lease = self._first.join(wrapper.lease_id, wrapper.token)
        except DaemonUnavailable:
            pass
        except ApiError as error:
            if error.code != "too_many_members" and not environment.is_supervised():
                return None
        self._await_siblings()
        plan = make_plan(self._status())
        self._console.say(f"{plan.name} joins the lease of the wrapper around it")
        if lease and not {device.uuid for device in plan.placement.devices} <= set(lease["gpus"]):
            self._console.say("warning: it uses GPUs outside that lease: give the outer --gpus")
        return plan, Permit(self._client.socket, lease, wrapper.token, joined=True)

    def _await_siblings(self) -> None:
        locks = self._sibling_locks = nested.locks_above()
        if locks is None:
            return
        words = "waiting for another start under the same lease"
        try:
            self._acquire(locks.unready, _REGISTERING_SECONDS, shared=True, words=words)
            self._acquire(locks.turn, TURN_SECONDS, shared=False, words=words)
        except OSError as error:
            self._console.say(
                f"WARNING: cannot lock {locks.turn.folder} ({error.strerror}), so starts under"
                " this lease may overlap: wrap each engine by itself"
            )

    def _from_daemon(
        self,
        make_plan: Callable[[Document | None], Plan],
        patience_seconds: float,
        status: Document | None = None,
    ) -> tuple[Plan, Permit]:
        status = status or self._patiently(self._first.status, patience_seconds)
        self._status_seen = status
        plan = self._plan = self._announce(make_plan(status), status)
        if plan.placement.unreadable:
            raise _Unserved(f"cannot read the GPUs ({plan.placement.unreadable})")
        all_registered = self._await_registrations()
        lease = self._queue(plan)
        if lease["state"] == "refused" and lease["reason_code"] == "gpu_unreadable":
            self._tenure.forget()
            self._is_unreadable = True
            raise _Unserved(lease["reason"].rstrip("."))
        if lease["state"] == "refused":
            indices = {device.uuid: device.index for device in plan.placement.devices}
            raise report.refusal(lease, indices, plan.size_flag, plan.engine)
        if lease["state"] not in ("starting", "running"):
            raise Failure(NO_ROOM, f"{plan.name} was released while it waited: nothing was started")
        token = self._tenure.token
        # A wrapper that loses the daemon waits for this start. One that lost it while this one
        # was queued is starting already, and goes first.
        with contextlib.suppress(OSError):
            self._acquire(self._lock(), TURN_SECONDS if all_registered else 0, shared=True)
        return plan, Permit(self._client.socket, lease, token)

    def _await_registrations(self) -> bool:
        """Let a start that began with no daemon get its turn first. False if it is overdue."""
        words = "waiting for a start that began with no daemon to register"
        try:
            return self._acquire(self._lock(), _REGISTERING_SECONDS, shared=True, words=words)
        except OSError:
            return True
        finally:
            self.release_lock()

    def _queue(self, plan: Plan) -> Document:
        """Ask, and follow the lease until it is no longer queued."""
        fields, tenure = plan.fields(), self._tenure
        patience_seconds = max(ABSENCE_SECONDS, self._options.connect_seconds)
        wait_seconds = 0.25  # a wait shorter than this is not worth a line

        def step() -> Document:
            return tenure.refresh(wait_seconds) or tenure.ask(fields)

        try:
            lease = self._patiently(step, self._options.connect_seconds)
            while lease["state"] == "queued":
                lease, wait_seconds = self._patiently(step, patience_seconds), 2
                if lease["state"] == "queued":
                    cause = lease["reason_code"], (lease["blocked_by"] or {}).get("id")
                    self._waiting(cause, report.waiting(lease))
        except Refused as error:
            return error.lease
        except ApiError as error:
            if error.code == "unknown_gpu":
                raise _Unserved(
                    f"the daemon does not know this container's GPUs ({error})"
                ) from None
            status = NO_ROOM if error.code.startswith("too_many") else MISCONFIGURED
            raise Failure(status, f"the daemon turned {plan.name} down: {error}") from None
        return lease

    def _patiently(self, call: Callable[[], Document], patience_seconds: float) -> Document:
        began = time.monotonic()
        while True:
            try:
                return call()
            except DaemonUnavailable:
                waited_seconds = time.monotonic() - began
                if waited_seconds >= patience_seconds:
                    raise
            if waited_seconds > 1:
                left = format_duration(patience_seconds - waited_seconds)
                self._waiting(
                    "daemon", f"waiting for a daemon at {self._client.socket} ({left} more)"
                )
            time.sleep(_POLL_SECONDS)

    def _take_lock(self) -> None:
        lock = self._lock()
        try:
            self._acquire(lock, TURN_SECONDS, shared=False)
        except OSError as error:
            self._console.say(
                f"WARNING: cannot lock {lock.folder} ({error.strerror}), so starts may overlap:"
                " mount the daemon's folder there"
            )

    def _acquire(self, lock: FolderLock, seconds: float, *, shared: bool, words: str = "") -> bool:
        """Wait for the lock, aloud. False if that takes longer than `seconds`."""
        words = words or f"waiting for another start, which has locked {lock.folder}"
        began = time.monotonic()
        while not lock.take(shared=shared):
            waited_seconds = time.monotonic() - began
            if waited_seconds >= seconds:
                if seconds:
                    self._console.say("WARNING: the other start is overdue, so this one goes ahead")
                return False
            if waited_seconds >= _POLL_SECONDS:  # another's look at the lock is not worth a line
                self._waiting(words, words)
            if self._tenure.lease and self._tenure.lease["turn"]:
                with contextlib.suppress(LedgerError):
                    self._tenure.refresh()  # which renews a lease that has a TTL
            time.sleep(_POLL_SECONDS)
        return True

    def _lock(self) -> FolderLock:
        folder = os.path.dirname(self._client.socket)
        self._start_lock = self._start_lock or FolderLock(
            folder, private=folder == private_folder()
        )
        return self._start_lock

    def _status(self) -> Document | None:
        with contextlib.suppress(DaemonUnavailable):
            return self._first.status()
        return None

    def _announce(self, plan: Plan, status: Document | None) -> Plan:
        claim = [report.claim(plan)] if plan.placement.devices else []
        for line in (*claim, *report.warnings(plan, status)):
            if line not in self._told:
                self._told.add(line)
                self._console.say(line)
        return plan

    def _waiting(self, cause: object, words: str) -> None:
        """Say why, when that changes and now and then, and keep systemd from giving up."""
        self.has_waited = True
        self._console.extend_start(3 * REMINDER_SECONDS, words)
        said_cause, said_at = self._said
        if cause != said_cause or time.monotonic() - said_at >= REMINDER_SECONDS:
            self._said = cause, time.monotonic()
            self._console.say(words)


def _check_capacity(plan: Plan) -> None:
    """The one refusal that needs no ledger."""
    needed_bytes = plan.floor_bytes or plan.size.bytes or 0
    for device in plan.placement.devices:
        if needed_bytes > device.capacity_bytes:
            raise Failure(
                MISCONFIGURED,
                f"{plan.name} can never fit on GPU {device.index}: it needs"
                f" {format_size(needed_bytes)} and the most is"
                f" {format_size(device.capacity_bytes)}. Lower {plan.source.split()[0]}",
            )
