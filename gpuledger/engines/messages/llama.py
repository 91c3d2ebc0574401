"""llama.cpp's messages. Ollama prints them too."""

from gpuledger.engines.messages.message import Stage, died, early, oom, place, progress, traffic

MESSAGES = (
    # Any program that uses ggml prints this, and need not load a model next.
    early(Stage.UNKNOWN, "ggml_cuda_init: found"),
    early(
        Stage.BEGUN,
        "fit_impl: projected to use",
        r"^\D{1,30} <<required_bytes>> of device memory vs\. <<available_bytes>> of free",
    ),
    # With a mixture of experts, --fit keeps every layer on the GPU but for its experts.
    progress(
        Stage.BEGUN,
        "fit_impl: -",
        r"^.{1,120}? layers \(<<split_layers>> overflowing\)",
        only_if=r".{1,120}? overflowing\)",
    ),
    progress(Stage.LOADING, "llama_model_loader: loaded meta data"),
    progress(
        Stage.LOADING,
        "load_tensors: offloaded",
        r"^\D{1,30} <<gpu_layers>>/<<model_layers>> layers",
    ),
    progress(
        Stage.CACHING,
        "llama_context: n_ctx =|llama_new_context_with_model: n_ctx =",
        r"^\D{1,40} = <<max_model_len>>(?![\d.])",
    ),
    progress(Stage.WARMING, "compute buffer size ="),
    progress(
        Stage.SERVING,
        "main: model loaded|main: server is listening on|llama_server: model loaded"
        "|llama_server: server is listening on|llama_server: listening on"
        "|load_model: initializing",
    ),
    traffic("all slots are idle|launch_slot_"),
    oom(
        Stage.UNKNOWN,
        "alloc_buffer: allocating",
        r"^\D{1,30} <<tried_bytes>> on device <<gpu>>:",
    ),
    oom(
        Stage.UNKNOWN,
        "ggml_vulkan: Device memory allocation of size",
        r"^\D{1,50} <<tried_bytes>> failed",
    ),
    place(
        Stage.LOADING,
        "error loading model: unable to allocate|error loading model: failed to allocate",
        is_late=True,
    ),
    place(
        Stage.CACHING,
        "failed to allocate buffer for kv cache|failed to allocate buffer for rs cache",
        is_late=True,
    ),
    place(Stage.WARMING, "ggml_gallocr_reserve_n|failed to allocate compute", is_late=True),
    died(Stage.UNKNOWN, "GGML_ASSERT(|exiting due to model loading error"),
)
