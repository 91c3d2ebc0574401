"""The messages of vLLM, SGLang, PyTorch and llama.cpp that concern GPU memory.

Phrases and patterns are written here as the engines print them. White space is removed from both
the pattern and the log before matching, so it does not matter where a terminal wrapped a line.
"""

import re
from enum import Enum, IntEnum, auto
from functools import partial
from typing import NamedTuple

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


class Message(NamedTuple):
    """One kind of log line."""

    role: Role
    stage: Stage
    phrases: list[str]  # any of these identifies it
    patterns: list[re.Pattern[str]]  # these read its figures, from the phrase onwards
    error: str  # the kind of failure that it reports, or "oom" if that depends on the stage
    engine: str = ""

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


def _message(role: Role, stage: Stage, phrases: str, *patterns: str, error: str = "") -> Message:
    """Build a message. `phrases` has `|` between its alternatives."""
    alternatives = phrases.replace(" ", "").split("|")
    return Message(role, stage, alternatives, list(map(_compile, patterns)), error)


_opens = partial(_message, Role.OPENS)
_progress = partial(_message, Role.PROGRESS)
_traffic = partial(_message, Role.TRAFFIC)
_place = partial(_message, Role.PLACE)
_oom = partial(_message, Role.ERROR, error="oom")
_gave_up = partial(_message, Role.GAVE_UP)


def _error(error: str, phrases: str, *patterns: str) -> Message:
    return _message(Role.ERROR, Stage.UNKNOWN, phrases, *patterns, error=error)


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
    _opens(Stage.CONFIGURED, "non-default args:", *_SETTINGS),
    _opens(
        Stage.BEGUN,
        "Initializing a V1 LLM engine|Initializing a V0 LLM engine|Initializing an LLM engine",
        *_SETTINGS,
    ),
    _progress(Stage.LOADING, "Starting to load model|Loading model from scratch"),
    _progress(
        Stage.PROFILING,
        "Model loading took|Loading model weights took",
        r"^\D{1,30} took <<weights_bytes>>",
    ),
    _progress(Stage.PROFILING, "Estimated CUDA graph memory", r"^\D{1,30}: <<graph_bytes>>"),
    _progress(Stage.CACHING, "Available KV cache memory:", r"^\D{1,30}: <<kv_cache_bytes>>"),
    _progress(
        Stage.CACHING,
        "the current vLLM instance can use",
        r"total_gpu_memory \(<<total_bytes>>\) x gpu_memory_utilization \(<<fraction>>\)"
        r" = <<budget_bytes>>",
    ),
    _progress(
        Stage.CACHING,
        "model weights take",
        r"take <<weights_bytes>>; non_torch_memory takes <<non_torch_bytes>>; PyTorch activation"
        r" peak memory takes <<activation_bytes>>; the rest \D{1,40} is <<kv_cache_bytes>>",
    ),
    _progress(Stage.CACHING, "Overriding num_gpu_blocks", r"num_gpu_blocks_override=<<blocks>>"),
    _progress(Stage.WARMING, "GPU KV cache size", r"^\D{1,30}: <<kv_cache_tokens>> tokens"),
    _progress(Stage.WARMING, "Maximum concurrency for", r"^\D{1,30} <<max_model_len>> tokens per"),
    _progress(Stage.WARMING, "Graph capturing finished", r"^.{1,40} secs, took <<graph_bytes>>"),
    _progress(Stage.WARMING, "Extended KV cache to", r"^.{1,40} \(<<final_cache_bytes>>\)"),
    _progress(
        Stage.SERVING,
        "init engine (profile|Starting vLLM API server|Starting vLLM server|seconds to wake up",
    ),
    _progress(Stage.ASLEEP, "Sleep mode freed", r"freed <<slept_bytes>> memory, <<kept_bytes>>"),
    _traffic(
        Stage.SERVING, "Avg prompt throughput", r"^.{1,99} Running: <<running_requests>> reqs"
    ),
    _error("not_enough_free", "Free memory on device", _FREE, _ASKED),
    _error(
        "profiling_assertion",
        "Error in memory profiling",
        r"Initial free memory <<free_before_bytes>>, current free memory <<free_after_bytes>>",
        r"Initial used memory <<used_before_bytes>>, currently used memory <<used_after_bytes>>",
    ),
    _error(
        "no_kv_memory", "No available memory for the cache blocks|Cannot auto-fit max_model_len"
    ),
    _error(
        "kv_cache_too_small",
        "To serve at least one request|The model's max seq len",
        r"max seq len \(<<max_model_len>>\)",
        r"\(<<needed_bytes>> KV cache is needed",
        r"available KV cache memory \(<<kv_cache_bytes>>\)",
        r"estimated maximum model length is <<longest_tokens>>\.",
        r"stored in KV cache \(<<longest_tokens>>\)",
    ),
    _oom(Stage.LOADING, "Failed to load model - not enough"),
    _oom(
        Stage.WARMING,
        "CUDA out of memory occurred when warming up",
        r"with <<max_num_seqs>> dummy requests",
    ),
    _oom(Stage.ASLEEP, "Call to wake_up method failed: CUDA"),
    _place(Stage.LOADING, "Loading safetensors checkpoint"),
    _place(Stage.PROFILING, ", in profile_run|, in determine_available_memory"),
    _place(Stage.CACHING, ", in initialize_kv_cache|, in _allocate_kv_cache"),
    _place(Stage.WARMING, ", in compile_or_warm_up_model"),
    _place(Stage.CAPTURING, ", in capture_model|Capturing CUDA graph|Capturing cudagraphs"),
    _place(Stage.SERVING, ", in run_busy_loop|EngineCore encountered a fatal error"),
    _place(Stage.ASLEEP, ", in wake_up"),
    _gave_up(Stage.UNKNOWN, "Engine core initialization failed|Engine process failed to start"),
)

