"""Which GPUs the command will use."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuledger.client import Document
from gpuledger.client.gpus import uuids_of
from gpuledger.engines import Command, read_command
from gpuledger.errors import CommandError
from gpuledger.gpus.model import Device, GpuMemory
from gpuledger.gpus.nvidia.discovery import Row
from gpuledger.gpus.selection import VISIBLE, select_devices, visible_devices
from gpuledger.launch.options import Options
from gpuledger.units import headroom_bytes

LocalGpus = list[Row] | str  # this container's GPUs, or why they cannot be read


class Placement(NamedTuple):
    environ: dict[str, str]  # the wrapper's, with what shows the command its GPUs
    command: Command  # as read in that environment
    devices: Sequence[Device] = ()  # under the UUIDs that the ledger knows them by
    rooms: Sequence[GpuMemory] = ()  # of those devices, when they were read
    guess: str | None = None  # what the user is told when the command does not say
    unreadable: str | None = None  # why there are no devices

    @property
    def headroom_bytes(self) -> int:
        return headroom_bytes(unified=any(room.unified for room in self.rooms))

    @property
    def is_certain(self) -> bool:
        """False if a daemon that was not asked may name the GPUs, or name them otherwise."""
        return bool(self.devices) and not any(d.uuid.startswith("MIG-") for d in self.devices)


def place(
    options: Options, environ: Mapping[str, str], local: list[Row] | str, status: Document | None
) -> Placement:
    """Place the command by this container's NVML or, where that is safe, the daemon's list."""
    environ = with_simulation(environ, status)
    command = read_command(options.command, environ)
    choice = options.gpus or command.environ.get(VISIBLE, "")
    rows = _rows(local, status, choice)
    if isinstance(rows, str):
        if options.gpus:
            environ |= {VISIBLE: options.gpus, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        return Placement(environ, read_command(options.command, environ), unreadable=rows)
    known = {Device(*row[:4]): GpuMemory(*row[3:6]) for row in rows}
    if options.gpus:
        visible, variables = select_devices(list(known), options.gpus)
        if _by_uuid(choice) and rows is not local and not _simulated(status):
            variables[VISIBLE] = ",".join(d.uuid for d in visible)  # the indices are the daemon's
        environ |= variables
        command = read_command(options.command, environ)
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
    # A container that was given only a later compute instance cannot see the first one's UUID.
    ledger_uuids = {row[0]: row[6] for row in rows}
    for gpu in status["gpus"] if status else ():
        ledger_uuids |= dict.fromkeys(uuids_of(gpu), gpu["uuid"])
    leased = [device._replace(uuid=ledger_uuids[device.uuid]) for device in devices]
    return Placement(environ, command, leased, [known[device] for device in devices], guess)


def with_simulation(environ: Mapping[str, str], status: Document | None) -> dict[str, str]:
    """Under a daemon with simulated cards, `vllm` is the model engine on those cards."""
    if folder := _simulated(status):
        path = f"{folder}/bin{os.pathsep}{environ.get('PATH', os.defpath)}"
        return {**environ, "GPULEDGER_SIM_DIR": folder, "PATH": path}
    return dict(environ)


def _simulated(status: Document | None) -> str | None:
    return status["daemon"]["simulated"] if status else None


def _by_uuid(choice: str) -> bool:
    return all(entry.strip().startswith(("GPU-", "MIG-")) for entry in choice.split(","))


def _rows(local: list[Row] | str, status: Document | None, choice: str) -> list[Row] | str:
    if status is None or not (isinstance(local, str) or _simulated(status)):
        return local
    gpus = status["gpus"]
    if not (_simulated(status) or _by_uuid(choice) or len(gpus) == 1):
        return f"{local}, and only a UUID in --gpus says which of the daemon's GPUs is meant"
    wanted = tuple(entry.strip() for entry in choice.split(",")) if _by_uuid(choice) else ""
    rows: list[Row] = []
    for gpu in gpus:
        # The command is to be shown the compute instance that was chosen, not its first sibling.
        chosen = next((uuid for uuid in uuids_of(gpu) if uuid.startswith(wanted)), None)
        if chosen and gpu["stale"]:
            return "the daemon has no reading"
        if not gpu["stale"]:
            figures = gpu["index"], gpu["name"], gpu["capacity_bytes"], gpu["free_bytes"]
            rows.append((chosen or gpu["uuid"], *figures, gpu["unified"], gpu["uuid"]))
    return rows if gpus else "the daemon has no reading"
