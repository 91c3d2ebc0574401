"""Blame and advice follow the figures: each case stands beside one that tips the other way."""

import pytest

from gpuledger.explain.diagnosis.evidence import LedgerEvidence
from gpuledger.units import GIB, MIB
from tests.explain import logs
from tests.explain.logs import FAILURES, GAVE_UP, NO_KV, READY, begin, failures, service, vllm


def only(log):
    [failure] = failures(log)
    return failure | {"advice": " ".join(failure["advice"])}


def short_by(size, weights="30.00", model="example/chat"):
    loaded = f"Model loading took {weights} GiB memory"
    return vllm(begin(model), loaded, f"Available KV cache memory: -{size} GiB", NO_KV) + GAVE_UP


def beside_a_neighbour(stage, asked):
    holders = "Process 61 has 2.00 GiB memory in use. Including it, this process has 37.37 GiB"
    return vllm(stage, logs.oom(holders).replace("512.00 MiB", asked))


def test_a_neighbour_is_blamed_for_an_allocation_only_if_its_memory_would_have_covered_it():
    covered = only(beside_a_neighbour(READY, "2.00 GiB"))
    assert covered["memory"].startswith("a neighbour's")
    assert "move the neighbour" in covered["advice"]
    beyond = only(beside_a_neighbour(READY, "6.00 GiB"))
    assert beyond["memory"] == "activations"
    assert "61 with 2.00 GiB. That is secondary" in beyond["cause"]
    assert "3.87 GiB short" in beyond["cause"]
    assert "neighbour" not in beyond["advice"]


@pytest.mark.parametrize(("taken_bytes", "blamed"), [(100 * MIB, False), (GIB, True)])
def test_so_is_one_that_the_ledger_saw(taken_bytes, blamed):
    log = beside_a_neighbour("Available KV cache memory: 9.00 GiB", "1.00 GiB")
    log = log.replace("Process 61 has 2.00 GiB memory in use.", "").replace("37.37", "39.25")
    turn = {"verdict": "disturbed", "disturbances": [logs.mover(taken_bytes)]}
    [failure] = failures(log, lambda *_: (LedgerEvidence.of(turn), ""))
    assert "trainer took" in failure["cause"]
    assert ("neighbour" in failure["memory"]) == blamed


@pytest.mark.parametrize(
    ("rival", "race"),
    [
        (["Model loading took 0.40 GiB", "Available KV cache memory: 1.00 GiB"], False),
        (["Model loading took 0.40 GiB"], False),
        (["Model loading took 0.40 GiB", "Available KV cache memory: 24.00 GiB"], True),
        (["Model loading took 18.00 GiB"], True),
        (["Model loading took 0.40 GiB", READY], True),  # its cache is not in the log
        (["Available KV cache memory: 1.00 GiB"], True),  # nor are its weights
    ],
)
def test_an_overlap_is_a_race_only_if_the_rival_may_have_taken_what_was_short(rival, race):
    beside = vllm(begin("example/b"), at="04-17 21:05:02") + vllm(*rival, at="04-17 21:05:40")
    failure = only(service("b-1", beside) + service("a-1", short_by("20.00")))
    assert "overlaps that of b-1" in failure["cause"]
    assert ("neighbour" in failure["memory"]) == race
    assert ("Quantize" in failure["advice"]) != race


def test_two_models_that_fail_alike_are_two_failures():
    one, other = short_by("7.00"), short_by("0.50", "2.00", "example/embed")
    found = [(x["source"], x["count"]) for x in failures(one + other + one)]
    assert found == [("example/embed", 1), ("example/chat", 2)]


def test_a_fraction_is_raised_only_where_it_has_room_to_rise():
    def advice(fraction):
        settings = f"non-default args: {{'gpu_memory_utilization': {fraction}}}"
        return only(vllm(settings, process="APIServer pid=1") + short_by("1.50"))["advice"]

    assert "On a card of 40.00 GiB or more" in advice(0.9)
    assert "--gpu-memory-utilization" not in advice(0.98) + advice(1.0)


@pytest.mark.parametrize("name", ["sglang weights", "sglang pool"])
def test_so_is_sglangs(name):
    def advice(fraction):
        settings = logs.sglang(f"server_args=ServerArgs(mem_fraction_static={fraction})")
        return only(settings + FAILURES[name][0])["advice"]

    assert "--mem-fraction-static" in advice(0.6)
    assert "--mem-fraction-static" not in advice(0.98)


def test_a_fraction_is_not_lowered_to_a_sliver_of_the_budget():
    assert "utilization 0.20" in only(logs.NOT_FREE.replace("30.10", "10.00"))["advice"]
    sliver = only(logs.NOT_FREE.replace("30.10", "2.50"))
    assert "Lower" not in sliver["advice"]
    assert "suggested_fraction" not in sliver["figures"]


def test_a_cache_that_the_weights_crowd_out_gets_their_levers_before_more_gpus():
    def advice(weights):
        loaded = vllm(f"Model loading took {weights} GiB memory")
        return only(loaded + FAILURES["long context"][0])["advice"]

    flags = ["--kv-cache-dtype", "--enforce-eager", "--quantization", "--tensor-parallel-size"]
    assert sorted(flags, key=advice("26.00").index) == flags
    assert "--quantization" not in advice("4.00")


def test_weights_smaller_than_the_shortfall_are_not_worth_quantizing():
    assert "--quantization" in only(short_by("5.00", weights="12.00"))["advice"]
    assert "--quantization" not in only(short_by("5.00", weights="0.70"))["advice"]


@pytest.mark.parametrize(("blocks", "suggested"), [(256, [257]), (257, [])])
def test_the_null_block_holds_no_tokens(blocks, suggested):
    log = FAILURES["override"][0].replace("override=10", f"override={blocks}")
    log = log.replace("320 tokens", f"{blocks * 32:,} tokens")
    assert [failure["figures"]["suggested_blocks"] for failure in failures(log)] == suggested
