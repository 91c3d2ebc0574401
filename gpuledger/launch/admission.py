"""The wrapper as the owner of a session: what it asks for, what it says, and its permit.

Its flows, and what the session calls, run on the session's thread.
"""

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Protocol

from gpuledger import sizing
from gpuledger.api import environment
from gpuledger.api.documents import LeaseState, Status
from gpuledger.api.errors import ApiError, CannotServe, DaemonUnavailable, Refused
from gpuledger.client.runner import Driver, Runner
from gpuledger.client.session import REGISTER_SECONDS, TURN_SECONDS, Session
from gpuledger.client.socket_lock import SocketLock
from gpuledger.client.ticket import ExitFields, LeaseFields, is_first_release
from gpuledger.client.waiting import REMINDER_SECONDS, Flow, call
from gpuledger.errors import MISCONFIGURED, NO_DAEMON, NO_ROOM, CommandError, Failure
from gpuledger.launch import nested, report
from gpuledger.launch.command import Permit
from gpuledger.launch.console import Console
from gpuledger.launch.demand import StartRequest
from gpuledger.launch.options import AUTO, Options

_ADVICE = "If it is ready already, give --ready-url, --ready-port or --ready-log"


class MakeRequest(Protocol):
    def __call__(self, status: Status | None, *, is_running: bool = False) -> StartRequest: ...


