"""SGLang's messages."""

from gpuledger.engines.messages.message import (
    StartStage,
    died,
    failure,
    opens,
    place,
    progress,
    sign,
    stopping,
    traffic,
)

ARGUMENTS = opens(
    StartStage.CONFIGURED,
    "server_args=ServerArgs(|server_args={'",
    r"\bmodel_path(?:=|':)'(?P<model>[^']{1,200})'",
    r"mem_fraction_static(?:=|':)<<fraction>>[,})]",
    r"max_running_requests(?:=|':)<<max_num_seqs>>[,})]",
    r"\btp_size(?:=|':)<<tensor_parallel_size>>[,})]",
    r"disable_cuda_graph(?:=|':)(?P<eager>True)",
    r"\bquantization(?:=|':)'?(?!None)(?P<quantization>[\w-]{1,40})",
    r"kv_cache_dtype(?:=|':)'?(?P<kv_dtype>fp8)",
)
BEGUN = progress(StartStage.BEGUN, "Init torch distributed begin")
# A rank may have several pools: a draft model's, or a sliding window's.
POOL = progress(
    StartStage.WARMING,
    "KV Cache is allocated",
    r"^.{1,60} \#tokens: <<kv_cache_tokens>>,",
    r"^.{1,99}? (?:KV size: <<kv_cache_bytes>>"
    r"|K size: <<kv_cache_bytes>>, V size: <<kv_cache_bytes>>)",
    is_pool=True,
)
# Its helpers, such as compilers, also end with other codes while it runs on.
CHILD_KILLED = died(StartStage.UNKNOWN, "Child process unexpectedly failed", only_if=r"\D{1,60}9\.")
READY = progress(StartStage.SERVING, "The server is fired up")

MESSAGES = (
    sign("/sglang/srt/"),
    ARGUMENTS,
    BEGUN,
    progress(
        StartStage.LOADING, "Load weight begin", r"^\D{1,30} mem=<<free_bytes>>", is_pool=True
    ),
    progress(
        StartStage.CACHING,
        "Load weight end",
        r"^.{1,200}? avail mem=<<free_after_bytes>>(?:, mem usage=<<weights_bytes>>)?",
        is_pool=True,
    ),
    progress(
        StartStage.CACHING,
        "Mamba Cache is allocated",
        r"conv_state size: <<state_bytes>>, ssm_state size: <<state_bytes>>"
        r"(?:,? \w{1,40} size: <<state_bytes>>)? (?:,? \w{1,40} size: <<state_bytes>>)?",
        is_pool=True,
    ),
    POOL,
    READY,
    traffic("Decode batch", r"req: <<running_requests>>,"),
    traffic("Decode out of memory happened"),  # it puts requests back in the queue, and goes on
    failure(
        "Loaded weights leave no GPU memory|Not enough memory. Please try to increase"
        "|is larger than the profiled value -",
        r"under --mem-fraction-static=<<fraction>>",
        r"Raise --mem-fraction-static above <<least_fraction>>",
        error="no_kv_memory",
    ),
    failure("Prefill out of memory. Try|Decode out of memory. Try", error="oom_serving"),
    failure("The memory capacity is unbalanced", error="unbalanced_gpus"),
    place(StartStage.CAPTURING, "cuda graph begin|CUDA graph begin|Capture cuda graph failed"),
    place(StartStage.SERVING, ", in event_loop_normal|, in event_loop_overlap"),
    place(StartStage.ASLEEP, ", in resume_memory_occupation", is_late=True),
    stopping("SIGTERM received"),
    CHILD_KILLED,
    died(
        StartStage.UNKNOWN,
        "Scheduler hit an exception|Received sigquit from a child|Watchdog timeout",
    ),
)
