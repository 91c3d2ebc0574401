"""The NVIDIA backend. No other module calls NVML."""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import pynvml as nv

from gpuledger.gpus.backend import Call, CardError, Discovery, OnCard, PhysicalCard, Sizes
from gpuledger.gpus.model import Gpu
from gpuledger.gpus.nvidia.driver import FIRST_WITH_LISTS, parse_version
from gpuledger.linux import proc

_MAX_OPEN_FILES = 4096
_UNKNOWN_SIZE = 2**64 - 1
_INITIAL_ENTRIES = 1024  # the kernel lists at most 950
_MAX_ENTRIES = 1 << 16
_NOT_OFFERED = (nv.NVML_ERROR_NOT_SUPPORTED, nv.NVML_ERROR_FUNCTION_NOT_FOUND)
_LISTS = {Call.COMPUTE: "Compute", Call.GRAPHICS: "Graphics", Call.MPS: "MPSCompute"}
_COMPUTE_MODES = {0: "default", 1: "exclusive thread", 2: "prohibited", 3: "exclusive process"}

_MISSING = {
    nv.NVML_ERROR_LIBRARY_NOT_FOUND: "the NVIDIA library libnvidia-ml.so.1 was not found: install"
    " the NVIDIA driver or, in a container, give it the GPUs with the `utility` capability",
    nv.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded: run `modprobe nvidia`, and"
    " read `dmesg` if that fails",
    nv.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the NVIDIA library and kernel module have different"
    " versions, as after an upgrade: reboot, or reload the nvidia modules",
    nv.NVML_ERROR_NO_PERMISSION: "this user may not use the NVIDIA driver: give it access to"
    " /dev/nvidia*",
}
_WHY = {
    nv.NVML_ERROR_GPU_IS_LOST: "it has fallen off the bus",
    nv.NVML_ERROR_RESET_REQUIRED: "it needs a reset",
    nv.NVML_ERROR_NO_PERMISSION: "this user or container may not read it",
}


class _ProcessInfo(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_uint),
        ("used_bytes", ctypes.c_ulonglong),
        ("gpu_instance", ctypes.c_uint),
        ("compute_instance", ctypes.c_uint),
    )


class _Handles(NamedTuple):
    gpu: Gpu
    handles: list[Any]  # several where compute instances share one GPU instance's memory


