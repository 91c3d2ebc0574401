"""Who comes and goes in the seeded simulation: engines, outsiders and faults.

The referee knows nothing of these classes. Another kind of engine needs `holder`, `lease_id`,
`stopped_until`, `is_restarting` and `crash`, and keeps `world.loading` and its processes'
`lease_id` true.
"""

from dataclasses import replace

from gpuledger.api.codes import State
from gpuledger.core.lease import Basis, Request, Want
from gpuledger.units import GIB, MIB
from tests.model_check.world import Kind


class Engine:
    """A holder, and the workers below it. It starts, serves, sleeps and wakes, and then goes."""

    def __init__(self, world, daemon, name, cards=None):
        self.world, self.daemon, self.name, self.uid = world, daemon, name, None
        if not cards:
            count = world.random.randint(1, len(world.cards)) if world.chance(0.35) else 1
            cards = world.random.sample(list(world.cards.values()), count)
        self.cards = cards
        # A holder in another PID namespace cannot be identified, nor its workers recognised.
        self.foreign = all(c.kind is not Kind.PLAIN for c in self.cards) and world.chance(0.3)
        self.holder = world.spawn(name, visible=not self.foreign)
        self.lease_id, self.workers, self.procs = None, {}, []
        self.stopped_until, self.is_restarting = 0, False
        self._adoption = None  # what to ask a daemon that has lost its lease
        self.task = world.start(self._obeying_stops(self._life()))
        self.keeper = world.start(self._obeying_stops(self._keep()))

    def crash(self):
        """Any of its workers may outlive the holder, for a moment or as an orphan."""
        world = self.world
        self.task.cancel()
        self.keeper.cancel()
        world.loading.pop(self.lease_id, None)
        for proc in self.procs:
            world.start(_die(world, proc, world.random.choice([0, 0, 0, 0.3, 7])))
        world.kill(self.holder, _lag(world))

    def _obeying_stops(self, actor):
        for asked in actor:
            yield asked
            while self.world.now < self.stopped_until:
                yield self.stopped_until - self.world.now

    def _life(self):
        world = self.world
        for attempt in range(world.random.choice([1, 1, 1, 2])):
            if (yield from self._start(attempt)):
                yield from self._serve()
            self._adoption = None
            if world.chance(0.3):
                break
            if world.chance(0.5):
                yield from self.daemon.release(self.lease_id)
                yield world.random.uniform(0, 1)
            for proc in self.procs:
                world.kill(proc, _lag(world))
            yield from self.daemon.release(self.lease_id, freed=True)
        self.crash()

    def _keep(self):
        """Renew the lease, and register again if the daemon has lost it."""
        daemon = self.daemon
        while True:
            yield 0.5
            if self.foreign and self.lease_id:
                yield from daemon.call(self.lease_id, lambda x, y, now: x.renew(y, now))
            if self._adoption and daemon.up and daemon.state(self.lease_id) is None:
                yield from daemon.create(self.lease_id, *self._adoption)
                self.world.start(self._report_ready(self.lease_id))

    def _report_ready(self, lease_id):
        while lease_id in self.world.loading:
            yield 0.1
        yield from self.daemon.answer(lease_id)
        yield from self.daemon.ready(lease_id, turn=1)

    def _start(self, attempt):
        world, daemon = self.world, self.daemon
        overlap = world.chance(0.3)
        request = Request(
            self.name,
            tuple(card.gpu.uuid for card in self.cards),
            holder=None if self.foreign else self.holder.id,
            key=f"{self.name}-{attempt}",
            config_key=world.random.choice([None, "a", "b"]),
            adopt=not attempt and world.chance(0.05),
            exact=overlap or world.chance(0.1),
            overlap=overlap,
        )
        request, want, self.lease_id = self._own(request), self._want(), request.key
        adoption = replace(request, adopt=True, exact=False, overlap=False, gpu_count=None)
        if unleased := request.adopt or (not (attempt or request.gpu_count) and world.chance(0.05)):
            if not request.adopt:  # its request arrived, but the answer never did
                yield from daemon.create(self.lease_id, request, want)
                yield daemon.rules.turn_seconds * world.random.choice([0, 0.9, 1.5])  # a pause
            request = adoption
            yield from self._spawn_workers()
            yield from self._resize(dict.fromkeys(request.gpus, GIB))
            if daemon.state(self.lease_id) in (State.REFUSED, State.ENDED):
                return False  # a second lease would need another id
        yield from daemon.create(self.lease_id, request, want)
        if world.chance(0.1):  # the answer was lost
            assert (yield from daemon.create("repeat", request, want)) == self.lease_id
        if world.chance(0.05):
            yield world.random.uniform(0, 1)
            return False
        while (lease := (yield from daemon.answer(self.lease_id))) is None:
            yield from daemon.create(self.lease_id, request, want)
        if lease.state is not State.STARTING:
            return False
        self.cards = [world.cards[uuid] for uuid in lease.gpus]
        self._adoption = replace(adoption, gpus=lease.gpus), want
        world.loading[self.lease_id] = lease.gpus
        if not unleased:
            yield from self._spawn_workers()
        share = world.random.uniform(0.1, 0.5) if want.basis is Basis.REST else 1
        yield from self._resize({uuid: int(n * share) for uuid, n in lease.claim.by_gpu.items()})
        yield world.random.choice([0] * 6 + [2, 6])  # a slow compile, or one that outlasts the turn
        del world.loading[self.lease_id]
        for uuid in lease.gpus if request.exact else ():
            yield from daemon.call(
                self.lease_id, lambda x, y, now, u=uuid: x.allocated(y, u, 0, now), last_look=True
            )
        yield from daemon.ready(self.lease_id, turn=1, kv_cache_bytes=world.size(GIB, 1.1 * GIB))
        return True

    def _own(self, request):
        """The request as this kind of engine makes it."""
        return request

    def _hand_to(self):
        return None

    def _turn_want(self):
        world = self.world
        size = world.random.choice([None, world.size(GIB, 12 * GIB)])
        return Want(bytes=size, wait_seconds=world.random.choice([0, 2]))

    def _want(self):
        world = self.world
        size = world.size(GIB, world.random.choice([4, 4, 12, 30]) * GIB)
        sizes = [
            {"bytes": size},
            {"bytes": size},
            {"bytes": size, "min_bytes": size // 2},
            {"fraction": world.random.uniform(0.05, 0.4)},
            {"free_fraction": world.random.uniform(0.1, 0.9)},
            {},
        ]
        return Want(**world.random.choice(sizes), wait_seconds=world.random.choice([0, 0, 2, 10]))

    def _spawn_workers(self):
        world, said = self.world, {"visible": not self.foreign, "lease_id": self.lease_id}
        middle = world.spawn("core", self.holder, **said)
        self.procs, self.workers = [middle], {}
        for card in self.cards:
            joins = not self.foreign and world.chance(0.15)
            worker = world.spawn("worker", None if joins else middle, **said)
            worker.uid = self.uid
            self.procs.append(worker)
            if joins:
                join = self.daemon.call(self.lease_id, lambda x, y, _, w=worker: x.join(y, w.id))
                worker.joined = True
                worker.lease_id = self.lease_id if (yield from join) else None
            self.workers[card] = worker

    def _resize(self, claims):
        """Move to about the claim in a few allocations, some of them fast enough to tear a list."""
        world = self.world
        for part in (0.2, 0.6, 0.5, 0.7, 0.8, 0.9, 1):
            yield world.random.choice([0.003, 0.003, 0.004, 0.05, 0.2])
            for card, worker in self.workers.items():
                size = int(claims[card.gpu.uuid] * part) + world.size(100 * MIB, 500 * MIB)
                world.hold(worker, card, size)

    def _serve(self):
        world = self.world
        for _ in range(world.random.randint(1, 4)):
            yield world.random.uniform(0.2, 3)
            card, worker = world.random.choice(list(self.workers.items()))
            match world.random.choice(["idle", "move", "turn", "turn", "reparent", "lose"]):
                case "move":
                    world.hold(worker, card, int(card.held.get(worker, 0) * 1.2))
                case "turn":
                    yield from self._another_turn()
                case "reparent":
                    world.kill(self.procs[0])
                case "lose":
                    world.kill(worker, _lag(world))

    def _another_turn(self):
        world, daemon, lease_id = self.world, self.daemon, self.lease_id
        want = self._turn_want()
        if not (yield from daemon.call(lease_id, lambda x, y, now: x.ask_turn(y, want, None, now))):
            return
        if world.chance(0.1):
            yield from daemon.call(
                lease_id, lambda x, y, now: x.release_turn(y, "it", now), last_look=True
            )
        lease = yield from daemon.answer(lease_id)
        if lease and lease.state is State.STARTING:
            lower = min(lease.claim.by_gpu.values()) // 4 if world.chance(0.4) else None
            yield from self._resize({uuid: lower or n for uuid, n in lease.claim.by_gpu.items()})
            said = {"claim_bytes": lower, "hand_to": lower and self._hand_to()}
            yield from daemon.ready(lease_id, turn=lease.turns_granted, **said)


def outsider(world):
    card = world.random.choice(list(world.cards.values()))
    proc = world.spawn("outsider", visible=card.kind is Kind.PLAIN or world.chance(0.5))
    restless = world.chance(0.15)
    for _ in range(world.random.randint(1, 60 if restless else 4)):
        world.hold(proc, card, world.size(100 * MIB, 6 * GIB))
        yield world.random.choice([0.003, 0.2]) if restless else world.random.uniform(0, 3)
    world.kill(proc, _lag(world))


_FAULTS = ["crash"] * 4 + ["restart"] * 2 + ["stop", "freeze", "hang", "lose", "wipe", "pass"]


def fault(world, daemon, engines, referee):
    """One fault, from its beginning to its end."""
    random = world.random
    living = [engine for engine in engines if engine.holder.alive]
    match random.choice(_FAULTS):
        case "crash" if living:
            random.choice(living).crash()
        case "stop" if living:
            engine = random.choice(living)
            engine.stopped_until = world.now + random.uniform(0, 8)
            referee.forgotten.discard(engine.lease_id)
        case "pass" if world.loading:
            lease_id = random.choice(list(world.loading))
            yield from daemon.call(lease_id, lambda x, y, now: x.release_turn(y, "root", now))
        case "wipe":
            daemon.kill()
            daemon.lose_store()
            referee.store_was_lost({e.lease_id for e in living if e.stopped_until > world.now})
            for proc in world.procs.values():
                proc.first_listed_at = None
                proc.stray |= proc.reparented or proc.joined
            yield random.uniform(0, 0.5)
            daemon.start()
        case "restart":
            daemon.kill()
            for proc in world.procs.values():  # the last lists may not have been stored
                if proc.first_listed_at and proc.first_listed_at > daemon.stepped_at - 1:
                    proc.first_listed_at = None
                    proc.stray |= proc.reparented
            yield random.uniform(0, 2)
            daemon.start()
        case "freeze" if daemon.up:
            yield from daemon.freeze(random.uniform(4, 8))
        case "hang":
            daemon.hang_seconds = random.uniform(0.2, 4.9)
        case "lose":
            card = random.choice(list(world.cards.values()))
            card.fault = "it has fallen off the bus"
            yield random.choice([0.5, 2, 8])
            card.fault = None


def _lag(world):
    return world.random.choice([0, 0, 0.1, 0.5, 3])


def _die(world, proc, after_seconds):
    yield after_seconds
    world.kill(proc, _lag(world))
