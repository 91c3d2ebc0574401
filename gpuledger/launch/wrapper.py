"""The course of a run: wait, start, and start again if a neighbour spoiled it. And its signals.

The main thread follows that course and may block. Signals are taken by a thread that never does.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpuledger.client import Client, DaemonUnavailable, Document, LedgerError
from gpuledger.engines import read_command
from gpuledger.errors import CommandError
from gpuledger.launch import report
from gpuledger.launch.admission import Admission
from gpuledger.launch.console import Console
from gpuledger.launch.options import MISCONFIGURED, NO_DAEMON, TURN_SECONDS, Failure, Options
from gpuledger.launch.placement import LocalGpus, place
from gpuledger.launch.plan import Launch, Permit, Plan
from gpuledger.launch.process import execution, tree
from gpuledger.launch.process.execution import Inherited
from gpuledger.launch.process.subreaper import Subreaper
from gpuledger.launch.start import Restart, Start, StartResult
from gpuledger.launch.tenure import Tenure
from gpuledger.units import format_size

if TYPE_CHECKING:
    from gpuledger.correction.ranks import Correction

_STOPS = {signal.SIGTERM, signal.SIGINT}
# These would not have ended the command, so they do not end its wait.
_HARMLESS = {signal.SIGCONT, signal.SIGTSTP, signal.SIGURG, signal.SIGWINCH}
_KEYS = {signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP}
_SI_KERNEL = 0x80

_GOODBYE_SECONDS = 0.5  # for a daemon or a reader that may be stuck
_READER_SECONDS = 1
_VERDICT_SECONDS = 3


class Wrapper:
    def __init__(self, options: Options, inherited: Inherited, keeper: Subreaper) -> None:
        self._options, self._inherited, self._keeper = options, inherited, keeper
        self._console = Console(inherited.environ)
        self._client = Client(options.socket, patience_seconds=0)
        self._tenure = Tenure(self._client, self._console)
        self._local: LocalGpus = ""
        self._start: Start | None = None  # None while it waits
        self._starting = threading.Lock()
        self._stop_signal = 0

    def run(self) -> int:
        threading.Thread(target=self._take_signals, daemon=True).start()
        try:
            status = self._preview() if self._options.dry_run else self._run()
        except (Failure, CommandError, LedgerError) as error:
            failure = error if isinstance(error, Failure) else Failure(MISCONFIGURED, str(error))
            with self._starting:  # a signal that ended the wait caused this, and has the last word
                self._console.last_words(failure.lines, as_block=True)
            self._tenure.release(_GOODBYE_SECONDS, freed=True)
            status = failure.status
        self._flush([self._console.flushed()])
        return status

    def _preview(self) -> int:
        from gpuledger.launch.dry_run import preview

        try:
            status = self._client.status()
        except DaemonUnavailable as error:
            if self._options.require_daemon:
                raise Failure(NO_DAEMON, f"{error} (--require-daemon)") from None
            status = None
        return preview(self._plan(status), status, self._client.socket, self._console)

    def _run(self) -> int:
        self._check_command()
        retries, restart_if_shrunk = self._options.retries, self._options.restart_if_shrunk
        while True:
            outcome = self._attempt(restart_if_shrunk)
            failed = outcome.status != 0 and not (self._stop_signal or outcome.restart)
            wait_seconds = _VERDICT_SECONDS if failed else _GOODBYE_SECONDS
            lease = self._tenure.release(wait_seconds, freed=True)
            self._flush(outcome.output)
            disturbed = not outcome.was_ready and lease and lease["verdict"] == "disturbed"
            if outcome.restart:
                restart_if_shrunk &= outcome.restart is not Restart.SHRUNK
            elif failed and disturbed and retries:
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
                self._start, self._tenure = None, self._tenure.successor()
            self._options = self._options._replace(overlap=False)  # a second try is made alone

    def _check_command(self) -> None:
        """Find what is wrong with the command before waiting for anything."""
        argv, variables = read_command(self._options.command, self._inherited.environ).launch(None)
        if argv[0] != "vllm":  # a daemon with simulated cards brings its own
            self._locate(argv[0], self._inherited.environ | variables)

    def _locate(self, program: str, environ: dict[str, str]) -> None:
        try:
            execution.locate(program, environ)
        except OSError as error:
            raise Failure.cannot_execute(program, error.errno or 0) from None

    def _plan(self, status: Document | None) -> Plan:
        self._local = self._keeper.discover_gpus()
        placement = place(self._options, self._inherited.environ, self._local, status)
        if not self._options.dry_run:
            argv, variables = placement.command.launch(None)
            self._locate(argv[0], placement.environ | variables)
        return Plan(self._options, placement)

    def _attempt(self, restart_if_shrunk: bool) -> StartResult:
        admission = Admission(self._options, self._client, self._tenure, self._console)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(admission.release_lock)
            plan, grant = admission.wait(self._plan)
            launch = plan.launch(grant)
            self._introduce(plan, None if grant.joined else grant.lease, launch)
            if admission.has_waited:
                # The wait may have used up all of the unit's own time to start.
                self._console.extend_start(TURN_SECONDS, "starting")
            correction = self._correction(plan, grant, cleanup) if plan.is_exact else None
            self._console.flushed().wait(_GOODBYE_SECONDS)
            tenure = None if grant.joined else self._tenure
            start = Start(plan, self._keeper, self._console, tenure, correction)
            with self._starting:
                start.begin(launch)
                self._start = start
            if not grant.joined:
                self._tenure.attend(lambda: self._adoption(plan, launch), admission.share_lock)
            return start.follow(
                lambda: self._lease(grant),
                admission.release_lock,
                restart_if_shrunk=restart_if_shrunk,
            )

    def _lease(self, grant: Permit) -> Document | None:
        if grant.joined and grant.lease:
            with contextlib.suppress(LedgerError):
                return self._client.get(grant.lease["id"])
        return self._tenure.lease

    def _correction(
        self, plan: Plan, grant: Permit, cleanup: contextlib.ExitStack
    ) -> "Correction | None":
        from gpuledger.correction.ranks import Correction

        if grant.joined:
            self._console.say("warning: --exact and --overlap count only on the outer wrapper")
        elif grant.lease is None:
            self._console.say("warning: with no lease, its measurement is not corrected")
        else:
            gpus, ranks = grant.lease["gpus"], plan.engine.rank_count()
            return cleanup.enter_context(Correction.prepare(gpus, ranks, plan.placement.environ))
        return None

    def _introduce(self, plan: Plan, lease: Document | None, launch: Launch) -> None:
        if lease and launch.budget_bytes not in (None, plan.wanted_bytes()):
            self._console.say(f"{plan.name} gets {format_size(launch.budget_bytes or 0)}")
        if lease and lease["warning"] and not (plan.is_rest or plan.floor_bytes):
            self._console.say(f"warning: {lease['warning']}")
        for note in launch.notes:
            self._console.say(note)

    def _adoption(self, plan: Plan, launch: Launch) -> Document | None:
        """What to register a running engine with, or None while its GPUs are not known."""
        if not plan.placement.is_certain:
            status = self._client.status()
            if isinstance(self._local, str):  # NVML may work by now
                self._local = self._keeper.discover_gpus()
            with contextlib.suppress(CommandError, Failure):
                environ = self._inherited.environ
                plan = Plan(self._options, place(self._options, environ, self._local, status))
        if not plan.placement.devices:
            return None
        fields = plan.fields() | {"min_bytes": None, "free_fraction": None}
        if launch.budget_bytes is not None and (plan.resizes or not plan.is_rest):
            fields |= {"bytes": launch.budget_bytes, "fraction": None}
        return fields

    def _explain(self, outcome: StartResult, lease: Document | None) -> None:
        from gpuledger.explain import Transcript

        if lease and lease["verdict"] == "disturbed" and not outcome.was_ready:
            self._console.say("the start failed in a disturbed turn", *report.movers(lease))
        transcript = Transcript()
        for line in outcome.excerpt.lines():
            transcript.feed(line)
        if lines := transcript.summary(lease):
            self._console.last_words(lines)

    def _flush(self, events: Iterable[threading.Event]) -> None:
        """Wait for a slow reader as the command would have, but not after a signal to stop."""
        for event in events:
            while not event.wait(_READER_SECONDS) and not self._stop_signal:
                pass

    def _take_signals(self) -> None:
        while True:
            info = signal.sigwaitinfo(execution.RELAYED)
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
                _suspend()

    def _forward(self, start: Start, info: signal.struct_siginfo, ignored: bool) -> None:
        number = info.si_signo
        if number == signal.SIGWINCH:
            start.relay.resize()
        if number in _STOPS and not ignored:
            self._stop_signal = number
        if number == signal.SIGTERM and not ignored:  # a prompt takes SIGINT and carries on
            self._tenure.drain()
            self._console.notify("STOPPING=1")
        # A key at the terminal has signalled the whole job, the command included.
        if not (number in _KEYS and info.si_code == _SI_KERNEL):
            self._keeper.signal(number)

    def _leave(self, number: int) -> None:
        """End the wait, wherever the main thread is in it. The lock keeps it from starting."""
        self._console.say(f"stopped by signal {number} while waiting: nothing was started")
        deadline = time.monotonic() + _GOODBYE_SECONDS
        self._tenure.release(_GOODBYE_SECONDS)
        self._console.flushed().wait(max(0.1, deadline - time.monotonic()))
        os._exit(128 + number)


def _suspend() -> None:
    """Stop as SIGTSTP would have stopped us, so that the shell sees the job stop."""
    signal.raise_signal(signal.SIGTSTP)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