def prepare_process() -> None:
    """Make this process safe for NVML. The changes cannot be undone, so call it only in a child."""
    os.environ.pop("NVML_MPS_DEVICE_ENUMERATION", None)  # it changes what counts as a device
    # Some drivers are reported to use gigabytes of memory under a very high open-files limit.
    with suppress(ImportError, OSError, ValueError):  # a minimal Python lacks the module
        import resource

        limit = min(_MAX_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


class NvmlBackend:
    def __init__(self) -> None:
        self._started = False
        self._version: str | None = None
        self._has_lists = False
        self._devices: dict[str, _Handles] = {}
        self._entries = (_ProcessInfo * _INITIAL_ENTRIES)()

    def discover(self, avoid: frozenset[int], on_card: OnCard) -> Discovery:
        try:
            self._start()
            count = nv.nvmlDeviceGetCount()
        except nv.NVMLError as error:
            otherwise = (
                f"the NVIDIA driver reports '{error}': check that `nvidia-smi` works here; a"
                " container that has lost its GPUs must be re-created"
            )
            return Discovery(missing=_MISSING.get(error.value, otherwise))
        self._devices = {}
        cards = []
        for index in sorted(set(range(count)) - avoid):
            on_card(index)
            cards.append(self._discover_card(index))
        gpus = tuple(device.gpu for device in self._devices.values())
        return Discovery(gpus, tuple(cards), self._version, not self._has_lists)

    def used_bytes(self, uuid: str) -> int:
        gpu, (handle, *_) = self._devices[uuid]
        try:
            # After MIG is reconfigured, an old handle may refer to a new instance.
            if gpu.mig_slot is not None and nv.nvmlDeviceGetUUID(handle) != uuid:
                raise CardError("its MIG instance has been destroyed")
            memory = _memory(handle)
        except nv.NVMLError as error:
            raise CardError(_why(error)) from None
        if (memory is None) != gpu.unified:
            raise CardError("the driver no longer reports its memory as before")
        return (memory or _host_memory()).used_bytes

    def processes(self, uuid: str, call: Call) -> Sizes | None:
        if not self._has_lists:
            return None
        sizes: dict[int, int | None] = {}
        for handle in self._devices[uuid].handles:
            try:
                entries = self._list(_LISTS[call], handle)
            except nv.NVMLError as error:
                # A partial list would show some process as holding nothing.
                return {} if call is not Call.COMPUTE and error.value in _NOT_OFFERED else None
            for entry in entries:
                known = sizes.setdefault(entry.pid, None)
                if entry.used_bytes != _UNKNOWN_SIZE:
                    sizes[entry.pid] = max(known or 0, entry.used_bytes)
        return sizes

    def close(self) -> None:
        if self._started:
            with suppress(nv.NVMLError):
                nv.nvmlShutdown()

    def _start(self) -> None:
        if self._started:
            return
        nv.nvmlInit()
        self._started = True
        self._version = _optional(nv.nvmlSystemGetDriverVersion)
        self._has_lists = parse_version(self._version) >= FIRST_WITH_LISTS

    def _discover_card(self, index: int) -> PhysicalCard:
        card = PhysicalCard(index)
        try:
            handle = nv.nvmlDeviceGetHandleByIndex(index)
            card = card._replace(uuid=nv.nvmlDeviceGetUUID(handle))
            mig = _optional(nv.nvmlDeviceGetMigMode, handle)
            card = card._replace(mig=bool(mig and mig[0]))
            mode = _optional(nv.nvmlDeviceGetComputeMode, handle)
            card = card._replace(compute_mode=_COMPUTE_MODES.get(mode))
            devices = _instances(handle, index) if card.mig else [_device(handle, index)]
        except nv.NVMLError as error:
            lasting = error.value == nv.NVML_ERROR_NO_PERMISSION
            return card._replace(why=_why(error), lasting=lasting)
        except CardError as error:
            return card._replace(why=str(error), lasting=True)
        self._devices |= {device.gpu.uuid: device for device in devices}
        return card

    def _list(self, kind: str, handle: Any) -> list[_ProcessInfo]:
        # pynvml's own wrapper asks for the size first, which doubles the time that the driver's
        # lock is held, and fails if processes arrive between its two calls.
        call = nv._nvmlGetFunctionPointer(f"nvmlDeviceGet{kind}RunningProcesses_v3")
        while True:
            count = ctypes.c_uint(len(self._entries))
            status = call(handle, ctypes.byref(count), self._entries)
            if status == nv.NVML_SUCCESS:
                return list(self._entries[: count.value])
            wanted = 2 * max(count.value, len(self._entries))
            if status != nv.NVML_ERROR_INSUFFICIENT_SIZE or wanted > _MAX_ENTRIES:
                raise nv.NVMLError(status)
            self._entries = (_ProcessInfo * wanted)()


class _Memory(NamedTuple):
    capacity_bytes: int
    used_bytes: int


def _instances(card: Any, index: int) -> list[_Handles]:
    """The card's MIG GPU instances, each under the UUID of its first compute instance."""
    by_instance: dict[int, _Handles] = {}
    for slot in range(nv.nvmlDeviceGetMaxMigDeviceCount(card)):
        try:
            handle = nv.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)
        except nv.NVMLError as error:
            if error.value == nv.NVML_ERROR_NOT_FOUND:
                continue
            raise
        instance = nv.nvmlDeviceGetGpuInstanceId(handle)
        if instance in by_instance:
            gpu, handles = by_instance[instance]
            gpu = replace(gpu, aliases=(*gpu.aliases, nv.nvmlDeviceGetUUID(handle)))
            by_instance[instance] = _Handles(gpu, [*handles, handle])
        else:
            by_instance[instance] = _device(handle, index, slot)
    return list(by_instance.values())


def _device(handle: Any, index: int, mig_slot: int | None = None) -> _Handles:
    memory = _memory(handle)
    capacity_bytes = (memory or _host_memory()).capacity_bytes
    try:
        name = _optional(nv.nvmlDeviceGetName, handle) or "NVIDIA GPU"
    except UnicodeDecodeError:
        name = "NVIDIA GPU"
    uuid = nv.nvmlDeviceGetUUID(handle)
    return _Handles(Gpu(uuid, index, name, capacity_bytes, memory is None, mig_slot), [handle])


def _memory(handle: Any) -> _Memory | None:
    """Read a GPU's memory. None if it has none of its own, and shares the host's."""
    memory = _optional(nv.nvmlDeviceGetMemoryInfo, handle, nv.nvmlMemory_v2)
    if memory is None:
        # Version 1 of the call counts the driver's reserve as used, and does not give its size.
        memory = _optional(nv.nvmlDeviceGetMemoryInfo, handle)
        if memory is not None and memory.total:
            raise CardError(
                "its driver does not report its reserved memory, so its capacity is unknown"
                " (that takes driver 510.39 or later)"
            )
    if memory is None or not memory.total:
        return None
    capacity_bytes = memory.total - memory.reserved
    # `free` is what an engine can have, even where `used` does not add up with it.
    return _Memory(capacity_bytes, max(0, capacity_bytes - memory.free))


def _host_memory() -> _Memory:
    try:
        total, available = proc.host_memory()
    except (OSError, KeyError):
        raise CardError("it shares the host's memory, and /proc/meminfo cannot be read") from None
    return _Memory(total, total - available)


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    """The call's result, or None where the card or the driver does not offer it."""
    try:
        return call(*arguments)
    except nv.NVMLError as error:
        if error.value in _NOT_OFFERED:
            return None
        raise


def _why(error: Any) -> str:
    return _WHY.get(error.value) or f"the driver reports '{error}'"
