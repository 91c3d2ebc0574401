"""`--dry-run`: what a run would ask for and add, with no lease taken and nothing started."""

import json
import os
from typing import NamedTuple

from gpuledger import sizing
from gpuledger.api.codes import PlacementPolicy
from gpuledger.api.documents import Status
from gpuledger.engines import ContainerCommand, Engine
from gpuledger.errors import MISCONFIGURED, NO_ROOM
from gpuledger.gpus.model import GpuMemory, of_one_model
from gpuledger.launch import report
from gpuledger.launch.command import Permit, prepare
from gpuledger.launch.console import Console
from gpuledger.launch.demand import StartRequest
from gpuledger.launch.model_plan import ModelPlan
from gpuledger.launch.readiness import signs
from gpuledger.units import format_size


class _Forecast(NamedTuple):
    """What the daemon would answer for one GPU. The last two are None if it has no reading."""

    refusal: int  # the exit status, or 0
    claim_bytes: int | None
    available_bytes: int | None = None
    suggested_bytes: int | None = None


def preview(
    asked: StartRequest, status: Status | None, socket: str, console: Console, plan: ModelPlan
) -> int:
    """Print the forecast. Return the status with which a real run would be refused now, or 0."""
    asked = asked.pinned(_choice(asked, status))
    fields, rooms = asked.fields(), asked.placement.rooms
    gpus = {
        uuid: _forecast(asked, uuid, room, status)
        for uuid, room in zip(fields["gpus"], rooms, strict=True)
    }
    code = max((gpu.refusal for gpu in gpus.values()), default=0)  # "never" outranks "not now"
    available = [gpu.available_bytes for gpu in gpus.values() if gpu.available_bytes is not None]
    is_checked = bool(gpus) and len(available) == len(gpus)
    budget_bytes = None if code else asked.sizing.local_bytes(rooms)
    if is_checked and not code:
        claim_bytes = min(gpu.claim_bytes or 0 for gpu in gpus.values())
        suggested_bytes = min(gpu.suggested_bytes or 0 for gpu in gpus.values())
        budget_bytes = asked.sizing.budget_bytes(claim_bytes, suggested_bytes, rooms)
    note = None if code else prepare(asked, Permit(socket, budget_bytes, rooms)).note
    notes = [note] if note else []
    if asked.is_exact:
        shares = ", and it may share its turn" if fields["overlap"] else ""
        notes.append(f"its measurement is to be corrected{shares}")
    check = plan.check(asked, budget_bytes or asked.wanted_bytes)
    if check:
        notes.append("warning: " * (check.outcome == "short") + check.sentence)
    readiness = signs.describe(asked.options, asked.engine)
    notes.append(f"it counts as ready {readiness}")
    notes.append(_outcome(asked, code, min(available) if is_checked else None))
    if asked.engine.kind == Engine.kind and not isinstance(
        asked.placement.command, ContainerCommand
    ):
        notes.append("an engine inside it is checked only as it starts, and may be refused then")
    if asked.options.json:
        document = {
            "name": asked.name,
            "engine": asked.engine.kind,
            "gpus": fields["gpus"],
            "claimed_bytes": {uuid: gpu.claim_bytes for uuid, gpu in gpus.items()},
            "available_bytes": {uuid: gpu.available_bytes for uuid, gpu in gpus.items()},
            "budget_bytes": budget_bytes,
            "source": asked.source,
            "config_key": fields["config_key"],
            "fits": not code if is_checked or code or asked.placement.needs_no_gpu else None,
            "model": check.outcome if check else "unchecked",
            "readiness": readiness,
            "notes": [*report.warnings(asked, status), *notes],
        }
        print(json.dumps(document, indent=2))
    else:
        console.say(*report.introduction(asked, status), *notes)
    return code


def _choice(asked: StartRequest, status: Status | None) -> list[str]:
    """Under `--gpus auto`, the GPUs that the daemon would choose on a quiet node."""
    count, packs = len(asked.placement.devices), asked.options.placement == PlacementPolicy.PACK
    ranks = {}
    if not status:
        return []
    for device, room in asked.pool:
        found = _forecast(asked, device.uuid, room, status)
        spare_bytes = found.available_bytes or 0
        is_tightest = packs and not found.refusal
        is_away = not _own_room_bytes(asked.name, device.uuid, status)
        ranks[device] = found.refusal, is_away, spare_bytes if is_tightest else -spare_bytes
    groups = of_one_model(sorted(ranks, key=ranks.__getitem__), count)
    best = min(groups, key=lambda group: ranks[group[count - 1]], default=[])
    return [device.uuid for device in best[:count]]


def _forecast(asked: StartRequest, uuid: str, room: GpuMemory, status: Status | None) -> _Forecast:
    gpu = next((gpu for gpu in status["gpus"] if gpu["uuid"] == uuid), None) if status else None
    size_bytes = asked.sizing.wanted_bytes([room])
    available = gpu["available_bytes"] if gpu else None
    if status and available is not None:
        available += _own_room_bytes(asked.name, uuid, status)
    min_bytes = asked.sizing.min_bytes(asked.placement.rooms)
    least_bytes, claim_bytes = sizing.first_claim(size_bytes, min_bytes, available or 0)
    if least_bytes > room.capacity_bytes - (gpu["reserve_bytes"] if gpu else 0):
        return _Forecast(MISCONFIGURED, size_bytes, available)
    if status is None or available is None:
        return _Forecast(0, size_bytes)
    if claim_bytes is None:
        return _Forecast(NO_ROOM, size_bytes, available)
    neighbours = [
        (lease["claimed_bytes"][uuid], sizing.used_bytes(lease, uuid) or 0)
        for lease in status["leases"]
        if uuid in lease["gpus"]
    ]
    suggested_bytes = sizing.suggested_bytes(available, neighbours, unified=room.unified)
    return _Forecast(0, claim_bytes, available, suggested_bytes)


def _own_room_bytes(name: str, uuid: str, status: Status) -> int:
    """The most that one reservation has unused for a lease of this name and user."""
    sizes = [
        x["reserved_bytes"].get(uuid, 0) - (x["used_bytes"].get(uuid) or 0)
        for x in status.get("reservations", ())
        if f"lease:{name}" in x["selectors"]
        or (x["origin"] in ("kept", "handed") and (x["name"], x["uid"]) == (name, os.geteuid()))
    ]
    return max([0, *sizes])


def _outcome(asked: StartRequest, code: int, available_bytes: int | None) -> str:
    if code == MISCONFIGURED:
        return "dry run: it can never fit: lower its size"
    if asked.placement.needs_no_gpu:
        return "dry run: it needs no room"
    if available_bytes is None:
        why = asked.placement.unreadable or "no daemon has a reading of its GPUs"
        return f"dry run: whether it fits is not known ({why})"
    fits = "there is no room now" if code else "its claim fits now"
    return f"dry run: {fits}; {format_size(max(0, available_bytes))} is available"
