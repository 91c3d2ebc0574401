"""What the wrapper asks before a start, and what past starts teach."""

import os
import threading
from dataclasses import replace

import pytest

from gpuledger.engines import read_command
from gpuledger.planning import StartRecord, Unplanned, advice, before_start, forecast
from gpuledger.planning.records import with_records
from gpuledger.units import GIB, MIB
from tests.planning.driving import CARD, footprint_of, serve
from tests.planning.models import PLAIN, write_model


def read(model, flags=""):
    return forecast(serve(model, flags), seconds=60)


def claim_gib(model, *records, flags="", requests=1):
    return read(model, flags).claim(CARD, requests, records).claim_bytes / GIB


def start(budget_gib, cache_gib, **fields):
    cache_bytes = None if cache_gib is None else int(cache_gib * GIB)
    return StartRecord(int(budget_gib * GIB), cache_bytes, **fields)


def test_the_claim_is_the_plans_need_whatever_the_commands_own_fraction(large):
    claim = read(large, "--gpu-memory-utilization 0.1").claim(CARD, 2)
    assert 0 <= claim.claim_bytes - footprint_of(large).needed_bytes(2) < MIB
    assert claim.sentence == (
        "26.09 GiB for the model and 2 requests of 32,768 tokens (estimated, with a margin)"
    )


@pytest.mark.parametrize(
    ("budget_gib", "outcome", "said"),
    [
        (4, "short", "The weights, 14.97 GiB, do not fit in a budget of 4.00 GiB. It needs about"),
        (20, "short", "The KV cache is 0.79 GiB short of 1 request of 32,768 tokens"),
        (21, "tight", "but only 22.09 GiB leaves a margin"),
        (23, "enough", "23.00 GiB should hold the model and 1 request of 32,768 tokens"),
    ],
)
def test_a_budget_is_checked(large, budget_gib, outcome, said):
    check = read(large).check(CARD, budget_gib * GIB)
    assert check.outcome == outcome
    assert said in check.sentence


def test_an_automatic_context_is_short_only_if_no_cache_is_left(large):
    found = read(large, "--max-model-len auto")
    outcomes = [found.check(CARD, size * GIB).outcome for size in (16, 17, 20)]
    assert outcomes == ["short", "tight", "enough"]


def test_an_unknown_layout_is_never_said_to_fit_but_its_weights_are_checked(tmp_path):
    found = read(write_model(tmp_path / "m", PLAIN | {"index_topk": 1}))
    assert "index_topk" in found.claim(CARD).reason
    assert found.check(CARD, 20 * GIB).outcome == "unchecked"
    assert found.check(CARD, 100 * MIB).outcome == "short"


@pytest.mark.parametrize("argv", [["vllm", "serve", "example/absent"], ["python", "serve.py"]])
def test_what_cannot_be_read_is_unplanned(argv):
    found = forecast(read_command(argv, os.environ), seconds=60)
    assert isinstance(found.claim(CARD), Unplanned)
    assert found.check(CARD, GIB).outcome == "unchecked"
    assert (found.key(CARD) is None) == (argv[0] == "python")


@pytest.mark.parametrize("broken", ["read_model", "estimate_footprint"])
def test_a_fault_in_the_planner_is_an_answer_that_quotes_nothing(small, monkeypatch, broken):
    monkeypatch.setattr(before_start, broken, lambda *_, **__: {}["secret"])
    assert read(small).claim(CARD) == Unplanned("the planner failed with KeyError")
    assert read(small).check(CARD, GIB).outcome == "unchecked"


def test_a_disk_that_does_not_answer_is_given_up_on(hub_cache):
    refs = hub_cache / "models--example--chat/refs"
    refs.mkdir(parents=True)
    os.mkfifo(refs / "main")  # opening it blocks, as on a network disk that has gone
    found = forecast(serve("example/chat"), seconds=0.1)
    assert "was not read within 0.1 s" in found.claim(CARD).reason
    (stuck,) = [thread for thread in threading.enumerate() if thread.name == "read-model"]
    (refs / "main").write_text("")
    stuck.join()


