"""Starts that did not fail for want of GPU memory: whether they ran, and what they lost."""

import json

import pytest

from gpuledger.explain import spill_warning
from gpuledger.units import GIB
from tests.explain import logs
from tests.explain.logs import ENCODINGS, HEALTHY, PREFIXES, READY, answer, begin, sglang, vllm
from tests.explain.other_logs import (
    CARD,
    LISTENING,
    MALLOC,
    RUNNER_STARTED,
    lines,
    load,
    offload,
    slog,
    tgi,
)

FIT = "llama_params_fit_impl: projected to use 20480 MiB of device memory vs. 10240 MiB of free"
FITTED = "llama_params_fit_impl:   - CUDA0 (L4): 41 layers ({} overflowing),  9000 MiB used"
NEW_ENGINE = (
    slog("gpu memory", 'id=GPU-1a library=CUDA available="4.0 GiB" free="4.5 GiB"'),
    slog("gpu memory", 'id=GPU-2b library=CUDA available="512.0 MiB" free="1.0 GiB"'),
    slog("loading model", '"model layers"=41 requested=-1'),
    MALLOC,
    slog("total memory", 'size="12.5 GiB"'),
    slog("offloaded 12/41 layers to GPU"),
    RUNNER_STARTED,
)
SPILLS = {
    "ollama": (
        lines(CARD, offload(24), *load(24), RUNNER_STARTED),
        ["Only 24 of 41 layers", "needed 12.50 GiB, and 7.50 GiB was free of 22.00 GiB"],
    ),
    "two cards": (lines(offload(24, "[7.5 GiB 512.0 MiB]"), RUNNER_STARTED), ["8.00 GiB was free"]),
    "after a retry": (lines(*NEW_ENGINE), ["12 of 41", "needed 12.50 GiB, and 4.50 GiB was free"]),
    "by choice": (lines(offload(41, asked=10), RUNNER_STARTED), ["10 of 41", "as num_gpu is 10"]),
    "then another model": (
        lines(offload(24), RUNNER_STARTED, offload(13, layers=13), RUNNER_STARTED),
        ["24 of 41"],
    ),
    "llama.cpp": (lines(FIT, *load(18), LISTENING), ["18 of 41", "20.00 GiB, and 10.00 GiB"]),
    "experts": (lines(FIT, FITTED.format(22), *load(41), LISTENING), ["Parts of 22 of 41 layers"]),
    "with a draft": (lines(*load(18), *load(25, 25), LISTENING), ["18 of 41"]),
}
HEALTHY_LOGS = {
    "vllm": vllm(
        "Graphs take GPU memory. If you are running out of memory, consider less.",
        "Set a lower fraction to avoid GPU out of memory errors.",
    )
    + HEALTHY
    + vllm("ValueError: This request is too long.", "Shutting down FastAPI HTTP server.")
    + vllm("Worker proc VllmWorker-0 died unexpectedly, shutting down executor."),
    "sglang": sglang("The server is fired up and ready to roll!", "Decode batch, #running-req: 1,"),
    "ollama": lines(CARD, offload(41), *load(41), RUNNER_STARTED),
    "ollama, forced": lines(offload(30, asked=99), *load(41), RUNNER_STARTED),
    "llama.cpp": lines(
        FITTED.format(" 0"),
        "ggml_cuda_host_malloc: failed to allocate 64.00 MiB of pinned memory: out of memory",
        *load(41),
        *load(0, 25),
        LISTENING,
    ),
    "llama.cpp, retry": logs.llama("retrying without pipeline parallelism", LISTENING),
    "tgi": lines(tgi("Starting shard"), tgi("Setting max batch total tokens to 9000")),
}


def report(log):
    return json.loads(logs.read(log).report().as_json())


@pytest.mark.parametrize("name", SPILLS)
def test_layers_on_the_cpu_are_reported_with_what_was_needed_and_free(name):
    log, phrases = SPILLS[name]
    warning = spill_warning(log.splitlines())
    assert [phrase for phrase in [*phrases, "CPU"] if phrase not in warning] == []
    assert report(log)["failures"] == []
    assert "Nothing failed" not in answer(log)
    for form in [*PREFIXES.values(), *ENCODINGS.values(), logs.cut_at(60), logs.filled_to(60)]:
        assert warning in answer(form(log))


def test_stopping_a_neighbour_is_advised_only_if_the_model_would_then_fit():
    log = SPILLS["ollama"][0]
    assert "1. See who else" in answer(log)
    assert "See who else" not in answer(log.replace("22.0 GiB", "8.0 GiB"))