# This message begins like the not_enough_free error. The scanner tells them apart by what follows.
BREAKDOWN = _progress(
    Stage.WARMING,
    "on startup. Desired",
    _FREE,
    _ASKED,
    r"usage is <<weights_bytes>> for weight",
    r"usage is <<consumed_bytes>> for consumed memory",
    r", <<activation_bytes>> for peak activation",
    r", <<non_torch_bytes>> for non-torch memory",
    r"and <<graph_bytes>> for CUDAGraph memory",
)._replace(engine=VLLM)

_SGLANG = (
    _opens(Stage.CONFIGURED, "server_args=ServerArgs(", *_SETTINGS),
    _progress(Stage.BEGUN, "Init torch distributed begin"),
    _progress(Stage.LOADING, "Load weight begin", r"^\D{1,30} mem=<<free_bytes>>"),
    _progress(
        Stage.CACHING,
        "Load weight end",
        r"^.{1,200}? avail mem=<<free_after_bytes>>(?:, mem usage=<<weights_bytes>>)?",
    ),
    _progress(
        Stage.WARMING,
        "KV Cache is allocated",
        r"^.{1,60} #tokens: <<kv_cache_tokens>>,"
        r" (?:KV size: <<kv_cache_bytes>>|K size: <<k_bytes>>, V size: <<v_bytes>>)",
    ),
    _progress(Stage.SERVING, "The server is fired up"),
    _traffic(Stage.SERVING, "Decode batch", r"req: <<running_requests>>,"),
    _error(
        "no_kv_memory",
        "Loaded weights leave no GPU memory|Not enough memory. Please try to increase",
        r"under --mem-fraction-static=<<fraction>>",
        r"Raise --mem-fraction-static above <<least_fraction>>",
    ),
    _error("oom_serving", "Prefill out of memory. Try|Decode out of memory. Try"),
    _error("unbalanced_gpus", "The memory capacity is unbalanced"),
    _place(Stage.CAPTURING, "cuda graph begin|CUDA graph begin|Capture cuda graph failed"),
    _place(Stage.SERVING, ", in event_loop_normal|, in event_loop_overlap"),
    _place(Stage.ASLEEP, ", in resume_memory_occupation"),
)

_LLAMA = (
    _opens(Stage.BEGUN, "ggml_cuda_init: found"),
    _progress(Stage.LOADING, "llama_model_loader: loaded meta data"),
    _progress(Stage.LOADING, "load_tensors: offloaded", r"^\D{1,30} <<gpu_layers>>/"),
    _progress(
        Stage.CACHING,
        "llama_context: n_ctx =|llama_new_context_with_model: n_ctx =",
        r"^\D{1,40} = <<max_model_len>>(?![\d.])",
    ),
    _progress(Stage.SERVING, "server is listening on"),
    _traffic(Stage.SERVING, "all slots are idle|launch_slot_"),
    _error(
        "oom",
        "alloc_buffer: allocating",
        r"^\D{1,30} <<tried_bytes>> on device <<gpu>>: cudaMalloc failed",
    ),
    _place(Stage.LOADING, "error loading model: unable to allocate"),
    _place(Stage.CACHING, "failed to allocate buffer for kv cache"),
    _place(Stage.WARMING, "ggml_gallocr_reserve_n|failed to allocate compute"),
)

_PYTORCH = (
    _error(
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
    _place(Stage.LOADING, ", in load_model|, in from_pretrained|, in load_state_dict"),
)

BY_PHRASE = {
    phrase: message._replace(engine=engine)
    for engine, messages in {VLLM: _VLLM, SGLANG: _SGLANG, LLAMA: _LLAMA, "": _PYTORCH}.items()
    for message in messages
    for phrase in message.phrases
}
