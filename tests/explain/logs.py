"""Logs composed in the engines' message formats, and the forms in which logs reach people."""

import gzip
import io
import json
import textwrap

from gpuledger.explain import Transcript
from gpuledger.explain.log.reading import read_log

GAVE_UP = "RuntimeError: Engine core initialization failed. See root cause above.\n"
NO_KV = "ValueError: No available memory for the cache blocks. Try increasing the fraction."
BAR = "\r\x1b[32m 50%|\u2588\u2588\u2588\u2588    | 1/2 [00:01<00:01]\x1b[0m\b\b"
READY = "init engine (profile, create kv cache, warmup model) took 18.40 s"


def vllm(*messages, at="04-17 21:05:30", process="EngineCore pid=88"):
    return "".join(f"({process}) INFO {at} [core.py:7] {message}\n" for message in messages)


def sglang(*messages):
    return "".join(f"[2025-04-17 21:05:30 TP0] {message}\n" for message in messages)


def begin(model="example/chat"):
    return f"Initializing a V1 LLM engine (v0.30.0) with config: model='{model}', dtype=auto"


def oom(holders="Including non-PyTorch memory, this process has 39.25 GiB", torch="37.10 GiB"):
    return (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 512.00 MiB. GPU 1 has a"
        f" total capacity of 39.50 GiB of which 130.00 MiB is free. {holders} memory in use. Of"
        f" the allocated memory {torch} is allocated by PyTorch, and 80.00 MiB is reserved by"
        " PyTorch but unallocated."
    )


def frame(function):
    return f'  File "/opt/engine/worker.py", line 41, in {function}'


def llama(*after):
    return "\n".join(
        [
            "ggml_cuda_init: found 1 CUDA devices:",
            "load_tensors: offloaded 41/41 layers to GPU",
            "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 6144.00 MiB on device 0:"
            " cudaMalloc failed: out of memory",
            *after,
            "",
        ]
    )


def service(name, log):
    return "".join(f"{name:<9} | {line}\n" for line in log.splitlines())


TOO_BIG = (
    vllm(
        begin(),
        "Model loading took 14.50 GiB memory and 22.0 seconds",
        "Available KV cache memory: -1.25 GiB",
        '    raise ValueError("No available memory for the cache blocks. "',
        NO_KV,
    )
    + f"{NO_KV}\n{GAVE_UP}"
)
NOT_FREE = (
    vllm(
        "ValueError: Free memory on device cuda:0 (30.10/44.40 GiB) on startup is less than desired"
        " GPU memory utilization (0.9, 39.96 GiB). Decrease GPU memory utilization."
    )
    + GAVE_UP
)
SPEECH = [
    service("speech-1", vllm(begin("example/speech"), at="04-17 21:05:02")),
    service("speech-1", vllm("Available KV cache memory: 2.10 GiB", at="04-17 21:05:28")),
]
EMBED = [
    service("embed-1", vllm(begin("example/embed"), at="04-17 21:05:03")),
    service("embed-1", vllm("Available KV cache memory: -2.40 GiB", NO_KV) + GAVE_UP),
]
HEALTHY = vllm(
    "Available KV cache memory: 20.00 GiB",
    "GPU KV cache size: 163,840 tokens, Maximum concurrency for 8,192 tokens per request: 20.00x",
    "Free memory on device (39.00/39.50 GiB) on startup. Desired GPU memory utilization is (0.8,"
    " 31.6 GiB). Actual usage is 10.4 GiB for consumed memory (weights + non-torch), 1.2 GiB for"
    " peak activation, and 0.4 GiB for CUDAGraph memory.",
    READY,
)

