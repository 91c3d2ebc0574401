"""Answers the production Sampler's calls from the world. Lists take time, so readings tear."""

from dataclasses import dataclass, replace

from gpuledger.core.polling import Ask
from gpuledger.core.readings import Process, Unreadable
from gpuledger.core.sampling import ListWhen, Sampler
from gpuledger.gpus.backend import Call
from tests.fake_nvml.profiles import COMPUTE, GRAPHICS, MPS
from tests.model_check.world import Kind

_BITS = {Call.COMPUTE: COMPUTE, Call.GRAPHICS: GRAPHICS, Call.MPS: MPS}


@dataclass(frozen=True)
class Sight:
    """The truth at the moment of a compute list, beside the total that was reported with it."""

    listed: tuple
    shown: dict  # the bytes of each living process that the list gave a size
    used_bytes: int
    exact: bool  # the total was the true one at that moment
    steady: bool


class Nvml:
    def __init__(self, world):
        self._world = world
        self._samplers = {}
        self._known = {}  # by PID: the process as /proc showed it when it was first listed
        self._lists = {}

    def read(self, poll):
        """An actor's step, which returns the results and the truth behind each new list."""
        results, sights, asked = [], {}, {ask.uuid for ask in poll.asks}
        others = [uuid for uuid in self._world.cards if poll.sweep and uuid not in asked]
        for uuid, when in (*poll.asks, *(Ask(uuid, ListWhen.NEVER) for uuid in others)):
            card = self._world.cards[uuid]
            if card.fault:
                self._samplers.pop(uuid, None)
                results.append(Unreadable(uuid, card.fault))
                continue
            sample, truth = yield from self._sample(card, when)
            if sample.listed:
                sights[uuid] = self._sight(card, sample, *truth)
            results.append((card, sample, self._lists[uuid]))
        yield 0.0002
        host_bytes = {key: self._host_bytes(roots) for key, roots in poll.host_roots.items()}
        return [
            r if isinstance(r, Unreadable) else r[1].reading(r[0].gpu, r[2], host_bytes)
            for r in results
        ], sights

    def _sample(self, card, when):
        world, gpu = self._world, card.gpu
        if gpu.uuid not in self._samplers:
            lists = card.kind is not Kind.NO_LIST
            self._samplers[gpu.uuid] = Sampler(lambda: world.now, lists=lists)
        calls, answer = self._samplers[gpu.uuid].sample(when), None
        truth = {}, card.used_bytes
        while True:
            try:
                call = calls.send(answer)
            except StopIteration as stop:
                return stop.value, truth
            if call is Call.TOTAL:
                answer = card.used_bytes
                continue
            seconds = card.profile.list_seconds * card.profile.compute_instances
            world.list_calls += card.profile.compute_instances
            world.list_seconds += seconds
            yield seconds / 2
            held = self._list(card, _BITS[call])
            if call is Call.COMPUTE:
                truth = held, card.used_bytes
            sized = card.kind is not Kind.UNSIZED
            answer = {proc.id.pid: size if sized else None for proc, size in held.items()}
            answer = None if card.lists_fail else answer
            yield seconds / 2

    def _list(self, card, bit):
        held = {}
        for proc, size in card.held.items() if card.kind is not Kind.EMPTY_LIST else ():
            if proc.visible and proc.lists & bit:
                known = self._known.get(proc.id.pid)
                if proc.alive and not (known and known.id == proc.id):
                    ancestors = tuple(parent.id for parent in proc.ancestors())
                    unit = proc.unit and f"unit {proc.unit}"
                    known = Process(proc.id, None, proc.name, ancestors, unit, uid=proc.uid)
                    self._known[proc.id.pid] = known
                if known and known.id == proc.id:
                    held[proc] = size
        return held

    def _sight(self, card, sample, held, true_bytes):
        sizes = sample.sizes or {}
        processes = tuple(replace(self._known[pid], used_bytes=n) for pid, n in sizes.items())
        self._lists[card.gpu.uuid] = None if sample.sizes is None else processes
        shown = {p: size for p, size in held.items() if p.alive and card.kind is not Kind.UNSIZED}
        exact = sample.used_bytes == true_bytes
        return Sight(tuple(held), shown, sample.used_bytes, exact, not sample.torn_bytes)

    def _host_bytes(self, roots):
        procs = self._world.procs.values()
        return sum(p.host_bytes for p in procs if any(a.id in roots for a in (p, *p.ancestors())))
