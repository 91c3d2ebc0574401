"""Who shares a node in the simulation: services, batch jobs, and an operator who reserves."""

from dataclasses import replace

from gpuledger.api.codes import PlacementPolicy
from gpuledger.api.selectors import Selector
from gpuledger.core.lease import Request, Want
from gpuledger.core.reservation import ReservationEntry
from gpuledger.units import GIB, MIB
from tests.model_check.actors import Engine

NAMES = ("chat", "coder")
_UIDS = (7, 7, 7, 8, 0)
_SELECTORS = (
    *(Selector("lease", name) for name in NAMES * 2),
    *(Selector("user", "7"),) * 2,
    Selector("process", "bursty"),
    Selector("unit", "web.service"),
)


class Tenant(Engine):
    """An engine with a user and a priority. It may keep its room, or leave the choice of GPU."""

    def __init__(self, world, daemon, name, engines, predecessor=None):
        self.world, self._engines, self._predecessor = world, engines, predecessor
        if predecessor:
            self.request, self.want = predecessor.request, predecessor.want
        else:
            self.request, self.want = _request(world, name), self._first_want()
        super().__init__(world, daemon, name, [world.cards[uuid] for uuid in self.request.gpus])
        self.uid = self.request.uid

    def crash(self):
        """A service is often restarted, at once or too late for its room."""
        if self.holder.alive and self.request.keep_room_seconds and not self._predecessor:
            self.is_restarting = True
            self.world.start(self._restart())
        super().crash()

    def _restart(self):
        yield self.world.random.choice([0, 0, 1, 6])
        arrive(self.world, self.daemon, self._engines, self)
        self.is_restarting = False

    def _first_want(self):
        world = self.world
        if world.chance(0.3):
            return super()._want()
        size = world.size(GIB, world.random.choice([6, 14, 22]) * GIB)
        return Want(bytes=size, wait_seconds=world.random.choice([0, 2, 6]))

    def _want(self):
        return self.want

    def _own(self, request):
        kept = ("holder", "key", "config_key", "exact", "overlap")
        adopt = request.adopt and not self.request.gpu_count
        return replace(self.request, adopt=adopt, **{key: getattr(request, key) for key in kept})

    def _turn_want(self):
        wait_seconds = self.world.random.choice([0, 2])
        wakes = self.world.chance(0.4)
        return Want(wake=True, wait_seconds=wait_seconds) if wakes else super()._turn_want()

    def _hand_to(self):
        return self.world.random.choice([None, self.request.name, *NAMES])


def arrive(world, daemon, engines, predecessor=None):
    engines.append(Tenant(world, daemon, f"e{len(engines)}", engines, predecessor))


def _request(world, name):
    random, uuids = world.random, list(world.cards)
    is_service, count = world.chance(0.6), None
    if world.chance(0.4):
        models = [card.gpu.name for card in world.cards.values()]
        count = min(random.choice([1, 1, 2]), max(map(models.count, models)))
    else:
        uuids = random.sample(uuids, random.choice([1, 1, 2]))
    return Request(
        random.choice(NAMES) if is_service else name,
        tuple(uuids),
        random.choice(_UIDS),
        priority=random.choice([0, 0, 0, 5, 5, 9, -1]),
        keep_room_seconds=random.choice([0, 0.5, 4, 4]) if is_service else 0,
        gpu_count=count,
        placement=random.choice(list(PlacementPolicy)),
    )


def operator(world, daemon, number):
    """Reserve room, perhaps for a process that is already there, and release it in the end."""
    random = world.random
    cards = random.sample(list(world.cards.values()), random.choice([1, 1, 2]))
    parent = world.spawn("supervisor")
    proc = world.spawn(random.choice(["bursty", "bursty", "other"]), parent)
    proc.uid, proc.unit = random.choice(_UIDS), random.choice([None, "web.service"])
    world.hold(proc, cards[0], world.size(100 * MIB, 2 * GIB))
    yield random.uniform(0, 1)
    selectors, root = random.sample(_SELECTORS, random.randint(0, 3)), None
    if world.chance(0.3):
        root = random.choice([parent, proc]).id
        selectors.append(Selector("pid", str(root.pid)))
    size = world.size(GIB, random.choice([6, 12, 20]) * GIB)
    by_gpu = {card.gpu.uuid: size for card in cards}
    entry = ReservationEntry(f"r{number}", f"room{random.randrange(4)}", by_gpu, root=root)
    entry = replace(entry, selectors=tuple(selectors))
    yield from daemon.reserve(entry, random.choice([None, None, 3]))
    for _ in range(random.randint(2, 5)):
        yield random.uniform(0.5, 3)
        world.hold(proc, cards[0], world.size(100 * MIB, 1.2 * size))
    world.kill(proc)
    world.kill(parent)
    yield random.uniform(0, 3)
    yield from daemon.release_reservation(entry.id)
