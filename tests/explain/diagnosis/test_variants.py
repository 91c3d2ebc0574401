"""The same trouble in other words or in part of a log, and lines that only look like trouble."""

import pytest

from gpuledger.engines.messages import Role, unknown
from gpuledger.engines.messages.message import squeezed
from gpuledger.explain.log.phrases import BY_PHRASE
from tests.explain.logs import HEALTHY, answer, begin, failures, frame, oom, sglang, vllm
from tests.explain.other_logs import (
    LISTENING,
    MALLOC,
    RETRYING,
    RUNNER_STARTED,
    lines,
    load,
    offload,
    slog,
)

SGLANG_READY = sglang("The server is fired up and ready to roll!")
LLAMA_READY = lines(*load(41), LISTENING)
OLLAMA_READY = lines(offload(41), *load(41), RUNNER_STARTED)
NOT_FREE = (
    "ValueError: Free memory on device ({}/{} GiB) on startup is less than desired GPU memory"
    " utilization (0.9, {} GiB)."
)


def fitted(*counts):
    return lines(
        *(f"fit_impl: - CUDA{n} (L4): 20 layers ({c:2} overflowing)," for n, c in enumerate(counts))
    )


def test_only_an_error_or_routine_advice_hides_the_words_of_a_failed_allocation():
    suspects = [squeezed(phrase) for phrase in unknown.SUSPECT.phrases]
    hiding = {
        phrase
        for phrase, meanings in BY_PHRASE.items()
        if meanings[0].message.role not in (Role.ERROR, Role.SUSPECT)
        and any(suspect in phrase for suspect in suspects)
    }
    assert hiding == {"Ifyouarerunningoutofmemory,consider", "Decodeoutofmemoryhappened"}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("error loading model: unable to allocate CPU buffer", "host's memory"),
        ("error loading model: unable to allocate CUDA_Host buffer", "host's memory"),
        ("ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate buffer", "host's memory"),
        ("llama_init_from_model: failed to allocate buffer for kv cache", "An allocation failed"),
        ("graph_reserve: failed to allocate compute buffers", "An allocation failed"),
    ],
)
def test_an_allocation_that_may_not_be_the_gpus_is_quoted(line, said):
    assert failures(line) == []
    assert said in answer(line)


@pytest.mark.parametrize(
    ("log", "is_a_kill"),
    [
        (HEALTHY + vllm("Engine core proc EngineCore_DP1 died unexpectedly, shutting down"), True),
        (HEALTHY + vllm("Worker proc VllmWorker-2 died unexpectedly (exit code: -9)"), True),
        (HEALTHY + "serve.sh: line 7:  312 Killed     vllm serve\n", True),
        (HEALTHY + vllm("MQLLMEngine is already dead, terminating server process"), False),
        (SGLANG_READY + sglang("Child process unexpectedly failed with exitcode=9. pid=7"), True),
        (LLAMA_READY + "src/ggml-cuda.cu:80: CUDA error\nCUDA error: launch failure\n", False),
        (OLLAMA_READY + slog("llama runner terminated", level="ERROR"), False),
        (
            "(APIServer pid=7) INFO:     Application startup complete.\n"
            + vllm("Worker proc VllmWorker-0 died unexpectedly, shutting down executor."),
            True,
        ),
    ],
)
def test_a_crash_is_mentioned(log, is_a_kill):
    assert "died after it had started" in answer(log)
    assert ("OOM killer" in answer(log)) == is_a_kill


@pytest.mark.parametrize(
    "log",
    [
        HEALTHY
        + vllm(f"Received request chat-1: prompt: 'What is this? {oom()}'".replace("\n", " ")),
        SGLANG_READY + sglang("Receive: obj=GenerateReqInput(text='CUDA out of memory. Why?')"),
        SGLANG_READY + sglang("Decode out of memory happened. #retracted_reqs: 2"),
        SGLANG_READY + sglang("Child process unexpectedly failed with exitcode=256. pid=9"),
        OLLAMA_READY + lines(load(41)[0], slog("llama runner terminated", level="DEBUG")),
        lines(slog("starting llama-server"), slog("llama-server started in 3.10 seconds")),
        lines(*load(41), MALLOC, "srv  main: listening on http://127.0.0.1:8080"),
        lines(*load(41), MALLOC, RETRYING, "llama_perf_context_print: total time = 9 ms"),
        fitted(1, 1, 0) + LLAMA_READY,
    ],
)
def test_a_line_that_only_looks_like_trouble_raises_no_alarm(log):
    assert answer(log).endswith("Nothing failed for want of GPU memory.")


def test_experts_on_the_cpu_are_added_up_over_gpus():
    assert "Parts of 17 of 41 layers" in answer(fitted(5, 12, 0) + LLAMA_READY)


def test_the_concurrency_is_given_without_the_tokens():
    log = HEALTHY.partition("GPU KV cache size")[0] + vllm(
        "Maximum concurrency for 2048 tokens per request: 9.50x"
    )
    assert "holds 9.50 requests of 2,048." in answer(log)


@pytest.mark.parametrize(
    "log",
    [
        begin() + vllm("Available KV cache memory: -0.75 GiB"),
        sglang("max_total_tokens=8192 is larger than the profiled value -2040. Use the profiled"),
    ],
)
def test_a_negative_cache_is_a_failure_without_its_traceback(log):
    assert [failure["kind"] for failure in failures(log)] == ["no_kv_memory"]
    assert failures(log.replace(" -", " ")) == []


def test_building_the_layers_is_loading():
    assert failures(lines(frame("make_layers"), oom()))[0]["kind"] == "oom_loading"


def test_no_number_of_sequences_fits_in_no_mamba_blocks():
    log = vllm("ValueError: max_num_seqs (64) exceeds available Mamba cache blocks (0).")
    assert "--max-num-seqs" not in answer(log)
    assert "--max-num-seqs 7," in answer(log.replace("(0)", "(8)"))


def test_the_fraction_fits_the_card_with_the_smallest_share_free():
    small = vllm(NOT_FREE.format(12, 16, 14.4), process="VllmWorker rank=0 pid=5")
    large = vllm(NOT_FREE.format(25, 48, 43.2), process="VllmWorker rank=1 pid=6")
    for log in (small + large, large + small):
        assert failures(log)[0]["figures"]["suggested_fraction"] == 0.5
        assert "The GPU of rank 1 was the fullest" in answer(log)


def test_weights_over_the_default_budget_are_the_cause_and_8_bits_can_become_4():
    log = vllm("non-default args: {'quantization': 'fp8'}", "Model loading took 36.9 GiB") + oom()
    (failure,) = failures(log)
    assert failure["memory"] == "weights, which exceed the budget"
    assert failure["advice"][0].startswith("Quantize further")


def test_sglangs_arguments_are_read_from_a_dictionary_too():
    log = sglang(
        "server_args={'model_path': 'example/chat', 'tp_size': 2}",
        "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
    )
    assert "--tp-size 4" in answer(log)


def test_nccls_allocation_is_not_called_weights():
    log = begin() + "NCCL WARN Cuda failure 'out of memory'\n"
    assert failures(log)[0]["memory"] == "NCCL's buffers"
