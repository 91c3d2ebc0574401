import pytest

from gpuledger.core.readings import Process
from gpuledger.units import GIB
from tests.core.rig import Rig, states


def test_a_dead_waiter_leaves_the_queue():
    rig = Rig()
    first, dead, next_up = rig.ask("first", 4), rig.ask("dead", 4), rig.ask("next", 4)
    rig.die(dead)
    rig.ready(first)
    assert states(dead, next_up) == "ended starting"


@pytest.mark.parametrize("lists", [True, False])
def test_a_dead_starter_passes_the_turn_on_when_its_memory_goes_and_not_before(lists):
    rig = Rig(lists=lists)
    dead, waiter = rig.ask("dead", 10), rig.ask("waiter", 10)
    rig.kill(rig.worker(dead, 8), lag=True)
    rig.die(dead)
    rig.wait(5)
    assert states(dead, waiter) == "draining queued"
    assert rig.available() == 22
    rig.hidden["0"] = 0
    rig.wait()
    assert states(dead, waiter) == "ended starting"


def test_an_orphan_is_given_ten_seconds_and_then_reported():
    rig = Rig()
    lease, worker = rig.running("a", 10, used=8)
    rig.die(lease)
    rig.wait(9.5)
    assert states(lease) == "draining"
    rig.wait(1)
    assert (states(lease), rig.available()) == ("ended", 24)
    finding = rig.findings()["orphaned_memory"]
    assert (finding.pid, finding.bytes, finding.lease) == (worker.id.pid, 8 * GIB, "a")
    rig.kill(worker)
    assert not rig.findings()


def test_falling_memory_extends_a_drain_up_to_two_minutes():
    rig = Rig()
    lease, worker = rig.running("a", 20, used=20)
    rig.die(lease)
    began = rig.now
    while states(lease) == "draining":
        rig.hold(worker, 20 - (rig.now - began) / 10)
    assert rig.now - began == pytest.approx(120, abs=0.2)


def test_a_living_holder_that_lets_go_has_two_minutes_to_free_its_memory():
    rig = Rig()
    lease, _ = rig.running("a", 10, used=8)
    rig.ledger.release(lease, "its holder", rig.now)
    rig.wait(119)
    assert states(lease) == "draining"
    rig.wait(2)
    assert states(lease) == "ended"


def test_an_expired_lease_frees_its_claim_and_never_its_memory():
    rig = Rig(lists=False)
    lease, _ = rig.running("a", 10, used=8, holder=None)
    rig.wait(50)
    rig.ledger.renew(lease, rig.now)
    rig.wait(50)
    assert states(lease) == "running"
    rig.wait(21)
    assert (states(lease), lease.reason.code, rig.available()) == ("ended", "ttl_expired", 24)
    assert "estimated 8.0 GiB" in rig.findings()["orphaned_memory"].message


def test_with_estimates_the_lease_that_drains_is_the_one_whose_memory_went():
    rig = Rig(lists=False)
    (a, worker), (b, _) = rig.running("a", 8, used=8), rig.running("b", 6, used=6)
    rig.outsider(10)
    assert rig.available() == 8
    rig.kill(worker)
    rig.wait(1)
    rig.die(a)
    assert (states(a), rig.used(b), rig.available()) == ("ended", 6, 16)


@pytest.mark.parametrize(("loaded", "taken_meanwhile"), [(14, 0), (3, 0), (9, 2)])
def test_with_estimates_a_crash_in_a_neighbours_turn_leaves_no_orphan(loaded, taken_meanwhile):
    rig = Rig(lists=False)
    a, crashing = rig.running("a", 14.4, used=14)
    b = rig.ask("b", 14.4)
    worker = rig.worker(b, loaded)
    del rig.listed["0"][crashing]
    rig.hold(worker, loaded + taken_meanwhile)
    rig.die(a)
    rig.hold(worker, 14)
    restart = rig.ask("a", 14.4)
    rig.ready(b)
    rig.wait(11)
    assert (states(restart), rig.used(b), rig.findings()) == ("starting", 14, {})


def test_with_estimates_a_starters_own_small_fall_hides_no_orphan():
    rig = Rig(lists=False)
    a, _ = rig.running("a", 14, used=14)
    b = rig.ask("b", 14)
    rig.hold(rig.worker(b, 9), 7)
    rig.die(a)
    rig.wait(11)
    assert (rig.used(b), rig.findings()["orphaned_memory"].bytes) == (7, 14 * GIB)


def test_with_estimates_a_sleep_hides_no_orphan():
    rig = Rig(lists=False)
    (a, _), (b, worker) = rig.running("a", 14, used=14), rig.running("b", 14, used=14)
    rig.again(b)
    rig.hold(worker, 1)
    rig.ready(b)
    rig.die(a)
    rig.wait(11)
    assert (rig.used(b), rig.findings()["orphaned_memory"].bytes) == (1, 14 * GIB)


def test_with_estimates_a_starters_own_peak_is_not_booked_to_a_stranger():
    rig = Rig(lists=False)
    rig.outsider(10)
    rig.wait(4)
    b = rig.ask("b", 14)
    rig.hold(rig.worker(b, 12), 8)
    rig.ready(b)
    assert (rig.used(b), rig.available()) == (8, 8)


def test_with_estimates_a_crash_during_a_wake_leaves_no_false_orphan():
    rig = Rig(lists=False)
    (a, crasher), (b, worker) = rig.running("a", 14, used=14), rig.running("b", 14, used=14)
    rig.again(b)
    rig.hold(worker, 1)
    rig.ready(b)
    rig.wait(40)
    rig.again(b)
    rig.hold(worker, 9)
    rig.kill(crasher)
    rig.die(a)
    rig.hold(worker, 14)
    rig.ready(b)
    rig.wait(12)
    assert (rig.used(b), rig.available(), rig.findings()) == (14, 18, {})


def test_a_member_stays_one_after_it_is_re_parented_and_so_do_its_later_children():
    rig = Rig()
    lease, worker = rig.running("a", 10, used=3)
    init = rig.process().id
    del rig.listed["0"][worker]
    rig.hold(Process(worker.id, None, worker.name, (init,)), 3)
    rig.hold(rig.process(worker.id, init), 2)
    assert rig.used(lease) == 5


def test_a_process_belongs_to_the_nearest_holder():
    rig = Rig()
    outer, _ = rig.running("outer", 10, used=1)
    inner = rig.ask("inner", 10, holder=rig.process(outer.request.holder).id)
    rig.hold(rig.process(inner.request.holder, outer.request.holder), 4)
    assert (rig.used(outer), rig.used(inner)) == (1, 4)


def test_among_one_holders_leases_a_process_belongs_to_the_newest_granted_before_it():
    rig = Rig()
    old, worker = rig.running("old", 10, used=1)
    new, _ = rig.running("new", 10, used=4, holder=old.request.holder)
    rig.hold(worker, 2)
    assert (rig.used(old), rig.used(new)) == (2, 4)


def test_hidden_memory_that_comes_back_as_a_worker_exits_is_not_that_workers():
    rig = Rig()
    rig.hidden["0"] = 3 * GIB
    rig.wait(5)
    lease, worker = rig.running("a", 10, used=1)
    rig.hidden["0"] = GIB
    rig.wait()
    rig.hidden["0"] = 3 * GIB
    rig.kill(worker)
    assert rig.used(lease) == 0
