import pytest

from gpuledger.core.effects import Rejected
from gpuledger.core.lease import Request, Want
from gpuledger.core.readings import Reading
from gpuledger.units import GIB
from tests.core.rig import Rig, states


def test_a_lease_counts_as_the_larger_of_its_claim_and_its_use():
    rig = Rig()
    rig.running("under", 10, used=4)
    rig.running("over", 5, used=7)
    assert rig.available() == 32 - 10 - 7


def test_unleased_unattributed_and_the_reserve_each_count_once():
    rig = Rig(reserve_bytes=GIB)
    rig.hidden["0"] = 2 * GIB
    rig.outsider(4)
    assert rig.available() == 32 - 4 - 2 - 1


def test_a_buffer_listed_under_two_processes_counts_once():
    rig = Rig()
    rig.outsider(6)
    rig.hidden["0"] = -4 * GIB
    rig.outsider(4)
    assert rig.available() == 26


def test_a_claim_of_exactly_what_is_available_fits_and_one_byte_more_does_not():
    rig = Rig()
    rig.outsider(20)
    rig.wait(1)
    assert states(rig.ask("over", 12 + 1 / GIB), rig.ask("exact", 12)) == "refused starting"


def test_a_tight_fit_is_admitted_with_a_warning():
    tight, easy = Rig().ask("tight", fraction=0.97), Rig().ask("easy", fraction=0.9)
    assert states(tight, easy) == "starting starting"
    assert "leaves only 983 MiB" in tight.answer.warning
    assert easy.answer.warning is None


def test_a_refusal_adds_up_and_its_suggestion_fits_with_no_warning():
    rig = Rig(reserve_bytes=GIB)
    rig.running("chat", 10, used=9)
    rig.outsider(3)
    biggest = rig.outsider(5, name="train")
    rig.wait(1)
    refused = rig.ask("coder", 20)
    assert refused.reason.sentence == (
        "no room for coder on GPU 0: it needs 20.0 GiB and 13.0 GiB is available"
    )
    room, tenants = refused.answer.rooms["0"], refused.answer.refusal["tenants"]
    assert sum(tenant["bytes"] for tenant in tenants) + room["available_bytes"] == 32 * GIB
    assert tenants[1]["largest"]["pid"] == biggest.id.pid
    assert room["suggested_bytes"] == (13 - 1.5 - 0.5) * GIB  # chat's context is yet to come
    retry = rig.ask("coder", room["suggested_bytes"] / GIB)
    assert (states(retry), retry.answer.warning) == ("starting", None)


def test_a_claim_above_capacity_less_the_reserve_is_refused_at_once():
    rig = Rig(reserve_bytes=2 * GIB)
    rig.ask("busy", 1)
    assert rig.ask("huge", 31, wait=600).reason.code == "never_fits"


@pytest.mark.parametrize(("others", "claim"), [(0, 20), (18, 14), (25, 0)])
def test_an_elastic_lease_takes_what_is_available_between_its_bounds(others, claim):
    rig = Rig()
    rig.outsider(others)
    rig.wait(1)
    assert rig.ask("elastic", 20, least=8).claim.by_gpu["0"] == claim * GIB


def test_a_lease_with_no_size_claims_the_rest_and_then_its_peak():
    rig = Rig()
    rig.running("first", 10, used=10)
    rest = rig.ask("rest")
    assert rest.claim.by_gpu["0"] == 22 * GIB
    rig.hold(rig.worker(rest, 9), 6)
    rig.ready(rest)
    assert rest.claim.by_gpu["0"] == 9 * GIB


def test_the_rest_outlasts_a_turn_that_is_passed_on_and_becomes_the_peak_at_ready():
    rig = Rig()
    rest = rig.ask("rest")
    rig.ledger.release_turn(rest, "an operator", rig.now)
    worker = rig.worker(rest, 1)
    assert (states(rest), rig.available()) == ("running", 0)
    rig.hold(worker, 9)
    rig.ready(rest)
    assert (rest.claim.by_gpu["0"], rest.claim.provisional) == (9 * GIB, False)


@pytest.mark.parametrize("passed_on", [False, True])
def test_the_rest_follows_its_peak_from_the_turn_timeout_and_a_finding_says_so(passed_on):
    rig = Rig(turn_seconds=5)
    rest, waiter = rig.ask("rest"), rig.ask("waiter", 10, wait=10 * passed_on)
    worker = rig.worker(rest, 1)
    if passed_on:
        rig.ledger.release_turn(rest, "an operator", rig.now)
    rig.wait(5)
    assert states(rest, waiter) == "running starting"
    assert rig.findings()["turn_overdue"].message.endswith("now claims its peak use, 1.0 GiB")
    for gib in (6, 4):
        rig.hold(worker, gib)
    rig.ready(rest)
    rig.hold(worker, 7)
    assert (rest.claim.by_gpu["0"], rig.findings()) == (6 * GIB, {})