class Admission:
    """Serves every start of one run. Call `wait`, then `ready` if it gets there, then `release`."""

    def __init__(self, options: Options, driver: Driver, console: Console) -> None:
        self._options, self.driver, self._console = options, driver, console
        self._client = driver.client
        self.is_cancelled = False
        self._is_withdrawn: Callable[[], bool] = lambda: False
        self._waiter = driver.waiter(lambda: self.is_cancelled or self._is_withdrawn(), self._tell)
        self.session = Session(self, self._waiter, SocketLock(driver.client), advice=_ADVICE)
        self.runner = Runner(driver, self.session)
        self._sibling_locks: nested.Locks | None = None
        self._asked: StartRequest | None = None
        self._exported = LeaseFields()  # added to each request: see `hold_id`

    def another(self) -> "Admission":
        """An admission for a second lease, beside this one's."""
        return Admission(self._options, self.driver, self._console)

    def _reset(self, make_request: MakeRequest) -> None:
        self._make_request, self._asked = make_request, None
        self._status: Status | None = None
        self._budget_bytes: int | None = None
        self._announced: set[str] = set()
        self._has_waited = self._is_unreadable = self._is_doubted = False

    def wait(
        self, make_request: MakeRequest, is_withdrawn: Callable[[], bool] = lambda: False
    ) -> Flow[tuple[StartRequest, Permit]]:
        """Return once the command may start."""
        self._reset(make_request)
        self._is_withdrawn = is_withdrawn
        try:
            return (yield from self._wait())
        finally:
            self._is_withdrawn = lambda: False

    def _wait(self) -> Flow[tuple[StartRequest, Permit]]:
        if outer := environment.wrapper():
            with contextlib.suppress(DaemonUnavailable):
                yield from self.session.join(outer, 0)  # the outer wrapper must see it soon
        outer = self.session.outer
        asked, permit = yield from (self._join(outer) if outer else self._acquire())
        if self._has_waited:  # the wait may have used up all of the unit's own time to start
            self._console.extend_start(TURN_SECONDS, "starting")
        self._asked, self._budget_bytes = asked, permit.budget_bytes
        self.session.begin()
        return asked, permit

    def skip(self, make_request: MakeRequest) -> Flow[tuple[StartRequest, Permit]]:
        """In place of `wait`, for a command that is shown no GPU."""
        self._reset(make_request)
        yield 0
        return self._announce(None), Permit(self._client.socket, None, ())

    def register(self, make_request: MakeRequest) -> Flow[None]:
        """In place of `wait`, for an engine that has started already."""
        self._reset(make_request)
        yield from self.session.release()
        with contextlib.suppress(DaemonUnavailable):
            self._status = yield from call(lambda api: api.status())
        self._announce(self._status)
        self.session.begin()
        yield from self.session.poll()

    def hold_id(self) -> None:
        """Have each later lease take this one's id and token, which the command has been given."""
        ticket = self.session.ticket
        if ticket and ticket.id and ticket.token:
            self._exported = LeaseFields(replaces=(ticket.id, ticket.token))

    def can_keep(self, asked: StartRequest) -> bool:
        """Whether the start in progress may go on as this one. Any thread may ask."""
        if not self._asked or self._asked.placement.needs_no_gpu:
            return False
        return not self.session.lease or asked.terms == self._asked.terms

    def keep(self, make_request: MakeRequest, status: Status | None) -> Flow[None]:
        """In place of `wait`, for an engine that goes on with the start in progress."""
        self._make_request, self._asked = make_request, make_request(status)
        if not self.session.lease and self._asked.size_flag is None:
            self._budget_bytes = None
        self._console.say(*report.warnings(self._asked, status))
        yield 0

    def doubt_if_in_use(self) -> bool:
        """Just after a grant: if the lease holds memory already, keep its verdict from `clean`."""
        lease = self.session.lease
        self._is_doubted = bool(lease and any(lease["used_bytes"].values()))
        return self._is_doubted

    def end_turn(
        self, kv_cache_bytes: int | None, corrections: Mapping[str, int]
    ) -> Future[LeaseState | None]:
        return self.runner.submit(self.ready(kv_cache_bytes, corrections))

    def ready(
        self, kv_cache_bytes: int | None, corrections: Mapping[str, int]
    ) -> Flow[LeaseState | None]:
        """Let the next start go. Inside another wrapper, only that wrapper ends the turn."""
        self._release_siblings()
        if self.session.outer:
            return None
        if self._is_doubted:
            yield from self.session.pass_turn()
        return (yield from self.session.ready(kv_cache_bytes, corrections))

    def release(
        self, ending: ExitFields | None = None, successor: StartRequest | None = None
    ) -> Flow[LeaseState | None]:
        """No room is kept if the `successor` could not take it, and would only wait for it."""
        self._release_siblings()
        keeps_room = not (successor and self._asked and successor.name != self._asked.name)
        return (yield from self.session.release(ending, keeps_room=keeps_room))

    # The session's Owner.

    def request(self, status: Status) -> LeaseFields:
        asked = self._announce(status)
        if asked.placement.unreadable:
            raise CannotServe(f"cannot read the GPUs ({asked.placement.unreadable})")
        if is_first_release(status):
            asked = self._asked = asked.pinned()
        return asked.fields() | self._exported

    def adoption(self, status: Status) -> LeaseFields | None:
        asked = self._asked
        is_chosen = self._options.gpus == AUTO  # a new choice would not be where the engine is
        if asked and not (asked.placement.is_certain or is_chosen):
            with contextlib.suppress(CommandError, Failure):
                asked = self._make_request(status, is_running=True)
        if not asked or not asked.placement.devices:
            return None
        fields = asked.fields() | self._exported
        if self._budget_bytes is not None and (asked.resizes or not asked.sizing.is_rest):
            return fields | {"bytes": self._budget_bytes, "fraction": None}
        return fields

    def go_without(self, error: DaemonUnavailable) -> None:
        if self._options.require_daemon:
            raise Failure(NO_DAEMON, f"{error} (--require-daemon)")
        self._is_unreadable = isinstance(error, CannotServe) and error.code == "gpu_unreadable"
        asked = self._asked or self._announce(None)
        asked.check_capacity()
        self._console.say(
            f"WARNING: {error}",
            f"starting {asked.name} WITHOUT a lease, one at a time with other such wrappers."
            " Nothing checks that it fits. It registers as soon as it can.",
        )

    def warn(self, words: str) -> None:
        self._console.say(f"warning: {words}")

    def _acquire(self) -> Flow[tuple[StartRequest, Permit]]:
        try:
            yield from self.session.acquire()
        except ApiError as error:
            raise self._rejection(error) from None
        asked, ticket, lease = self._asked, self.session.ticket, self.session.lease
        assert asked  # `request` or `go_without` has set it
        if ticket and lease:
            asked = asked.pinned(lease["gpus"])
            budget_bytes, gpus = asked.sizing.granted_bytes(lease), sizing.gpus_of(lease)
            self._console.say(*report.grant(asked, lease, budget_bytes))
            return asked, Permit(self._client.socket, budget_bytes, gpus, ticket.id, ticket.token)
        # Whoever started during the wait has changed the free memory. A hung NVML would not say.
        is_old = self._has_waited or asked.placement.pool
        if is_old and not (self._is_unreadable or asked.placement.unreadable):
            asked = self._make_request(self._status)
        asked = asked.pinned()
        rooms = asked.placement.rooms
        return asked, Permit(self._client.socket, asked.sizing.local_bytes(rooms), rooms)

    def _rejection(self, error: ApiError) -> Failure:
        asked = self._asked
        name = asked.name if asked else "the command"
        if not (asked and isinstance(error, Refused)):
            status = NO_ROOM if error.code.startswith("too_many") else MISCONFIGURED
            return Failure(status, f"the daemon turned {name} down: {error}")
        if error.lease["state"] != "refused":
            return Failure(NO_ROOM, f"{name} was released while it waited: nothing was started")
        indices = (
            {gpu["uuid"]: gpu["index"] for gpu in self._status["gpus"]} if self._status else {}
        )
        indices |= {device.uuid: device.index for device in asked.placement.devices}
        return report.refusal(error.lease, indices, asked.size_flag, asked.engine)

    def _join(self, outer: environment.OuterWrapper) -> Flow[tuple[StartRequest, Permit]]:
        yield from self._wait_for_siblings()
        with contextlib.suppress(DaemonUnavailable):
            self._status = yield from call(lambda api: api.status())
        asked, lease = self._make_request(self._status), self.session.lease
        asked = asked.pinned(lease["gpus"][: len(asked.placement.devices)] if lease else ())
        self._console.say(f"{asked.name} joins the lease of the wrapper around it")
        if lease and not {device.uuid for device in asked.placement.devices} <= set(lease["gpus"]):
            self._console.say("warning: it uses GPUs outside that lease: give the outer --gpus")
        rooms, claim_bytes = asked.placement.rooms, lease and min(lease["claimed_bytes"].values())
        budget_bytes = asked.sizing.local_bytes(rooms, claim_bytes or None)
        return asked, Permit(
            self._client.socket, budget_bytes, rooms, outer.lease_id, outer.token, joined=True
        )

    def _wait_for_siblings(self) -> Flow[None]:
        locks = self._sibling_locks = nested.locks_above()
        if locks is None:
            return
        words, wait = "waiting for another start under the same lease", self.session.wait_for_lock
        try:
            yield from wait(locks.unready, REGISTER_SECONDS, words, shared=True)
            yield from wait(locks.turn, TURN_SECONDS, words, shared=False)
        except OSError as error:
            self._console.say(
                f"WARNING: cannot lock {locks.turn.folder} ({error.strerror}), so starts under"
                " this lease may overlap: wrap each engine by itself"
            )

    def _release_siblings(self) -> None:
        for lock in self._sibling_locks or ():
            lock.release()

    def _announce(self, status: Status | None) -> StartRequest:
        asked = self._make_request(status)
        self._asked, self._status = asked, status
        lines = [line for line in report.introduction(asked, status) if line not in self._announced]
        self._announced.update(lines)
        self._console.say(*lines)
        return asked

    def _tell(self, words: str) -> None:
        """Say what the wrapper waits for, and keep systemd from timing the unit out."""
        self._has_waited = True
        self._console.extend_start(3 * REMINDER_SECONDS, words)
        self._console.say(words)
