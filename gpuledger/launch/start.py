"""One start of the command, or of an engine inside it: from its go-ahead to its verdict."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple, Protocol

from gpuledger import sizing
from gpuledger.api.documents import LeaseState
from gpuledger.client.runner import result_within
from gpuledger.client.session import Session
from gpuledger.launch import report
from gpuledger.launch.console import Console
from gpuledger.launch.demand import StartRequest
from gpuledger.launch.process.log_tail import LogTail
from gpuledger.launch.process.relay import Relay
from gpuledger.launch.process.subreaper import Subreaper
from gpuledger.launch.readiness.signs import Readiness, Route
from gpuledger.linux.proc import Stat

if TYPE_CHECKING:
    from gpuledger.correction.ranks import Correction

_VERDICT_SECONDS = 15  # covers the daemon's own deadline for NVML


class Restart(Enum):
    """Why the wrapper stopped an engine that was ready, to start it again."""

    SHRUNK = auto()
    UNCORRECTED = auto()


class TurnHolder(Protocol):
    """Whoever has the turn that a start runs in."""

    @property
    def session(self) -> Session: ...

    def end_turn(
        self, kv_cache_bytes: int | None, corrections: Mapping[str, int]
    ) -> Future[LeaseState | None]: ...


class StartContext(NamedTuple):
    """What the starts of one run of the command have in common."""

    keeper: Subreaper
    console: Console
    learn: Callable[[LogTail, LeaseState | None], None]  # takes a ready start's output and verdict
    correction: "Correction | None"
    restart_if_shrunk: bool


class Start:
    def __init__(
        self,
        context: StartContext,
        relay: Relay,
        asked: StartRequest,
        holder: TurnHolder,
        processes: Callable[[], list[Stat]],
        excerpt: LogTail,
    ) -> None:
        self._context, self._holder, self._session = context, holder, holder.session
        self._settle = relay.settle  # waits until the output so far has been heard
        self._say = (lambda *_: None) if asked.placement.needs_no_gpu else context.console.say
        self.readiness = Readiness(asked.options, asked.engine, processes, excerpt)
        self._began, self._may_spill = time.monotonic(), asked.engine.may_spill
        self._is_shared = bool((lease := self._session.lease) and lease["overlapped"])
        self.restart: Restart | None = None
        self.reported = threading.Event()  # its turn has ended, and the user has the verdict
        self._ending = threading.Lock()
        self.has_ended = False

    def watch(self, route: Route | None = None) -> None:
        """Block until it is ready and has its verdict, or has ended."""
        correction = self._context.correction
        allocated = correction.all_allocated if correction else lambda: False
        if not self.readiness.wait(self._say, self._used_bytes, allocated, self._settle, route):
            return
        if self._session.outer:
            self._holder.end_turn(None, {})
            self.reported.set()
        else:
            self._end_turn()

    def end(self, wait_seconds: float = _VERDICT_SECONDS) -> bool:
        """Stop watching, and return whether it had become ready. If so, wait for its verdict."""
        with self._ending:
            self.has_ended = True
        self._settle()
        if was_ready := self.readiness.end():
            self.reported.wait(wait_seconds)
        return was_ready

    def _used_bytes(self) -> int | None:
        """The most that the lease uses on any one GPU, as of the last poll."""
        lease = self._session.lease
        figures = [sizing.used_bytes(lease, uuid) for uuid in lease["gpus"]] if lease else [None]
        return None if None in figures else max(figure or 0 for figure in figures)

    def _end_turn(self) -> None:
        keeper, _, learn, correction, restart_if_shrunk = self._context
        seconds, kv_cache_bytes = time.monotonic() - self._began, self.readiness.kv_cache_bytes
        corrections, problem = correction.outcome() if correction else ({}, None)
        is_exposed = self._is_shared and not corrections
        if not (restart_if_shrunk or is_exposed):
            self._tell_systemd()  # which need not wait for the daemon
        verdict = self._holder.end_turn(kv_cache_bytes, corrections)
        lease = result_within(verdict, _VERDICT_SECONDS if self._session.lease else 0)
        self._say(*report.ready(seconds, kv_cache_bytes, lease))
        if problem:
            self._say(f"its measurement was not corrected: {problem}")
        if self._may_spill:
            from gpuledger.explain import spill_warning  # slow to import

            if warning := spill_warning(self.readiness.excerpt.lines()):
                self._say(f"warning: {warning}")
        learn(self.readiness.excerpt, lease)
        self.reported.set()
        with self._ending:
            if self.has_ended or not (restart_if_shrunk or is_exposed):
                return
            if is_exposed and not (lease and lease["verdict"] == "clean"):
                self._say("it shared its turn uncorrected, so it is started again, alone")
                self.restart = Restart.UNCORRECTED
            elif restart_if_shrunk and lease and report.is_shrunk(kv_cache_bytes, lease):
                self._say("restarting it, once, for its full cache (--restart-if-shrunk)")
                self.restart = Restart.SHRUNK
            if self.restart:
                keeper.stop()
            else:
                self._tell_systemd()

    def _tell_systemd(self) -> None:
        def tell() -> None:
            self.readiness.wait_until_serving()
            if not self.has_ended:
                self._context.console.notify("READY=1", "STATUS=ready")

        if self._context.console.systemd_socket:
            threading.Thread(target=tell, daemon=True).start()


class StartGroup:
    """The starts of one run of the command, which share its output.

    `main` is the latest start under the wrapper's own lease. At first it is the command's.
    """

    main: Start

    def __init__(self, context: StartContext) -> None:
        self.context = context
        self.relay = Relay(context.console.stderr, self._hear)
        self._others: list[Start] = []
        self._lock = threading.Lock()

    def replace_main(
        self,
        asked: StartRequest,
        holder: TurnHolder,
        processes: Callable[[], list[Stat]],
        excerpt: LogTail | None = None,
    ) -> Start:
        """Call it once the earlier main start has ended."""
        context = self.context if asked.is_exact else self.context._replace(correction=None)
        with self._lock:
            self.main = Start(context, self.relay, asked, holder, processes, excerpt or LogTail())
            return self._note(self.main)

    def add(
        self, asked: StartRequest, holder: TurnHolder, processes: Callable[[], list[Stat]]
    ) -> Start:
        context = self.context._replace(correction=None, restart_if_shrunk=False)
        with self._lock:
            start = Start(context, self.relay, asked, holder, processes, LogTail())
            self._others = [*(other for other in self._others if not other.has_ended), start]
            return self._note(start)

    def pending(self) -> list[Start]:
        """The starts that are neither ready nor over."""
        return [start for start in (self.main, *self._others) if start.readiness.is_pending]

    def _note(self, new: Start) -> Start:
        if len(pending := self.pending()) > 1:  # nothing says which of them wrote a line
            for start in pending:
                start.readiness.ignore_log()
        return new

    def _hear(self, lines: bytes, unfinished: bytes) -> None:
        for start in (self.main, *self._others):
            start.readiness.hear(lines, unfinished)
