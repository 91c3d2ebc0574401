"""One audited turn for each seed, with a known truth about who else moved and by how much."""

from dataclasses import replace

from gpuledger.core.effects import TurnEnded
from gpuledger.core.lease import Request, Want
from gpuledger.core.rules import Rules
from gpuledger.units import GIB, MIB
from tests.fake_nvml.profiles import GRAPHICS, MPS, PROFILES
from tests.model_check.daemon import Daemon
from tests.model_check.world import Kind, World

INVISIBLE = None  # the PID of memory that has no visible process
_CONTEXTS_BYTES = (110 * MIB, 300 * MIB, 520 * MIB, 620 * MIB)  # as reported from real cards
UNDISTURBED = ("nothing", "small_moves", "starter_crashes")
LISTED = (
    "takes",
    "frees",
    "dies",
    "takes_and_returns",
    "frees_and_retakes",
    "sibling_grows",
    "passes_on",
    "desktop_takes_and_returns",
    "mps_or_graphics_newcomer",
)
HIDDEN = (
    "invisible_takes",
    "invisible_frees",
    "invisible_takes_and_returns",
    "invisible_frees_and_retakes",
)


class Scenario:
    """A listed process moves over 64 MiB for 100 ms or more; a hidden one, 1 GiB for 500 ms."""

    def __init__(self, seed, story, profile="default", list_seconds=0.005):
        self.world = world = World(f"{story} {profile} {seed}")
        self.story, self.audit = story, None
        self.truth = {}  # the movers, by PID: (lease, net bytes, peak bytes)
        profile = replace(PROFILES[profile], list_seconds=list_seconds)
        count = 1 if profile.unified or profile.mig else 1 + seed % 2
        self.cards = [world.add_card(Kind.MURKY, 80 * GIB, profile=profile) for _ in range(count)]
        self.card = world.random.choice(self.cards)
        self.daemon = Daemon(world, Rules(adoption_seconds=0), self._after_step)
        self.context_bytes = world.random.choice(_CONTEXTS_BYTES)
        if story in HIDDEN:
            self.size = world.random.choice([GIB, GIB, world.size(GIB, 4 * GIB)])
            self.pulse_seconds = world.random.choice([0.5, 0.5, 1])
        else:
            self.size = world.size(65 * MIB, world.random.choice([80 * MIB, GIB, 4 * GIB]))
            self.pulse_seconds = world.random.choice([0.1, 0.1, 0.15, 0.3])

    def run(self):
        """The audit of the turn, and the truth."""
        self.daemon.start()
        self.world.finish(self._play())
        return self.audit, self.truth

    def _after_step(self, effects):
        for effect in effects:
            if isinstance(effect, TurnEnded) and effect.lease.id == "starter":
                self.audit = effect.audit

    def _lease(self, name):
        holder = self.world.spawn(name)
        request = Request(name, tuple(self.world.cards), holder=holder.id)
        yield from self.daemon.create(name, request, Want(bytes=20 * GIB))
        yield from self.daemon.answer(name)
        return holder

    def _resident(self, proc):
        for card in self.cards:
            self.world.hold(proc, card, 5 * GIB if card is self.card else 0)
        return proc

    def _play(self):
        world, daemon = self.world, self.daemon
        self.outsider = self._resident(world.spawn("outsider"))
        self.ghost = self._resident(world.spawn("ghost", visible=False))
        if self.story.startswith("desktop"):
            self.outsider.lists = GRAPHICS
        if self.card.gpu.unified:
            world.start(self._host_jitter())
        self.sibling = self._resident(world.spawn("worker", (yield from self._lease("sibling"))))
        yield from daemon.ready("sibling")

        holder = yield from self._lease("starter")
        worker, in_flight = world.spawn("worker", holder), world.spawn("driver", visible=False)
        loading = world.start(self._load(worker, in_flight))
        yield world.random.uniform(0, 1.5)
        yield from getattr(self, self.story)()
        yield world.random.uniform(0.1, 0.3)
        if self.story == "starter_crashes":
            yield 0.5
            loading.cancel()
            world.kill(in_flight)
            world.kill(worker, world.random.choice([0, 0.5]))
            yield world.random.choice([0, 0.1])
            world.kill(holder)
            return
        yield 0.3
        self._loaded = True
        while loading.actor:
            yield 0.01
        yield from daemon.ready("starter")

    def _load(self, worker, in_flight):
        """The starter's own doings: steps, bursts that tear lists, and allocations in flight."""
        world, self._loaded = self.world, False
        importing_seconds = world.random.uniform(0.3, 0.8)  # it imports before it has a context
        for n in range(1, 26):
            yield importing_seconds / 25
            world.hold_on_host(worker, n * 100 * MIB)
        if world.chance(0.5):
            world.hold(in_flight, self.card, self.context_bytes)  # its context, before it is listed
            yield 0.2
            world.hold(in_flight, self.card, 0)
        for card in self.cards:
            world.hold(worker, card, self.context_bytes)
        while not self._loaded:
            card = world.random.choice(self.cards)
            held, step = card.held.get(worker, 0), world.size(2 * MIB, GIB)
            match world.random.choice(["step", "step", "step", "burst", "buffer", "in flight"]):
                case "step":
                    world.hold(worker, card, max(self.context_bytes, held + step - 400 * MIB))
                case "burst":
                    for n in range(1, 9):
                        world.hold(worker, card, held + step * n // 8)
                        yield 0.003
                case "buffer":
                    world.hold(worker, card, held + step)
                    yield world.random.choice([0.003, 0.02])
                    world.hold(worker, card, held)
                case "in flight":  # the total has it before the list does
                    world.hold(in_flight, card, step)
                    yield 0.015
                    world.hold(in_flight, card, 0)
                    world.hold(worker, card, held + step)
                    yield 0.06
            yield world.random.uniform(0.02, 0.1)

    def _host_jitter(self):
        """The host's use of unified memory never stands still."""
        kernel = self.world.spawn("kernel", visible=False)
        while True:
            self.world.hold_on_host(kernel, self.world.size(GIB, GIB + 20 * MIB))
            yield self.world.random.uniform(0.002, 0.03)

    def _move(self, proc, change_bytes, *, back=False, lease=None):
        held = self.card.held.get(proc, 0)
        self.world.hold(proc, self.card, held + change_bytes)
        pid = proc.id.pid if proc.visible else INVISIBLE
        self.truth[pid] = lease, 0 if back else change_bytes, change_bytes
        yield self.pulse_seconds
        if back:
            self.world.hold(proc, self.card, held)

    def _someone(self):
        return self.outsider if self.world.chance(0.5) else self.world.spawn("newcomer")

    def nothing(self):
        yield 0.1

    starter_crashes = nothing

    def small_moves(self):
        for _ in range(8):
            for proc, most in (self.outsider, 30 * MIB), (self.sibling, 34 * MIB):
                self.world.hold(proc, self.card, 5 * GIB + self.world.size(-most, most))
            self.world.hold(self.ghost, self.card, 5 * GIB + self.world.size(-64 * MIB, 64 * MIB))
            yield 0.05

    def takes(self):
        return self._move(self._someone(), self.size)

    def frees(self):
        return self._move(self.outsider, -self.size)

    def dies(self):
        self.truth[self.outsider.id.pid] = None, -5 * GIB, -5 * GIB
        self.world.kill(self.outsider, self.world.random.choice([0, 0.1, 0.3]))
        yield 0.4

    def takes_and_returns(self):
        return self._move(self._someone(), self.size, back=True)

    def frees_and_retakes(self):
        return self._move(self.outsider, -self.size, back=True)

    def sibling_grows(self):
        return self._move(self.sibling, self.size, lease="sibling")

    def passes_on(self):
        """A buffer shared over CUDA IPC outlives its owner, and the card's total never moves."""
        self.truth[self.outsider.id.pid] = None, -5 * GIB, -5 * GIB
        self.world.kill(self.outsider)
        yield from self._move(self.sibling, 5 * GIB, lease="sibling")

    def desktop_takes_and_returns(self):
        return self._move(self.outsider, self.size, back=True)

    def mps_or_graphics_newcomer(self):
        newcomer = self.world.spawn("newcomer")
        newcomer.lists = self.world.random.choice([GRAPHICS, MPS])
        return self._move(newcomer, self.size, back=True)

    def invisible_takes(self):
        return self._move(self.ghost, self.size)

    def invisible_frees(self):
        return self._move(self.ghost, -self.size)

    def invisible_takes_and_returns(self):
        return self._move(self.ghost, self.size, back=True)

    def invisible_frees_and_retakes(self):
        return self._move(self.ghost, -self.size, back=True)


def reported(audit):
    """An audit's movers, in the form of `Scenario.truth`."""
    return {
        mover.party.process.pid if mover.party.process else INVISIBLE: (
            mover.party.lease,
            mover.net_bytes,
            mover.peak_bytes,
        )
        for mover in audit.movers
    }
