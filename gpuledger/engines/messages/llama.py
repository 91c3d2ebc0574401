"""llama.cpp's messages. Ollama prints them too."""

from gpuledger.engines.messages.message import (
    StartStage,
    died,
    early,
    oom,
    place,
    progress,
    traffic,
)

MESSAGES = (
    # Any program that uses ggml prints this, and need not load a model next.
    early(StartStage.UNKNOWN, "ggml_cuda_init: found"),
    early(
        StartStage.BEGUN,
        "fit_impl: projected to use",
        r"^\D{1,30} <<required_bytes>> of device memory vs\. <<available_bytes>> of free",
    ),
    # With a mixture of experts, --fit keeps every layer on the GPU but for its experts.
    progress(
        StartStage.BEGUN,
        "fit_impl: -",
        r"^.{1,120}? layers \(<<split_layers>> overflowing\)",
        only_if=r".{1,120}? overflowing\)",
    ),
    progress(StartStage.LOADING, "llama_model_loader: loaded meta data"),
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
    progress(
        StartStage.SERVING,
        "main: model loaded|main: server is listening on|llama_server: model loaded"
        "|llama_server: server is listening on|llama_server: listening on"
        "|load_model: initializing",
    ),
    traffic("all slots are idle|launch_slot_"),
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
    place(
        StartStage.LOADING,
        "error loading model: unable to allocate|error loading model: failed to allocate",
        is_late=True,
    ),
    place(
        StartStage.CACHING,
        "failed to allocate buffer for kv cache|failed to allocate buffer for rs cache",
        is_late=True,
    ),
    place(StartStage.WARMING, "ggml_gallocr_reserve_n|failed to allocate compute", is_late=True),
    died(StartStage.UNKNOWN, "GGML_ASSERT(|exiting due to model loading error"),
)
