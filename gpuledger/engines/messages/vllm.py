"""vLLM's messages."""

from gpuledger.engines.messages.message import (
    Message,
    Role,
    StartStage,
    died,
    failure,
    oom,
    opens,
    place,
    progress,
    sign,
    stopping,
    traffic,
)

_SETTINGS = (
    r"\bmodel(?:=|':)'(?P<model>[^']{1,200})'",
    r"gpu_memory_utilization(?:=|':)<<fraction>>[,})]",
    r"(?:max_model_len|max_seq_len)(?:=|':)<<max_model_len>>[,})]",
    r"max_num_seqs(?:=|':)<<max_num_seqs>>[,})]",
    r"tensor_parallel_size(?:=|':)<<tensor_parallel_size>>[,})]",
    r"enforce_eager(?:=|':)(?P<eager>True)",
    r"\bquantization(?:=|':)'?(?!None)(?P<quantization>[\w-]{1,40})",
    r"kv_cache_dtype(?:=|':)'?(?P<kv_dtype>fp8)",
)
_FREE = r"^Free memory on device (?:\w{1,8}:<<gpu>>)? \(<<free_bytes>>/<<total_bytes>>\) on startup"
_ASKED = r"GPU memory utilization (?:is)? \(<<fraction>>, <<budget_bytes>>\)"

PROCESSES = ("EngineCore", "Worker_", "VllmWorker")  # how the tags of its own processes begin

VERSION = sign("vLLM API server version")
COLD_COMPILE = sign("Compiling a graph for")
ARGUMENTS = opens(
    StartStage.CONFIGURED, "non-default args:|args: Namespace(", *_SETTINGS, "^(?P<arguments>.)"
)
CORE = opens(
    StartStage.BEGUN,
    "Initializing a V1 LLM engine|Initializing a V0 LLM engine|Initializing an LLM engine",
    *_SETTINGS,
    r"^Initializing (?P<v0>a V0|an LLM)",
    # These charge the engine with all that is in use on the card, whoever holds it.
    r"^Initializing a V1 LLM engine \(v(?P<counts_neighbours>0\.[678]\.|0\.9\.0)",
    r"speculative_config=(?P<draft>Spec)",
)
CACHE_OFFERED = progress(
    StartStage.CACHING, "Available KV cache memory:", r"^\D{1,30}: <<kv_cache_bytes>>"
)
CACHE_LEFT = progress(
    StartStage.CACHING,
    "model weights take",
    r"^\D{1,20} <<weights_bytes>>",
    r"non_torch_memory takes <<non_torch_bytes>>",
    r"activation peak memory takes <<activation_bytes>>",
    r"reserved for KV Cache is <<kv_cache_bytes>>",
)
CACHE_EXTENDED = progress(
    StartStage.WARMING, "Extended KV cache to", r"^.{1,40} \(<<final_cache_bytes>>\)"
)
OVERRIDE = progress(
    StartStage.CACHING, "Overriding num_gpu_blocks", r"num_gpu_blocks_override=<<blocks>>"
)
ALLOCATED = progress(StartStage.SERVING, "init engine (profile", only_if=r".{1,60}\) took \d")
GAVE_UP = Message(
    Role.GAVE_UP,
    StartStage.UNKNOWN,
    "Engine core initialization failed|Engine process failed to start",
)
WORKER_VANISHED = died(
    StartStage.UNKNOWN,
    "died unexpectedly|died, exit code: -9",
    only_after=r"(?:Worker|EngineCore).{0,40}",
)

