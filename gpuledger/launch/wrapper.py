"""The course of a run: wait, start, and start again if a neighbour disturbed the start.

The main thread follows that course and may block. Another thread takes signals, and never blocks.
docs/how-it-works.md lists all the wrapper's processes and threads.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from gpuledger.api.documents import LeaseState, Status
from gpuledger.api.errors import DaemonUnavailable, LedgerError
from gpuledger.client.runner import Driver, result_within
from gpuledger.client.ticket import ExitFields
from gpuledger.client.waiting import Cancelled
from gpuledger.engines import Command, ContainerCommand, Image, Setting, read_command
from gpuledger.errors import MISCONFIGURED, NO_DAEMON, CommandError, Failure
from gpuledger.gpus.nvidia.discovery import LocalGpus
from gpuledger.launch import command, container, exits, report
from gpuledger.launch.admission import Admission
from gpuledger.launch.attempt import Attempt, AttemptResult
from gpuledger.launch.console import Console
from gpuledger.launch.demand import StartRequest
from gpuledger.launch.following.terms import EngineTerms
from gpuledger.launch.model_plan import ModelPlan
from gpuledger.launch.options import Options
from gpuledger.launch.placement import place
from gpuledger.launch.process import execution, signals, tree
from gpuledger.launch.process.execution import Inherited
from gpuledger.launch.process.log_tail import LogTail
from gpuledger.launch.process.subreaper import Subreaper
from gpuledger.launch.start import Restart, StartContext

if TYPE_CHECKING:
    from gpuledger.correction.ranks import Correction

_STOPS = {signal.SIGTERM, signal.SIGINT}
_ENDINGS = {*_STOPS, signal.SIGHUP, signal.SIGQUIT}
# These would not have ended the command, so they do not end its wait.
_HARMLESS = {signal.SIGCONT, signal.SIGTSTP, signal.SIGURG, signal.SIGWINCH}

_GOODBYE_SECONDS = 0.5  # for a daemon or a reader that may be stuck
_READER_SECONDS = 1
_VERDICT_SECONDS = 3
_DISK_SECONDS = 3


class Wrapper:
    def __init__(self, options: Options, inherited: Inherited, keeper: Subreaper) -> None:
        self._options, self._inherited, self._keeper = options, inherited, keeper
        self._console = Console(inherited.environ)
        self._driver = Driver(options.socket, options.connect_seconds)
        self._admission = Admission(options, self._driver, self._console)
        self._runner = self._admission.runner
        self._plan = ModelPlan(options)
        self._learn: Callable[[LogTail, LeaseState | None], None] = lambda *_: None
        self._image: Image | None = None  # that of a `docker run`
        self._local: LocalGpus = ""
        self._setting: Setting | None = None  # what was added to the latest start for its size
        self._start: Attempt | None = None  # None while it waits
        self._starting = threading.Lock()
        self._preparing = threading.Lock()
        self._cleanup = contextlib.ExitStack()  # removes what was prepared for the latest start
        self._stop_signal = 0

    def run(self) -> int:
        threading.Thread(target=self._take_signals, daemon=True).start()
        try:
            if self._options.reads_resource_claim:
                self._read_resource_claim()
            status = self._preview() if self._options.dry_run else self._run()
        except (Failure, CommandError, LedgerError, Cancelled) as error:
            failure = error if isinstance(error, Failure) else Failure(MISCONFIGURED, str(error))
            with self._starting:  # if a signal ended the wait, `_leave` holds this and exits
                self._console.report_failure(failure.lines, as_block=True)
            self._release(_GOODBYE_SECONDS)
            status = failure.status
        self._flush([self._console.flushed()])
        return status

    def _read_resource_claim(self) -> None:
        from gpuledger.launch.resource_claim import claimed_size  # TLS is slow to import

        self._options = self._options._replace(memory=claimed_size(self._inherited.environ))

    def _preview(self) -> int:
        from gpuledger.launch.dry_run import preview

        try:
            status = self._driver.client.status()
        except DaemonUnavailable as error:
            if self._options.require_daemon:
                raise Failure(NO_DAEMON, f"{error} (--require-daemon)") from None
            status = None
        self._read_image()
        asked = self._make_request(status)
        return preview(asked, status, self._driver.client.socket, self._console, self._plan)

    def _run(self) -> int:
        self._check_command()
        self._read_image()
        retries, restart_if_shrunk = self._options.retries, self._options.restart_if_shrunk
        while True:
            outcome = self._attempt(restart_if_shrunk)
            failed = outcome.status != 0 and not (self._stop_signal or outcome.restart)
            ending = exits.describe(outcome.status, outcome.excerpt, failed=failed)
            lease = self._release(_VERDICT_SECONDS if failed else _GOODBYE_SECONDS, ending)
            if failed and not outcome.was_ready:
                self._learn(outcome.excerpt, lease)
            self._flush(outcome.output)
            disturbed = not outcome.was_ready and lease and lease["verdict"] == "disturbed"
            if outcome.restart:
                restart_if_shrunk &= outcome.restart is not Restart.SHRUNK
            elif failed and disturbed and retries and ending.get("failure"):
                retries -= 1
                self._console.say(
                    f"the start failed (status {outcome.status}) in a disturbed turn, so it is"
                    f" queued again (retry {self._options.retries - retries} of"
                    f" {self._options.retries})",
                    *report.movers(lease),
                )
            else:
                if failed:
                    self._explain(outcome, lease)
                return outcome.status
            with self._starting:
                if self._stop_signal:
                    return outcome.status
                self._start = None
            self._options = self._options._replace(overlap=False)  # a second try is made alone

    def _check_command(self) -> None:
        """Find what is wrong with the command before waiting for anything."""
        argv, variables = self._read(self._inherited.environ).launch(None)
        if argv[0] != "vllm":  # a daemon with simulated cards brings its own
            execution.require(argv[0], self._inherited.environ | variables)

    def _read(self, environ: Mapping[str, str]) -> Command:
        return read_command(self._options.command, environ, image=self._image)

    def _read_image(self) -> None:
        found = self._read(self._inherited.environ)
        if not isinstance(found, ContainerCommand):
            return
        self._image = container.read_image(found)
        if not (self._image or self._options.dry_run):
            self._image = container.pull_image(found, self._keeper, self._console)
        if not self._image:
            self._console.say(
                "warning: its image cannot be read, so its engine may go unrecognised"
            )

    def _make_request(self, status: Status | None, *, is_running: bool = False) -> StartRequest:
        """Work out what to ask for. Once the command runs, only a failed NVML is asked again."""
        if not is_running or isinstance(self._local, str):
            self._local = self._keeper.discover_gpus()
        placement = place(self._options, self._inherited.environ, self._local, status, self._read)
        if not (is_running or self._options.dry_run):
            argv, variables = placement.command.launch(None)
            execution.require(argv[0], placement.environ | variables)
        return self._plan.request(self._options, placement)

    def _attempt(self, restart_if_shrunk: bool) -> AttemptResult:
        admission = self._admission
        is_free = place(self._options, self._inherited.environ, "", None, self._read).needs_no_gpu
        flow = (admission.skip if is_free else admission.wait)(self._make_request)
        asked, permit = self._runner.submit(flow).result()
        given = asked.placement.command
        box = container.Container(given) if isinstance(given, ContainerCommand) else None
        launch = command.prepare(asked, permit, box.options if box else ())
        self._setting = launch.setting
        self._console.say(*filter(None, [launch.note]))
        check = self._plan.check(asked, permit.budget_bytes)
        if check and check.outcome == "short":
            self._console.say(f"warning: {check.sentence}")
        self._learn = partial(self._plan.learn, asked, permit)
        preparing = self._correction(asked, permit)
        with self._cleanup:
            with self._preparing:
                correction = self._cleanup.enter_context(preparing)
            self._console.flushed().wait(_GOODBYE_SECONDS)
            context = StartContext(
                self._keeper, self._console, self._learn, correction, restart_if_shrunk
            )
            terms = EngineTerms(asked, permit.budget_bytes, lambda: self._local)
            attempt = Attempt(asked, admission, context, box, terms)
            with self._starting:
                attempt.begin(launch)
                self._start = attempt
            return attempt.follow()

    def _release(self, wait_seconds: float, ending: ExitFields | None = None) -> LeaseState | None:
        """Release the lease and the locks. Return the lease if the daemon answers in time."""
        session = self._admission.session
        wait_seconds = wait_seconds if session.ticket and not session.outer else 0
        return result_within(self._runner.submit(self._admission.release(ending)), wait_seconds)

    def _correction(
        self, asked: StartRequest, permit: command.Permit
    ) -> "contextlib.AbstractContextManager[Correction | None]":
        if asked.is_exact and permit.joined:
            self._console.say("warning: --exact and --overlap count only on the outer wrapper")
        elif asked.is_exact and permit.lease_id is None:
            self._console.say("warning: with no lease, its measurement is not corrected")
        elif asked.is_exact:
            from gpuledger.correction.ranks import Correction

            gpus, ranks = asked.fields()["gpus"], asked.engine.rank_count()
            return Correction.prepare(gpus, ranks, asked.placement.environ)
        return contextlib.nullcontext()

    def _explain(self, outcome: AttemptResult, lease: LeaseState | None) -> None:
        if lease and lease["verdict"] == "disturbed" and not outcome.was_ready:
            self._console.say("the start failed in a disturbed turn", *report.movers(lease))
        if lines := exits.transcript(outcome.excerpt).summary(lease):
            lines += report.size_hint(self._setting, lines)
            self._console.report_failure(lines)

    def _flush(self, events: Iterable[threading.Event]) -> None:
        """Wait for a slow reader as the command would have, but not after a signal to stop."""
        for event in events:
            while not event.wait(_READER_SECONDS) and not self._stop_signal:
                pass

    def _take_signals(self) -> None:
        while True:
            info = signal.sigwaitinfo(signals.RELAYED)
            number = info.si_signo
            if number == signal.SIGCHLD:
                list(tree.reap())  # as PID 1, every orphan in the container is ours
                continue
            ignored = signal.getsignal(number) == signal.SIG_IGN  # under nohup, say
            with self._starting:
                if self._start:
                    self._forward(self._start, info, ignored)
                elif not ignored and number not in _HARMLESS:
                    self._leave(number)
            if number == signal.SIGTSTP and not ignored:
                signals.suspend()

    def _forward(self, start: Attempt, info: signal.struct_siginfo, ignored: bool) -> None:
        number = info.si_signo
        if number == signal.SIGWINCH:
            start.relay.resize()
        if number in _STOPS and not ignored:
            self._stop_signal = number
        if number in _ENDINGS and not ignored and start.follower:
            start.follower.stop()
        if number == signal.SIGTERM and not ignored:  # a prompt takes SIGINT and carries on
            self._runner.submit(self._admission.session.stop())
            self._console.notify("STOPPING=1")
        if not signals.is_keystroke(info):
            self._keeper.signal(number)

    def _leave(self, number: int) -> None:
        """End the wait, wherever the main thread is in it. The lock keeps it from starting."""
        self._console.say(f"stopped by signal {number} while waiting: nothing was started")
        deadline = time.monotonic() + _GOODBYE_SECONDS
        self._admission.is_cancelled = True
        self._release(_GOODBYE_SECONDS)
        if self._options.exact:
            cleaner = threading.Thread(target=self._remove_prepared, daemon=True)
            cleaner.start()
            cleaner.join(_DISK_SECONDS)
        self._console.flushed().wait(max(0.1, deadline - time.monotonic()))
        os._exit(128 + number)

    def _remove_prepared(self) -> None:
        self._preparing.acquire()  # it is kept, so that nothing is prepared afterwards
        self._cleanup.close()
