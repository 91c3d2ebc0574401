import pytest

from gpuledger.core.effects import Rejected
from gpuledger.units import GIB, MIB
from tests.core.rig import Rig, states


def test_turns_on_one_gpu_go_in_arrival_order_and_other_gpus_go_on():
    rig = Rig(gpus=2)
    a, b, c, elsewhere = rig.ask("a", 4), rig.ask("b", 4), rig.ask("c", 4), rig.ask("d", 4, "1")
    assert states(a, b, c, elsewhere) == "starting queued queued starting"
    assert b.reason.sentence == "waiting for a to finish starting"
    rig.worker(a, 4)
    rig.ready(a)
    assert states(a, b, c) == "running starting queued"


def test_a_request_for_two_gpus_gets_both_or_none_and_is_not_starved():
    rig = Rig(gpus=2)
    first, both, late = rig.ask("first", 4), rig.ask("both", 4, "01"), rig.ask("late", 4, "1")
    assert states(both, late) == "queued queued"
    assert both.claim.by_gpu == {"0": 0, "1": 0}
    assert late.reason.blocker_id == first.id
    assert late.reason.sentence == (
        "waiting behind both, which is next on GPU 1 and is waiting for first to finish starting"
    )
    rig.ready(first)
    assert states(both, late) == "starting queued"


def test_a_start_that_hangs_keeps_an_idle_gpu_reserved_for_two_minutes_only():
    rig = Rig(gpus=2)
    hung, both, late = rig.ask("hung", 4), rig.ask("both", 4, "01"), rig.ask("late", 4, "1")
    rig.wait(119)
    assert states(late) == "queued"
    rig.wait(2)
    assert states(hung, both, late) == "starting queued starting"


def test_slow_starts_that_alternate_between_two_gpus_do_not_starve_a_request_for_both():
    rig = Rig(gpus=2, place_seconds=1)
    slow, both = rig.ask("slow", 1), rig.ask("both", 4, "01")
    for gpu in "1010":
        other = rig.ask("slow", 1, gpu)
        rig.wait(4)
        rig.ready(slow)
        if states(other) == "queued":
            break
        slow = other
    assert states(both, other) == "starting queued"


def test_a_waiter_for_room_is_passed_and_keeps_its_place():
    rig = Rig()
    hog, worker = rig.running("hog", 20, used=20)
    big, small, later = rig.ask("big", 16, wait=600), rig.ask("small", 2), rig.ask("later", 2)
    assert states(big, small, later) == "queued starting queued"
    rig.kill(worker)
    rig.die(hog)
    rig.ready(small)
    assert states(big, later) == "starting queued"


def test_a_waiter_is_refused_only_once_its_wait_is_over_and_nothing_is_starting():
    rig = Rig()
    first, second = rig.ask("first", 20), rig.ask("second", 20, wait=2)
    rig.wait(5)
    assert states(second) == "queued"
    rig.ready(first)
    assert second.reason.code == "no_room"
    third = rig.ask("third", 20, wait=2)
    rig.wait(1.5)
    assert third.reason.code == "waiting_for_room"
    rig.wait(1)
    assert third.reason.code == "no_room"


def test_nothing_is_decided_on_a_reading_older_than_the_request():
    rig = Rig()
    lease, _ = rig.running("a", 4, used=4)
    rig.ledger.ask_turn(lease, lease.asked.want, None, rig.now + 0.01)
    rig.ledger.advance(rig.now + 0.01)
    assert lease.reason.code == "waiting_for_reading"
    rig.wait()
    assert states(lease) == "starting"


def test_an_overdue_turn_passes_on_and_a_late_ready_clears_the_finding():
    rig = Rig(turn_seconds=5)
    slow, waiter = rig.ask("slow", 4), rig.ask("waiter", 4)
    rig.wait(5)
    assert states(slow, waiter) == "running starting"
    assert rig.findings()["turn_overdue"].lease == "slow"
    rig.ready(slow)
    assert not rig.findings()
    assert slow.turn.audit.verdict == "unknown"  # the waiter started inside its measurement


def test_a_repeated_ready_does_not_end_a_later_turn():
    rig = Rig()
    lease, _ = rig.running("a", 4, used=4)
    rig.again(lease)
    rig.ready(lease, turn=1, claim_bytes=0)
    assert (states(lease), lease.claim.by_gpu["0"]) == ("starting", 4 * GIB)
    with pytest.raises(Rejected, match="turn 3 has not been granted"):
        rig.ready(lease, turn=3)


@pytest.mark.parametrize(("moved", "state"), [(64 * MIB, "starting"), (65 * MIB, "queued")])
def test_a_grant_waits_for_a_still_second(moved, state):
    rig = Rig()
    rig.outsider(moved / GIB)
    lease = rig.ask("a", 4)
    rig.wait(0.8)
    assert states(lease) == state
    rig.wait(0.3)
    assert states(lease) == "starting"


def test_a_card_that_never_rests_delays_a_grant_by_ten_seconds():
    rig = Rig()
    restless = rig.outsider(1)
    lease, asked_at = rig.ask("a", 4), rig.now
    for step in range(400):
        rig.hold(restless, 2 + step % 2)
    assert lease.changed_at - asked_at == pytest.approx(10, abs=0.2)
    assert states(lease) == "starting"


def test_nothing_is_granted_on_an_unreadable_gpu_and_waiters_are_refused_after_a_minute():
    rig = Rig(gpus=2)
    rig.broken.add("0")
    stuck, both, fine = rig.ask("stuck", 4), rig.ask("both", 4, "01"), rig.ask("fine", 4, "1")
    rig.wait(59)
    assert states(stuck, both, fine) == "queued queued starting"
    assert rig.findings()["gpu_unreadable"].severity == "critical"
    rig.wait(1)
    assert (stuck.reason.code, both.reason.code) == ("gpu_unreadable", "gpu_unreadable")


def test_corrected_leases_share_a_turn_and_cannot_starve_an_ordinary_one():
    rig = Rig()
    a, b = (rig.ask(name, 4, exact=True, overlap=True) for name in "ab")
    plain, late = rig.ask("plain", 4), rig.ask("late", 4, exact=True, overlap=True)
    assert states(a, b, plain, late) == "starting starting queued queued"
    rig.ready(a)
    rig.ready(b)
    assert states(plain, late) == "starting queued"


def test_a_turn_is_shared_only_if_every_starters_context_still_fits():
    rig = Rig()
    leases = [rig.ask(name, 7.75, exact=True, overlap=True) for name in "abcd"]
    assert states(*leases) == "starting starting starting queued"


def test_no_turn_is_shared_where_nothing_can_be_corrected():
    rig = Rig(lists=False)
    a, b = (rig.ask(name, 4, exact=True, overlap=True) for name in "ab")
    assert states(a, b) == "starting queued"


def test_the_same_key_from_the_same_holder_is_the_same_lease():
    rig = Rig()
    lease = rig.ask("a", 4, key="k")
    assert rig.ask("a", 4, key="k", holder=lease.request.holder) is lease
    assert rig.ask("a", 4, key="k") is not lease
    assert rig.ask("a", 4, key="k", holder=lease.request.holder, uid=7) is not lease
