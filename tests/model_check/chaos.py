"""One seed's run: a stretch of arrivals and faults, and then a calm in which all must settle."""

import os
import tempfile
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from gpuledger.api.codes import State
from gpuledger.core.rules import KEEP_FINISHED_SECONDS, Rules
from gpuledger.daemon.store.records import reservation
from gpuledger.units import GIB, MIB
from tests.model_check import actors, tenants
from tests.model_check.daemon import Daemon
from tests.model_check.invariants import require, require_nothing_kept
from tests.model_check.referee import Referee
from tests.model_check.world import SLOW, Kind, World

# From this seed on, the node has several users, reservations, priorities and automatic placement.
FIRST_SHARED_SEED = 32

_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
_STORMY_SECONDS = 25
_CALM_LIMIT_SECONDS = 300
_KINDS = [Kind.PLAIN] * 5 + [Kind.MURKY] * 2 + [Kind.UNSIZED, Kind.EMPTY_LIST, Kind.NO_LIST]
# Short enough that every timeout is reached within a run.
_TIMINGS = {
    "turn_seconds": 4,
    "adoption_seconds": 1.5,
    "place_seconds": 0.5,
    "quiet_seconds": 0.2,
    "quiet_limit_seconds": 1,
    "drain_grace_seconds": 1.5,
    "drain_limit_seconds": 4,
    "ttl_seconds": 4,
    "unreadable_seconds": 6,
}


def run(seed):
    """Return a count of what happened. Whatever is raised says how to replay it."""
    with tempfile.TemporaryDirectory(prefix="gpuledger-simulation-", dir=_IN_MEMORY) as folder:
        chaos = Chaos(seed, Path(folder) / "ledger.db")
        wall_clock = SimpleNamespace(time=lambda: chaos.world.now)
        try:
            with mock.patch.object(reservation, "time", wall_clock):
                return chaos.run()
        except Exception as error:
            where = f"seed {seed}, step {chaos.daemon.steps}, at {chaos.world.now:.3f} s"
            error.args = (f"{error}\n{where}; replay: python -m tests.model_check --seed {seed}",)
            raise
        finally:
            chaos.daemon.kill()


class Chaos:
    def __init__(self, seed, store_path):
        self.world = world = World(seed)
        self.is_shared = seed >= FIRST_SHARED_SEED
        kinds = _KINDS + [Kind.PLAIN] * 20 * self.is_shared  # most sums are exact on those
        for _ in range(world.random.randint(1 + self.is_shared, 4)):
            capacity = world.random.choice([16, 24, 48]) * GIB
            kind, base_bytes = world.random.choice(kinds), world.random.choice([0, 300 * MIB])
            profile = replace(SLOW, context_bytes=world.random.choice([0, 0, 9, 73]) * MIB)
            world.add_card(kind, capacity, base_bytes, profile)
        rules = Rules(reserve_bytes=world.random.choice([0, 0, GIB]), **_TIMINGS)
        self.daemon = Daemon(world, rules, lambda x: self.referee.after_step(x), store_path)
        self.referee = Referee(world, self.daemon)
        self.engines = []

    def run(self):
        world, daemon, referee = self.world, self.daemon, self.referee
        daemon.start()
        world.run_until(lambda: daemon.up)
        arrivals = world.start(self._arrivals())
        world.finish(self._faults())
        arrivals.cancel()

        world.finish(self._calm())
        for told in referee.told.values():
            require(told.state is not State.QUEUED, "never answered", told)
        require(not referee.told, "endless wait", referee.told)
        require(not referee.rooms.by_id, "room outlives its time", referee.rooms.by_id)
        world.finish(daemon.skip(KEEP_FINISHED_SECONDS))
        require_nothing_kept(daemon.ledger)
        referee.tally["steps"] = daemon.steps
        return referee.tally

    def _arrivals(self):
        world = self.world
        pause_seconds = world.random.choice([0.6, 1.2, 2])
        for number in count():
            if self.is_shared and world.chance(0.2):
                world.start(tenants.operator(world, self.daemon, number))
            elif self.is_shared and world.chance(0.9):
                tenants.arrive(world, self.daemon, self.engines)
            elif world.chance(0.25):
                world.start(actors.outsider(world))
            else:
                self.engines.append(actors.Engine(world, self.daemon, f"e{len(self.engines)}"))
            yield world.random.expovariate(1 / pause_seconds)

    def _faults(self):
        while self.world.now < _STORMY_SECONDS:
            yield self.world.random.expovariate(1 / 2)
            for asked in actors.fault(self.world, self.daemon, self.engines, self.referee):
                if not self.daemon.up:
                    self.referee.daemon_went_away()
                yield asked

    def _calm(self):
        world, until = self.world, self.world.now + _CALM_LIMIT_SECONDS
        while world.now < until and (
            world.procs
            or self.referee.told
            or self.referee.rooms.by_id
            or any(card.held for card in world.cards.values())
            or any(x.is_restarting for x in self.engines)
        ):
            yield 1
