"""The messages of vLLM, SGLang, PyTorch and llama.cpp that concern GPU memory.

Phrases and patterns are written here as the engines print them. White space is removed from both
the pattern and the log before matching, so it does not matter where a terminal wrapped a line.
"""

import re
from enum import Enum, IntEnum, auto
from functools import partial

from gpuledger.units import GIB, MIB

VLLM, SGLANG, LLAMA = "vLLM", "SGLang", "llama.cpp"


class Stage(IntEnum):
    """How far a start has come."""

    UNKNOWN = auto()
    CONFIGURED = auto()
    BEGUN = auto()
    LOADING = auto()
    PROFILING = auto()
    CACHING = auto()
    WARMING = auto()
    CAPTURING = auto()
    SERVING = auto()
    ASLEEP = auto()


class Role(Enum):
    """What a message says about its start."""

    OPENS = auto()  # printed once in each start
    PROGRESS = auto()
    TRAFFIC = auto()  # printed repeatedly while serving, so only the latest matters
    PLACE = auto()  # shows at which stage a nearby error happened
    ERROR = auto()
    GAVE_UP = auto()  # a failed start's final message, which gives no cause


class Message:
    """One kind of log line.

    `phrases` are the words that identify it, with `|` between alternatives. `patterns` read its
    figures, from the phrase onwards. `error` is the kind of failure that it reports, or "oom" if
    the kind depends on the stage.
    """

    def __init__(
        self, role: Role, engine: str, stage: Stage, phrases: str, *patterns: str, error: str = ""
    ) -> None:
        self.role, self.engine, self.stage, self.error = role, engine, stage, error
        self.phrases = phrases.replace(" ", "").split("|")
        self.patterns = [_compile(pattern) for pattern in patterns]

    def read(self, text: str) -> tuple[dict[str, float], dict[str, str]]:
        """Return the numeric figures and the text settings in this message."""
        found: dict[str, str] = {}
        for pattern in self.patterns:
            if match := pattern.search(text):
                found |= {name: value for name, value in match.groupdict().items() if value}
        words = {name: found.pop(name) for name in _WORDS if name in found}
        return {name: _number(name, value) for name, value in found.items()}, words


_WORDS = ("model", "eager", "quantization", "kv_dtype")
_UNITS = {"bytes": 1, "KiB": 1024, "MiB": MIB, "GiB": GIB, "GB": GIB}  # SGLang's GB is binary
_SIZE = r"-?\d{1,15}(?:\.\d{1,20}|,\d\d(?=MiB))?(?:[KMG]iB|GB|bytes)?"
_SHAPES = {"bytes": _SIZE, "fraction": r"[01](?:\.\d{1,20})?"}
_COUNT = r"\d{1,12}(?:,\d{3}){0,3}"
_PROCESS = re.compile(rf"Process(\d{{1,9}})has({_SIZE})memoryinuse")


def processes(text: str) -> dict[int, float]:
    """Return the bytes by PID that PyTorch lists when it runs out of memory."""
    return {int(pid): _number("bytes", size) for pid, size in _PROCESS.findall(text)}


def _number(name: str, text: str) -> float:
    if name.endswith("fraction"):
        return float(text)
    if not name.endswith("bytes"):
        return int(text.replace(",", ""))
    digits = text.rstrip("KMGiBbytes")
    value = float(digits.replace(",", "."))
    # With no unit it is the first half of "(22.06/23.56 GiB)", or old vLLM's raw bytes.
    return round(value * _UNITS.get(text[len(digits) :], GIB if value < MIB else 1))


def _compile(pattern: str) -> re.Pattern[str]:
    """Compile a pattern. `<<name>>` matches a figure, whose form depends on the name's ending."""

    def group(slot: re.Match[str]) -> str:
        return f"(?P<{slot[1]}>{_SHAPES.get(slot[1].rpartition('_')[2], _COUNT)})"

    return re.compile(re.sub(r"<<(\w+)>>", group, pattern.replace(" ", "")))


_opens = partial(Message, Role.OPENS)
_progress = partial(Message, Role.PROGRESS)
_traffic = partial(Message, Role.TRAFFIC)
_place = partial(Message, Role.PLACE)
_oom = partial(Message, Role.ERROR, error="oom")


def _error(engine: str, error: str, phrases: str, *patterns: str) -> Message:
    return Message(Role.ERROR, engine, Stage.UNKNOWN, phrases, *patterns, error=error)


_SETTINGS = (
    r"\bmodel(?:_path)?(?:=|':)'(?P<model>[^']{1,200})'",
    r"(?:gpu_memory_utilization|mem_fraction_static)(?:=|':)<<fraction>>[,})]",
    r"(?:max_model_len|max_seq_len)(?:=|':)<<max_model_len>>[,})]",
    r"(?:max_num_seqs|max_running_requests)(?:=|':)<<max_num_seqs>>[,})]",
    r"(?:tensor_parallel_size|\btp_size)(?:=|':)<<tensor_parallel_size>>[,})]",
    r"(?:enforce_eager|disable_cuda_graph)(?:=|':)(?P<eager>True)",
    r"\bquantization(?:=|':)'?(?!None)(?P<quantization>[\w-]{1,40})",
    r"kv_cache_dtype(?:=|':)'?(?P<kv_dtype>fp8)",
)
_FREE = r"^Free memory on device (?:\w{1,8}:<<gpu>>)? \(<<free_bytes>>/<<total_bytes>>\) on startup"
_ASKED = r"GPU memory utilization (?:is)? \(<<fraction>>, <<budget_bytes>>\)"

