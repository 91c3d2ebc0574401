"""Works out which GPUs the wrapped command will use."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpuledger.api.documents import Status
from gpuledger.client.gpus import listed_gpus, shares_numbering
from gpuledger.engines import Command
from gpuledger.errors import CommandError
from gpuledger.gpus import selection
from gpuledger.gpus.model import Device, GpuMemory
from gpuledger.gpus.nvidia.discovery import LocalGpus
from gpuledger.gpus.selection import VISIBLE, devices_of, visible_devices
from gpuledger.launch.options import Options


class Placement(NamedTuple):
    environ: dict[str, str]  # the wrapper's, plus the variables that show the command its GPUs
    command: Command  # as read in that environment
    devices: Sequence[Device] = ()  # under the UUIDs that the ledger knows them by
    rooms: Sequence[GpuMemory] = ()  # the memory of those devices, when they were read
    guess: str | None = None  # a warning for the user, if the command does not say which GPUs
    unreadable: str | None = None  # why there are no devices
    needs_no_gpu: bool = False  # it is shown none, on purpose

    @property
    def is_certain(self) -> bool:
        """False if a daemon's list could change the result, by supplying GPUs or MIG UUIDs."""
        return bool(self.devices) and not any(d.uuid.startswith("MIG-") for d in self.devices)


def place(
    options: Options,
    environ: Mapping[str, str],
    local: LocalGpus,
    status: Status | None,
    read: Callable[[Mapping[str, str]], Command],
) -> Placement:
    """Choose among the GPUs that this container's NVML lists or, failing that, the daemon's."""
    environ = with_simulation(environ, status)
    command = read(environ)
    if command.hides_gpus and not options.gpus:
        return Placement(environ, command, needs_no_gpu=True)
    choice = options.gpus or command.environ.get(VISIBLE, "")
    by_uuid = all(map(selection.is_uuid, choice.split(",")))
    simulated = status and status["daemon"]["simulated"]
    found = local
    if status and (simulated or isinstance(local, str)):
        if by_uuid or shares_numbering(status):
            found = _fresh_gpus(status, choice.split(",") if by_uuid else None)
        else:
            found = f"{local}, and only a UUID in --gpus says which of the daemon's GPUs is meant"
    if isinstance(found, str):
        variables = selection.showing(options.gpus) if options.gpus else {}
        return Placement(environ | variables, command.given(variables), unreadable=found)
    known = devices_of(found)
    known = {device: known[device] for device in command.shown(list(known))}
    if options.gpus:
        visible, variables = selection.select_devices(list(known), options.gpus)
        if by_uuid and isinstance(local, str) and not simulated:
            variables[VISIBLE] = ",".join(d.uuid for d in visible)  # the indices are the daemon's
        environ |= variables
        command = command.given(variables)
        if VISIBLE in command.sets and visible_devices(list(known), command.environ) != visible:
            raise CommandError(f"the command sets {VISIBLE}, which overrides --gpus: use only one")
    else:
        visible = visible_devices(list(known), command.environ)
    if not visible:
        raise CommandError(
            f"{VISIBLE}={choice!r} shows the command none of the {len(known)} GPUs here:"
            " correct it, or use --gpus"
        )
    devices, guess = command.engine.pick(visible), None
    if devices is None:
        devices = visible if choice else visible[:1]
        if not options.gpus:
            reason = f"those in {VISIBLE}" if choice else "the first"
            guess = f"cannot tell which GPUs it uses, so the claim is on {reason} (--gpus chooses)"
    # The ledger knows a MIG instance by its first compute instance, which a container may not see.
    listed = devices_of(listed_gpus(status)) if status else {}
    ledger_uuids = {device.uuid: gpu.uuid for device, gpu in [*known.items(), *listed.items()]}
    leased = [device._replace(uuid=ledger_uuids[device.uuid]) for device in devices]
    rooms = [GpuMemory(d.capacity_bytes, found[known[d]], known[d].unified) for d in devices]
    return Placement(environ, command, leased, rooms, guess)


def with_simulation(environ: Mapping[str, str], status: Status | None) -> dict[str, str]:
    """If the daemon's cards are simulated, make `vllm` run the model engine on those cards."""
    if status and (folder := status["daemon"]["simulated"]):
        path = f"{folder}/bin{os.pathsep}{environ.get('PATH', os.defpath)}"
        return {**environ, "GPULEDGER_SIM_DIR": folder, "PATH": path}
    return dict(environ)


def _fresh_gpus(status: Status, uuids: list[str] | None) -> LocalGpus:
    """The daemon's GPUs that have a reading, provided that those with these UUIDs have one.

    A choice by number needs a reading of every GPU, because a lost card changes CUDA's numbering.
    """
    listed = listed_gpus(status)
    stale = list(devices_of(gpu for gpu in listed if listed[gpu] is None))
    if uuids:
        stale = [d for uuid in uuids for d in selection.find_devices(stale, uuid.strip())]
    if stale or not listed:
        return "the daemon has no reading"
    return {gpu: free_bytes for gpu, free_bytes in listed.items() if free_bytes is not None}
