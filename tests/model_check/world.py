"""The truth: cards, processes and their memory. The ledger sees it only through readings."""

import random
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import count

from gpuledger.gpus.model import Gpu
from gpuledger.linux.identity import ProcessId
from gpuledger.units import GIB, MIB
from tests.fake_nvml.profiles import COMPUTE, IDEAL, Profile
from tests.model_check.clockwork import Clockwork

_PIDS = range(100, 400)  # few, so that they are reused
SLOW = replace(IDEAL, list_seconds=0.005)


class Kind(Enum):
    """What a card's driver shows, and what may run on it."""

    PLAIN = "every process, with its size"
    MURKY = "sizes, but some processes are invisible"
    UNSIZED = "processes with no sizes"
    EMPTY_LIST = "a list that is always empty"
    NO_LIST = "no list"


@dataclass(eq=False)
class Proc:
    id: ProcessId
    name: str
    parent: "Proc | None"
    visible: bool = True
    alive: bool = True
    lists: int = COMPUTE
    host_bytes: int = 0
    lease_id: str | None = None
    joined: bool = False
    reparented: bool = False
    stray: bool = False  # its line to its holder broke before the daemon could have stored it
    first_listed_at: float | None = None
    uid: int | None = None
    unit: str | None = None

    @property
    def line(self):
        return [proc.id for proc in (self, *self.ancestors())]

    def ancestors(self):
        return (self.parent, *self.parent.ancestors()) if self.parent else ()


@dataclass(eq=False)
class Card:
    gpu: Gpu
    kind: Kind
    base_bytes: int  # always in use, by no process
    profile: Profile
    held: dict[Proc, int] = field(default_factory=dict)
    contexts: set[Proc] = field(default_factory=set)  # each costs memory that is in no list
    host_bytes: int = 0  # on unified memory, that of every process
    fault: str | None = None
    lists_fail: bool = False

    @property
    def used_bytes(self):
        unlisted_bytes = self.host_bytes + len(self.contexts) * self.profile.context_bytes
        return self.base_bytes + unlisted_bytes + sum(self.held.values())

    @property
    def free_bytes(self):
        return self.gpu.capacity_bytes - self.used_bytes


class World(Clockwork):
    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)
        self.cards = {}
        self.procs = {}  # the living, by PID
        self.loading = {}  # the GPUs of each engine that is really loading, by lease id
        self.on_exit = lambda proc: None
        self.list_calls = self.list_seconds = 0
        self._ticks = count(1)

    def add_card(self, kind, capacity_bytes=24 * GIB, base_bytes=0, profile=SLOW):
        index = len(self.cards)
        model = f"Simulated {capacity_bytes // GIB}GB"
        gpu = Gpu(f"GPU-{index}", index, model, capacity_bytes, profile.unified)
        card = self.cards[gpu.uuid] = Card(gpu, kind, base_bytes + profile.resting_bytes, profile)
        for resident in profile.residents:
            proc = self.spawn("resident")
            proc.lists, card.held[proc] = resident
        return card

    def chance(self, probability):
        return self.random.random() < probability

    def size(self, least_bytes, most_bytes):
        return self.random.randint(int(least_bytes) // MIB, int(most_bytes) // MIB) * MIB

    def spawn(self, name, parent=None, *, visible=True, lease_id=None):
        listed = {p.id.pid for card in self.cards.values() for p in card.held if p.visible}
        pid = next(pid for pid in _PIDS if pid not in self.procs and pid not in listed)
        proc = Proc(ProcessId(pid, next(self._ticks)), name, parent, visible, lease_id=lease_id)
        self.procs[pid] = proc
        return proc

    def lives(self, process_id):
        return process_id.pid in self.procs and self.procs[process_id.pid].id == process_id

    def hold(self, proc, card, size_bytes):
        """Make a process's memory this size, or as near as the card allows."""
        if proc.alive:
            if proc.visible and proc not in card.held and card.free_bytes >= GIB:
                card.contexts.add(proc)
            card.held[proc] = min(size_bytes, card.held.get(proc, 0) + card.free_bytes)

    def hold_on_host(self, proc, size_bytes):
        for card in self.cards.values():
            card.host_bytes += size_bytes - proc.host_bytes if card.gpu.unified else 0
        proc.host_bytes = size_bytes

    def kill(self, proc, lag_seconds=0):
        """Its memory may outlive it, under its PID or under none."""
        if not proc.alive:
            return
        proc.alive = False
        self.hold_on_host(proc, 0)
        del self.procs[proc.id.pid]
        for other in self.procs.values():
            if proc in other.ancestors():
                other.reparented = True
                other.stray |= other.first_listed_at is None
        for other in self.procs.values():
            other.parent = None if other.parent is proc else other.parent
        if lag_seconds:
            proc.visible &= self.chance(0.5)
            self.start(self._linger(proc, lag_seconds))
        else:
            self._free(proc)
        self.on_exit(proc)

    def _linger(self, proc, seconds):
        yield seconds / 2
        if self.chance(0.5):
            for card in self.cards.values():
                if proc in card.held:
                    card.held[proc] //= 2
        yield seconds / 2
        self._free(proc)

    def _free(self, proc):
        for card in self.cards.values():
            card.held.pop(proc, None)
            card.contexts.discard(proc)