_VLLM = (
    _opens(VLLM, Stage.CONFIGURED, "non-default args:", *_SETTINGS),
    _opens(
        VLLM,
        Stage.BEGUN,
        "Initializing a V1 LLM engine|Initializing a V0 LLM engine|Initializing an LLM engine",
        *_SETTINGS,
    ),
    _progress(VLLM, Stage.LOADING, "Starting to load model|Loading model from scratch"),
    _progress(
        VLLM,
        Stage.PROFILING,
        "Model loading took|Loading model weights took",
        r"^\D{1,30} took <<weights_bytes>>",
    ),
    _progress(VLLM, Stage.PROFILING, "Estimated CUDA graph memory", r"^\D{1,30}: <<graph_bytes>>"),
    _progress(VLLM, Stage.CACHING, "Available KV cache memory:", r"^\D{1,30}: <<kv_cache_bytes>>"),
    _progress(
        VLLM,
        Stage.CACHING,
        "the current vLLM instance can use",
        r"total_gpu_memory \(<<total_bytes>>\) x gpu_memory_utilization \(<<fraction>>\)"
        r" = <<budget_bytes>>",
    ),
    _progress(
        VLLM,
        Stage.CACHING,
        "model weights take",
        r"take <<weights_bytes>>; non_torch_memory takes <<non_torch_bytes>>; PyTorch activation"
        r" peak memory takes <<activation_bytes>>; the rest \D{1,40} is <<kv_cache_bytes>>",
    ),
    _progress(
        VLLM, Stage.CACHING, "Overriding num_gpu_blocks", r"num_gpu_blocks_override=<<blocks>>"
    ),
    _progress(VLLM, Stage.WARMING, "GPU KV cache size", r"^\D{1,30}: <<kv_cache_tokens>> tokens"),
    _progress(
        VLLM, Stage.WARMING, "Maximum concurrency for", r"^\D{1,30} <<max_model_len>> tokens per"
    ),
    _progress(
        VLLM, Stage.WARMING, "Graph capturing finished", r"^.{1,40} secs, took <<graph_bytes>>"
    ),
    _progress(VLLM, Stage.WARMING, "Extended KV cache to", r"^.{1,40} \(<<final_cache_bytes>>\)"),
    _progress(
        VLLM,
        Stage.SERVING,
        "init engine (profile|Starting vLLM API server|Starting vLLM server|seconds to wake up",
    ),
    _progress(
        VLLM, Stage.ASLEEP, "Sleep mode freed", r"freed <<slept_bytes>> memory, <<kept_bytes>>"
    ),
    _traffic(
        VLLM,
        Stage.SERVING,
        "Avg prompt throughput",
        r"^.{1,99} Running: <<running_requests>> reqs",
    ),
    _error(VLLM, "not_enough_free", "Free memory on device", _FREE, _ASKED),
    _error(
        VLLM,
        "profiling_assertion",
        "Error in memory profiling",
        r"Initial free memory <<free_before_bytes>>, current free memory <<free_after_bytes>>",
        r"Initial used memory <<used_before_bytes>>, currently used memory <<used_after_bytes>>",
    ),
    _error(
        VLLM,
        "no_kv_memory",
        "No available memory for the cache blocks|Cannot auto-fit max_model_len",
    ),
    _error(
        VLLM,
        "kv_cache_too_small",
        "To serve at least one request|The model's max seq len",
        r"max seq len \(<<max_model_len>>\)",
        r"\(<<needed_bytes>> KV cache is needed",
        r"available KV cache memory \(<<kv_cache_bytes>>\)",
        r"estimated maximum model length is <<longest_tokens>>\.",
        r"stored in KV cache \(<<longest_tokens>>\)",
    ),
    _oom(VLLM, Stage.LOADING, "Failed to load model - not enough"),
    _oom(
        VLLM,
        Stage.WARMING,
        "CUDA out of memory occurred when warming up",
        r"with <<max_num_seqs>> dummy requests",
    ),
    _oom(VLLM, Stage.ASLEEP, "Call to wake_up method failed: CUDA"),
    _place(VLLM, Stage.LOADING, "Loading safetensors checkpoint"),
    _place(VLLM, Stage.PROFILING, ", in profile_run|, in determine_available_memory"),
    _place(VLLM, Stage.CACHING, ", in initialize_kv_cache|, in _allocate_kv_cache"),
    _place(VLLM, Stage.WARMING, ", in compile_or_warm_up_model"),
    _place(VLLM, Stage.CAPTURING, ", in capture_model|Capturing CUDA graph|Capturing cudagraphs"),
    _place(VLLM, Stage.SERVING, ", in run_busy_loop|EngineCore encountered a fatal error"),
    _place(VLLM, Stage.ASLEEP, ", in wake_up"),
    Message(
        Role.GAVE_UP,
        VLLM,
        Stage.UNKNOWN,
        "Engine core initialization failed|Engine process failed to start",
    ),
)

