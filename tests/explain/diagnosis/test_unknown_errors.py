"""An allocation failure in an unknown wording is quoted, and never denied."""

import pytest

from tests.explain import logs
from tests.explain.logs import ENCODINGS, PREFIXES, answer, failures

ON_THE_GPU = [
    "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 1,024 bytes",
    "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 900 bytes.",
    "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 4096",
    "torch.OutOfMemoryError: XPU out of memory. Tried to allocate 20.00 MiB.",
    'Error: DriverError(CUDA_ERROR_OUT_OF_MEMORY, "out of memory")',
    "vk::Device::allocateMemory: ErrorOutOfDeviceMemory",
]


@pytest.mark.parametrize("line", ON_THE_GPU)
def test_a_failure_on_the_gpu_is_quoted_at_an_unknown_stage(line):
    log = f"job begins\n{line}\njob ends\n"
    [failure] = failures(log)
    assert f"`{line}`" in failure["cause"]
    assert "stage is unknown" in failure["cause"]
    for form in PREFIXES.values():
        assert logs.gist(form(log)) == logs.gist(log)
    for form in [*ENCODINGS.values(), logs.cut_at(41), logs.filled_to(41)]:
        assert "No GPU memory failure" not in answer(form(log))


@pytest.mark.parametrize(
    ("line", "remark"),
    [
        ("kernel: Out of memory: Killed process 812 (python3)", "host's memory"),
        ("Error: model requires more system memory (40 GiB) than is available", "host's memory"),
        ("worker 3: out of memory", "perhaps not on the GPU"),
        ("WARNING failed to allocate a GPU staging buffer, using less", "perhaps not on the GPU"),
    ],
)
def test_another_failure_is_only_quoted(line, remark):
    assert failures(line) == []
    assert remark in answer(line)
    assert line in answer(line)


@pytest.mark.parametrize(
    "line",
    [
        "    except torch.cuda.OutOfMemoryError:",
        "WARNING A long context may cause the GPU to run out of memory.",
        "INFO Received request 4: prompt: 'why is my GPU out of memory'",
    ],
)
def test_talk_about_running_out_is_no_failure(line):
    assert answer(line) == answer("")


def test_a_known_error_wins_and_a_known_stage_is_kept():
    assert failures(ON_THE_GPU[0] + "\n" + logs.oom()) == failures(logs.oom())
    assert len(failures(logs.TOO_BIG + ON_THE_GPU[0])) == 1
    [failure] = failures(logs.vllm("Starting to load model example/chat...") + ON_THE_GPU[0])
    assert failure["kind"] == "oom_loading"


def test_a_quotation_is_bounded():
    [failure] = failures("x " * 9000 + ON_THE_GPU[0] + " y" * 9000)
    assert "ALLOC_FAILED" in failure["cause"]
    assert len(failure["cause"]) < 600