MESSAGES = (
    VERSION,
    sign("-packages/vllm/"),
    ARGUMENTS,
    CORE,
    progress(StartStage.LOADING, "Starting to load model|Loading model from scratch"),
    progress(
        StartStage.PROFILING,
        "Model loading took|Loading model weights took",
        r"^\D{1,30} took <<weights_bytes>>",
        is_pool=True,
    ),
    progress(StartStage.PROFILING, "Estimated CUDA graph memory", r"^\D{1,30}: <<graph_bytes>>"),
    CACHE_OFFERED,
    progress(
        StartStage.CACHING,
        "the current vLLM instance can use",
        r"total_gpu_memory \(<<total_bytes>>\) x gpu_memory_utilization \(<<fraction>>\)"
        r" = <<budget_bytes>>",
    ),
    CACHE_LEFT,
    progress(
        StartStage.CACHING,
        "Memory profiling results:",
        r"total_gpu_memory=<<total_bytes>>",
        r"initial_memory_usage=<<initial_bytes>>",
        r"peak_torch_memory=<<peak_bytes>>",
        r"non_torch_memory=<<non_torch_bytes>>",
        r"kv_cache_size=<<kv_cache_bytes>>",
        r"gpu_memory_utilization=(?P<fraction__0>[01]\.\d\d?)",
    ),
    OVERRIDE,
    progress(StartStage.WARMING, "GPU KV cache size", r"^\D{1,30}: <<kv_cache_tokens>> tokens"),
    progress(
        StartStage.WARMING,
        "Maximum concurrency for",
        r"^\D{1,30} <<max_model_len>> tokens per",
        r"^.{1,70} request: <<concurrency>>x",
    ),
    progress(
        StartStage.WARMING, "Graph capturing finished", r"^.{1,40} secs, took <<graph_bytes>>"
    ),
    progress(
        StartStage.WARMING,
        "Free memory on device",
        _FREE,
        _ASKED,
        r"usage is <<weights_bytes>> for weight",
        r"usage is <<consumed_bytes>> for consumed memory",
        r", <<activation_bytes>> for peak activation",
        r", <<non_torch_bytes>> for non-torch memory",
        r"and <<graph_bytes>> for CUDAGraph memory",
        only_if=r".{1,80} on startup\. Desired",
    ),
    CACHE_EXTENDED,
    ALLOCATED,
    # Launch scripts print these words too, but not after the name of a source file.
    progress(
        StartStage.SERVING,
        "Starting vLLM API server|Starting vLLM server|Available routes are:",
        only_if=r"Available|.{1,30} on (?:http|unix)",
        only_after=r"\.py:\d{1,5}\]",
    ),
    progress(
        StartStage.SERVING,
        "Application startup complete",
        only_after=r"\(APIServer pid=\d{1,9}\) INFO:",
    ),
    progress(StartStage.SERVING, "seconds to wake up"),
    progress(
        StartStage.ASLEEP, "Sleep mode freed", r"freed <<slept_bytes>> memory, <<kept_bytes>>"
    ),
    traffic("Avg prompt throughput", r"^.{1,99} Running: <<running_requests>> reqs"),
    failure(
        "Free memory on device",
        _FREE,
        _ASKED,
        error="not_enough_free",
        only_if=r".{1,80} on startup is less",
    ),
    failure(
        "Error in memory profiling",
        r"Initial free memory <<free_before_bytes>>, current free memory <<free_after_bytes>>",
        r"Initial used memory <<used_before_bytes>>, currently used memory <<used_after_bytes>>",
        error="profiling_assertion",
    ),
    failure(
        "No available memory for the cache blocks|Cannot auto-fit max_model_len",
        error="no_kv_memory",
    ),
    failure(
        "To serve at least one request|The model's max seq len",
        r"max seq len \(<<max_model_len>>\)",
        r"[(,]<<needed_bytes>> KV cache is needed",
        r"available KV cache memory \(<<kv_cache_bytes>>\)",
        r"estimated maximum model length is <<longest_tokens>>\.",
        r"stored in KV cache \(<<longest_tokens>>\)",
        error="kv_cache_too_small",
    ),
    failure(
        "max_num_seqs (",
        r"^\D{1,20} <<max_num_seqs>>\) \D{1,50} \(<<mamba_blocks>>\)",
        error="kv_cache_too_small",
        only_if=r".{1,30}\) exceeds available Mamba",
    ),
    oom(StartStage.LOADING, "Failed to load model - not enough"),
    oom(
        StartStage.WARMING,
        "CUDA out of memory occurred when warming up",
        r"with <<max_num_seqs>> dummy requests",
    ),
    oom(StartStage.ASLEEP, "Call to wake_up method failed: CUDA"),
    place(StartStage.LOADING, "Loading safetensors checkpoint"),
    place(
        StartStage.PROFILING,
        ", in profile_run|, in determine_available_memory|, in determine_num_available_blocks",
    ),
    place(StartStage.CACHING, ", in initialize_kv_cache|, in _allocate_kv_cache"),
    place(StartStage.WARMING, ", in compile_or_warm_up_model"),
    place(
        StartStage.CAPTURING,
        ", in capture_model|Capturing CUDA graph|Capturing cudagraphs"
        "|If you are running out of memory, consider",
    ),
    place(StartStage.SERVING, ", in run_busy_loop|, in run_engine_loop"),
    place(StartStage.ASLEEP, ", in wake_up", is_late=True),
    stopping("Shutting down FastAPI HTTP server"),
    WORKER_VANISHED,
    died(
        StartStage.SERVING,
        "EngineCore encountered a fatal error|EngineDeadError|Engine background task failed"
        "|Engine loop is not running|LLMEngine is already dead|AsyncLLMEngine has failed",
    ),
    GAVE_UP,
)
