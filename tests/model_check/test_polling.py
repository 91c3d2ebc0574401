"""The time that the poller spends in process lists, in simulated time."""

from dataclasses import replace
from itertools import count, pairwise

import pytest

from gpuledger.api.codes import State
from gpuledger.core import polling
from gpuledger.core.lease import Request, Want
from gpuledger.core.rules import Rules
from gpuledger.units import GIB, MIB
from tests.fake_nvml.profiles import PROFILES
from tests.model_check.daemon import Daemon
from tests.model_check.world import Kind, World


class Node:
    """Eight cards. A job on each of the churning ones moves memory every 20 ms."""

    def __init__(self, churning=7, list_seconds=0.005, profile="default", seed=0):
        self.world = world = World(seed)
        profile = replace(PROFILES[profile], list_seconds=list_seconds)
        self.cards = [world.add_card(Kind.PLAIN, 80 * GIB, profile=profile) for _ in range(8)]
        self.daemon = Daemon(
            world, Rules(quiet_limit_seconds=1, adoption_seconds=0), lambda effects: None
        )
        self.jobs = [world.spawn("job") for _ in range(churning)]
        for job, card in zip(self.jobs, self.cards, strict=False):
            world.start(self.churn(job, card))
        self.daemon.start()
        self.wait(1)

    def churn(self, proc, card):
        yield self.world.random.uniform(0, 0.02)
        for _ in count():
            self.world.hold(proc, card, self.world.size(GIB, 3 * GIB))
            yield 0.02

    def wait(self, seconds):
        self.world.finish(iter([seconds]))

    def ask(self, name, gpus, *, granted=True):
        holder = self.world.spawn(name)
        request = Request(name, tuple(self.cards[n].gpu.uuid for n in gpus), holder=holder.id)
        self.world.finish(self.daemon.create(name, request, Want(bytes=20 * GIB)))
        if granted:
            self.world.finish(self.daemon.answer(name))
        return self.daemon.ledger.find(name), holder

    def milliseconds_a_second(self, seconds=10):
        """The time in lists in each of the next seconds."""
        spent = [self.world.list_seconds]
        for _ in range(seconds):
            self.wait(1)
            spent.append(self.world.list_seconds)
        return [round(1000 * (after - before)) for before, after in pairwise(spent)]


def test_with_no_turn_lists_take_at_most_25_ms_of_each_second():
    node = Node()
    assert max(node.milliseconds_a_second()) <= 25
    now = node.daemon.now()
    assert all(now - card.freshness.current_at < 3 for card in node.daemon.ledger.cards.values())


def test_without_its_budget_the_same_node_would_spend_far_more(monkeypatch):
    monkeypatch.setattr(polling.Poller, "_pay", lambda *_: None)
    assert min(Node().milliseconds_a_second(3)) > 25


def test_a_turn_on_a_churning_card_with_a_request_for_all_queued_takes_at_most_120_ms():
    node = Node()
    starter, _ = node.ask("starter", [0])
    waiter, _ = node.ask("waiter", range(8), granted=False)
    assert max(node.milliseconds_a_second()) <= 120
    assert (starter.state, waiter.state, starter.turn.gap) == (State.STARTING, State.QUEUED, None)


@pytest.mark.parametrize("list_seconds", [0.005, 0.02, 0.1])
def test_however_slow_the_lists_a_disturbed_turn_on_every_card_takes_a_tenth_of_the_time(
    list_seconds,
):
    node = Node(churning=8, list_seconds=list_seconds)
    starter, _ = node.ask("starter", range(8))
    node.wait(3)
    spent = node.milliseconds_a_second(20)
    assert sum(spent) / len(spent) <= 110
    assert starter.turn.spoiled


def load(world, worker, card, pause_seconds):
    while True:
        world.hold(worker, card, world.size(GIB, GIB + 200 * MIB))
        yield pause_seconds


@pytest.mark.parametrize(
    ("profile", "gpus", "pause_seconds", "list_seconds", "verdict"),
    [
        ("nvswitch", 8, 5, 0.005, "clean"),  # every context at the same moment
        ("nvswitch", 8, 0.1, 0.005, "clean"),
        ("mig", 1, 0.02, 0.005, "clean"),
        ("desktop", 1, 0.02, 0.02, "clean"),
        ("nvswitch", 8, 0.1, 0.02, "unknown"),
    ],
)
def test_a_long_busy_start_is_watched_if_half_of_the_time_is_enough(
    profile, gpus, pause_seconds, list_seconds, verdict
):
    node = Node(churning=0, list_seconds=list_seconds, profile=profile)
    node.wait(polling.IDLE.refresh_seconds - 10)  # so that idle cards are listed during the turn
    lease, holder = node.ask("starter", range(gpus))
    world, cards = node.world, node.cards[:gpus]
    loads = [world.start(load(world, world.spawn("w", holder), c, pause_seconds)) for c in cards]
    spent = node.milliseconds_a_second(12)
    for task in loads:
        task.cancel()
    world.finish(node.daemon.ready("starter"))
    assert lease.turn.audit.verdict == verdict, lease.turn.audit.sentence
    assert sum(spent[4:]) / 8 <= 520


