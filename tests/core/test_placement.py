"""Priorities, and leases that leave the choice of GPUs to the daemon."""

from dataclasses import replace

import pytest

from gpuledger.api.codes import PlacementPolicy
from gpuledger.core import scheduler
from gpuledger.core.effects import Rejected
from gpuledger.units import GIB
from tests.core.rig import Rig, states


def test_a_higher_priority_goes_first_and_the_others_are_told_why():
    rig = Rig()
    first = rig.ask("first", 1)
    low, high = rig.ask("low", 1), rig.ask("high", 1, priority=5)
    assert "behind high, which is next on GPU 0 by its priority of 5" in low.reason.sentence
    rig.ready(first)
    assert states(low, high) == "queued starting"


@pytest.mark.parametrize(("priority", "state"), [(1, "refused"), (0, "starting")])
def test_a_waiter_holds_the_room_against_lower_priorities_only(priority, state):
    rig = Rig()
    rig.running("chat", 20, used=20)
    big = rig.ask("big", 20, priority=priority, wait=5)
    small = rig.ask("small", 4)
    assert states(small) == state
    if priority:
        assert "big has a higher priority" in small.reason.sentence
        assert sum(t["bytes"] for t in small.answer.refusal["tenants"]) == 32 * GIB
        patient = rig.ask("patient", 4, wait=60)
        rig.wait(5.1)
        assert states(big, patient) == "refused starting"


def test_a_sleep_goes_ahead_of_a_higher_priority_that_waits_for_its_room():
    rig = Rig()
    chat, worker = rig.running("chat", 20, used=20)
    big = rig.ask("big", 20, priority=1, wait=60)
    rig.again(chat)
    rig.hold(worker, 1)
    rig.ready(chat, claim_bytes=GIB)
    assert states(big) == "starting"


@pytest.mark.parametrize(
    ("placement", "gpu"), [(PlacementPolicy.SPREAD, "2"), (PlacementPolicy.PACK, "1")]
)
def test_spread_takes_most_room_and_pack_the_tightest_fit(placement, gpu):
    rig = Rig(gpus=3)
    rig.running("a", 28, used=1)
    rig.running("b", 20, used=1, gpus="1")
    lease = rig.ask("auto", 8, "012", gpu_count=1, placement=placement)
    assert (states(lease), lease.claim.by_gpu) == ("starting", {gpu: 8 * GIB})
    assert [uuid for uuid, card in rig.ledger.cards.items() if lease.id in card.leases] == [gpu]


def test_a_waiter_takes_whichever_gpu_is_free_first():
    rig = Rig(gpus=2)
    a, b, c = (rig.ask(name, 8, "01", gpu_count=1) for name in "abc")
    assert (states(a, b, c), a.gpus, b.gpus) == ("starting starting queued", ("0",), ("1",))
    rig.ready(b)
    rig.wait()
    assert (states(c), c.gpus) == ("starting", ("1",))


def test_several_gpus_are_all_of_one_model():
    rig = Rig(gpus=4)
    rig.gpus[1] = replace(rig.gpus[1], name="large", capacity_bytes=80 * GIB)
    rig.running("a", 20, used=1)
    assert rig.ask("pair", 20, "0123", gpu_count=2).gpus == ("2", "3")
    assert rig.ask("large", 40, "0123", gpu_count=1).gpus == ("1",)
    with pytest.raises(Rejected, match="4 GPUs of one model"):
        rig.ask("four", 1, "0123", gpu_count=4)


def test_a_restart_returns_to_the_gpu_where_its_room_is_kept():
    rig = Rig(gpus=2)
    rig.running("other", 10, used=1)
    lease, worker = rig.running("chat", 8, used=8, keep_room_seconds=60)
    rig.kill(worker)
    rig.die(lease)
    assert rig.ask("chat", 8, "01", gpu_count=1).gpus == ("0",)


def test_an_unreadable_gpu_is_passed_over_and_a_refusal_is_for_the_roomiest():
    rig = Rig(gpus=3)
    rig.running("a", 28, used=1)
    rig.running("b", 20, used=1, gpus="1")
    rig.broken.add("2")
    lease = rig.ask("auto", 16, "012", gpu_count=1)
    assert (lease.reason.code, lease.gpus) == ("no_room", ("1",))


