"""A log is tied to a turn of this node only on evidence."""

import time
from datetime import datetime, timezone

import pytest

from gpuledger.explain.history_match import TurnFinder
from gpuledger.units import GIB
from tests.explain import logs

FAILED_AT = datetime(2025, 4, 17, 21, 5, 30, tzinfo=timezone.utc).timestamp()
HOUR, DAY = 3600, 86400


@pytest.fixture(autouse=True)
def two_hours_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "XXX-2")
        time.tzset()
        yield
    time.tzset()


def turn(offset=0, **fields):
    began = FAILED_AT + offset - 40
    return {
        "lease": "chat",
        "gpus": ["GPU-a"],
        "first_at": began,
        "started_at": began,
        "ended_at": began + 45,
        "outcome": "failed",
        "verdict": "disturbed",
        "disturbances": [logs.mover(3 * GIB)],
        "claimed_bytes": {"GPU-a": 16 * GIB},
    } | fields


def blames(log, *history, name=None, host="gpu7", now=FAILED_AT + 5 * DAY):
    def fetch(lease, **_):
        return [entry for entry in history if lease in (None, entry["lease"] or entry["tenant"])]

    report = logs.read(log).report(TurnFinder(fetch, name, host, now).find)
    return "trainer" in logs.prose(report.lines(79))


def test_a_stamp_with_no_zone_may_be_utc_or_local_time_and_no_other():
    assert blames(logs.TOO_BIG, turn())
    assert blames(logs.TOO_BIG, turn(-2 * HOUR))
    assert not blames(logs.TOO_BIG, turn(HOUR))


def test_a_stamp_with_a_year_and_zone_means_one_moment():
    log = logs.PREFIXES["cri"](logs.TOO_BIG)
    assert blames(log, turn())
    assert not blames(log, turn(-2 * HOUR))
    assert not blames(log.replace("2025-", "2024-"), turn())


def test_a_log_from_last_year_is_found_in_january():
    assert blames(logs.TOO_BIG, turn(), now=FAILED_AT + 270 * DAY)


def test_a_log_of_another_day_is_not_blamed_on_this_turn_even_by_name():
    assert not blames(logs.TOO_BIG, turn(DAY))
    assert not blames(logs.TOO_BIG, turn(DAY), name="chat")
    assert blames(logs.TOO_BIG, turn(5 * HOUR), name="chat")


def test_a_log_of_another_host_or_another_budget_is_not_this_turns():
    log = logs.PREFIXES["journald"](logs.TOO_BIG)
    assert blames(log, turn())
    assert not blames(log, turn(), host="laptop")
    assert not blames(logs.NOT_FREE, turn())
    assert blames(logs.NOT_FREE, turn(claimed_bytes={"GPU-a": 40 * GIB}))


def test_a_turn_that_went_well_is_not_the_one_that_failed():
    assert not blames(logs.TOO_BIG, turn(outcome="ready"))


def test_a_restart_loop_covers_all_of_its_time():
    assert blames(logs.TOO_BIG, turn(HOUR, first_at=FAILED_AT - 600, count=50))


def test_with_two_candidates_or_no_stamps_it_takes_a_name():
    both = turn(lease="talk"), turn(lease="embed", disturbances=[], verdict="clean")
    assert not blames(logs.TOO_BIG, *both)
    assert blames(logs.TOO_BIG, *both, name="talk")
    assert blames(logs.TOO_BIG.replace("example/chat", "/models/talk"), *both)
    assert not blames(logs.NO_KV, turn())
    assert blames(logs.NO_KV, turn(), name="chat")


def unwrapped(offset=0, **fields):
    return turn(offset, **{"lease": None, "tenant": "talk", "claimed_bytes": None} | fields)


def test_an_unwrapped_start_fits_with_no_known_share_but_not_with_another():
    assert blames(logs.NOT_FREE, unwrapped())
    assert not blames(logs.NOT_FREE, unwrapped(claimed_bytes={"GPU-a": 16 * GIB}))


def test_an_unwrapped_start_that_looked_ready_fits_a_failure_only_under_the_models_name():
    assert not blames(logs.TOO_BIG, unwrapped(outcome="ready"))
    assert blames(logs.TOO_BIG, unwrapped(outcome="ready", tenant="example/chat"))


def test_an_engine_is_not_its_own_neighbour():
    assert not blames(logs.TOO_BIG, unwrapped(disturbances=[logs.mover(3 * GIB, pid=88)]))


def test_a_start_that_worked_is_matched_by_when_it_sized_its_cache():
    log = logs.vllm("Available KV cache memory: 2.00 GiB")
    log += logs.vllm(logs.READY, at="04-17 21:07:00")
    assert blames(log, unwrapped(outcome="ready", lost_bytes=GIB))
    assert not blames(log, unwrapped(outcome="ready", lost_bytes=0))
    assert not blames(log, unwrapped(outcome="failed"))


@pytest.mark.parametrize(
    ("short", "entry", "memory"),
    [
        ("4.00", unwrapped, "a neighbour's"),
        ("4.00", turn, "weights"),
        ("9.00", unwrapped, "weights"),
    ],
)
def test_an_unwrapped_start_is_seen_late_so_its_neighbour_may_have_taken_more(short, entry, memory):
    finder = TurnFinder(lambda **_: [entry()], None, "gpu7", FAILED_AT)
    [failure] = logs.failures(logs.TOO_BIG.replace("1.25", short), finder.find)
    assert failure["memory"].startswith(memory)