def test_a_card_that_is_lost_in_a_turn_costs_no_other_card_its_lists():
    node = Node(churning=0)
    node.ask("blind", [0])
    lease, holder = node.ask("starter", [1])
    node.cards[0].fault = "it has fallen off the bus"
    node.wait(0.1)
    node.world.hold(holder, node.cards[1], GIB)
    node.wait(0.5)
    node.world.finish(node.daemon.ready("starter"))
    assert lease.turn.audit.verdict == "clean"


def test_a_still_node_is_hardly_listed():
    node = Node(churning=0)
    node.ask("starter", [0])
    before = node.world.list_calls
    node.wait(20)
    assert node.world.list_calls - before <= 20 + 7 * 2


@pytest.mark.parametrize(
    ("profile", "end", "lists"),
    [
        ("default", "ready", 1),
        ("default", "death", 1),
        ("nvswitch", "ready", 1),
        ("nvswitch", "death", 1),
        ("desktop", "ready", 1),
        ("desktop", "death", 2),  # its context's unlisted memory might have been the desktop's
    ],
)
def test_a_hand_over_reads_only_the_lists_that_can_have_changed(profile, end, lists):
    node = Node(churning=0, profile=profile)
    _, holder = node.ask("first", [0])
    node.world.hold(holder, node.cards[0], 10 * GIB)
    second, _ = node.ask("second", [0], granted=False)
    node.wait(0.5)
    before = node.world.list_calls
    if end == "ready":
        node.world.finish(node.daemon.ready("first"))
    else:
        node.world.kill(holder)
    node.world.run_until(lambda: second.state is State.STARTING)
    assert node.world.list_calls - before == lists


def test_one_list_that_stalls_does_not_hold_up_a_drain():
    node = Node(churning=0)
    (lease, holder), card = node.ask("engine", [0]), node.cards[0]
    node.world.hold(holder, card, 10 * GIB)
    node.world.finish(node.daemon.ready("engine"))
    node.world.finish(node.daemon.release("engine"))
    node.wait(0.5)
    usual, card.profile = card.profile, replace(card.profile, list_seconds=0.5)
    node.wait(0.6)
    card.profile = usual
    node.wait(0.5)
    node.world.kill(holder)
    node.wait(0.2)
    assert lease.state is State.ENDED


def test_a_drain_that_begins_during_a_list_gets_the_next_one_at_once():
    node = Node(churning=0)
    leases = []
    for name in "ab":
        leases.append(node.ask(name, [0])[0])
        node.world.finish(node.daemon.ready(name))
    for name in "ab":
        node.world.finish(node.daemon.release(name))
        node.wait(0.002)
    node.wait(0.01)
    assert [lease.state for lease in leases] == [State.ENDED] * 2


@pytest.mark.parametrize("seed", range(4))
def test_a_pulse_on_a_card_in_a_turn_is_seen_while_slow_lists_sweep_the_others(seed):
    node = Node(list_seconds=0.02, seed=seed)
    starter, _ = node.ask("starter", [7])
    node.ask("wide", range(7), granted=False)
    node.wait(node.world.random.uniform(0.8, 1.1))
    neighbour = node.world.spawn("neighbour")
    for size, seconds in (4 * GIB, 0.3), (0, 0.3):
        node.world.hold(neighbour, node.cards[7], size)
        node.wait(seconds)
    node.world.finish(node.daemon.ready("starter"))
    assert (
        starter.turn.audit.sentence
        == f"pid {neighbour.id.pid} neighbour took 4.0 GiB and gave it back"
    )


@pytest.mark.parametrize(("gib", "lag_seconds"), [(19.3, 0), (19.3, 2), (1.5, 2)])
@pytest.mark.parametrize("seed", range(6))
def test_an_engine_beside_a_churning_job_drains_when_its_memory_goes(seed, gib, lag_seconds):
    node = Node(churning=0, list_seconds=0.02, seed=seed)
    world, card = node.world, node.cards[0]
    lease, holder = node.ask("engine", [0])
    world.hold(holder, card, int(gib * GIB))
    world.finish(node.daemon.ready("engine"))
    world.start(node.churn(world.spawn("job"), card))
    node.wait(world.random.uniform(2, 3))
    world.kill(holder, lag_seconds)
    died_at = world.now
    world.run_until(lambda: lease.state is State.ENDED)
    assert lease.reason.sentence.endswith("its memory is free")
    assert lag_seconds <= world.now - died_at < lag_seconds + 3
    assert not [f for f in node.daemon.ledger.findings if f.code == "orphaned_memory"]


def test_a_list_that_failed_is_tried_again_though_the_total_stands_still():
    node = Node(churning=0)
    card, known = node.cards[0], node.daemon.ledger.cards["GPU-0"]
    card.lists_fail = True
    node.world.run_until(lambda: not known.usage.per_process)
    card.lists_fail = False
    node.wait(11)
    assert known.usage.per_process


def test_a_card_whose_list_must_wait_keeps_figures_that_add_up():
    node = Node()
    for _ in range(50):
        node.wait(0.1)
        for card in node.daemon.ledger.cards.values():
            if card.reading.steady:
                assert card.usage.overlap_bytes == 0
                assert card.usage.unattributed_bytes <= 9 * MIB
    assert any(card.freshness.behind for card in node.daemon.ledger.cards.values())