# This message begins like the not_enough_free error. The scanner tells them apart by what follows.
BREAKDOWN = _progress(
    VLLM,
    Stage.WARMING,
    "on startup. Desired",
    _FREE,
    _ASKED,
    r"usage is <<weights_bytes>> for weight",
    r"usage is <<consumed_bytes>> for consumed memory",
    r", <<activation_bytes>> for peak activation",
    r", <<non_torch_bytes>> for non-torch memory",
    r"and <<graph_bytes>> for CUDAGraph memory",
)

_SGLANG = (
    _opens(SGLANG, Stage.CONFIGURED, "server_args=ServerArgs(", *_SETTINGS),
    _progress(SGLANG, Stage.BEGUN, "Init torch distributed begin"),
    _progress(SGLANG, Stage.LOADING, "Load weight begin", r"^\D{1,30} mem=<<free_bytes>>"),
    _progress(
        SGLANG,
        Stage.CACHING,
        "Load weight end",
        r"^.{1,200}? avail mem=<<free_after_bytes>>(?:, mem usage=<<weights_bytes>>)?",
    ),
    _progress(
        SGLANG,
        Stage.WARMING,
        "KV Cache is allocated",
        r"^.{1,60} #tokens: <<kv_cache_tokens>>,"
        r" (?:KV size: <<kv_cache_bytes>>|K size: <<k_bytes>>, V size: <<v_bytes>>)",
    ),
    _progress(SGLANG, Stage.SERVING, "The server is fired up"),
    _traffic(SGLANG, Stage.SERVING, "Decode batch", r"req: <<running_requests>>,"),
    _error(
        SGLANG,
        "no_kv_memory",
        "Loaded weights leave no GPU memory|Not enough memory. Please try to increase",
        r"under --mem-fraction-static=<<fraction>>",
        r"Raise --mem-fraction-static above <<least_fraction>>",
    ),
    _error(SGLANG, "oom_serving", "Prefill out of memory. Try|Decode out of memory. Try"),
    _error(SGLANG, "unbalanced_gpus", "The memory capacity is unbalanced"),
    _place(SGLANG, Stage.CAPTURING, "cuda graph begin|CUDA graph begin|Capture cuda graph failed"),
    _place(SGLANG, Stage.SERVING, ", in event_loop_normal|, in event_loop_overlap"),
    _place(SGLANG, Stage.ASLEEP, ", in resume_memory_occupation"),
)

_LLAMA = (
    _opens(LLAMA, Stage.BEGUN, "ggml_cuda_init: found"),
    _progress(LLAMA, Stage.LOADING, "llama_model_loader: loaded meta data"),
    _progress(LLAMA, Stage.LOADING, "load_tensors: offloaded", r"^\D{1,30} <<gpu_layers>>/"),
    _progress(
        LLAMA,
        Stage.CACHING,
        "llama_context: n_ctx =|llama_new_context_with_model: n_ctx =",
        r"^\D{1,40} = <<max_model_len>>(?![\d.])",
    ),
    _progress(LLAMA, Stage.SERVING, "server is listening on"),
    _traffic(LLAMA, Stage.SERVING, "all slots are idle|launch_slot_"),
    _error(
        LLAMA,
        "oom",
        "alloc_buffer: allocating",
        r"^\D{1,30} <<tried_bytes>> on device <<gpu>>: cudaMalloc failed",
    ),
    _place(LLAMA, Stage.LOADING, "error loading model: unable to allocate"),
    _place(LLAMA, Stage.CACHING, "failed to allocate buffer for kv cache"),
    _place(LLAMA, Stage.WARMING, "ggml_gallocr_reserve_n|failed to allocate compute"),
)

_PYTORCH = (
    _error(
        "",
        "oom",
        "CUDA out of memory.|CUDA error: out of memory|CUDA Error: out of memory",
        r"Tried to allocate <<tried_bytes>>",
        r"GPU <<gpu>> has a total capaci?ty of <<total_bytes>> of which <<free_bytes>> is free",
        r"\(GPU <<gpu>>; <<total_bytes>> total capacity; <<torch_bytes>> already allocated;"
        r" <<free_bytes>> free",
        r"this process has <<own_bytes>> memory in use",
        r"allocated memory <<torch_bytes>> is allocated by PyTorch",
        r"and <<idle_bytes>> is reserved by PyTorch but unallocated",
    ),
    _place("", Stage.LOADING, ", in load_model|, in from_pretrained|, in load_state_dict"),
)

BY_PHRASE = {
    phrase: message
    for message in (*_VLLM, *_SGLANG, *_LLAMA, *_PYTORCH)
    for phrase in message.phrases
}
