import pytest

from gpuledger.core.readings import Reading
from gpuledger.units import GIB, HEADROOM_BYTES, HOST_BYTES, MIB
from tests.core.rig import Rig


@pytest.fixture
def rig():
    return Rig()


def test_a_starters_own_movement_is_clean_even_when_what_it_frees_lags(rig):
    lease = rig.ask("a", 10)
    rig.kill(rig.worker(lease, 3), lag=True)
    rig.wait(0.5)
    rig.hidden["0"] = 0
    rig.hold(rig.worker(lease, 9), 7)
    rig.ready(lease)
    assert (lease.turn.audit.verdict, lease.turn.audit.sentence) == ("clean", "nothing else moved")


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ([6], "took 2.0 GiB"),
        ([1], "freed 3.0 GiB"),
        ([6, 4], "took 2.0 GiB and gave it back"),
        ([9, 5], "took 1.0 GiB (at its peak it took 5.0 GiB)"),
    ],
)
def test_a_mover_is_named_with_its_net_and_peak_change(rig, sizes, words):
    other = rig.outsider(4, name="train")
    rig.wait(1)
    lease = rig.ask("a", 10)
    for size in sizes:
        rig.hold(other, size)
    rig.ready(lease)
    assert lease.turn.audit.verdict == "disturbed"
    assert lease.turn.audit.sentence == f"pid {other.id.pid} train {words}"


def test_many_small_movers_add_up(rig):
    lease = rig.ask("a", 10)
    for _ in range(5):
        rig.outsider(0.05)
    rig.ready(lease)
    assert (lease.turn.audit.verdict, len(lease.turn.audit.movers)) == ("disturbed", 5)


@pytest.mark.parametrize(("readings", "verdict"), [(2, "clean"), (3, "disturbed")])
def test_memory_with_no_process_counts_once_three_lists_agree(rig, readings, verdict):
    lease = rig.ask("a", 10)
    rig.worker(lease, 1)
    rig.hidden["0"] = GIB
    rig.wait(0.05 * readings)
    rig.hidden["0"] = 0
    rig.ready(lease)
    assert lease.turn.audit.verdict == verdict


@pytest.mark.parametrize(
    ("mib", "verdict"),
    [(73, "clean"), (512, "clean"), (513, "disturbed"), (-256, "clean"), (-257, "disturbed")],
)
def test_a_starters_own_unlisted_memory_is_not_a_strangers(rig, mib, verdict):
    rig.hidden["0"] = GIB
    rig.wait(2)
    lease = rig.ask("a", 10)
    rig.worker(lease, 1)
    rig.hidden["0"] += mib * MIB
    rig.wait(1)
    rig.ready(lease)
    assert lease.turn.audit.verdict == verdict


def test_a_starters_own_unlisted_memory_delays_nobody_and_opens_no_finding(rig):
    first, second = rig.ask("first", 31.9), rig.ask("second", 0.02)
    rig.worker(first, 31)
    rig.hidden["0"] = 220 * MIB
    rig.wait(6)
    assert not rig.findings()
    rig.hidden["0"] = 73 * MIB
    rig.ready(first)
    assert second.state == "starting"


@pytest.mark.parametrize(
    ("gib", "seconds", "verdict"), [(0.6, 3, "clean"), (4, 0.2, "clean"), (4, 0.5, "unknown")]
)
def test_memory_that_turns_out_to_be_the_starters_own_is_blamed_on_nobody(
    rig, gib, seconds, verdict
):
    lease = rig.ask("a", 10)
    worker = rig.worker(lease, 1)
    rig.hidden["0"] = int(gib * GIB)
    rig.wait(seconds)
    rig.hidden["0"] = 0
    rig.hold(worker, 1 + gib)
    rig.ready(lease)
    assert (lease.turn.audit.verdict, lease.turn.audit.movers) == (verdict, ())


def test_a_late_context_that_dips_under_the_threshold_is_still_the_starters_own(rig):
    lease = rig.ask("a", 10)
    worker = rig.worker(lease, 1)
    for mib in (520, 500):
        rig.hidden["0"] = mib * MIB
        rig.wait(0.2)
    rig.hidden["0"] = 0
    rig.hold(worker, 1.5)
    rig.ready(lease)
    assert lease.turn.audit.verdict == "clean"


def test_a_starter_that_dies_with_an_allocation_in_flight_blames_nobody(rig):
    lease = rig.ask("a", 10)
    worker = rig.worker(lease, 1)
    rig.hidden["0"] = 800 * MIB
    rig.wait()
    rig.kill(worker, lag=True)
    rig.wait(0.3)
    rig.die(lease)
    assert (lease.turn.audit.verdict, lease.turn.audit.movers) == ("unknown", ())


