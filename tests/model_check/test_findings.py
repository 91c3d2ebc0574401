"""A healthy node has no findings, and memory that hovers at a threshold has one."""

from itertools import count

import pytest

from gpuledger.api.codes import State
from gpuledger.core.effects import Found, TurnEnded
from gpuledger.core.findings.board import Board
from gpuledger.core.lease import Request, Want
from gpuledger.core.rules import Rules
from gpuledger.units import GIB, MIB
from tests.model_check.daemon import Daemon
from tests.model_check.world import Kind, World


class Node:
    """Two 80 GiB cards, under the default rules."""

    def __init__(self, kind=Kind.PLAIN, store_path=None):
        self.world = World(seed=1)
        self.cards = [self.world.add_card(kind, 80 * GIB, base) for base in (0, 300 * MIB)]
        self.daemon = Daemon(self.world, Rules(), self._after_step, store_path)
        self.changes, self.turns, self._ids = [], 0, count()
        self.daemon.start()

    def _after_step(self, effects):
        self.changes += [(e.finding, e.open) for e in effects if isinstance(e, Found)]
        self.turns += sum(isinstance(effect, TurnEnded) for effect in effects)

    def start(self, name, cards, claim_bytes, use_bytes=None):
        """Unless told otherwise, an engine uses its claim and a context, give or take."""
        world, holder = self.world, self.world.spawn(name)
        lease_id, gpus = f"{name}-{next(self._ids)}", tuple(card.gpu.uuid for card in cards)
        request = Request(name, gpus, holder=holder.id, config_key=name)
        yield from self.daemon.create(lease_id, request, Want(bytes=claim_bytes))
        assert (yield from self.daemon.answer(lease_id)).state is State.STARTING
        worker = world.spawn("worker", holder)
        nccl_bytes = 700 * MIB if len(cards) > 1 else 0
        use_bytes = use_bytes or claim_bytes + nccl_bytes + world.size(0, 900 * MIB)
        for part in (0.02, 0.3, 0.5, 0.6, 0.5, 0.98, 1):
            yield world.random.uniform(0.5, 1.5)
            for card in cards:
                world.hold(worker, card, int(use_bytes * part))
        cache_bytes = int(claim_bytes * world.random.uniform(0.39, 0.4))
        yield from self.daemon.ready(lease_id, kv_cache_bytes=cache_bytes)
        return lease_id, holder, worker

    def stop(self, lease_id, holder, worker):
        self.world.kill(worker, self.world.random.choice([0, 1, 4]))
        yield self.world.random.uniform(0, 3)
        if self.world.chance(0.5):
            yield from self.daemon.release(lease_id, freed=True)
        self.world.kill(holder)

    def serve(self, seconds, use_bytes=None):
        """Five engines start at once and nearly fill the cards. Now and then one is restarted."""
        world, (first, second) = self.world, self.cards
        places = {"a": [first], "b": [first], "c": [second], "d": [second], "both": self.cards}
        running = {}

        def launch(name):
            running[name] = yield from self.start(name, places[name], 25 * GIB, use_bytes)

        for name in places:
            world.start(launch(name))
        while world.now < seconds:
            yield world.random.uniform(40, 120)
            name = world.random.choice(list(places))
            match world.random.choice(["restart", "restart", "stop", "grow", "upgrade"]):
                case "restart" | "stop" as what:
                    yield from self.stop(*running[name])
                    yield 60 if what == "stop" else 0
                    yield from launch(name)
                case "grow":
                    worker, card = running[name][2], places[name][0]
                    world.hold(worker, card, card.held[worker] + world.size(0, 40 * MIB))
                case "upgrade":
                    self.daemon.kill()
                    yield 3
                    self.daemon.start()
        self.daemon.kill()


@pytest.mark.parametrize("kind", [Kind.PLAIN, Kind.UNSIZED, Kind.NO_LIST])
def test_an_hour_of_healthy_serving_opens_no_finding(kind, tmp_path):
    node = Node(kind, tmp_path / "ledger.db")
    node.world.finish(node.serve(3600))
    assert node.turns > 20
    assert node.changes == []


def test_the_same_engines_open_findings_if_they_outgrow_their_claims(tmp_path):
    node = Node(store_path=tmp_path / "ledger.db")
    node.world.finish(node.serve(30, use_bytes=26 * GIB + 100 * MIB))
    assert {finding.code.value for finding, _ in node.changes} == {"over_claim"}


def hover(code, period_seconds):
    """The openings (True) and clearings of a finding whose threshold is crossed 20 times."""
    node = Node()
    world, card = node.world, node.cards[0]

    def play():
        use_bytes = (10 if code == "claim_squeezed" else 20) * GIB
        _, holder, worker = yield from node.start("engine", [card], 20 * GIB, use_bytes)
        outsider = world.spawn("outsider")
        mover, threshold_bytes, safe_bytes = {
            "over_claim": (worker, 21 * GIB, 20 * GIB),
            "unleased_use": (outsider, GIB, 0),
            "low_headroom": (outsider, 60 * GIB - 512 * MIB, 0),
            "claim_squeezed": (outsider, 60 * GIB + 64 * MIB, 0),
            "orphaned_memory": (worker, 64 * MIB, 0),
        }[code]
        if code == "orphaned_memory":
            world.kill(holder)
        world.hold(mover, card, threshold_bytes + 20 * MIB)
        yield 20
        for side in (-1, 1) * 10:
            world.hold(mover, card, threshold_bytes + side * 20 * MIB)
            yield period_seconds / 2
        world.hold(mover, card, safe_bytes)
        yield 40

    world.finish(play())
    return [opened for finding, opened in node.changes if finding.code.value == code]


HOVERING = ["over_claim", "unleased_use", "low_headroom", "claim_squeezed", "orphaned_memory"]


@pytest.mark.parametrize("period_seconds", [2, 80])
@pytest.mark.parametrize("code", HOVERING)
def test_memory_that_hovers_at_a_threshold_opens_one_finding(code, period_seconds):
    assert hover(code, period_seconds) == [True, False]


@pytest.mark.parametrize("code", HOVERING)
def test_delays_alone_would_let_a_slow_hover_flap(monkeypatch, code):
    monkeypatch.setattr(Board, "easing_bytes", lambda *_, **__: 0)
    assert hover(code, 80).count(True) == 11
