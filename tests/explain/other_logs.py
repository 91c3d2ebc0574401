"""Logs composed in the formats of the engines other than vLLM and SGLang."""

from tests.explain.logs import frame, oom


def lines(*texts):
    return "".join(f"{text}\n" for text in texts)


def slog(message, fields="", source="server.go:88", level="INFO"):
    return f'time=2025-04-17T21:05:30.120Z level={level} source={source} msg="{message}" {fields}'


def offload(on_gpu, available="[7.5 GiB]", asked=-1, layers=41):
    return slog(
        "offload to cuda",
        f'layers.requested={asked} layers.model={layers} layers.offload={on_gpu} layers.split=""'
        f' memory.available="{available}" memory.required.full="12.5 GiB"',
    )


def load(on_gpu, layers=41):
    return (
        "llama_model_loader: loaded meta data with 30 key-value pairs and 400 tensors",
        "ggml_cuda_init: found 1 CUDA devices:",
        f"load_tensors: offloaded {on_gpu}/{layers} layers to GPU",
        "llama_context: n_ctx      = 4096",
    )


def tgi(text, level="INFO", part="launcher"):
    return f"2025-04-17T21:05:30.120044Z {level} text_generation_{part}: {text}"


def not_created(component):
    return lines(
        "RuntimeError: Executor creation failed due to insufficient GPU memory.",
        "",
        f"The following component could not be created: {component}",
        "Total GPU memory (GiB): 39.50",
        "Free GPU memory before component creation attempt (GiB): 3.25",
    )


CARD = slog(
    "inference compute", 'id=GPU-1a library=cuda name="L4" total="22.0 GiB" available="21.8 GiB"'
)
RUNNER_STARTED = slog("llama runner started in 4.02 seconds")
LISTENING = "0.09.100.200 I srv  llama_server: listening on http://127.0.0.1:8080"
MALLOC = (
    "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 900.00 MiB on device 0: cudaMalloc"
    " failed: out of memory"
)
TERMINATED = slog(
    "error loading llama server",
    'error="llama runner process has terminated: cudaMalloc failed: out of memory"',
    "sched.go:40",
    "ERROR",
)
RETRYING = "compute buffer allocation failed, retrying without pipeline parallelism"
TRT = "[04/17/2025-21:05:30] [TRT-LLM] [E]"

