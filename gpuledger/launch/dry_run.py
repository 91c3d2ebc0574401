"""`--dry-run`: what a run would ask for and add, with no lease taken and nothing started."""

import json

from gpuledger.client import Document
from gpuledger.launch import report
from gpuledger.launch.console import Console
from gpuledger.launch.options import MISCONFIGURED, NO_ROOM
from gpuledger.launch.plan import Permit, Plan
from gpuledger.units import HEADROOM_BYTES, format_size


def preview(plan: Plan, status: Document | None, socket: str, console: Console) -> int:
    """Say it, and return the status with which the ledger would refuse the run now, or 0."""
    devices, fields = plan.placement.devices, plan.fields()
    gpus = {gpu["uuid"]: gpu for gpu in (status["gpus"] if status else ())}
    available = {d.uuid: gpus.get(d.uuid, {}).get("available_bytes") for d in devices}
    claims: dict[str, int | None] = {}
    code = 0
    for device in devices:
        claim_bytes = plan.size.on(device.capacity_bytes) or plan.wanted_bytes()
        needed_bytes = fields["min_bytes"] or (HEADROOM_BYTES if plan.is_rest else claim_bytes or 0)
        room_bytes = available[device.uuid]
        if needed_bytes > device.capacity_bytes - gpus.get(device.uuid, {}).get("reserve_bytes", 0):
            code = MISCONFIGURED
        elif room_bytes is not None and needed_bytes > room_bytes:
            code = code or NO_ROOM
        elif room_bytes is not None and (plan.is_rest or plan.floor_bytes is not None):
            claim_bytes = min(claim_bytes or room_bytes, room_bytes)
        claims[device.uuid] = claim_bytes
    checked = bool(devices) and None not in available.values()
    lease = _imagined(plan, claims, available) if checked and not code else None
    launch = None if code else plan.launch(Permit(socket, lease))
    notes = [*report.warnings(plan, status), *(launch.notes if launch else ())]
    if plan.is_exact:
        shares = ", and it may share its turn" if fields["overlap"] else ""
        notes.append(f"its measurement is to be corrected{shares}")
    outcome = _outcome(plan, code, min(available.values()) if checked else None)
    if plan.options.json:
        document = {
            "name": plan.name,
            "engine": plan.engine.kind,
            "gpus": fields["gpus"],
            "claimed_bytes": claims,
            "available_bytes": available,
            "budget_bytes": launch.budget_bytes if launch else None,
            "source": plan.source,
            "config_key": fields["config_key"],
            "fits": not code if checked or code else None,
            "notes": [*notes, outcome],
        }
        print(json.dumps(document, indent=2))
    else:
        for line in (*([report.claim(plan)] if devices else ()), *notes, outcome):
            console.say(line)
    return code


def _imagined(plan: Plan, claims: dict[str, int | None], available: Document) -> Document:
    """As much of a lease as a launch is worked out from."""
    headroom_bytes = plan.placement.headroom_bytes
    rooms = {
        device.uuid: room._asdict() | {"suggested_bytes": available[device.uuid] - headroom_bytes}
        for device, room in zip(plan.placement.devices, plan.placement.rooms, strict=True)
    }
    return {"id": "", "gpus": list(rooms), "rooms": rooms, "claimed_bytes": claims}


def _outcome(plan: Plan, code: int, available_bytes: int | None) -> str:
    if code == MISCONFIGURED:
        return "dry run: it can never fit: lower its size"
    if available_bytes is None:
        why = plan.placement.unreadable or "no daemon has a reading of its GPUs"
        return f"dry run: whether it fits is not known ({why})"
    fits = "there is no room now" if code else "it fits now"
    return f"dry run: {fits}; {format_size(max(0, available_bytes))} is available"
