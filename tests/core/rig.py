"""Drives a ledger by hand: a test says what is on each card, and lets time pass."""

from dataclasses import replace
from itertools import count

from gpuledger.core.admission import available_bytes
from gpuledger.core.lease import Request, Want
from gpuledger.core.ledger import Ledger
from gpuledger.core.readings import KnownEngine, Process, Reading, Unreadable
from gpuledger.core.rules import Rules
from gpuledger.gpus.model import Gpu
from gpuledger.linux.identity import ProcessId
from gpuledger.units import GIB

STEP_SECONDS = 0.05


class Rig:
    """Cards of 32 GiB, named "0", "1" and so on. Sizes are in GiB."""

    def __init__(self, gpus=1, *, lists=True, unified=False, **rules):
        self.ledger = Ledger(Rules(**rules))
        self.gpus = [Gpu(str(n), n, "card", 32 * GIB, unified) for n in range(gpus)]
        self.lists = lists
        self.now = self.pause_seconds = 0.0
        self.effects = []
        self.listed = {gpu.uuid: {} for gpu in self.gpus}
        self.hidden = dict.fromkeys(self.listed, 0)
        self.broken = set()
        self._pids = count(100)
        self.wait()

    def wait(self, seconds=STEP_SECONDS):
        for _ in range(round(seconds / STEP_SECONDS)):
            self.now += STEP_SECONDS
            self.ledger.observe(map(self._reading, self.gpus), self.now, self.now)
            self.effects += self.ledger.advance(self.now)

    def lose_the_store(self):
        self.ledger = Ledger(self.ledger.rules)
        self.wait()

    def restart(self):
        old, self.ledger = self.ledger, Ledger(self.ledger.rules)
        accounts = [card.accounts for card in old.cards.values()]
        self.ledger.restore(accounts, old.leases.values(), old.usual, self.now)
        for entry in old.reservations.values():
            self.ledger.add_reservation(entry)
        self.wait()

    def process(self, *ancestors, name="python"):
        return Process(ProcessId(next(self._pids), 1), None, name, ancestors)

    def ask(self, name, gib=None, gpus="0", *, holder=True, wait=0, least=None, **fields):
        holder = self.process().id if holder is True else holder
        sizes = {key: fields.pop(key, None) for key in ("fraction", "free_fraction")}
        want = Want(_bytes(gib), min_bytes=_bytes(least), wait_seconds=wait, **sizes)
        request = Request(name, tuple(gpus), holder=holder, **fields)
        lease = self.ledger.create(f"{name}-{next(self._pids)}", request, want, self.now)
        self.wait()
        return lease

    def worker(self, lease, gib, gpu="0"):
        worker = self.process(*lease.roots[:1])
        self.hold(worker, gib, gpu)
        return worker

    def outsider(self, gib, gpu="0", name="python"):
        process = self.process(name=name)
        self.hold(process, gib, gpu)
        return process

    def engine(self, name, gib, fraction=0.35, **facts):
        """The GPU process of an engine that has no lease."""
        root = self.process().id
        facts = {"program": "vllm serve", "measures_card": True, "port": 8000} | facts
        engine = KnownEngine(root, "vllm", name, fraction=fraction, **facts)
        process = replace(self.process(root), engine=engine)
        self.hold(process, gib)
        return process

    def hold(self, process, gib, gpu="0"):
        self.listed[gpu][process] = _bytes(gib)
        self.wait()

    def kill(self, process, gpu="0", *, lag=False):
        held = self.listed[gpu].pop(process)
        self.hidden[gpu] += held if lag else 0
        self.wait()

    def ready(self, lease, **figures):
        self.wait()
        self.ledger.ready(lease, self.now, **figures)
        self.effects += self.ledger.advance(self.now)

    def running(self, name, gib, used, gpus="0", **fields):
        """A lease that has started, and its worker."""
        lease = self.ask(name, gib, gpus, **fields)
        worker = self.worker(lease, used, gpus[0])
        self.ready(lease)
        return lease, worker

    def die(self, lease):
        self.ledger.holder_gone(lease.request.holder, self.now)
        self.wait()

    def again(self, lease, gib=None, wait=0):
        self.ledger.ask_turn(lease, Want(_bytes(gib), wait_seconds=wait), None, self.now)
        self.wait()

    def available(self, gpu="0"):
        return available_bytes(self.ledger.cards[gpu], self.ledger.rules.reserve_bytes) / GIB

    def used(self, lease, gpu="0"):
        return self.ledger.cards[gpu].usage.share(lease).used_bytes / GIB

    def findings(self):
        return {finding.code.value: finding for finding in self.ledger.findings}

    def _reading(self, gpu):
        if gpu.uuid in self.broken:
            return Unreadable(gpu.uuid, "it has fallen off the bus")
        held = self.listed[gpu.uuid]
        listed = tuple(replace(p, used_bytes=size) for p, size in held.items())
        used_bytes = sum(held.values()) + self.hidden[gpu.uuid]
        processes = listed if self.lists else None
        return Reading(gpu, used_bytes, processes, pause_seconds=self.pause_seconds)


def states(*leases):
    return " ".join(lease.state.value for lease in leases)


def _bytes(gib):
    return None if gib is None else int(gib * GIB)