# name: (log, its one failure's kind, what the answer must say)
FAILURES = {
    "ollama, client": (
        lines("Error: llama runner process has terminated: CUDA error: out of memory"),
        "oom_loading",
        ["1. Ollama's estimate was too low", "OLLAMA_GPU_OVERHEAD", "num_gpu"],
    ),
    "ollama, cache": (
        lines(offload(41), *load(41), MALLOC, "failed to allocate buffer for kv cache", TERMINATED),
        "no_kv_memory",
        ["1. Set a lower num_ctx", "OLLAMA_KV_CACHE_TYPE=q8_0", "num_gpu below 41"],
    ),
    "ollama, serving": (
        lines(offload(41), *load(41), RUNNER_STARTED, "CUDA error: out of memory"),
        "oom_serving",
        ["while serving", "num_batch", "OLLAMA_NUM_PARALLEL"],
    ),
    "ggml, no stage": (
        lines("ggml_cuda_init: found 2 CUDA devices:", "job 7 begins", MALLOC),
        "oom_serving",
        ["stage is unknown", "--ctx-size"],
    ),
    "tgi, warm-up": (
        lines(
            tgi("Method Warmup encountered an error.", "ERROR"),
            oom(),
            "RuntimeError: Not enough memory to handle 8192 prefill tokens.",
            "Error: WebserverFailed",
        ),
        "oom_warmup",
        ["1. Set --max-batch-prefill-tokens 4096", "--num-shard 2"],
    ),
    "tgi, loading": (
        lines(tgi("Error when initializing model", "ERROR"), oom(), "Error: ShardCannotStart"),
        "oom_loading",
        ["--quantize eetq"],
    ),
    "tgi, serving": (
        lines(tgi("Setting max batch total tokens to 90000", part="router"), oom()),
        "oom_serving",
        ["1. Lower --cuda-memory-fraction", "--max-batch-size"],
    ),
    "tensorrt, loading": (
        lines(f"{TRT} Error executing load_single_module with args ('mlp', Linear()): {oom()}"),
        "oom_loading",
        ["FP8 checkpoint", "--tp_size 2"],
    ),
    "tensorrt, model": (not_created("Model"), "oom_loading", ["3.25 GiB of 39.50 GiB was free"]),
    "tensorrt, cache": (not_created("KV cache"), "oom_warmup", ["--free_gpu_memory_fraction"]),
    "tensorrt, trial cache": (
        lines(oom()) + not_created("Initial KV Cache (temporary for KV cache size estimation)"),
        "oom_warmup",
        ["1. Halve --max_num_tokens", "fraction will not help"],
    ),
    "tensorrt, runtime": (
        lines(
            "[TensorRT-LLM][INFO] Allocated 9.00 GiB for max tokens in paged KV cache (70000).",
            "INFO:     Application startup complete.",
            "[TensorRT-LLM][ERROR] CUDA runtime error in ::cudaMalloc(ptr, n): out of memory",
        ),
        "oom_serving",
        ["while serving", "--max_batch_size"],
    ),
    "nccl": (
        lines("node4:90:95 [3] include/alloc.h:102 NCCL WARN Cuda failure 2 'out of memory'"),
        "oom_serving",
        ["was NCCL's", "NCCL_MAX_NCHANNELS", "stage is unknown"],
    ),
    "whisper, loading": (
        lines(
            "    self.model = ctranslate2.models.Whisper(",
            "RuntimeError: CUDA failed with error out of memory",
        ),
        "oom_loading",
        ["int8_float16"],
    ),
    "whisper on windows": (
        lines(
            r'  File "faster_whisper\transcribe.py", line 9, in __init__',
            "RuntimeError: CUDA failed with error out of memory",
        ),
        "oom_loading",
        ["while loading weights"],
    ),
    "llama, huge cache": (
        lines(MALLOC.replace("900.00", "90000.00"), "failed to allocate buffer for kv cache"),
        "no_kv_memory",
        ["1. Set a lower --ctx-size"],
    ),
    "whisper, serving": (
        lines(frame("generate_segments"), "RuntimeError: CUDA failed with error out of memory"),
        "oom_serving",
        ["while serving", "beam_size"],
    ),
    "ollama, no line from the allocator": (
        lines("llama-server process has terminated: error loading model: unable to allocate ROCm0"),
        "oom_loading",
        ["while loading weights", "num_gpu"],
    ),
    "ollama, only its runner's lines": (
        lines(MALLOC, '[GIN] 2025/04/17 - 21:05:30 | 500 | 2.1s | ::1 | POST "/api/generate"'),
        "oom_serving",
        ["OLLAMA_GPU_OVERHEAD"],
    ),
    "llama, a buffer for a request": (
        lines(*load(41), LISTENING, MALLOC, "graph_reserve: failed to allocate compute buffers"),
        "oom_serving",
        ["while serving"],
    ),
    "llama, a failed retry": (
        lines(*load(41), MALLOC, RETRYING, MALLOC),
        "oom_warmup",
        ["--ubatch-size"],
    ),
    "tensorrt, building the model": (
        lines(f"{TRT} Failed to initialize executor", frame("_load_model"), oom()),
        "oom_loading",
        ["while loading weights"],
    ),
    "tensorrt, under Triton": (
        lines(
            f"error when creating modelInstanceState: {TRT} CUDA runtime error in f: out of memory"
        ),
        "oom_loading",
        ["2. Run fewer sequences at once, with a lower --max_batch_size"],
    ),
    "tgi, the router's line": (
        lines("Unable to warmup model: Allocation would exceed allowed memory. Requested : 2 GiB"),
        "oom_warmup",
        ["2.00 GiB more", "--max-batch-prefill-tokens"],
    ),
    "whisper, encoding": (
        lines(
            '  File "faster_whisper/transcribe.py", line 9, in encode',
            "RuntimeError: CUDA failed with error out of memory",
        ),
        "oom_serving",
        ["while serving"],
    ),
    "rocm": (
        lines(
            oom("Process 31 has 9.00 GiB memory in use. Besides, this process has 30.20 GiB")
            .replace("CUDA", "HIP")
            .replace("80.00 MiB", "3.00 GiB")
        ),
        "oom_serving",
        ["process 31 with 9.00 GiB", "rocm-smi", "PYTORCH_HIP_ALLOC_CONF"],
    ),
}
