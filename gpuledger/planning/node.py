"""Finds the room on this node's cards: in the daemon's ledger or, with no daemon, from NVML."""

import os

from gpuledger import sizing
from gpuledger.api.documents import Status
from gpuledger.client import Client, DaemonUnavailable
from gpuledger.client.gpus import listed_gpus, shares_numbering
from gpuledger.errors import NO_DRIVER, Failure
from gpuledger.gpus.nvidia import discovery
from gpuledger.planning.split import CardRoom
from gpuledger.units import headroom_bytes

_FIX = "name a card to plan for, such as --card 24GiB"


def node_rooms(socket: str | None) -> tuple[list[CardRoom], bool]:
    """Return the rooms, and whether only its UUID is sure to name a card. Raises Failure.

    Call this before any thread starts, as it may fork.
    """
    try:
        status = Client(socket, patience_seconds=0).status()
    except DaemonUnavailable:
        found = discovery.GpuFinder(lambda fd: discovery.fork_child(os.dup(fd))).find()
        if isinstance(found, str):
            raise Failure(
                NO_DRIVER, f"no daemon answers, and no GPU is seen ({found}): {_FIX}"
            ) from None
        rooms, is_renumbered = [CardRoom(*pair) for pair in found.items()], False
    else:
        rooms, is_renumbered = _ledger_rooms(status), not shares_numbering(status)
    if not rooms:
        raise Failure(NO_DRIVER, f"the daemon has no reading of any GPU: {_FIX}")
    return rooms, is_renumbered or any(room.card.uuid.startswith("MIG-") for room in rooms)


def _ledger_rooms(status: Status) -> list[CardRoom]:
    """The cards that have a reading, less the contexts that their leases have yet to create."""
    rooms = []
    for card, state in zip(listed_gpus(status), status["gpus"], strict=True):
        if (available_bytes := state["available_bytes"]) is None:
            continue
        neighbours = [
            (lease["claimed_bytes"][card.uuid], sizing.used_bytes(lease, card.uuid) or 0)
            for lease in status["leases"]
            if card.uuid in lease["gpus"]
        ]
        suggested_bytes = sizing.suggested_bytes(available_bytes, neighbours, unified=card.unified)
        with_headroom = suggested_bytes + headroom_bytes(unified=card.unified)
        rooms.append(CardRoom(card, min(available_bytes, with_headroom)))
    return rooms
