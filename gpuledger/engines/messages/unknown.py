"""Allocation failures in a wording that no other module knows. The rest of the line decides."""

import re
from enum import Enum, auto

from gpuledger.engines.messages.message import Message, Role, StartStage

SUSPECT = Message(
    Role.SUSPECT,
    StartStage.UNKNOWN,
    "out of memory|Out of memory|Out of Memory|Out Of Memory|OutOfMemory|OUT_OF_MEMORY"
    "|out of device memory|out of GPU memory|OutOfDeviceMemory|OUT_OF_DEVICE_MEMORY"
    "|ALLOC_FAILED|ErrorMemoryAllocation|OOM when allocating|CUDA OOM|ailed to allocate"
    "|nable to allocate|annot allocate memory|can't allocate memory|llocation failed"
    "|nsufficient GPU memory|nsufficient memory|ot enough GPU memory|ot enough memory"
    "|requires more system memory",
    error="oom",
)
MESSAGES = (SUSPECT,)

_ADVICE = (
    r"(?i)\b(?:if|may|might|avoid|prevent|case|risk|lead|except|catch|no)\b[^:]{0,80}$"
    r"|\bskipping tactic\b"
)
_ROUTINE = r"\b(?:INFO|DEBUG)\b"
_TROUBLE = r"Error|error|ERROR|Exception"
_WARNING = r"\bWARN|\b[Ww]arning\b|\[W\]"
_HOST = (
    r"(?i)\b(?:pinned|heap|system memory|killed process|errno 12)\b"
    r"|(?:\b|_)(?:host|cpu)(?:\b|_buffer)|CPUAllocator"
)
_GPU = (
    r"(?i:cuda|gpu|vram|cublas|cudnn|cufft|rocm|vulkan|device|sycl|metal)"
    r"|\b(?:HIP|[XNH]PU|MPS|TRT|Xla)|\bhip[A-Z]|\bvk[A-Z:]|BFCArena|RESOURCE_EXHAUSTED"
)


class Judgement(Enum):
    """What a line with a suspect phrase reports."""

    NOTHING = auto()
    GPU_FAILURE = auto()
    HOST_FAILURE = auto()
    UNCLEAR = auto()  # it is only a warning, or does not say which memory


def judge(before: str, rest: str) -> Judgement:
    """Judge a line. `rest` begins with the suspect phrase."""
    line = before + rest
    is_trouble = re.search(_TROUBLE, line)
    if re.search(_ADVICE, before) or (re.search(_ROUTINE, before) and not is_trouble):
        return Judgement.NOTHING
    if re.search(_HOST, line):
        return Judgement.HOST_FAILURE
    if re.search(_GPU, line) and (is_trouble or not re.search(_WARNING, before)):
        return Judgement.GPU_FAILURE
    return Judgement.UNCLEAR
