"""llama.cpp's messages. Ollama prints them too."""

from gpuledger.engines.messages.message import (
    StartStage,
    died,
    early,
    oom,
    place,
    progress,
    sign,
    traffic,
)

METADATA = progress(StartStage.LOADING, "llama_model_loader: loaded meta data")
RETRYING = progress(StartStage.WARMING, "retrying without pipeline parallelism")

MESSAGES = (
    sign("current device:", only_if=r".{1,20}, in function"),
    # Any program that uses ggml prints this, and need not load a model next.
    early(StartStage.UNKNOWN, "ggml_cuda_init: found"),
    early(
        StartStage.BEGUN,
        "fit_impl: projected to use",
        r"^\D{1,30} <<required_bytes>> of device memory vs\. <<available_bytes>> of free",
    ),
    # With a mixture of experts, --fit keeps every layer on the GPU but for its experts. Each GPU
    # has a line. One overflowing layer may just span two GPUs.
    progress(
        StartStage.BEGUN,
        "fit_impl: -",
        r"^fit_impl: - (?P<device>\w{1,20}) .{1,120}? layers \(<<split_layers>> overflowing\)",
        only_if=r".{1,120}? \((?:[2-9]|\d{2,4}) overflowing\)",
    ),
    METADATA,
    progress(
        StartStage.LOADING,
        "load_tensors: offloaded",
        r"^\D{1,30} <<gpu_layers>>/<<model_layers>> layers",
    ),
    progress(
        StartStage.CACHING,
        "llama_context: n_ctx =|llama_new_context_with_model: n_ctx =",
        r"^\D{1,40} = <<max_model_len>>(?![\d.])",
    ),
    progress(StartStage.WARMING, "compute buffer size ="),
    RETRYING,
    progress(
        StartStage.SERVING,
        "main: model loaded|main: server is listening on|llama_server: model loaded"
        "|llama_server: server is listening on|llama_server: listening on"
        "|main: listening on http|load_model: initializing",
    ),
    traffic("all slots are idle|launch_slot_|llama_perf_context_print"),
    oom(
        StartStage.UNKNOWN,
        "alloc_buffer: allocating",
        r"^\D{1,30} <<tried_bytes>> on device <<gpu>>:",
    ),
    oom(
        StartStage.UNKNOWN,
        "ggml_vulkan: Device memory allocation of size",
        r"^\D{1,50} <<tried_bytes>> failed",
    ),
    oom(
        StartStage.LOADING,
        "error loading model:",
        only_if=r"[^:]{1,20}: (?:unable|failed) to allocate (?!CPU|\w{1,10}_Host|buffer)",
    ),
    # These do not say which memory was short, so they only place an earlier line's error.
    place(StartStage.LOADING, "error loading model:", only_if=r".{1,30} to allocate", is_late=True),
    place(StartStage.CACHING, "buffer for kv cache|buffer for rs cache", is_late=True),
    place(
        StartStage.WARMING,
        "compute buffers|compute pp buffers|compute tg buffers",
        only_after="failed to allocate",
        is_late=True,
    ),
    died(StartStage.UNKNOWN, "ggml-cuda.cu:", only_if=r".{1,20}: (?:CUDA|ROCm) error"),
    died(StartStage.UNKNOWN, "GGML_ASSERT(|exiting due to model loading error"),
)
