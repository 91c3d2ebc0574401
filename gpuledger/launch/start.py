"""One start of the command, from its launch until it and all that it left behind have gone."""

import threading
import time
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from gpuledger import sizing
from gpuledger.client.runner import Runner, result_within
from gpuledger.launch import report
from gpuledger.launch.admission import Admission
from gpuledger.launch.command import Launch
from gpuledger.launch.console import Console
from gpuledger.launch.demand import StartRequest
from gpuledger.launch.process.log_tail import LogTail
from gpuledger.launch.process.relay import Relay
from gpuledger.launch.process.subreaper import Subreaper
from gpuledger.launch.readiness.signs import Readiness

if TYPE_CHECKING:
    from gpuledger.correction.ranks import Correction

_VERDICT_SECONDS = 15  # covers the daemon's own deadline for NVML


class Restart(Enum):
    """Why the wrapper stopped an engine that was ready, to start it again."""

    SHRUNK = auto()
    UNCORRECTED = auto()


class StartResult(NamedTuple):
    status: int
    was_ready: bool
    restart: Restart | None
    output: list[threading.Event]  # set once all of it has been passed on
    excerpt: LogTail


class Start:
    def __init__(
        self,
        asked: StartRequest,
        keeper: Subreaper,
        console: Console,
        admission: Admission,
        runner: Runner,
        correction: "Correction | None",
    ) -> None:
        self._keeper, self._console = keeper, console
        self._admission, self._runner, self._session = admission, runner, admission.session
        self._readiness = Readiness(asked.options, asked.engine, keeper.descendants)
        self.relay = Relay(console.stderr, self._readiness.hear)
        self._began = time.monotonic()
        self._correction, self._needs_no_gpu = correction, asked.placement.needs_no_gpu
        self._is_shared = bool((lease := self._session.lease) and lease["overlapped"])
        self._restart: Restart | None = None
        self._reported = threading.Event()
        self._ending = threading.Lock()
        self._has_ended = False

    def begin(self, launch: Launch) -> None:
        environ = self._correction.environ(launch.environ) if self._correction else launch.environ
        self._keeper.start(launch.argv, environ, self.relay.child_fds)
        self.relay.begin()

    def follow(self, *, restart_if_shrunk: bool) -> StartResult:
        """Wait until the command has gone. Meanwhile, another thread waits until it is ready."""
        threading.Thread(target=self._watch, args=(restart_if_shrunk,), daemon=True).start()
        try:
            status, leftovers = self._keeper.wait()
        finally:
            with self._ending:
                self._has_ended = True
            output = self.relay.finish()
            self.relay.settle()
            was_ready = self._readiness.end()
        if was_ready:
            self._reported.wait(0.5)
        if self._correction and not was_ready and (problem := self._correction.problem()):
            self._console.say(f"its measurement was not corrected: {problem}")
        if leftovers:
            processes = "1 process" if leftovers == 1 else f"{leftovers} processes"
            self._console.say(f"stopped {processes} that the command left behind")
        return StartResult(status, was_ready, self._restart, output, self._readiness.excerpt)

    def _watch(self, restart_if_shrunk: bool) -> None:
        allocated = self._correction.all_allocated if self._correction else lambda: False
        say = (lambda _: None) if self._needs_no_gpu else self._console.say
        if not self._readiness.wait(say, self._used_bytes, allocated, self.relay.settle):
            return
        if self._session.outer:
            self._runner.submit(self._admission.ready(None, {}))
            self._reported.set()
        else:
            self._end_turn(restart_if_shrunk)

    def _used_bytes(self) -> int | None:
        """The most that the lease uses on any one GPU, as of the last poll."""
        lease = self._session.lease
        figures = [sizing.used_bytes(lease, uuid) for uuid in lease["gpus"]] if lease else [None]
        return None if None in figures else max(figure or 0 for figure in figures)

    def _end_turn(self, restart_if_shrunk: bool) -> None:
        console, correction = self._console, self._correction
        seconds, kv_cache_bytes = time.monotonic() - self._began, self._readiness.kv_cache_bytes
        corrections, problem = correction.outcome() if correction else ({}, None)
        is_exposed = self._is_shared and not corrections
        if not (restart_if_shrunk or is_exposed):
            self._tell_systemd()  # which need not wait for the daemon
        verdict = self._runner.submit(self._admission.ready(kv_cache_bytes, corrections))
        lease = result_within(verdict, _VERDICT_SECONDS if self._session.lease else 0)
        if not self._needs_no_gpu:
            console.say(*report.ready(seconds, kv_cache_bytes, lease))
        if problem:
            console.say(f"its measurement was not corrected: {problem}")
        self._reported.set()
        with self._ending:
            if self._has_ended or not (restart_if_shrunk or is_exposed):
                return
            if is_exposed and not (lease and lease["verdict"] == "clean"):
                console.say("it shared its turn uncorrected, so it is started again, alone")
                self._restart = Restart.UNCORRECTED
            elif restart_if_shrunk and lease and report.is_shrunk(kv_cache_bytes, lease):
                console.say("restarting it, once, for its full cache (--restart-if-shrunk)")
                self._restart = Restart.SHRUNK
            if self._restart:
                self._keeper.stop()
            else:
                self._tell_systemd()

    def _tell_systemd(self) -> None:
        def tell() -> None:
            self._readiness.wait_until_serving()
            if not self._has_ended:
                self._console.notify("READY=1", "STATUS=ready")

        if self._console.systemd_socket:
            threading.Thread(target=tell, daemon=True).start()
