from dataclasses import replace

import pytest

from gpuledger.api.selectors import parse_selector
from gpuledger.core import reserving
from gpuledger.core.effects import Rejected
from gpuledger.core.lease import Want
from gpuledger.core.memory import tenants
from gpuledger.core.reservation import ReservationEntry
from gpuledger.units import GIB
from tests.core.rig import Rig, states


def reserve(rig, name, gib, *selectors, **fields):
    selectors = tuple(map(parse_selector, selectors))
    entry = ReservationEntry(f"{name}{gib}", name, {"0": gib * GIB}, selectors=selectors, **fields)
    rig.ledger.reserve(entry, rig.now)
    rig.wait()


def rows(rig):
    return {t.name: t.used_bytes / GIB for t in tenants.of_gpu(rig.ledger.cards["0"])}


def crash(rig, lease, worker):
    rig.kill(worker)
    rig.die(lease)
    rig.wait(2)


@pytest.mark.parametrize(("selector", "available"), [("process:bursty", 22), ("process:x", 13)])
def test_what_a_reservation_is_for_counts_inside_it(selector, available):
    rig = Rig()
    rig.running("chat", 0.001, used=0)
    tenant = rig.outsider(1, name="bursty")
    reserve(rig, "room", 10, selector)
    rig.hold(tenant, 9)
    rig.wait(6)
    assert rig.available() == pytest.approx(available, abs=0.01)
    assert list(rig.findings()) == ([] if available == 22 else ["unleased_use"])


def test_a_tenant_that_outgrows_its_reservation_is_counted_whole_and_found():
    rig = Rig()
    reserve(rig, "room", 10, "process:bursty")
    rig.outsider(12, name="bursty")
    rig.wait(6)
    assert (rig.available(), rig.findings()["over_reservation"].bytes) == (20, 2 * GIB)


def test_the_most_specific_selector_wins_and_a_leases_members_stay_its_own():
    rig = Rig()
    parent = rig.process()
    reserve(rig, "by-user", 1, "user:7")
    reserve(rig, "by-name", 1, "process:python")
    reserve(rig, "by-unit", 1, "unit:web")
    reserve(rig, "by-pid", 1, f"pid:{parent.id.pid}", root=parent.id)
    in_unit = {"container": "unit web.service", "uid": 7}
    rig.hold(replace(rig.process(parent.id), **in_unit), 1)
    rig.hold(replace(rig.process(), **in_unit), 2)
    rig.hold(replace(rig.process(), uid=7), 3)
    rig.hold(replace(rig.process(name="x"), uid=7), 4)
    rig.wait(2)
    rig.running("chat", 5, used=5)
    assert rows(rig) == {"by-pid": 1, "by-unit": 2, "by-name": 3, "by-user": 4, "chat": 5}
    rig.ledger.holder_gone(parent.id, rig.now)
    assert rows(rig)["by-unit"] == 3


def test_a_reservation_is_admitted_counting_what_its_processes_hold_and_a_failure_keeps_the_old():
    rig = Rig()
    rig.running("chat", 20, used=1)
    rig.outsider(8, name="bursty")
    reserve(rig, "room", 12, "process:bursty")
    with pytest.raises(Rejected, match=r"at most 12\.0 GiB fits, beside chat 20\.0 GiB"):
        reserve(rig, "room", 13, "process:bursty")
    assert rig.available() == 0
    reserve(rig, "room", 9, "process:bursty", expires_at=rig.now + 5)
    assert rig.available() == 3
    rig.wait(5)
    assert rig.available() == 4


def test_a_refusals_sum_names_the_reservations_and_adds_up():
    rig = Rig()
    reserve(rig, "room", 10, "process:bursty")
    rig.outsider(4, name="bursty")
    rig.outsider(2)
    refusal = rig.ask("big", 25).answer.refusal
    parts = [(t["kind"], t["bytes"] / GIB) for t in refusal["tenants"]]
    assert (parts, rig.available()) == ([("reservation", 10), ("unleased", 2)], 20)


