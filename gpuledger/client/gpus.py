"""Works out which of the daemon's GPUs a process means, without NVML and without guessing.

A container numbers its own cards from 0, so its `cuda:0` may be any of the daemon's GPUs.
"""

import re
from collections.abc import Mapping, Sequence

from gpuledger.api.documents import Status
from gpuledger.errors import CommandError
from gpuledger.gpus.model import Device, Gpu
from gpuledger.gpus.nvidia.driver import usable_uuids
from gpuledger.gpus.selection import (
    VISIBLE,
    at_ordinals,
    devices_of,
    find_devices,
    is_uuid,
    visible_devices,
)
from gpuledger.text import plain

_USE_UUIDS = 'pass their UUIDs, which `nvidia-smi -L` lists here, as in gpus="GPU-..."'


def listed_gpus(status: Status) -> dict[Gpu, int | None]:
    """The daemon's GPUs, each with its free bytes. Those are None while its reading is stale."""
    listed = {}
    for gpu in status["gpus"]:
        fields = gpu["uuid"], gpu["index"], gpu["name"], gpu["capacity_bytes"] or 0, gpu["unified"]
        aliases = tuple(gpu.get("aliases", ()))  # an older daemon lists none
        listed[Gpu(*fields, aliases=aliases)] = gpu["free_bytes"]
    return listed


def shares_numbering(status: Status, root: str = "/") -> bool:
    """Whether a GPU's number is certain to mean the same in this process as in the daemon."""
    if status["daemon"]["simulated"]:
        return True
    own, daemons = usable_uuids(root), [gpu["uuid"] for gpu in status["gpus"]]
    if len(daemons) == 1 and (not own or daemons[0].startswith("MIG-")):
        return len(own) <= 1  # nothing here shows another card
    return own == set(daemons)


def choose(
    wanted: Sequence[int | str],
    status: Status,
    environ: Mapping[str, str],
    root: str = "/",
    *,
    every: bool = False,
) -> list[str]:
    """The ledger's UUIDs for these CUDA ordinals and UUID prefixes. Raises ValueError if unsure.

    With nothing in `wanted`, it takes the GPUs in CUDA_VISIBLE_DEVICES, or the only GPU. With
    `every`, it takes all that the process sees.
    """
    devices = devices_of(listed_gpus(status))
    chosen = [_by_uuid(devices, entry) for entry in wanted if isinstance(entry, str)]
    ordinals = [entry for entry in wanted if isinstance(entry, int)]
    if ordinals or not wanted:
        if is_uuid(environ.get(VISIBLE, "")):
            # CUDA ends the list at a UUID that it does not know. The daemon may just not see it.
            for entry in filter(is_uuid, environ[VISIBLE].split(",")):
                _by_uuid(devices, entry.strip())
        elif not shares_numbering(status, root):
            raise ValueError(
                f"cannot tell which of the daemon's GPUs this process uses: {_USE_UUIDS}"
            )
        try:
            seen = list(devices) if every and VISIBLE not in environ else None
            chosen += map(
                devices.__getitem__, seen or _by_ordinal(list(devices), ordinals, environ)
            )
        except CommandError as error:  # its fix is the wrapper's, so that part is replaced
            raise ValueError(f"{re.split('[:;] ', str(error))[0]}: {_USE_UUIDS}") from None
    return list(dict.fromkeys(gpu.uuid for gpu in chosen))


def _by_uuid(devices: Mapping[Device, Gpu], entry: str) -> Gpu:
    fitting = list(dict.fromkeys(devices[device] for device in find_devices(devices, entry)))
    if len(fitting) != 1:
        problem = "fits several" if fitting else "is none"
        choices = ", ".join(gpu.uuid for gpu in fitting or devices)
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
