"""Which of the daemon's GPUs a process means, decided without NVML and only where it is certain.

A container numbers the cards that it was given from 0, so its `cuda:0` may be any of the daemon's.
"""

import contextlib
import glob
import os
import re
from collections.abc import Mapping, Sequence

from gpuledger.client.http import Document
from gpuledger.errors import CommandError
from gpuledger.gpus.model import Device
from gpuledger.gpus.selection import VISIBLE, at_ordinals, find_devices, visible_devices
from gpuledger.text import plain

UUID_PREFIXES = ("GPU-", "MIG-")

_USE_UUIDS = 'pass their UUIDs, which `nvidia-smi -L` lists here, as in gpus="GPU-..."'


def choose(
    wanted: Sequence[int | str], status: Document, environ: Mapping[str, str], root: str = "/"
) -> list[str]:
    """The UUIDs of CUDA ordinals and UUID prefixes or, given none, of the obvious GPUs."""
    devices = [
        Device(gpu["uuid"], gpu["index"], gpu["name"], gpu["capacity_bytes"] or 0)
        for gpu in status["gpus"]
    ]
    names = {
        device._replace(uuid=uuid): device
        for device, gpu in zip(devices, status["gpus"], strict=True)
        for uuid in uuids_of(gpu)
    }
    chosen = [_by_uuid(names, entry) for entry in wanted if isinstance(entry, str)]
    ordinals = [entry for entry in wanted if isinstance(entry, int)]
    if ordinals or not wanted:
        if environ.get(VISIBLE, "").lstrip().startswith(UUID_PREFIXES):
            entries = [
                _by_uuid(names, entry).uuid if entry.startswith(UUID_PREFIXES) else entry
                for entry in map(str.strip, environ[VISIBLE].split(","))
            ]
            if entries[0].startswith("MIG-"):  # CUDA gives a process only the first instance
                del entries[1:]
            environ = {**environ, VISIBLE: ",".join(entries)}
        elif not (status["daemon"]["simulated"] or _sees_the_same(devices, root)):
            raise ValueError(
                f"cannot tell which of the daemon's GPUs this process uses: {_USE_UUIDS}"
            )
        try:
            chosen += _by_ordinal(devices, ordinals, environ)
        except CommandError as error:
            raise ValueError(f"{re.split('[:;] ', str(error))[0]}: {_USE_UUIDS}") from None
    return list(dict.fromkeys(device.uuid for device in chosen))


def uuids_of(gpu: Document) -> list[str]:
    """A GPU's UUID in the ledger, then those of its other MIG compute instances."""
    return [gpu["uuid"], *gpu.get("aliases", ())]  # an older daemon lists none


def _by_uuid(names: Mapping[Device, Device], entry: str) -> Device:
    """`names` maps each GPU, under each of its UUIDs, to the GPU as the ledger has it."""
    devices = list(names)
    fitting = list(dict.fromkeys(names[device] for device in find_devices(devices, entry)))
    if len(fitting) != 1:
        problem = "fits several" if fitting else "is none"
        choices = ", ".join(device.uuid for device in fitting or devices)
        raise ValueError(f"{entry!r} {problem} of the daemon's GPUs: choose from {plain(choices)}")
    return fitting[0]


def _by_ordinal(
    devices: Sequence[Device], ordinals: Sequence[int], environ: Mapping[str, str]
) -> list[Device]:
    visible = visible_devices(devices, environ)
    if max(ordinals, default=0) >= len(visible):
        raise ValueError(
            f"there is no cuda:{max(ordinals, default=0)}, as this process sees {len(visible)} of"
            f" the daemon's GPUs: check gpus and {VISIBLE}"
        )
    if ordinals:
        return at_ordinals(visible, ordinals, environ, _USE_UUIDS)
    if len(visible) > 1 and VISIBLE not in environ:
        raise ValueError(
            f"this process sees {len(visible)} GPUs: say which it uses, with gpus=0 or {VISIBLE}"
        )
    return visible


def _sees_the_same(devices: Sequence[Device], root: str) -> bool:
    own = _usable_uuids(root)
    if len(devices) == 1 and (not own or devices[0].uuid.startswith("MIG-")):
        return len(own) <= 1
    return own == {device.uuid for device in devices}


def _usable_uuids(root: str) -> set[str]:
    """The driver's cards whose device file is open to us. access(2) heeds the device cgroup."""
    found = set()
    for path in glob.glob(os.path.join(root, "proc/driver/nvidia/gpus/*/information")):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            text = file.read()
            uuid = re.search(r"^GPU UUID:\s*(GPU-[0-9a-f-]+)$", text, re.MULTILINE)
            minor = re.search(r"^Device Minor:\s*([0-9]+)$", text, re.MULTILINE)
            if uuid and minor and os.access(f"{root}/dev/nvidia{minor[1]}", os.R_OK | os.W_OK):
                found.add(uuid[1])
    return found