@pytest.mark.parametrize(("uid", "state"), [(0, "starting"), (7, "starting"), (8, "refused")])
def test_a_lease_takes_a_reservation_only_as_a_user_that_it_is_for(uid, state):
    rig = Rig()
    reserve(rig, "room", 30, "lease:chat", "user:7")
    assert states(rig.ask("chat", 20, uid=uid)) == state
    assert rig.available() == 2


@pytest.mark.parametrize(("seconds", "expected"), [(60, "queued starting"), (0, "starting queued")])
def test_a_crashed_engine_restarts_into_kept_room_past_a_waiting_job(seconds, expected):
    rig = Rig()
    engine = rig.running("chat", 20, used=20, keep_room_seconds=seconds)
    batch = rig.ask("batch", 20, wait=600)
    crash(rig, *engine)
    assert states(batch, rig.ask("chat", 20)) == expected
    assert (rig.available(), rig.ledger.reservations) == (12, {})


def test_kept_room_is_not_another_users_and_is_freed_on_time():
    rig = Rig()
    crash(rig, *rig.running("chat", 20, used=20, keep_room_seconds=10, uid=7))
    stranger = rig.ask("chat", 20, uid=8, wait=600)
    rig.wait(7)
    assert states(stranger) == "queued"
    rig.wait(1.5)
    assert states(stranger) == "starting"


def test_kept_room_outlasts_a_restart_for_a_successor_that_was_already_waiting():
    rig = Rig()
    lease, worker = rig.running("chat", 20, used=20, keep_room_seconds=10)
    batch, successor = (rig.ask(name, 20, wait=600) for name in ("batch", "chat"))
    stored_reason = successor.reason  # a waiter's reason is stored only when its row is
    other = rig.ask("other", 2)
    crash(rig, lease, worker)
    rig.wait(15)
    successor.reason = stored_reason
    rig.restart()
    rig.ready(other)
    rig.wait(3)
    assert states(batch, successor) == "queued starting"


def test_each_replica_gets_one_kept_room_and_a_running_one_gets_none():
    rig = Rig()
    replicas = [rig.running("chat", 10, used=10, keep_room_seconds=60) for _ in range(3)]
    for replica in replicas[:2]:
        crash(rig, *replica)
    assert (rig.available(), states(rig.ask("chat", 15))) == (2, "refused")
    rig.again(replicas[2][0], 15)
    assert replicas[2][0].reason.code == "no_room"
    assert (states(rig.ask("chat", 10)), rig.available()) == ("starting", 2)


def test_a_claim_on_the_rest_that_never_settled_keeps_only_its_peak():
    rig = Rig()
    lease = rig.ask("chat", keep_room_seconds=60)
    crash(rig, lease, rig.worker(lease, 4))
    assert rig.available() == 28


@pytest.mark.parametrize(
    ("hand_to", "expected"), [("b", "queued starting"), (None, "starting queued")]
)
def test_room_that_a_sleep_frees_goes_to_the_named_wake_which_needs_no_size(hand_to, expected):
    rig = Rig()

    def sleep(lease, worker, **fields):
        rig.again(lease)
        rig.hold(worker, 1)
        rig.ready(lease, claim_bytes=GIB, **fields)

    b, worker = rig.running("b", 24, used=24)
    sleep(b, worker)
    a, worker = rig.running("a", 24, used=24)
    assert (a.asleep, b.asleep) == (False, True)
    batch = rig.ask("batch", 20, wait=600)
    sleep(a, worker, hand_to=hand_to)
    rig.ledger.ask_turn(b, Want(wake=True), None, rig.now)
    rig.wait()
    assert states(batch, b) == expected
    assert (b.claim.by_gpu["0"], b.asleep) == ((24 * GIB, False) if hand_to else (GIB, True))


