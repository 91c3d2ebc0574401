"""Reads a lease's memory, and the room that it has left, from the daemon's ledger."""

from typing import NamedTuple

from gpuledger import sizing
from gpuledger.api.documents import Status
from gpuledger.units import CONTEXT_BYTES


class CannotWatch(Exception):
    """It is not safe to go on. The message says why."""


class CardFigures(NamedTuple):
    """The worst of a lease's GPUs."""

    used_bytes: int | None  # by the engine, if that can be told
    headroom_bytes: int  # what it may still take: free, and not claimed by a neighbour
    beyond_claim_bytes: int  # what it holds beyond its claim and its context
    age_seconds: float


def card_figures(status: Status, lease_id: str) -> CardFigures:
    leases = [lease for lease in status["leases"] if lease["id"] == lease_id]
    if not leases or (lease := leases[0])["state"] != "running":
        raise CannotWatch("its lease is no longer running")
    for other in status["leases"]:
        if other["state"] == "starting" and set(other["gpus"]) & set(lease["gpus"]):
            raise CannotWatch(
                f"{other['name']} is starting on its GPU, and load would disturb that"
            )
    each = []
    for gpu in (gpu for gpu in status["gpus"] if gpu["uuid"] in lease["gpus"]):
        if gpu["free_bytes"] is None or gpu["available_bytes"] is None:
            raise CannotWatch(f"the daemon has no reading of {gpu['label']}")
        used_bytes = sizing.used_bytes(lease, gpu["uuid"])
        unused_bytes = 0 if used_bytes is None else lease["claimed_bytes"][gpu["uuid"]] - used_bytes
        headroom_bytes = min(gpu["free_bytes"], gpu["available_bytes"] + max(0, unused_bytes))
        beyond_bytes = max(0, -unused_bytes - CONTEXT_BYTES)
        each.append(
            CardFigures(used_bytes, headroom_bytes, beyond_bytes, gpu.get("age_seconds") or 0)
        )
    if not each:
        raise CannotWatch("the daemon no longer lists its GPU")
    return worst(each)


def worst(readings: list[CardFigures]) -> CardFigures:
    return CardFigures(
        max((r.used_bytes for r in readings if r.used_bytes is not None), default=None),
        min(r.headroom_bytes for r in readings),
        max(r.beyond_claim_bytes for r in readings),
        max(r.age_seconds for r in readings),
    )