@pytest.mark.parametrize("name", HEALTHY_LOGS)
def test_a_healthy_log_raises_no_alarm(name):
    found = report(HEALTHY_LOGS[name])
    assert (found["failures"], found["notes"]) == ([], ["Nothing failed for want of GPU memory."])
    assert [(s["ready"], s["crashed"], s["warnings"]) for s in found["starts"]] == [
        (True, False, [])
    ]
    assert spill_warning(HEALTHY_LOGS[name].splitlines()) is None


@pytest.mark.parametrize(
    "banner",
    [
        "Starting vLLM server...",
        "[run.sh] Starting vLLM server on http://0.0.0.0:8000",
        "INFO [launch.py:12] Starting vLLM API server on port 8000",
        "proxy: server is listening on :80",
        "INFO:     Application startup complete.",
    ],
)
def test_a_users_banner_is_not_a_start(banner):
    assert report(f"{banner}\n")["starts"] == []
    assert report(vllm("Starting vLLM API server 0 on http://0.0.0.0:8000"))["starts"][0]["ready"]


def test_a_start_that_failed_for_another_reason_has_its_error_quoted():
    log = vllm(begin(), "KeyError: 'rope_type'") + logs.GAVE_UP
    assert "failed to start, but the log shows no GPU memory error" in answer(log)
    assert "KeyError: 'rope_type'`" in answer(log)


@pytest.mark.parametrize(
    ("log", "phrase"),
    [
        (
            vllm(READY, "ValueError: too long", "EngineCore encountered a fatal error.")
            + vllm("RuntimeError: CUDA error: an illegal memory access was encountered"),
            "illegal memory access",
        ),
        (vllm(READY, "Worker proc W-1 died unexpectedly, shutting down executor."), "dmesg"),
        (
            sglang("The server is fired up", "Scheduler hit an exception:", "KeyError: 3"),
            "KeyError",
        ),
        (lines(*load(41), LISTENING, "ggml.c:9: GGML_ASSERT(n > 0) failed"), "n > 0"),
    ],
)
def test_a_crash_after_start_up_is_mentioned_even_after_a_restart(log, phrase):
    for text in (log, log + vllm(begin(), READY, process="EngineCore pid=99")):
        assert report(text)["failures"] == []
        assert report(text)["starts"][0]["crashed"]
        assert "died after it had started" in answer(text)
        assert phrase in answer(text)
        assert "Nothing failed" not in answer(text)


def test_a_ranks_models_and_pools_add_up_and_the_fullest_rank_rules():
    def rank(free, weights):
        return sglang(
            f"Load weight begin. avail mem={free}.00 GB",
            f"Load weight end. type=Chat, avail mem=9.00 GB, mem usage={weights}.00 GB.",
            "Load weight begin. avail mem=9.00 GB",
            "Load weight end. type=Draft, avail mem=8.00 GB, mem usage=1.00 GB.",
            "Mamba Cache is allocated. size: 9, conv_state size: 0.25GB, ssm_state size: 0.75GB",
            "KV Cache is allocated. #tokens: 9000, K size: 2.00 GB, V size: 2.00 GB",
            "KV Cache is allocated. #tokens: 700, KV size: 0.50 GB",
        )

    log = rank(40, 20) + rank(31, 21).replace("TP0", "TP1") + sglang("The server is fired up")
    [start] = report(log)["starts"]
    names = ("weights", "kv_cache", "state", "free")
    assert [start["figures"][f"{name}_bytes"] / GIB for name in names] == [22, 4.5, 1, 31]
    assert "holds 9,000 tokens. The GPU of rank TP1 was the fullest" in answer(log)


@pytest.mark.parametrize(("draft", "weights_gib"), [("SpeculativeConfig()", 13), ("None", 12)])
def test_so_does_an_old_vllms_draft_model(draft, weights_gib):
    log = vllm(
        f"Initializing an LLM engine: speculative_config={draft}, tensor_parallel_size=1,",
        "Loading model weights took 12.00 GB",
        "Loading model weights took 1.00 GB",
    )
    assert report(log)["starts"][0]["figures"]["weights_bytes"] == weights_gib * GIB


def test_concurrency_is_the_engines_own_figure_or_none():
    assert "33.50 requests of 8,192" in answer(HEALTHY.replace("20.00x", "33.50x"))
    assert "requests" not in answer(HEALTHY.replace(": 20.00x", ""))