# name: (log, its one failure's kind, what the answer must say)
FAILURES = {
    "too big": (TOO_BIG, "no_kv_memory", ["1.25 GiB short", "budget at about 13.75 GiB", "race"]),
    "race": (
        SPEECH[0] + EMBED[0] + SPEECH[1] + EMBED[1],
        "no_kv_memory",
        ["overlaps that of speech-1", "speech-1 probably lost cache", "1. Start one engine at"],
    ),
    "not free": (NOT_FREE * 4, "not_enough_free", ["4 times", "14.30 GiB was", "utilization 0.65"]),
    "released": (
        vllm(
            "AssertionError: Error in memory profiling. Initial free memory 11.50 GiB, current free"
            " memory 15.75 GiB. This happens when other processes release GPU memory."
        ),
        "profiling_assertion",
        ["freed at least 4.25 GiB", "Start it again"],
    ),
    "released, in bytes": (
        vllm(
            "AssertionError: Error in memory profiling. Initial free memory 4294967296, current"
            " free memory 7516192768. This happens when the GPU memory was not cleaned up."
        ),
        "profiling_assertion",
        ["freed at least 3.00 GiB"],
    ),
    "long context": (
        vllm(
            "ValueError: To serve at least one request with the model's max seq len (65536), (8.00"
            " GiB KV cache is needed, which is larger than the available KV cache memory (5.00"
            " GiB). Based on the available memory, the estimated maximum model length is 40960."
        ),
        "kv_cache_too_small",
        ["3.00 GiB short", "--max-model-len 38912", "Clients are affected", "need to 4.00 GiB"],
    ),
    "long context, V0": (
        "ValueError: The model's max seq len (32768) is larger than the maximum number of tokens"
        " that can be stored in KV cache (20480). Try increasing the fraction.\n",
        "kv_cache_too_small",
        ["32,768 tokens", "--max-model-len 19456"],
    ),
    "mamba blocks": (
        vllm(
            "ValueError: max_num_seqs (512) exceeds available Mamba cache blocks (200). Each decode"
            " sequence requires one Mamba cache block."
        ),
        "kv_cache_too_small",
        ["200 Mamba blocks", "1. Set --max-num-seqs 194"],
    ),
    "override": (
        vllm(
            "Overriding num_gpu_blocks=9000 with num_gpu_blocks_override=10",
            "GPU KV cache size: 320 tokens",
            "Maximum concurrency for 8,192 tokens per request: 0.04x",
            READY,
        ),
        "block_override_too_small",
        ["take 256 blocks, plus the null block", "override 257", "No neighbour"],
    ),
    "loading": (
        vllm("Starting to load model example/chat...")
        + "Loading shards:  10% Completed | 1/10 [00:01<00:09]\rLoading shards:  20% Completed |"
        " 2/10 [00:02<00:08]"
        + vllm(
            oom("Process 700 has 27.00 GiB memory in use. Process 912 has 12.30 GiB", "11.9 GiB")
        ),
        "oom_loading",
        ["912 is probably the engine", "process 700 with 27.00 GiB", "settings will not help"],
    ),
    "profiling": (
        vllm("Model loading took 36.00 GiB memory", frame("profile_run"), oom()),
        "oom_warmup",
        ["activations", "fraction will not help", "--max-num-batched-tokens"],
    ),
    "graphs": (
        vllm("non-default args: {'gpu_memory_utilization': 0.97}", process="APIServer pid=1")
        + vllm(begin(), "Available KV cache memory: 9.00 GiB", frame("capture_model"), oom()),
        "oom_warmup",
        ["CUDA graphs", "--gpu-memory-utilization 0.93", "--enforce-eager"],
    ),
    "sampler": (
        vllm(
            oom(),
            "RuntimeError: CUDA out of memory occurred when warming up sampler with 512 dummy"
            " requests. Please try lowering `max_num_seqs`.",
        ),
        "oom_warmup",
        ["--max-num-seqs 256"],
    ),
    "serving": (
        vllm(
            READY, "Avg prompt throughput: 9.5 tokens/s, Running: 30 reqs, Waiting: 2 reqs", oom()
        ),
        "oom_serving",
        ["its own spike", "1. Lower --gpu-memory-utilization by 0.04", "--max-num-seqs 15"],
    ),
    "waking": (
        vllm(
            READY,
            "Sleep mode freed 21.50 GiB memory, 0.90 GiB memory is still in use.",
            frame("run_busy_loop"),
            frame("wake_up"),
            "RuntimeError: CUDA Error: out of memory at /src/cumem_allocator.cpp:70",
        ),
        "oom_waking",
        ["21.50 GiB that it freed", "gpuledger turn"],
    ),
    "sglang ranks": (
        sglang("RuntimeError: The memory capacity is unbalanced. Some GPUs may be occupied."),
        "unbalanced_gpus",
        ["a neighbour holds memory on one GPU", "unequal size"],
    ),
    "sglang weights": (
        sglang(
            "Load weight begin. avail mem=40.00 GB",
            "Load weight end. type=Chat, avail mem=12.00 GB, mem usage=28.00 GB.",
            "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
        ),
        "no_kv_memory",
        ["--mem-fraction-static 0.75", "--tp-size 2"],
    ),
    "sglang graphs": (
        sglang("Load weight begin. avail mem=39.00 GB", "Capture cuda graph begin.", oom()),
        "oom_warmup",
        ["Lower --mem-fraction-static", "--disable-cuda-graph"],
    ),
    "sglang pool": (
        sglang(
            "Decode batch, #running-req: 64, #token: 90000, token usage: 0.99",
            "RuntimeError: Decode out of memory. Try to lower your batch size.",
        ),
        "oom_serving",
        ["--max-running-requests 32", "Raise --mem-fraction-static"],
    ),
    "only a process tag": (vllm(oom()), "oom_serving", ["1. Lower --gpu-memory-utilization"]),
    "one huge tensor": (
        vllm(READY, oom().replace("512.00 MiB", "96.00 GiB")),
        "oom_serving",
        ["96.00 GiB, on a card of 39.50 GiB", "fraction will not help"],
    ),
    "llama weights": (
        llama("llama_model_load: error loading model: unable to allocate CUDA0 buffer"),
        "oom_loading",
        ["6.00 GiB more", "--n-gpu-layers below 41"],
    ),
    "llama cache": (
        llama("llama_init_from_model: failed to allocate buffer for kv cache"),
        "no_kv_memory",
        ["--ctx-size", "Clients are affected", "q8_0"],
    ),
    "llama compute": (
        llama("graph_reserve: failed to allocate compute buffers"),
        "oom_warmup",
        ["--ubatch-size"],
    ),
    "old pytorch": (
        "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 11.00 GiB total"
        " capacity; 9.00 GiB already allocated; 1.25 GiB free; 9.20 GiB reserved in total)\n",
        "oom_serving",
        ["(likely)", "with 1.25 GiB free", "does not show whether", "smaller batches"],
    ),
}