def test_nobody_is_refused_over_a_claim_on_the_rest_that_has_yet_to_fall():
    rig = Rig(turn_seconds=5)
    rest, waiter = rig.ask("rest"), rig.ask("waiter", 10)
    rig.ledger.release_turn(rest, "an operator", rig.now)
    rig.hold(rig.worker(rest, 8), 6)
    rig.wait(2)
    assert (states(waiter), waiter.reason.blocker_id) == ("queued", rest.id)
    rig.wait(3)
    assert (states(waiter), rest.claim.by_gpu["0"]) == ("starting", 8 * GIB)


def test_the_wait_for_a_claim_on_the_rest_ends_though_its_other_gpu_is_unreadable():
    rig = Rig(gpus=2, turn_seconds=5)
    rest = rig.ask("rest", None, "01")
    rig.ledger.release_turn(rest, "an operator", rig.now)
    rig.broken.add("1")
    waiter = rig.ask("waiter", 10)
    rig.wait(6)
    assert states(waiter) == "refused"


def test_an_overdue_claim_on_the_rest_does_not_rise_into_another_claim():
    rig = Rig(turn_seconds=5)
    rest = rig.ask("rest")
    worker = rig.worker(rest, 1)
    rig.wait(5)
    rig.running("other", 20, used=1)
    rig.hold(worker, 25)
    rig.hold(worker, 5)
    assert (rest.claim.by_gpu["0"], rig.available()) == (12 * GIB, 0)


def test_a_further_turn_does_not_make_the_rest_permanent():
    rig = Rig()
    rest = rig.ask("rest")
    rig.worker(rest, 3)
    rig.ledger.release_turn(rest, "an operator", rig.now)
    rig.again(rest)
    assert rig.available() == 29


@pytest.mark.parametrize(("size", "claims"), [(10, [20, 10]), (4, [20, 4]), (2, [2, 2])])
def test_a_turn_lowers_claims_only_if_it_asks_for_less_than_all_of_them(size, claims):
    rig = Rig(gpus=2)
    lease = rig.ask("a", gpus="01")
    rig.worker(lease, 20)
    rig.worker(lease, 4, "1")
    rig.ready(lease)
    rig.again(lease, size)
    rig.ledger.release_turn(lease, "its holder", rig.now)
    assert [n / GIB for n in lease.claim.by_gpu.values()] == claims


def test_the_rest_is_at_least_one_and_a_half_gib():
    rig = Rig()
    rig.running("first", 31, used=1)
    assert rig.ask("rest").reason.code == "no_room"


def test_a_share_of_what_is_free_is_resolved_at_the_grant():
    rig = Rig()
    first = rig.ask("first", 12)
    second = rig.ask("second", free_fraction=0.5)
    rig.worker(first, 12)
    rig.ready(first)
    assert second.claim.by_gpu["0"] == 10 * GIB


def test_a_turn_that_does_not_raise_the_claim_fits_on_an_overcommitted_card():
    rig = Rig()
    lease, _ = rig.running("asleep", 20, used=2)
    rig.outsider(25)
    rig.wait(1)
    rig.again(lease)
    assert states(lease) == "starting"


def test_a_refused_wake_leaves_the_lease_running_with_its_old_claim():
    rig = Rig()
    lease, _ = rig.running("sleeper", 2, used=2)
    rig.running("awake", 25, used=25)
    rig.again(lease, 25)
    assert (states(lease), lease.reason.code, lease.turns_granted) == ("running", "no_room", 1)
    assert lease.claim.by_gpu["0"] == 2 * GIB


def test_ready_lowers_a_claim_and_never_raises_one():
    rig = Rig()
    lease = rig.ask("a", 10)
    with pytest.raises(Rejected, match="only lower"):
        rig.ready(lease, claim_bytes=11 * GIB)
    assert states(lease) == "starting"
    rig.ready(lease, claim_bytes=GIB)
    assert rig.available() == 31


@pytest.mark.parametrize("lists", [True, False])
def test_an_adopted_engine_is_not_counted_twice_and_its_start_is_not_called_clean(lists):
    rig = Rig(lists=lists)
    holder = rig.process().id
    rig.hold(rig.process(holder), 20)
    rig.wait(1)
    lease = rig.ask("late", 20, holder=holder, adopt=True)
    rig.ready(lease)
    assert (rig.available(), lease.turn.audit.verdict) == (12, "unknown")


def test_a_list_is_too_old_for_a_grant_once_the_total_has_moved_on():
    rig = Rig(quiet_limit_seconds=0)
    first, second = rig.ask("first", 1), rig.ask("second", 20)
    second.asked.unquiet_since = rig.now
    moved = Reading(rig.gpus[0], 30 * GIB, (), listed=False, outdated=True)
    rig.ledger.ready(first, rig.now)
    rig.ledger.observe([moved], rig.now, rig.now)
    rig.ledger.advance(rig.now)
    assert second.reason.code == "waiting_for_reading"


def test_nobody_is_told_to_wait_for_room_on_figures_that_are_known_to_be_old():
    rig = Rig()
    rig.outsider(30)
    rig.ledger.observe([Reading(rig.gpus[0], 0, (), listed=False, outdated=True)], rig.now, rig.now)
    want = Want(20 * GIB, wait_seconds=60)
    lease = rig.ledger.create("a", Request("a", ("0",)), want, rig.now + 0.01)
    rig.ledger.advance(rig.now + 0.01)
    assert lease.reason.code == "waiting_for_reading"