def test_hidden_memory_that_comes_as_a_member_exits_is_not_simply_the_starters(rig):
    lease = rig.ask("a", 10)
    rig.worker(lease, 4)
    helper = rig.worker(lease, 0.5)
    rig.hidden["0"] = 2 * GIB
    rig.kill(helper)
    rig.ready(lease)
    assert lease.turn.audit.verdict == "unknown"


def test_a_turn_that_ends_before_a_search_is_made_is_not_clean(rig):
    lease = rig.ask("a", 10)
    rig.ledger.observe([Reading(rig.gpus[0], 0, (), unsearched=True)], rig.now, rig.now)
    rig.die(lease)
    assert lease.turn.audit.verdict == "unknown"


def test_a_starter_that_dies_before_its_context_is_listed_blames_nobody(rig):
    lease = rig.ask("a", 10)
    rig.outsider(0.01)
    rig.hidden["0"] = 620 * MIB
    rig.wait(0.2)
    rig.hidden["0"] = 0
    rig.wait()
    rig.die(lease)
    assert (lease.turn.audit.verdict, lease.turn.audit.movers) == ("unknown", ())


@pytest.mark.parametrize(
    ("max_gap", "pause", "verdict"),
    [(0.1, 0.1, "clean"), (0.1, 0.11, "unknown"), (1, 0.5, "clean")],
)
def test_a_pause_between_looks_rules_out_clean(max_gap, pause, verdict):
    rig = Rig(max_gap_seconds=max_gap)
    lease = rig.ask("a", 10)
    rig.wait(1)
    rig.pause_seconds = pause
    rig.ready(lease)
    assert lease.turn.audit.verdict == verdict


def test_a_new_reader_leaves_a_gap_only_as_long_as_it_took_to_come(rig):
    lease = rig.ask("a", 10)
    rig.wait(5)
    rig.now, rig.pause_seconds = rig.now + 0.25, float("inf")
    rig.ready(lease)
    assert "a gap of 300 ms" in lease.turn.audit.sentence


def test_a_list_that_fails_for_a_moment_rules_out_clean(rig):
    lease = rig.ask("a", 10)
    for rig.lists in (False, True):
        rig.wait()
    rig.worker(lease, 1)
    rig.ready(lease)
    assert lease.turn.audit.verdict == "unknown"


def test_on_unified_memory_room_is_left_for_the_host_and_no_turn_is_shared():
    rig = Rig(unified=True)
    first, second = (rig.ask(name, 4, exact=True, overlap=True) for name in "ab")
    assert first.answer.rooms["0"]["suggested_bytes"] == 32 * GIB - HEADROOM_BYTES - HOST_BYTES
    assert (first.turn.shared, second.state) == (False, "queued")
    assert "its host memory" in Rig(unified=True).ask("c", 29).answer.warning
    assert Rig().ask("c", 29).answer.warning is None


def test_a_process_that_joins_in_mid_turn_was_never_a_neighbour(rig):
    lease = rig.ask("a", 10)
    rig.ledger.join(lease, rig.outsider(8).id)
    rig.ready(lease)
    assert (lease.turn.audit.verdict, rig.used(lease)) == ("clean", 8)


def test_a_gap_in_the_readings_rules_out_clean(rig):
    lease = rig.ask("a", 10)
    rig.now += 2
    rig.ready(lease)
    assert lease.turn.audit.verdict == "unknown"
    assert "gap" in lease.turn.audit.sentence


def test_without_a_process_list_use_is_estimated_and_the_verdict_unknown():
    rig = Rig(lists=False)
    rig.outsider(5)
    rig.wait(1)
    lease, _ = rig.running("a", 10, used=8)
    assert (lease.turn.audit.verdict, rig.used(lease), rig.available()) == ("unknown", 8, 17)


@pytest.mark.parametrize(("second", "verdict"), [(0, "corrected"), (None, "disturbed")])
def test_a_turn_is_corrected_only_if_every_rank_was(second, verdict):
    rig = Rig(gpus=2)
    lease = rig.ask("a", 10, "01", exact=True)
    rig.outsider(8)
    rig.ledger.allocated(lease, "0", 8 * GIB, rig.now)
    assert lease.turn.audit is None
    rig.ledger.allocated(lease, "1", second, rig.now)
    assert lease.turn.audit.verdict == verdict
