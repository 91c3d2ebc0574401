"""One seed's run: wrappers arrive while faults strike, and then all must finish in a calm."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

from gpuledger.api.codes import State
from gpuledger.api.errors import LedgerError
from gpuledger.client import session, waiting
from gpuledger.core import polling
from gpuledger.core.rules import Rules
from gpuledger.units import GIB
from tests.model_check.chaos import _IN_MEMORY
from tests.model_check.invariants import require
from tests.model_check.sessions.invariants import Referee
from tests.model_check.sessions.server import Server, without_sockets
from tests.model_check.sessions.wrapper import Wrapper
from tests.model_check.world import Kind, World

_STORMY_SECONDS = 25
_CALM_LIMIT_SECONDS = 300
_WRAPPER_FAULTS = ["SIGTERM", "SIGTERM", "crash", "kill", "release", "release --turn"]

# The long timeouts are cut so that a run reaches them, and keep their order. The clients' polls
# and the time for adoptions are as in production. The card is read less often, to save CPU.
_TURN_SECONDS, _ABSENCE_SECONDS, _REGISTER_SECONDS = 10, 5, 4
_RULES = Rules(
    turn_seconds=_TURN_SECONDS,
    ttl_seconds=8,
    place_seconds=2,
    max_gap_seconds=0.3,
    quiet_seconds=0.2,
    quiet_limit_seconds=1,
    drain_grace_seconds=1.5,
    drain_limit_seconds=6,
)
_STUCK_SECONDS = 2 * _TURN_SECONDS + _ABSENCE_SECONDS + _REGISTER_SECONDS


def run(seed):
    """Return a count of what happened. Whatever is raised says how to replay it."""
    with (
        tempfile.TemporaryDirectory(prefix="gpuledger-simulation-", dir=_IN_MEMORY) as folder,
        without_sockets(),
        mock.patch.object(polling, "WATCH_SECONDS", 0.1),
        mock.patch.object(waiting, "ABSENCE_SECONDS", _ABSENCE_SECONDS),
        mock.patch.multiple(
            session,
            TURN_SECONDS=_TURN_SECONDS,
            REGISTER_SECONDS=_REGISTER_SECONDS,
            _SHUTDOWN_SECONDS=3,
        ),
    ):
        chaos = Chaos(seed, Path(folder) / "ledger.db")
        try:
            return chaos.run()
        except Exception as error:
            story = "\n".join(chaos.referee.story[-60:])
            replay = f"python -m tests.model_check.sessions --seed {seed}"
            error.args = (f"{error}\n{story}\nat {chaos.world.now:.3f} s; replay: {replay}",)
            raise
        finally:
            chaos.server.kill()


class Chaos:
    def __init__(self, seed, store_path):
        self.world = world = World(seed)
        for capacity in world.random.choice([[24], [24, 48]]):
            world.add_card(Kind.MURKY, capacity * GIB)
        self.server = Server(world, _RULES, lambda x: self.referee.after_step(x), store_path)
        self.referee = Referee(world, self.server, _STUCK_SECONDS)
        self.wrappers = self.referee.wrappers

    def run(self):
        world, server, referee = self.world, self.server, self.referee
        server.start()
        world.start(referee.watch())
        storm = world.start(self._arrivals()), world.start(self._wrapper_faults())
        world.finish(self._daemon_faults())
        for task in storm:
            task.cancel()
        world.finish(self._calm())
        referee.tally["steps"] = server.steps
        return referee.tally

    def _arrivals(self):
        world = self.world
        pause_seconds = world.random.choice([2, 5])
        while True:
            name = f"w{len(self.wrappers)}"
            self.wrappers[name] = Wrapper(world, self.server, self.referee, name)
            yield world.random.expovariate(1 / pause_seconds)

    def _daemon_faults(self):
        world, server, random = self.world, self.server, self.world.random
        while world.now < _STORMY_SECONDS:
            yield random.uniform(0.1, 8)
            fault = random.choice(["restart", "lost store", "lost store", "stall", "lost replies"])
            self.referee.note(None, fault)
            if fault == "lost replies":
                server.loss = random.choice([0.2, 0.5, 1])
                yield random.uniform(0.5, 4)
                server.loss = 0
                continue
            self.referee.away_at = world.now
            if fault == "stall":
                yield from server.freeze(random.uniform(4, 10))
            else:
                server.kill()
                if fault == "lost store":
                    server.lose_store()
                    self.referee.store_was_lost()
                yield random.choice([0.1, 0.1, 1, 3, 8])
                server.start()
            self.referee.away_at = world.now
            self.referee.note(None, "is back")

    def _wrapper_faults(self):
        world, random = self.world, self.world.random
        # Each seed has only some of them, so that in some runs engines live long.
        faults = ["pause", *random.sample(_WRAPPER_FAULTS, random.randint(0, 4))]
        most_seconds = random.choice([3, 6])
        while True:
            yield random.uniform(0, most_seconds)
            living = [wrapper for wrapper in self.wrappers.values() if not wrapper.is_done]
            fault = random.choice(faults)
            if fault == "pause":
                living = [wrapper for wrapper in living if self._is_blocked(wrapper)]
            elif (
                fault in ("SIGTERM", "release --turn") and self.referee.loads and world.chance(0.7)
            ):
                living = list(self.referee.loads)
            if living:
                self._strike(random.choice(living), fault)

    def _is_blocked(self, wrapper):
        """Whether it is queued or waits for the lock. A pause after its last read has no cure."""
        leases = self.server.ledger.leases.values()
        is_queued = any(x.name == wrapper.name and x.state is State.QUEUED for x in leases)
        return wrapper.is_acquiring and (is_queued or wrapper.lock.refused_since)

    def _strike(self, wrapper, fault):
        self.referee.note(wrapper, fault)
        match fault:
            case "pause":
                wrapper.paused_until = self.world.now + self.world.random.uniform(1, 25)
                wrapper.deaf_until = wrapper.paused_until + self.world.random.choice([0, 0.01])
            case "SIGTERM":
                wrapper.terminate()
            case "crash":
                wrapper.end_engine()
            case "kill":
                wrapper.exit()
            case _ if self.server.up:
                for lease in list(self.server.ledger.leases.values()):
                    if lease.name == wrapper.name:
                        self.world.start(self._operate(lease.id, fault))

    def _operate(self, lease_id, fault):
        """`gpuledger release`, with or without --turn."""
        with contextlib.suppress(LedgerError):
            yield from self.server.send(
                lambda api: (api.release if fault == "release" else api.release_turn)(lease_id)
            )

    def _calm(self):
        world, wrappers = self.world, self.wrappers.values()
        until = world.now + _CALM_LIMIT_SECONDS
        while waiting := [wrapper.name for wrapper in wrappers if not wrapper.is_done]:
            require(world.now < until, "endless wait", *waiting)
            yield 1
        until = world.now + _RULES.ttl_seconds + _RULES.drain_limit_seconds
        while held := [*self.server.ledger.leases, *self.server.lock_holders]:
            require(world.now < until, "left held", *held)
            yield 1
