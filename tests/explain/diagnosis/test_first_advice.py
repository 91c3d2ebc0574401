"""The first advice can work on the card that the log implies."""

import json

import pytest

from gpuledger.explain import Transcript
from gpuledger.units import GIB
from tests.explain import logs
from tests.explain.logs import NO_KV, begin, frame, vllm


def only(log, card_gib=None):
    transcript = Transcript(card_gib and card_gib * GIB)
    transcript.feed(log)
    [failure] = json.loads(transcript.report().as_json())["failures"]
    return failure


def start(fraction, weights):
    given = f"'gpu_memory_utilization': {fraction}" if fraction else "'port': 9"
    return vllm(f"non-default args: {{{given}}}", begin(), f"Model loading took {weights} GiB")


def no_cache(fraction, weights, cache):
    return start(fraction, weights) + vllm(f"Available KV cache memory: {cache:.2f} GiB", NO_KV)


@pytest.mark.parametrize("card", [8, 16, 24, 48, 80])
@pytest.mark.parametrize("fraction", [None, 0.3, 0.5, 0.7, 0.85, 0.95])
@pytest.mark.parametrize("is_card_given", [False, True])
def test_a_higher_fraction_comes_first_only_if_it_works(card, fraction, is_card_given):
    budget, overhead = card * (fraction or 0.9), 1
    for weights in (card * share for share in (0.3, 0.5, 0.7, 0.8, 0.9)):
        if (cache := budget - weights - overhead) < 0:
            failure = only(no_cache(fraction, weights, cache), card if is_card_given else None)
            if "--gpu-memory-utilization" in failure["advice"][0]:
                suggested = failure["figures"].get("suggested_fraction", 1 - 1 / card)
                assert weights + overhead < suggested * card < card
            else:
                assert weights + overhead > 0.75 * card


def test_the_card_is_inferred_from_the_weights_the_deficit_and_the_fraction():
    failure = only(no_cache(0.88, 20.5, -0.9))
    assert "card of about 23 GiB" in failure["cause"]
    assert "--max-num-batched-tokens" in failure["advice"][0]
    assert "Quantize" in only(no_cache(0.88, 20.5, -4))["advice"][0]


def test_a_shorter_context_comes_before_a_fraction_that_may_not_fit():
    too_long = logs.FAILURES["long context"][0]
    assert "--max-model-len" in only(start(0.9, 15) + too_long)["advice"][0]
    assert "--gpu-memory-utilization" in only(start(0.5, 15) + too_long)["advice"][0]


@pytest.mark.parametrize("step", ["profile_run", "capture_model", "initialize_kv_cache"])
def test_weights_beyond_the_budget_are_the_cause_at_any_stage(step):
    def failure(weights):
        return only(start(0.8, weights) + vllm(frame(step), logs.oom()))

    assert failure(36)["memory"] == "weights, which exceed the budget"
    assert "Quantize" in failure(36)["advice"][0]
    assert "weights" not in failure(20)["memory"]


def not_free(gpu, free, total=40):
    return vllm(
        f"ValueError: Free memory on device {gpu} ({free}/{total} GiB) on startup is less than"
        f" desired GPU memory utilization (0.9, {total * 0.9} GiB).",
        process=f"Worker_TP{int(free) % 4} pid=9{int(free)}",
    )


@pytest.mark.parametrize(("total", "free", "fraction"), [(4, 3.25, 0.75), (40, 32.5, 0.78)])
def test_the_margin_shrinks_with_the_card(total, free, fraction):
    assert only(not_free("", free, total))["figures"]["suggested_fraction"] == fraction


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("device", "name"), [("cuda:{}", "GPU 1"), ("", "rank Worker_TP1")])
def test_the_fullest_gpu_rules_and_is_named(order, device, name):
    ranks = [not_free(device.format(n), free) for n, free in enumerate([32, 21, 30])]
    failure = only("".join(ranks[::order]))
    assert failure["figures"]["suggested_fraction"] == 0.5
    assert f"{name} was the fullest" in failure["cause"]


def test_so_does_the_rank_with_the_least_cache():
    log = "".join(
        vllm(f"Available KV cache memory: {cache} GiB", process=f"Worker_TP{n} pid=9{n}")
        for n, cache in enumerate(["3.00", "-2.00", "2.50"])
    )
    assert (
        "2.00 GiB short before any KV cache. The GPU of rank Worker_TP1"
        in only(log + NO_KV)["cause"]
    )


def test_free_memory_that_never_moved_is_a_broken_meter():
    failure = only(logs.FAILURES["released"][0].replace("15.75", "11.50"))
    assert "meter is broken" in failure["memory"]
    assert "--kv-cache-memory-bytes" in failure["advice"][0]


@pytest.mark.parametrize(("initial", "is_neighbour"), [(20.5, True), (9.5, False)])
def test_an_old_vllms_high_initial_use_is_a_neighbour(initial, is_neighbour):
    log = vllm(
        "Loading model weights took 8.00 GB",
        f"Memory profiling results: total_gpu_memory=40.00GiB initial_memory_usage={initial}GiB"
        f" peak_torch_memory=9.00GiB kv_cache_size={9 - initial}GiB gpu_memory_utilization=0.25",
        NO_KV,
    )
    failure = only(log)
    assert (failure["memory"] == "a neighbour's") == is_neighbour
    assert failure["figures"]["suggested_fraction"] == (0.57 if is_neighbour else 0.29)


@pytest.mark.parametrize(("version", "counts"), [("0.8.5", True), ("0.30.0", False)])
def test_a_version_that_counts_its_neighbours_is_pointed_out(version, counts):
    failure = only(logs.TOO_BIG.replace("0.30.0", version))
    assert ("counts all that others hold" in failure["cause"]) == counts