def _each(change):
    return lambda log: "".join(change(line) + "\n" for line in log.split("\n")[:-1])


def _prefix(prefix):
    return _each(lambda line: prefix + line)


def _colour(escape):
    return lambda log: log.replace("(Eng", f"{escape}[0;36m(Eng").replace(
        ") INFO", f"){escape}[0;0m {escape}[32mINFO{escape}[0m"
    )


def _docker(line):
    entry = {"log": line + "\n", "stream": "stderr", "time": "2025-04-17T21:05:30.123456789Z"}
    return json.dumps(entry, separators=(",", ":")).replace(">", "\\u003e")


def cut_at(width):
    return _each(lambda line: "\n".join(line[n : n + width] for n in range(0, len(line), width)))


def filled_to(width):
    return _each(lambda line: textwrap.fill(line, width))


COLOURS = {escape: _colour(escape) for escape in ("\x1b", "^[", "\\u001b", "#033", "\\x1b")}
PREFIXES = {
    "ray": _each(lambda line: line.replace("(Eng", "(Actor pid=5, ip=10.0.0.2) (Eng", 1)),
    "compose": lambda log: log if "-1  | " in log else _prefix("\x1b[33mllm-1  |\x1b[0m ")(log),
    "docker -t": _prefix("2025-04-17T21:05:30.123456789Z "),
    "cri": _prefix("2025-04-17T23:05:30.123456789+02:00 stderr F "),
    "journald": _prefix("Apr 17 21:05:30 gpu7 engine[4410]: "),
    "quote": _prefix("> "),
    "docker json": _each(_docker),
}
ENCODINGS = {
    "crlf": lambda log: log.replace("\n", "\r\n").encode(),
    "bom": lambda log: log.encode("utf-8-sig"),
    "powershell": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": lambda log: log.encode("utf-16-be"),
    "latin-1": lambda log: f"d\xe9marr\xe9\n{log}".encode("latin-1"),
    "utf-32": lambda log: log.encode("utf-32"),
    "utf-32 with no mark": lambda log: log.encode("utf-32-le"),
    "cp1251": lambda log: ("\u041e\u0448\u0438\u0431\u043a\u0430\n" * 99 + log).encode("cp1251"),
    "progress bars, cut": lambda log: (BAR * 99 + "\n" + log + "\u2588").encode()[:-1],
    "hole": lambda log: b"restarted\n" + bytes(3001) + log.encode(),
    "gzip": lambda log: gzip.compress(log.encode()),
    "gzip of utf-16": lambda log: gzip.compress(log.encode("utf-16")),
    "web page": lambda log: log.replace(" ", "\xa0").encode(),
    "copytruncate": lambda log: bytes(200_000) + log.encode(),
    "no newlines": lambda log: log.replace("\n", " ").encode(),
}


def read(log):
    transcript = Transcript()
    data = log if isinstance(log, bytes) else log.encode()
    read_log(io.BufferedReader(io.BytesIO(data)), transcript)
    return transcript


def failures(log, *look_up):
    return json.loads(read(log).report(*look_up).as_json())["failures"]


def mover(net_bytes, peak_bytes=None, name="trainer", pid=4242):
    who = {"pid": pid, "name": name, "lease": None, "lease_id": None, "container": None}
    return {"gpu": "GPU-a", **who, "bytes": net_bytes, "peak_bytes": peak_bytes or net_bytes}


def prose(lines):
    return " ".join(" ".join(lines).split())


def answer(log):
    return prose(read(log).report().lines(79))


def gist(log):
    """All of the answer but for the engine's name, which prefixes change."""
    return [{**failure, "source": None} for failure in failures(log)]