def test_a_refusal_says_when_another_gpu_has_room():
    rig = Rig(gpus=3)
    rig.running("a", 20, used=1)
    rig.running("b", 20, used=1, gpus="1")
    assert rig.ask("c", 20).reason.sentence.endswith("; there is room on GPU 2")
    assert "there is room" not in rig.ask("d", 40).reason.sentence


def test_a_waiter_holds_no_room_on_gpus_that_it_could_never_take():
    rig = Rig(gpus=2)
    rig.gpus[1] = replace(rig.gpus[1], name="large", capacity_bytes=80 * GIB)
    rig.wait()
    rig.running("a", 60, used=1, gpus="1")
    big = rig.ask("big", 40, "01", gpu_count=1, priority=1, wait=60)
    assert states(big, rig.ask("small", 4)) == "queued starting"


def test_a_request_with_no_room_is_refused_though_its_gpus_are_never_all_idle():
    rig = Rig(gpus=2)
    for gpu in "01":
        rig.running("resident", 20, used=1, gpus=gpu)
    first = rig.ask("first", 1)
    auto = rig.ask("auto", 20, "01", gpu_count=1)
    later = rig.ask("later", 1, "1")
    assert states(first, auto, later) == "starting queued starting"
    rig.ready(first)
    rig.wait()
    assert states(auto, later) == "refused starting"


def test_a_waiter_behind_a_higher_priority_gives_up_its_place_on_an_idle_gpu():
    rig = Rig(gpus=2, place_seconds=1)
    rig.ask("slow", 1, "1")
    rig.ask("high", 1, "1", priority=1)
    pair, single = rig.ask("pair", 1, "01"), rig.ask("single", 1)
    assert states(pair, single) == "queued queued"
    rig.wait(1)
    assert states(pair, single) == "queued starting"


def test_a_waiter_gives_up_its_place_though_it_has_not_chosen_the_gpu_with_the_slow_turn():
    rig = Rig(gpus=3, place_seconds=1)
    rig.ask("slow", 1, "1")
    rig.ask("high", 1, "01", priority=1)
    pair, single = rig.ask("pair", 1, "012", gpu_count=2), rig.ask("single", 1, "2")
    assert states(pair, single) == "queued queued"
    rig.wait(1.1)
    assert states(pair, single) == "queued starting"


def test_pack_does_not_wait_for_ever_for_an_idle_gpu_that_another_waiter_holds():
    rig = Rig(gpus=3, place_seconds=1)
    rig.running("a", 20, used=1)
    rig.ask("slow", 1, "1")
    rig.ask("high", 1, "01", priority=1)
    lease = rig.ask("auto", 8, "02", gpu_count=1, placement=PlacementPolicy.PACK)
    assert states(lease) == "queued"
    rig.wait(1.1)
    assert (states(lease), lease.gpus) == ("starting", ("2",))


@pytest.mark.parametrize("gpus", ["0", "01"])
def test_a_long_queue_behind_a_higher_priority_is_not_decided_again_at_each_step(monkeypatch, gpus):
    rig, decided, decide = Rig(gpus=2), [], scheduler.decide
    rig.ask("slow", 1, gpus[-1])
    rig.ask("high", 1, gpus, priority=1)
    waiters = [rig.ask("low", 1) for _ in range(5)]
    monkeypatch.setattr(scheduler, "decide", lambda x, *rest: decided.append(x) or decide(x, *rest))
    rig.wait()
    assert {lease.name for lease in decided} <= {"high"}
    assert "behind high" in waiters[-1].reason.sentence


def test_a_refusal_waits_for_a_drain_even_on_a_gpu_that_a_later_request_has():
    rig = Rig(gpus=2)
    rig.running("resident", 20, used=1)
    leaving, _ = rig.running("leaving", 20, used=20, gpus="1")
    first = rig.ask("first", 1)
    auto, later = rig.ask("auto", 20, "01", gpu_count=1), rig.ask("later", 1, "1")
    rig.die(leaving)
    rig.ready(first)
    rig.wait()
    assert states(leaving, later, auto) == "draining starting queued"
