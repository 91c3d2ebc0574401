"""One run of the command, from its launch until it and all that it left behind have gone."""

import threading
from typing import NamedTuple

from gpuledger.engines import Engine
from gpuledger.launch.admission import Admission
from gpuledger.launch.command import Launch
from gpuledger.launch.container import Container
from gpuledger.launch.demand import StartRequest
from gpuledger.launch.following.follower import Follower
from gpuledger.launch.following.terms import EngineTerms
from gpuledger.launch.process.log_tail import LogTail
from gpuledger.launch.start import Restart, StartContext, StartGroup

_REPORT_SECONDS = 0.5


class AttemptResult(NamedTuple):
    status: int
    was_ready: bool
    restart: Restart | None
    output: list[threading.Event]  # set once all of it has been passed on
    excerpt: LogTail


class Attempt:
    def __init__(
        self,
        asked: StartRequest,
        admission: Admission,
        context: StartContext,
        container: Container | None,
        terms: EngineTerms,
    ) -> None:
        starts = StartGroup(context)
        self._admission, self._starts, self._container = admission, starts, container
        self._keeper, self._console, _, self._correction, _ = context
        self.relay = starts.relay
        processes = container.processes if container else self._keeper.descendants
        self._first = starts.replace_main(asked, admission, processes)
        may_hide_engine = asked.engine.kind == Engine.kind and not container
        is_followed = may_hide_engine and not admission.session.outer
        self.follower = Follower(terms, starts, admission) if is_followed else None

    def begin(self, launch: Launch) -> None:
        environ = self._correction.environ(launch.environ) if self._correction else launch.environ
        self._keeper.guard_container(self._container.handle if self._container else None)
        self._keeper.start(launch.argv, environ, self.relay.child_fds)
        self.relay.begin()

    def follow(self) -> AttemptResult:
        """Wait until the command has gone. Meanwhile, other threads wait until it is ready."""
        threading.Thread(target=self._watch, daemon=True).start()
        if self.follower:
            self.follower.begin()
        try:
            status, leftovers = self._keeper.wait()
        finally:
            if self.follower:
                self.follower.close()
            output, start = self.relay.finish(), self._starts.main
            was_ready = start.end(_REPORT_SECONDS)
            self._close_container()
        follower = self.follower
        if follower and follower.refusal and (status or follower.has_stopped_command):
            raise follower.refusal
        if self._correction and not was_ready and (problem := self._correction.problem()):
            self._console.say(f"its measurement was not corrected: {problem}")
        if leftovers:
            processes = "1 process" if leftovers == 1 else f"{leftovers} processes"
            self._console.say(f"stopped {processes} that the command left behind")
        return AttemptResult(status, was_ready, start.restart, output, start.readiness.excerpt)

    def _watch(self) -> None:
        container, start = self._container, self._first
        if container and (pid := container.find(lambda: start.has_ended)):
            self._admission.runner.submit(self._admission.session.add_member(pid))
        elif container and not start.has_ended:
            self._console.say("warning: its container was not found, so its use counts as unleased")
        start.watch(container.route if container else None)

    def _close_container(self) -> None:
        if self._container and self._container.handle.close():
            self._console.say("killed the container that the command left behind")
        self._keeper.guard_container(None)
