"""The GPUs as NVML shows them in this container, asked in a child that may hang or crash."""

import contextlib
import importlib
import marshal
import os
import select
import signal
from collections.abc import Iterator
from typing import Any

_DEADLINE_SECONDS = 15
_MAX_OPEN_FILES = 4096

# uuid, index, name, capacity_bytes, free_bytes, unified, ledger_uuid. The two UUIDs differ only for
# a MIG compute instance that is not its GPU instance's first. Plain tuples cross processes.
Row = tuple[str, int, str, int, int, bool, str]


def discover_gpus() -> list[Row] | str:
    """The devices, or why there are none. Forks, so the caller must have no other thread."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            with contextlib.suppress(ImportError):
                importlib.import_module("pynvml")  # the launcher imports through an open file
            # A child that is stuck in the driver must not hold anybody's pipe open.
            os.dup2(writer, 3)
            _close_files_from(4)
            _lower_open_files_limit()
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            os.write(3, marshal.dumps(_ask()))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as answer:
        poller = select.poll()
        poller.register(answer, select.POLLIN)
        if not poller.poll(_DEADLINE_SECONDS * 1000):
            os.kill(pid, signal.SIGKILL)
            return f"NVML gave no answer in {_DEADLINE_SECONDS} s"
        try:
            rows: list[Row] | str = marshal.load(answer)
        except EOFError:
            return "NVML crashed"
    return rows


def _close_files_from(first: int) -> None:
    """Close only the files that are open.

    A container's limit can be 2**30, and without close_range(2) Python tries every number.
    """
    try:
        numbers = [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        numbers = list(range(_MAX_OPEN_FILES))
    for number in numbers:
        if number >= first:
            with contextlib.suppress(OSError):
                os.close(number)


def _lower_open_files_limit() -> None:
    """NVML may size a table by the limit. Only this child's is lowered, never the command's."""
    with contextlib.suppress(ImportError, OSError, ValueError):  # a minimal Python lacks the module
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, _MAX_OPEN_FILES), hard))


def _ask() -> list[Row] | str:
    os.environ.pop("NVML_MPS_DEVICE_ENUMERATION", None)  # it changes what a device is
    try:
        import pynvml

        pynvml.nvmlInit()
        rows = [row for i in range(pynvml.nvmlDeviceGetCount()) for row in _card(pynvml, i)]
        pynvml.nvmlShutdown()
    except Exception as error:  # pynvml's errors have no common base
        return f"NVML: {error}"
    return rows or "NVML shows no GPU"


def _card(nvml: Any, index: int) -> list[Row]:
    """A card, or its MIG instances. A lost one is left out, and the others keep their index."""
    try:
        card = nvml.nvmlDeviceGetHandleByIndex(index)
        instances = list(_instances(nvml, card))
        rows: list[Row] = []
        first_uuids: dict[int | None, str] = {}  # by GPU instance
        for handle in instances or [card]:
            uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
            instance = nvml.nvmlDeviceGetGpuInstanceId(handle) if instances else None
            ledger_uuid = first_uuids.setdefault(instance, uuid)
            rows.append((uuid, index, name, *_memory(nvml, handle), ledger_uuid))
    except nvml.NVMLError:
        return []
    return rows


def _instances(nvml: Any, card: Any) -> Iterator[Any]:
    with contextlib.suppress(nvml.NVMLError):
        if nvml.nvmlDeviceGetMigMode(card)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                with contextlib.suppress(nvml.NVMLError_NotFound):
                    yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)


def _memory(nvml: Any, handle: Any) -> tuple[int, int, bool]:
    with contextlib.suppress(nvml.NVMLError_NotSupported):
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
        except nvml.NVMLError_FunctionNotFound:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        if memory.total:
            return memory.total - getattr(memory, "reserved", 0), memory.free, False
    # Unified memory: the GPU's memory is the host's.
    with open("/proc/meminfo") as file:
        kib = {line.split()[0]: int(line.split()[1]) for line in file}
    return kib["MemTotal:"] * 1024, kib["MemAvailable:"] * 1024, True
