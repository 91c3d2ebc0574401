"""A wrapper or a Python program: the real Session and LaterTurn, around an engine that loads.

Each of the real process's threads is an actor. `_serve_session` stands for `Runner`, `_drive` for
`Driver`, and `_another_turn` for `Turn`.
"""

import contextlib
import math
from collections import deque
from dataclasses import dataclass, field

from gpuledger.api.errors import DaemonUnavailable, LeaseGone, LedgerError, Refused
from gpuledger.client.session import Session
from gpuledger.client.turn import LaterTurn
from gpuledger.client.waiting import Cancelled, Waiter
from gpuledger.units import GIB, MIB, Size
from tests.model_check.clockwork import Signal
from tests.model_check.sessions.lock import Flock

CONNECT_SECONDS = 1
_GOODBYE_SECONDS = 0.5


@dataclass(eq=False)
class Engine:
    """The truth about one run of the command."""

    proc: object
    began_at: float
    lease_id: str | None  # the lease that it began under
    needs: dict  # by GPU: the claim that it may count on
    is_ready: bool = False
    is_stopping: bool = False
    is_released: bool = False  # by an operator
    tasks: list = field(default_factory=list)


class Wrapper:
    def __init__(self, world, server, referee, name):
        self.world, self.server, self.referee, self.name = world, server, referee, name
        random, cards = world.random, list(world.cards.values())
        self.cards = cards if world.chance(0.35) else [random.choice(cards)]
        self.gpus = [card.gpu.uuid for card in self.cards]
        self.has_ttl = world.chance(0.25)  # the daemon cannot see its processes
        self.is_program = world.chance(0.3)  # a Python program lives on after its lease
        self.proc = world.spawn(name, visible=not self.has_ttl)
        size = random.choice(
            [{"bytes": world.size(GIB, 8 * GIB)}, {"fraction": random.uniform(0.1, 0.3)}] * 3 + [{}]
        )
        self.fields = {"name": name, "gpus": self.gpus, "wait_seconds": 2, **size}
        self.lock = Flock(server.lock_holders, self._clock)
        self.session = Session(self, self._waiter(lambda: self._is_cancelled), self.lock)
        self.engine = None
        self.waiting_since = None  # for a start or a later turn
        self.is_acquiring = self.is_in_turn = self.is_done = self._is_cancelled = False
        self.paused_until = 0
        self.deaf_until = 0  # it gets no reply to a call made between its pause and then
        self.troubled_at = 0  # when it last had news for the daemon, or a call failed
        self._jobs, self._submitted, self._finished = deque(), Signal(world), Signal(world)
        self._tasks = []
        self._thread(self._serve_session())
        self._thread(self._main())

    # The session's Owner.

    def request(self, status):
        return self.fields

    adoption = request

    def go_without(self, error):
        self.referee.note(self, "went without a daemon")

    def warn(self, words):
        self.referee.note(self, words.replace(self.name, "it"))

    # What others do to it.

    def terminate(self):
        """SIGTERM. An engine that is loading defers it, and a stubborn one never obeys."""
        if (engine := self.engine) is None:
            self._is_cancelled = True
        elif not self.is_program and not engine.is_stopping:
            engine.is_stopping = True
            self._submit(self.session.stop())
            if self.world.chance(0.8):
                engine.tasks.append(self.world.start(self._shut_down()))

    def end_engine(self):
        if (engine := self.engine) and engine.proc.alive:
            for task in engine.tasks:
                task.cancel()
            self.referee.load_ends(self)
            self.world.kill(engine.proc, self.world.random.choice([0, 0, 0.3]))
            self._finished.fire()

    def exit(self):
        """SIGKILL, or the end of `main`. The subreaper kills the engine."""
        self.end_engine()
        for task in self._tasks:
            task.cancel()
        self.lock.release()
        self.engine = self.waiting_since = None
        self.is_acquiring, self.is_done = False, True
        self.world.kill(self.proc)

    # Its threads.

    def _main(self):
        for _ in range(self.world.random.choice([1, 1, 2])):
            self.waiting_since, self.is_acquiring = self.world.now, True
            yield from self._result(self._acquire())
            while self.engine and (self.engine.proc.alive or self.is_in_turn):
                yield self._finished.wait(math.inf)
            self.engine, self.troubled_at = None, self.world.now
            yield from self._result(self.session.release(), _GOODBYE_SECONDS)
            if self._is_cancelled:
                break
        self.is_done = True
        if not self.is_program:
            self.exit()

    def _acquire(self):
        try:
            yield from self.session.acquire()
            if self._is_cancelled:  # the real owners look at this again before they start anything
                raise Cancelled
        except (Refused, Cancelled) as error:
            self.referee.note(self, type(error).__name__.lower())
        else:
            self.session.begin()
            self._start_engine()
        self.waiting_since, self.is_acquiring = None, False

    def _serve_session(self):
        while True:
            if not self._jobs:
                yield self._submitted.wait(self.session.poll_seconds or math.inf)
            began_at = self.world.now
            if self._jobs:
                yield from self._drive(self._jobs[0])
                self._jobs.popleft()
                self._finished.fire()
            else:
                yield from self._drive(self.session.poll())
                self.referee.after_poll(self, began_at)

    def _drive(self, flow):
        caller = None if self.has_ttl else self.proc.id
        resume, value = flow.send, None
        while True:
            try:
                step = resume(value)
            except StopIteration as stop:
                return stop.value
            resume, value = flow.send, None
            if not callable(step):
                yield step
                continue
            try:
                is_deaf = self.paused_until <= self.world.now < self.deaf_until
                value = yield from self.server.send(step, caller, is_deaf=is_deaf)
            except LedgerError as error:
                resume, value = flow.throw, error
                if isinstance(error, DaemonUnavailable):
                    self.troubled_at = self.world.now

    def _submit(self, flow):
        self._jobs.append(flow)
        self._submitted.fire()

    def _result(self, flow, seconds=math.inf):
        self._submit(flow)
        until = self.world.now + seconds
        while flow in self._jobs and self.world.now < until:
            yield self._finished.wait(until - self.world.now)

    def _thread(self, actor):
        def obeying_pauses():
            for asked in actor:
                yield asked
                while self.world.now < self.paused_until:
                    yield self.paused_until - self.world.now

        self._tasks.append(self.world.start(obeying_pauses()))

    def _clock(self):
        return self.world.now

    def _waiter(self, is_cancelled):
        return Waiter(self._clock, "socket", CONNECT_SECONDS, is_cancelled, lambda words: None)

    # Its engine.

    def _start_engine(self):
        world, lease, fields = self.world, self.session.lease, self.fields
        needs = {
            card.gpu.uuid: fields.get("bytes")
            or int(fields.get("fraction", 0) * card.gpu.capacity_bytes)
            for card in self.cards
        }
        proc = world.spawn("engine", self.proc, visible=not self.has_ttl)
        self.engine = Engine(proc, world.now, lease and lease["id"], needs)
        self.troubled_at = world.now
        self.referee.load_begins(self, 1, self.engine.lease_id)
        self.engine.tasks.append(world.start(self._run_engine(self.engine)))

    def _run_engine(self, engine):
        world, random = self.world, self.world.random
        yield random.choice([0.1, 0.1, 0.5, 1.5])  # its imports, while it holds no memory
        yield from self._resize({uuid: n or GIB for uuid, n in engine.needs.items()}, (0.3, 0.6))
        yield random.choice([0.1] * 6 + [1, 1, 3, 12])  # the last compile outlasts the turn
        yield from self._resize({uuid: n or GIB for uuid, n in engine.needs.items()}, (0.9,))
        self.referee.load_ends(self)
        if world.chance(0.1):
            self.referee.note(self, "gave no sign of readiness")
            yield random.uniform(1, 20)
        else:
            engine.is_ready, self.troubled_at = True, world.now
            self._submit(self.session.ready(GIB, {}, math.inf if self.is_program else 0))
            for _ in range(random.randint(2, 5)):
                yield random.uniform(0.3, 5)
                if world.chance(0.5) and not self.is_in_turn:
                    self.is_in_turn = True
                    self._thread(self._another_turn(engine))
        while self.is_in_turn:
            yield 0.2
        self.end_engine()

    def _resize(self, sizes, parts):
        engine = self.engine
        for part in parts:
            yield self.world.random.choice([0.02, 0.1])
            for card in self.cards:
                self.world.hold(engine.proc, card, int(sizes[card.gpu.uuid] * part) // MIB * MIB)

    def _shut_down(self):
        while self in self.referee.loads:
            yield 0.1
        yield self.world.random.choice([0.01, 0.3, 2])
        self.end_engine()

    def _another_turn(self, engine):
        """Sleep or wake. With no turn the real command runs anyway, and this one does not."""
        world, ticket = self.world, self.session.ticket
        size_bytes = world.random.choice([GIB // 2, world.size(6 * GIB, 12 * GIB)])
        give_up_at = world.now + world.random.choice([0.1, 1, math.inf, math.inf])
        waiter = self._waiter(lambda: world.now > give_up_at or not engine.proc.alive)
        if ticket and ticket.id:
            turn = LaterTurn(waiter, ticket.id, ticket.token, Size(size_bytes), 2)
            self.waiting_since, last = world.now, turn.withdraw
            try:
                lease = yield from self._drive(turn.take())
            except (Cancelled, DaemonUnavailable, LeaseGone, Refused):
                lease = None
            self.waiting_since = None
            if lease and engine.proc.alive:
                succeeded = yield from self._work(engine, lease, size_bytes)
                last = lambda: turn.end(succeeded=succeeded)  # noqa: E731
            with contextlib.suppress(LedgerError):
                waiter = self._waiter(lambda: False)
                if lease := (yield from self._drive(waiter.retry(last, math.inf))):
                    self.session.note_claim(lease)
            self.referee.after_turn(self, ticket.id)
        self.is_in_turn = False
        self._finished.fire()

    def _work(self, engine, lease, size_bytes):
        engine.needs = {uuid: max(n, size_bytes) for uuid, n in engine.needs.items()}
        self.referee.load_begins(self, lease["turn"], lease["id"])
        yield from self._resize(dict.fromkeys(self.gpus, size_bytes), (0.7, 0.8, 0.9))
        yield self.world.random.choice([0.05, 1])
        self.referee.load_ends(self)
        if succeeded := self.world.chance(0.8):
            engine.needs = dict.fromkeys(self.gpus, size_bytes)
        return succeeded
