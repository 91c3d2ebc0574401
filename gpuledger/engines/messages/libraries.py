"""The messages that any engine may print: PyTorch's, CUDA's, NCCL's, TensorRT's and Python's."""

from gpuledger.engines.messages.message import (
    Message,
    Role,
    StartStage,
    compiled,
    died,
    number,
    oom,
    place,
    stopping,
)

NCCL, ROCM = "NCCL", "ROCm"

_PYTORCH = (
    r"Tried to allocate <<tried_bytes>>",
    r"GPU <<gpu>> has a total capaci?ty of <<total_bytes>> of which <<free_bytes>> is free",
    r"\(GPU <<gpu>>; <<total_bytes>> total capacity; <<torch_bytes>> already allocated;"
    r" <<free_bytes>> free",
    r"this process has <<own_bytes>> memory in use",
    r"allocated memory <<torch_bytes>> is allocated by PyTorch",
    r"and <<idle_bytes>> is reserved by PyTorch but unallocated",
)

KILLED = died(
    StartStage.UNKNOWN, "Killed", only_after=r": line \d{1,6}: \d{1,9}"
)  # a shell says so

MESSAGES = (
    oom(
        StartStage.UNKNOWN,
        "CUDA out of memory.|CUDA error: out of memory|CUDA Error: out of memory"
        "|cudaMalloc failed: out of memory|Cuda Runtime (out of memory)",
        *_PYTORCH,
    ),
    oom(
        StartStage.UNKNOWN,
        "HIP out of memory.|HIP error: out of memory|ROCm error: out of memory",
        *_PYTORCH,
        library=ROCM,
    ),
    oom(StartStage.UNKNOWN, "would exceed allowed memory", r"Requested : <<tried_bytes>>"),
    oom(StartStage.UNKNOWN, "CUDA runtime error", only_if=r".{0,300}?: out of memory"),
    oom(StartStage.UNKNOWN, "Requested amount of GPU memory", r"^\D{1,40} \(<<tried_bytes>>\)"),
    oom(
        StartStage.UNKNOWN,
        "Cuda failure 'out of memory'|Cuda failure 2 'out of memory'|Failed to CUDA calloc",
        r"^Failed to CUDA calloc (?:async)? <<tried_bytes>>",
        library=NCCL,
    ),
    place(
        StartStage.LOADING,
        ", in load_model|, in load_weights|, in from_pretrained|, in load_state_dict"
        "|, in _load_model|, in make_layers|, in create_weights|, in process_weights_after_loading",
    ),
    Message(Role.EXCEPTION, StartStage.UNKNOWN, "Error:|Exception:|CUDA error:"),
    stopping("KeyboardInterrupt"),
    died(StartStage.UNKNOWN, "Segmentation fault|(core dumped)|[Errno 98]"),
    KILLED,
)


def processes(text: str) -> dict[int, float]:
    """Return the bytes by PID that PyTorch lists when it runs out of memory."""
    listed = compiled(r"Process (\d{1,9}) has <<size_bytes>> memory in use").findall(text)
    return {int(pid): number("bytes", size) for pid, size in listed}