def test_room_kept_for_a_lease_inside_a_reservation_counts_inside_it_too():
    rig = Rig()
    reserve(rig, "room", 20, "lease:chat")
    crash(rig, *rig.running("chat", 20, used=20, keep_room_seconds=60))
    assert (len(rig.ledger.reservations), rig.available()) == (2, 12)
    assert (states(rig.ask("chat", 33)), states(rig.ask("chat", 32))) == ("refused", "starting")


@pytest.mark.parametrize(("selectors", "handed"), [(["lease:a"], 4), (["lease:a", "lease:b"], 23)])
def test_a_sleep_hands_reserved_room_only_to_a_lease_that_it_is_reserved_for(selectors, handed):
    rig = Rig()
    reserve(rig, "room", 20, *selectors)
    lease, worker = rig.running("a", 24, used=24)
    rig.again(lease)
    rig.hold(worker, 1)
    rig.ready(lease, claim_bytes=GIB, hand_to="b")
    sizes = [entry.by_gpu["0"] / GIB for entry in rig.ledger.reservations.values()]
    assert (sizes, rig.available()) == ([20, handed], 8)


def test_what_outlives_a_lease_counts_inside_its_kept_room():
    rig = Rig(drain_grace_seconds=1)
    lease, orphan = rig.running("chat", 20, used=20, keep_room_seconds=60)
    rig.die(lease)
    rig.wait(2)
    assert (states(lease), rig.available()) == ("ended", 12)
    assert sum(t["bytes"] for t in rig.ask("big", 13).answer.refusal["tenants"]) == 20 * GIB
    rig.kill(orphan)
    assert rig.available() == 12


@pytest.mark.parametrize(("gib", "expected"), [(20, "queued starting"), (32, "starting queued")])
def test_kept_room_outlasts_its_time_while_its_successor_waits_only_for_a_turn(gib, expected):
    rig = Rig()
    engine = rig.running("chat", 20, used=20, keep_room_seconds=5)
    batch = rig.ask("batch", 20, wait=600)
    crash(rig, *engine)
    slow, successor = rig.ask("slow", 1), rig.ask("chat", gib, wait=600)
    rig.wait(6)
    rig.ready(slow)
    rig.wait(0.2)
    assert (states(batch, successor), rig.ledger.reservations) == (expected, {})


def test_a_successor_takes_kept_room_only_on_its_own_gpus():
    rig = Rig(gpus=4)
    for gpus in ("01", "23"):
        lease = rig.ask("chat", 20, gpus, keep_room_seconds=60)
        rig.ready(lease)
        rig.die(lease)
    batch = rig.ask("batch", 20, "1", wait=600)
    assert states(rig.ask("chat", 20, "02"), rig.ask("chat", 20, "13")) == "starting starting"
    assert (states(batch), rig.ledger.reservations) == ("queued", {})


def test_a_grant_into_kept_room_does_not_hide_room_that_came_free_on_another_gpu():
    rig = Rig(gpus=2)
    crash(rig, *rig.running("chat", 20, used=20, keep_room_seconds=60))
    outsider = rig.outsider(20, "1")
    slow, successor = rig.ask("slow", 1), rig.ask("chat", 20)
    waiter = rig.ask("waiter", 20, "1", wait=600)
    rig.wait(2)
    rig.ledger.ready(slow, rig.now)
    rig.kill(outsider, "1")
    assert (states(successor), waiter.reason.code) == ("starting", "waiting_for_quiet")


def test_one_users_kept_rooms_do_not_use_up_anothers(monkeypatch):
    monkeypatch.setattr(reserving, "MAX_RESERVATIONS", 1)
    rig = Rig()
    for name, uid in ("a", 7), ("b", 7), ("chat", 8):
        crash(rig, *rig.running(name, 1, used=1, keep_room_seconds=60, uid=uid))
    assert [entry.name for entry in rig.ledger.reservations.values()] == ["a", "chat"]
