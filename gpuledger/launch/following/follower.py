"""Gets each engine inside the command a turn, and pauses the engine until it has one.

The command already has a lease, which was taken before anything was known of its engine. What a new
engine gets depends on whether that lease is in use, by another engine or by memory on its GPUs.

    not in use    The engine takes it over. If its GPUs, size or name differ, or its turn is over,
                  the lease is released and a new one is asked for, with the same id and token. But
                  where the claim still stands, a later engine takes a further turn, so that no
                  waiter gets its room.
    in use        The engine gets a lease of its own, beside the wrapper's.
    in use, and it must cover the engine too
                  The engine starts in the lease's first turn, or else in a further one. That is so
                  if an option gave one size or one sign for the whole command, or if the memory in
                  use is this engine's or its predecessor's.

Under --exact, or if the script uses its lease, the lease always counts as in use, and its first
turn is left to the script.

An engine that has reached a GPU is never kept paused: it has measured the card, and whoever
started meanwhile would come out of its cache. Its start is registered late, and is not `clean`.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from gpuledger.api.documents import Status
from gpuledger.api.errors import LedgerError
from gpuledger.client.ticket import ExitFields
from gpuledger.client.waiting import Cancelled, Flow, call
from gpuledger.errors import CommandError, Failure
from gpuledger.launch import exits, report
from gpuledger.launch.admission import Admission, MakeRequest
from gpuledger.launch.demand import StartRequest
from gpuledger.launch.following.scanner import EngineProcess, EngineScanner
from gpuledger.launch.following.shared_turn import SharedTurn
from gpuledger.launch.following.tenancy import Tenancy
from gpuledger.launch.following.terms import EngineTerms
from gpuledger.launch.following.unrecorded import UnrecordedExits
from gpuledger.launch.process import tree
from gpuledger.launch.process.pause import Pause
from gpuledger.launch.start import Start, StartGroup, TurnHolder

T = TypeVar("T")

_RENEW_SECONDS = 0.05
_REPLY_SECONDS = 2
_GOODBYE_SECONDS = 0.5
_EXIT_SECONDS = 2  # a script that ends with its engine does so within this time
_RESTART_SECONDS = 60  # for how long after an exit the scans stay frequent
_STOP_SECONDS = 3
_EARLY = "it may have reached the GPU before its turn, so its start cannot be called clean"


@dataclass(eq=False)
class _Followed:
    process: EngineProcess
    pause: Pause
    environ: dict[str, str] = field(repr=False)
    gpus: set[str] = field(default_factory=set)
    is_early: bool = False  # it has, or may have, reached a GPU
    is_first: bool = False  # it came during the command's own turn
    is_stopping: bool = False
    past_turn: threading.Event = field(default_factory=threading.Event)
    past_exit: threading.Event = field(default_factory=threading.Event)


class Follower:
    """One thread scans, and each engine has one more for as long as it lives."""

    def __init__(self, terms: EngineTerms, starts: StartGroup, admission: Admission) -> None:
        self._terms, self._starts, self._admission = terms, starts, admission
        self._driver = admission.driver
        self._keeper, self._console = starts.context.keeper, starts.context.console
        self._script = starts.main
        self._scanner = EngineScanner(self._keeper.descendants, admission.warn)
        self._deciding, self._closing = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._threads: dict[_Followed, threading.Thread] = {}
        self._own: set[Admission] = set()  # the leases beside the wrapper's
        self._tenant: _Followed | None = None  # the latest engine to take the wrapper's lease over
        self._tenancy, self._exits = Tenancy(), UnrecordedExits(admission.session)
        self._known: set[tuple[int, str]] = set()  # `_listed`, as of the latest verdict
        self._is_used_by_script = self.has_stopped_command = False
        self.refusal: Failure | None = None  # of the latest engine

    def begin(self) -> None:
        self._admission.hold_id()
        threading.Thread(target=self._scan, daemon=True).start()

    def stop(self) -> None:
        """The command has been told to stop. A paused engine could not obey, so it is ended."""
        self.refusal = None
        for engine in list(self._threads):
            engine.is_stopping = True

    def close(self) -> None:
        """Call it once the command has gone. From then on, the wrapper's lease is left alone."""
        with self._closing:
            self._closed.set()
        deadline = time.monotonic() + _GOODBYE_SECONDS
        for engine, thread in list(self._threads.items()):
            engine.process.gone.set()
            thread.join(max(0, deadline - time.monotonic()))

    def _scan(self) -> None:
        for process in self._scanner.engines(self._is_eager, self._closed.is_set):
            pause = Pause(process.id, self._keeper)
            engine = _Followed(process, pause, dict(self._terms.environ(process)))
            thread = threading.Thread(target=self._serve, args=(engine,), daemon=True)
            living = {e: t for e, t in self._threads.items() if not e.process.gone.is_set()}
            with self._closing:
                thread.start()
                self._threads = living | {engine: thread}

    def _is_eager(self) -> bool:
        exited_at = self._scanner.exited_at
        may_restart = exited_at is not None and time.monotonic() - exited_at < _RESTART_SECONDS
        is_waiting = any(engine.pause.holds for engine in self._threads)
        is_starting = is_waiting or bool(self._starts.pending())
        return is_starting or (may_restart and not self._scanner.has_engines)

    def _serve(self, engine: _Followed) -> None:
        try:
            with self._deciding:
                course = self._decide(engine)
            course()
        except Cancelled:
            self._stop_engine(engine)
        except (CommandError, Failure, LedgerError) as error:
            self._admission.warn(f"its engine runs as part of the command: {error}")
        finally:
            engine.pause.end()
            engine.past_turn.set()
            engine.past_exit.set()

    def _decide(self, engine: _Followed) -> Callable[[], None]:
        tenant, terms, process = self._tenant, self._terms, engine.process
        if tenant and tenant.process.gone.is_set():
            tenant.past_exit.wait()
        beside = tenant if tenant and not tenant.process.gone.is_set() else None
        status = self._read_status()
        asked = terms.request(process, engine.environ, status)
        self._console.say(f"the command has started {asked.engine.program} (pid {process.id.pid})")
        if asked.placement.needs_no_gpu:
            return partial(self._console.say, "no GPU is visible to it, so it needs no turn")
        lease, listed = self._admission.session.lease, self._listed(status)
        engine.gpus, self.refusal = set(asked.fields()["gpus"]), None
        leased = beside.gpus if beside else set(lease["gpus"] if lease else ())
        if not self._is_used_by_script and terms.script_uses_lease(process):
            self._is_used_by_script = True
            self._console.say("the script uses its lease, which therefore stays as it is")
        if self._is_used_by_script and lease and not engine.gpus <= set(lease["gpus"]):
            self._admission.warn("it uses GPUs outside that lease: give --gpus")
        is_covered = engine.gpus <= leased or self._is_used_by_script
        # The plugin of --exact has the lease's id from its environment too.
        is_pinned = (terms.is_exact or self._is_used_by_script) and is_covered
        if is_pinned and self._script.readiness.is_pending:
            if not beside:
                self._tenant, engine.gpus = engine, leased
            return partial(self._leave_to_script, engine, asked, status)
        is_quiet = all(start is self._script for start in self._starts.pending())
        engine.is_early = (is_quiet and not listed <= self._known) or not engine.pause.holds
        # From here on, readiness is the engine's and not the whole command's.
        engine.is_first = not (self._script.has_ended or self._script.end())
        is_in_use = beside or is_pinned or any(gpu in leased for _, gpu in listed)
        stays = is_covered and not engine.is_first and self._has_room_for(asked, status)
        if not (is_in_use or stays):
            self._tenant = engine
            return partial(self._take_over, engine, status)
        is_fixed = terms.fixes_size or terms.fixes_readiness or is_pinned
        if (
            beside
            and terms.fixes_readiness
            and engine.gpus & leased
            and not beside.past_turn.is_set()
        ):
            return lambda: None  # the user's sign may need both engines
        if not (is_covered and (is_fixed or engine.is_early or (tenant and not beside))):
            return partial(self._start_beside, engine, status)
        if not beside:
            self._tenant, engine.gpus = engine, leased
        return partial(self._share, engine, status, beside)

    def _has_room_for(self, asked: StartRequest, status: Status | None) -> bool:
        """Never with no daemon: only the wait for a new lease falls back on the start lock."""
        own = self._admission.session.lease
        fresh = [x for x in status["leases"] if x["id"] == own["id"]] if status and own else []
        return any(self._tenancy.has_room_for(asked, lease) for lease in fresh)

    # The courses.

    def _leave_to_script(
        self, engine: _Followed, asked: StartRequest, status: Status | None
    ) -> None:
        self._console.say(*self._terms.unreached(asked), *report.warnings(asked, status))
        engine.pause.end()
        engine.past_turn.set()
        self._submit(self._admission, self._exits.record())
        while not self._script.reported.wait(_RENEW_SECONDS) and not engine.process.gone.is_set():
            pass
        self._known = self._listed(self._read_status())
        engine.process.gone.wait()
        was_ready = self._script.reported.is_set()
        self._note_exit(engine, self._describe(engine, self._script, was_ready=was_ready))

    def _take_over(self, engine: _Followed, status: Status | None) -> None:
        admission, is_first = self._admission, engine.is_first

        def request(status: Status | None, *, is_running: bool = False) -> StartRequest:
            return self._terms.request(engine.process, engine.environ, status, is_first=is_first)

        asked = request(status)
        self._tenancy = Tenancy(asked)
        self._console.say(*self._terms.unreached(asked))
        if is_first and admission.can_keep(asked):
            self._await(engine, self._submit(admission, admission.keep(request, status)))
        else:
            if self._starts.main is self._script:
                self._submit(admission, admission.session.pass_turn())
            self._submit(admission, admission.release(self._exits.take_last(), asked))
            if not self._admit(engine, admission, request):
                return
        self._run_main(engine, asked, admission)

    def _start_beside(self, engine: _Followed, status: Status | None) -> None:
        def request(status: Status | None, *, is_running: bool = False) -> StartRequest:
            return self._terms.request(engine.process, engine.environ, status, is_main=False)

        asked, admission = request(status), self._admission.another()
        if engine.is_first:
            self._submit(self._admission, self._admission.ready(None, {}))
        self._own.add(admission)
        ending = None
        try:
            if self._admit(engine, admission, request):
                start = self._starts.add(asked, admission, engine.process.family)
                ending = self._run(engine, start)
        finally:
            self._own.discard(admission)
            futures.wait([admission.runner.submit(admission.release(ending))], _GOODBYE_SECONDS)
            admission.runner.close()

    def _share(self, engine: _Followed, status: Status | None, beside: _Followed | None) -> None:
        asked = self._terms.request(
            engine.process, engine.environ, status, is_first=engine.is_first
        )
        self._console.say(*self._terms.unreached(asked), *report.warnings(asked, status))
        if engine.is_first:
            self._run_main(engine, asked, self._admission)
            return
        self._submit(self._admission, self._exits.record())
        turn = SharedTurn(self._driver, self._admission.session, self._console.say)
        with contextlib.closing(turn):
            if engine.is_early:
                engine.pause.end()
            while beside and not beside.past_turn.wait(_RENEW_SECONDS):
                self._check(engine)
            if not beside:  # its predecessor may have died in its turn
                self._submit(self._admission, self._admission.session.pass_turn())
            if not self._take_turn(engine, turn):
                return
            turn.is_watched = engine.pause.holds
            turn.is_alone = not beside and self._tenancy.is_for(asked)
            if not turn.is_watched:
                self._console.say(_EARLY)
            if beside:
                start = self._starts.add(asked, turn, engine.process.family)
            else:
                start = self._replace_main(engine, asked, turn)
            ending = self._run(engine, start)
        self._note_exit(engine, ending)

    # Their steps.

    def _admit(self, engine: _Followed, admission: Admission, request: MakeRequest) -> bool:
        """Wait for a new lease. Return False if it is refused."""
        pause = engine.pause
        try:
            if not engine.is_early:
                with contextlib.suppress(Cancelled):
                    wait = admission.wait(
                        request, lambda: self._is_cancelled(engine) or not pause.holds
                    )
                    self._await(engine, self._submit(admission, wait))
            if self._is_cancelled(engine):
                raise Cancelled
        except (Cancelled, Failure) as error:
            self._submit(admission, admission.release())
            if isinstance(error, Cancelled):
                raise
            self._refuse(engine, error)
            return False
        if engine.is_early or not pause.holds:
            pause.end()
            self._submit(admission, admission.register(request)).result()
        elif not admission.doubt_if_in_use():
            return True
        self._console.say(_EARLY)
        return True

    def _take_turn(self, engine: _Followed, turn: SharedTurn) -> bool:
        """Return False if the lease is in someone else's turn, which may wait for this engine."""
        tenancy = self._tenancy
        try:
            taken = turn.take(
                lambda: self._is_cancelled(engine) or turn.is_overtaken(tenancy.own_turn)
            )
            self._await(engine, taken)
        except Cancelled:
            self._check(engine)
            self._console.say("it starts in a turn that its lease has already")
            return False
        tenancy.own_turn = max(tenancy.own_turn, turn.number)
        return True

    def _refuse(self, engine: _Followed, refusal: Failure) -> None:
        """A refusal in the command's own turn ends it. Later, the script decides what follows."""
        if not engine.is_first or any(other is not engine for other in self._threads):
            self._console.report_failure(refusal.lines, as_block=True)
            self.refusal = Failure(refusal.status, "the command ended after that refusal")
        else:
            self.refusal, self.has_stopped_command = refusal, True
            self._keeper.stop()
        self._stop_engine(engine)

    def _replace_main(self, engine: _Followed, asked: StartRequest, holder: TurnHolder) -> Start:
        earlier = self._starts.main
        excerpt = earlier.readiness.excerpt if earlier is self._script else None
        is_whole = engine.is_first and self._terms.fixes_readiness  # the sign may be a router's
        processes = self._keeper.descendants if is_whole else engine.process.family
        return self._starts.replace_main(asked, holder, processes, excerpt)

    def _run_main(self, engine: _Followed, asked: StartRequest, admission: Admission) -> None:
        start = self._replace_main(engine, asked, admission)
        self._note_exit(engine, self._run(engine, start))
        self._tenancy.has_served = start.reported.is_set()
        engine.past_exit.set()
        self._closed.wait(_EXIT_SECONDS)
        with self._deciding:
            if self._tenant is engine:  # the script goes on, and must not keep others waiting
                self._submit(admission, admission.session.pass_turn())

    def _run(self, engine: _Followed, start: Start) -> ExitFields:
        """Let the engine go, and follow it until it exits."""

        def watch() -> None:
            start.watch()
            if not start.has_ended:
                listed = self._listed(self._read_status())
                if engine.process.family():  # or else they may be its successor's
                    self._known = listed
                engine.past_turn.set()

        engine.pause.end()
        threading.Thread(target=watch, daemon=True).start()
        engine.process.gone.wait()
        was_ready = start.end(_GOODBYE_SECONDS)
        if self._closed.is_set() and start is self._starts.main:
            raise Cancelled  # the wrapper has the command's status to report
        return self._describe(engine, start, was_ready=was_ready)

    def _describe(self, engine: _Followed, start: Start, *, was_ready: bool) -> ExitFields:
        stopped = engine.is_stopping or self._closed.is_set()
        return exits.describe_hidden(start.readiness.excerpt, was_ready=was_ready, stopped=stopped)

    def _note_exit(self, engine: _Followed, ending: ExitFields) -> None:
        """The tenant's exit may yet be the lease's own end, so only its successor records it."""
        self._exits.add(ending)
        engine.past_turn.set()
        if engine is not self._tenant and not self._closed.wait(_EXIT_SECONDS):
            self._submit(self._admission, self._exits.record())

    def _stop_engine(self, engine: _Followed) -> None:
        tree.stop(engine.process.family, _STOP_SECONDS)

    def _submit(self, admission: Admission, flow: Flow[T]) -> Future[T]:
        with self._closing:
            if self._closed.is_set():
                raise Cancelled
            return admission.runner.submit(flow)

    def _await(self, engine: _Followed, future: Future[T]) -> T:
        while not futures.wait([future], _RENEW_SECONDS).done:
            engine.pause.renew()
        engine.pause.renew()
        return future.result()

    def _check(self, engine: _Followed) -> None:
        engine.pause.renew()
        if self._is_cancelled(engine):
            raise Cancelled

    def _is_cancelled(self, engine: _Followed) -> bool:
        return engine.is_stopping or engine.process.gone.is_set()

    def _read_status(self) -> Status | None:
        """The status, after a fresh reading of the lease's GPUs."""
        ticket = self._admission.session.ticket
        if ticket and (lease_id := ticket.id):
            with contextlib.suppress(LedgerError):
                fresh = call(lambda api: api.neighbours(lease_id, ticket.token))
                self._driver.run(fresh, _REPLY_SECONDS)
        with contextlib.suppress(LedgerError):
            return self._driver.run(call(lambda api: api.status()), _REPLY_SECONDS)
        return None

    def _listed(self, status: Status | None) -> set[tuple[int, str]]:
        """The command's processes on the GPUs: each PID, as the daemon has it, with its GPU."""
        leases = (admission.session.lease for admission in (self._admission, *self._own))
        ids = {lease["id"] for lease in leases if lease}
        gpus = status["gpus"] if status else ()
        return {(p["pid"], g["uuid"]) for g in gpus for p in g["processes"] if p["lease_id"] in ids}
