"""The command as it is started after the grant: its size flag and its environment."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from gpuledger.correction.notes import FOLDER_VARIABLE
from gpuledger.engines import ContainerCommand, Setting
from gpuledger.errors import MISCONFIGURED, NO_ROOM, Failure
from gpuledger.gpus.model import GpuMemory
from gpuledger.launch.demand import StartRequest
from gpuledger.units import GIB, format_size


class Permit(NamedTuple):
    """The go-ahead for a start. With no lease, its figures are the wrapper's own."""

    socket: str
    budget_bytes: int | None  # what the engine may use on each GPU
    rooms: Sequence[GpuMemory]
    lease_id: str | None = None
    token: str | None = None
    joined: bool = False  # the lease is an outer wrapper's


class Launch(NamedTuple):
    argv: list[str]
    environ: dict[str, str]
    setting: Setting | None  # the flag or variable that was added for the size
    note: str | None  # what to tell the user about that


def prepare(asked: StartRequest, permit: Permit, container_options: Sequence[str] = ()) -> Launch:
    is_sized = asked.resizes and not asked.placement.needs_no_gpu
    setting, note = _setting(asked, permit) if is_sized else (None, None)
    command, exports = asked.placement.command, _exports(asked, permit)
    if isinstance(command, ContainerCommand):
        # By name alone, to keep the token off the command line. The socket's path is the host's.
        names = [n for n, value in exports.items() if value is not None and n != "GPULEDGER_SOCKET"]
        command = command.adding(*container_options, *(f"--env={name}" for name in names))
    argv, variables = command.launch(setting)
    merged = asked.placement.environ | variables | exports
    environ = {name: str(value) for name, value in merged.items() if value is not None}
    if not permit.joined:
        environ.pop(FOLDER_VARIABLE, None)
    if not (os.isatty(1) and os.isatty(2)):
        # Python buffers what it prints to a pipe, and the wrapper is waiting to read it.
        environ.setdefault("PYTHONUNBUFFERED", "1")
    return Launch(argv, environ, setting, note)


def _exports(asked: StartRequest, permit: Permit) -> dict[str, object]:
    """The variables that the wrapper sets. None removes a variable."""
    budget_bytes = permit.budget_bytes
    fraction = asked.sizing.size.fraction if budget_bytes == asked.wanted_bytes else None
    if fraction is None and budget_bytes is not None and permit.rooms:
        fraction = budget_bytes * 10**5 // max(room.capacity_bytes for room in permit.rooms) / 10**5
    return {
        "NOTIFY_SOCKET": None,  # the wrapper speaks to systemd for the command
        "GPULEDGER_SOCKET": permit.socket,
        "GPULEDGER_LEASE": permit.lease_id,
        "GPULEDGER_TOKEN": permit.token,
        "GPULEDGER_GPUS": ",".join(device.uuid for device in asked.placement.devices) or None,
        "GPULEDGER_BYTES": budget_bytes,
        "GPULEDGER_FRACTION": fraction,
        # So that nothing inside asks for a lease, and waits for this start's lock.
        "GPULEDGER_UNLEASED": None if permit.lease_id or asked.placement.needs_no_gpu else 1,
    }


def _setting(asked: StartRequest, permit: Permit) -> tuple[Setting | None, str]:
    engine, budget_bytes, rooms = asked.engine, permit.budget_bytes, permit.rooms
    setting = None
    if rooms and budget_bytes is not None:
        setting = engine.setting(budget_bytes, rooms)
    elif engine.takes_share and asked.sizing.size.fraction is not None:
        # A share of the capacity is the same flag on any card, so a made-up card will do.
        room = GpuMemory(1000 * GIB, 1000 * GIB)
        setting = engine.setting(asked.sizing.wanted_bytes([room]) or 0, [room])
    if setting and asked.placement.command.accepts(setting):
        return setting, f"adding {setting}"
    if not rooms:
        return None, "WARNING: the size cannot be applied, so the command runs as it stands"
    if engine.suggest(rooms[0].capacity_bytes, rooms) and not setting:
        # Left alone, the engine would take its default: nearly the whole card.
        raise Failure(
            MISCONFIGURED if budget_bytes == asked.wanted_bytes else NO_ROOM,
            f"{format_size(budget_bytes or 0)} is too little for {engine.kind} to start"
            " in: give it more, with --memory or --min-memory",
        )
    why = engine.unlimited_because() or f"{setting} would not reach the engine"
    return None, (
        f"claim only: the command is left as it is, as {why}. It can read its size from"
        " GPULEDGER_BYTES or GPULEDGER_FRACTION"
    )
