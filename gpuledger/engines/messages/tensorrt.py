"""TensorRT-LLM's messages."""

from gpuledger.engines.messages.message import Message, StartStage, died, oom, place, progress, sign


def _not_created(stage: StartStage, *components: str) -> Message:
    return oom(
        stage,
        "|".join(f"following component could not be created: {name}" for name in components),
        r"Total GPU memory \(GiB\): <<total_bytes>>",
        r"before component creation attempt \(GiB\): (?P<free_before_bytes__0>\d{1,6}\.\d\d)",
        is_common=True,
    )


MESSAGES = (
    sign("[TRT-LLM]|[TensorRT-LLM]|-packages/tensorrt_llm/|/cpp/tensorrt_llm/"),
    # The weights and the buffers for the largest batch both follow this line.
    progress(
        StartStage.BEGUN, "Loaded engine size", r"^\D{1,30}: <<weights_bytes>>", is_common=True
    ),
    progress(StartStage.PROFILING, "for execution context memory"),
    progress(
        StartStage.CACHING,
        "Memory usage when calculating max tokens",
        r"^\D{1,70} total: <<total_bytes>>",
    ),
    progress(StartStage.WARMING, "for max tokens in paged KV cache"),
    progress(
        StartStage.SERVING, "Application startup complete|Started HTTPService", is_common=True
    ),
    oom(StartStage.BEGUN, "Executor creation failed due to insufficient GPU memory"),
    _not_created(StartStage.LOADING, "Model", "Draft model"),
    _not_created(
        StartStage.PROFILING,
        "Initial KV",
        "Additional executor resources (temporary",
        "Model resources",
        "Sampler",
        "Drafter",
        "Guided",
        "Speculative",
    ),
    _not_created(StartStage.CACHING, "KV cache"),
    _not_created(StartStage.WARMING, "Additional executor resources"),
    place(StartStage.BEGUN, "when creating modelInstanceState"),
    place(StartStage.BEGUN, ", in from_dir", is_common=True),
    place(StartStage.LOADING, "load_single_module|Loading weights concurrently"),
    place(StartStage.LOADING, "Failed to deserialize cuda engine|[safeDeserialize.", is_late=True),
    place(StartStage.CACHING, "Manager::allocatePools", is_late=True),
    place(StartStage.CAPTURING, ", in _run_cuda_graph_warmup|, in _capture_generation_cuda_graphs"),
    place(StartStage.SERVING, ", in _executor_loop|Encountered an error in forward"),
    died(StartStage.BEGUN, "Executor worker returned error"),
    died(StartStage.SERVING, "Error in event loop", is_common=True),
)
