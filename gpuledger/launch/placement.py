"""Works out which GPUs the wrapped command will use."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from gpuledger.api.documents import Status
from gpuledger.client.gpus import listed_gpus, shares_numbering
from gpuledger.engines import Command
from gpuledger.errors import CommandError
from gpuledger.gpus import selection
from gpuledger.gpus.model import Device, Gpu, GpuMemory, of_one_model
from gpuledger.gpus.nvidia.discovery import LocalGpus
from gpuledger.gpus.selection import ALL, ORDER, VISIBLE, devices_of, visible_devices
from gpuledger.launch.options import AUTO, Options


class Placement(NamedTuple):
    environ: dict[str, str]  # the wrapper's, plus the variables that show the command its GPUs
    command: Command  # as read in that environment
    devices: Sequence[Device] = ()  # under the UUIDs that the ledger knows them by
    rooms: Sequence[GpuMemory] = ()  # the memory of those devices, when they were read
    guess: str | None = None  # a warning for the user, if the command does not say which GPUs
    unreadable: str | None = None  # why there are no devices
    needs_no_gpu: bool = False  # it is shown none, on purpose
    # Under --gpus auto: the candidates, and how to fix the choice. Until then, the fields above
    # are for the GPUs with most free memory.
    pool: Sequence[tuple[Device, GpuMemory]] = ()
    pin: "Callable[[Sequence[str]], Placement] | None" = None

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
    pinned: Sequence[str] = (),
) -> Placement:
    """Choose among the GPUs that this container's NVML lists or, failing that, the daemon's."""
    given, environ = environ, with_simulation(environ, status)
    command = read(environ)
    named = None if options.gpus == AUTO else options.gpus
    if command.hides_gpus and not named:
        return Placement(environ, command, needs_no_gpu=True)
    choice = named or command.environ.get(VISIBLE, "")
    found = _listing(choice, local, status)
    if isinstance(found, str):
        return _unlisted(environ, command, named, found)
    known = devices_of(found)
    known = {device: known[device] for device in command.shown(list(known))}
    # The ledger knows a MIG instance by its first compute instance, which a container may not see.
    listed = devices_of(listed_gpus(status)) if status else {}
    ledger_uuids = {device.uuid: gpu.uuid for device, gpu in [*known.items(), *listed.items()]}
    entries = {
        device: (
            device._replace(uuid=ledger_uuids[device.uuid]),
            GpuMemory(device.capacity_bytes, found[gpu], gpu.unified),
        )
        for device, gpu in known.items()
    }
    pool: list[Device] = []
    variables: dict[str, str] = {}
    if named:
        visible, variables = selection.select_devices(list(known), named)
        if _are_uuids(named) and isinstance(local, str) and not _is_simulated(status):
            variables[VISIBLE] = ",".join(d.uuid for d in visible)  # the indices are the daemon's
    elif options.gpus and (pool := _candidates(known, command, listed)):
        visible = [
            device for uuid in pinned for device in pool if ledger_uuids[device.uuid] == uuid
        ]
        visible = visible or _roomiest(command, {d: entries[d][1].free_bytes for d in pool})
        variables = selection.showing(",".join(device.uuid for device in visible))
    else:
        visible = visible_devices(list(known), command.environ)
    if variables:
        environ |= variables
        command = command.given(variables)
        if VISIBLE in command.sets and visible_devices(list(known), command.environ) != visible:
            raise CommandError(f"the command sets {VISIBLE}, which overrides --gpus: use only one")
    if not visible:
        raise CommandError(
            f"{VISIBLE}={choice!r} shows the command none of the {len(known)} GPUs here:"
            " correct it, or use --gpus"
        )
    devices, guess = command.engine.pick(visible), None
    if devices is None:
        devices = visible if choice or pool else visible[:1]
        if not options.gpus:
            reason = f"those in {VISIBLE}" if choice else "the first"
            guess = f"cannot tell which GPUs it uses, so the claim is on {reason} (--gpus chooses)"
    leased, rooms = zip(*(entries[device] for device in devices), strict=True)
    placement = Placement(environ, command, leased, rooms, guess)
    if pinned or not pool:
        return placement
    pin = partial(place, options, given, local, status, read)
    return placement._replace(pool=[entries[device] for device in pool], pin=pin)


def _unlisted(environ: dict[str, str], command: Command, named: str | None, why: str) -> Placement:
    """With no list to check it against, the value of `--gpus` goes to CUDA as it is."""
    if named == ALL:  # CUDA would read that word as no GPU
        return Placement(
            {k: v for k, v in environ.items() if k != VISIBLE}, command, unreadable=why
        )
    variables = selection.showing(named) if named else {}
    return Placement(environ | variables, command.given(variables), unreadable=why)


def _are_uuids(choice: str) -> bool:
    return all(map(selection.is_uuid, choice.split(",")))


def _is_simulated(status: Status | None) -> bool:
    return bool(status and status["daemon"]["simulated"])


def _listing(choice: str, local: LocalGpus, status: Status | None) -> LocalGpus:
    """The GPUs to choose among, or why there are none."""
    if not status or not (_is_simulated(status) or isinstance(local, str)):
        return local
    if _are_uuids(choice) or shares_numbering(status):
        return _fresh_gpus(status, choice.split(",") if _are_uuids(choice) else None)
    return f"{local}, and only a UUID in --gpus says which of the daemon's GPUs is meant"


def _candidates(
    known: Mapping[Device, Gpu], command: Command, listed: Mapping[Device, Gpu]
) -> list[Device]:
    """The visible GPUs, once each. Those that the daemon lacks are left out, if any remain."""
    if VISIBLE in command.environ:
        visible = visible_devices(list(known), command.environ)
    else:
        visible = [device for device, gpu in known.items() if device.uuid == gpu.uuid]
    uuids = {device.uuid for device in listed}
    return [device for device in visible if device.uuid in uuids] or visible


def _roomiest(command: Command, free_bytes: Mapping[Device, int]) -> list[Device]:
    """As few GPUs of one model as the command needs, with most free memory."""
    ranked = sorted(free_bytes, key=lambda device: -free_bytes[device])
    engine = command.given({ORDER: "PCI_BUS_ID"}).engine
    for count in range(1, len(ranked) + 1):
        with suppress(CommandError):
            engine.pick(ranked[:count])
            groups = of_one_model(ranked, count)
            if best := max(groups, key=lambda group: free_bytes[group[count - 1]], default=None):
                return best[:count]
            break
    raise CommandError(
        f"--gpus auto: the command needs more GPUs of one model than the {len(ranked)} here have:"
        " lower its parallel sizes, or name the GPUs"
    )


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