def test_the_key_ignores_the_size_and_the_address_but_no_setting(small, large):
    key = read(small).key(CARD)
    same = ("--gpu-memory-utilization 0.3", "--gpu-mem=0.4 --port 1 --api-key k --device-ids 1")
    assert {read(small, flags).key(replace(CARD, uuid="GPU-1", index=1)) for flags in same} == {key}
    others = [read(small, flags).key(CARD) for flags in ("--max-num-seqs 8", "--unheard-of")]
    others += [read(large).key(CARD), read(small).key(replace(CARD, name="another card"))]
    assert len({key, *others}) == 5


def test_a_start_at_any_size_replaces_the_estimate_and_shrinks_the_margin(large):
    for record in (start(22, 5, compiled=True), start(23, 6, compiled=True)):
        assert read(large).claim(CARD, 1, [record]).basis == "measured"
        assert claim_gib(large, record) == pytest.approx(17 + 4 + 0.25, abs=0.01)
        assert claim_gib(large, record) < claim_gib(large)


def test_a_warm_start_keeps_room_for_a_cold_compile(large):
    compile_gib = footprint_of(large).stages[0].estimate.compile_bytes / GIB
    assert compile_gib > 0.7
    assert claim_gib(large, start(22, 6)) == pytest.approx(20.25 + compile_gib, abs=0.01)


def test_the_costliest_of_the_latest_starts_rules(large):
    cheap, costly = start(22, 6), start(22, 5)
    assert claim_gib(large, costly, cheap) == claim_gib(large, costly)
    assert claim_gib(large, costly, *[cheap] * 8) == claim_gib(large, cheap)


@pytest.mark.parametrize("cache_gib", [-0.5, 2, None])
def test_a_size_that_failed_for_want_of_cache_is_not_offered_again(large, cache_gib):
    failed = start(claim_gib(large), cache_gib, lacked_cache=True)
    assert claim_gib(large, failed) > claim_gib(large) + 1
    assert read(large).check(CARD, failed.budget_bytes).outcome == "enough"
    assert read(large).check(CARD, failed.budget_bytes, 1, [failed]).outcome == "short"


def test_a_logged_concurrency_gives_the_cost_of_a_request_in_an_unknown_layout(tmp_path):
    model = write_model(tmp_path / "m", PLAIN | {"index_topk": 1})
    record = start(12, 10, max_concurrency=5, compiled=True)
    assert claim_gib(model, record, requests=3) == pytest.approx(2 + 3 * 2 + 0.25, abs=0.01)


def test_records_that_say_nothing_about_this_start_are_ignored(large):
    for record in (start(22, 2, checkpoint_bytes=1), start(22, None), start(22, 30)):
        assert claim_gib(large, record) == claim_gib(large)
    assert claim_gib(large, start(22, 2, checkpoint_bytes=read(large).checkpoint_bytes)) > 24
    fixed = "--kv-cache-memory-bytes 5G"
    assert claim_gib(large, start(40, 5), flags=fixed) == claim_gib(large, flags=fixed)


def test_a_release_that_counts_its_neighbours_teaches_nothing(large):
    for version, basis in (((0, 9, 0), "estimated"), ((0, 9, 1), "measured")):
        assert with_records(footprint_of(large, version=version), [start(22, 2)]).basis == basis


def test_a_pipelines_log_is_its_first_stages_though_the_last_takes_more(large):
    estimate = footprint_of(large, "-pp 2 --enforce-eager --max-num-seqs 1024", (0, 16))
    first, last = (stage.fixed_bytes for stage in estimate.stages)
    assert last > first + 2 * GIB
    concurrency = estimate.concurrency(estimate.blocks_in(20 * GIB))
    as_estimated = StartRecord(20 * GIB, 20 * GIB - first, max_concurrency=concurrency)
    measured = with_records(estimate, [as_estimated])
    assert (measured.stages, measured.layout) == (estimate.stages, estimate.layout)


def test_levers_keep_the_weights_and_the_cost_of_a_request_that_a_start_showed(tmp_path):
    estimate = footprint_of(write_model(tmp_path / "m", PLAIN | {"index_topk": 1}))
    record = start(12, 8, max_concurrency=2, weights_bytes=3 * GIB, compiled=True)
    measured = with_records(estimate, [record])
    assert measured.needed_bytes(1) > 8 * GIB
    assert advice.longest_context(measured, 1, 7 * GIB) == 0
    assert not any("which fits" in step for step in advice.levers_for(measured, 1, 7 * GIB, 0)[:3])
