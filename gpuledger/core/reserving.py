"""Makes and ends reservations. `reservation.py` has what counts inside one."""

from gpuledger.core import admission
from gpuledger.core.effects import Rejected
from gpuledger.core.lease import Basis, LeaseEntry
from gpuledger.core.reservation import Origin, ReservationEntry
from gpuledger.core.rules import HANDED_SECONDS, MAX_RESERVATIONS
from gpuledger.core.table import LeaseTable
from gpuledger.linux.identity import ProcessId
from gpuledger.units import format_size


def reserve(table: LeaseTable, entry: ReservationEntry, now: float) -> None:
    """Admit a reservation like a claim. It replaces an operator's of the same name."""
    table.check_gpus(entry.by_gpu)
    same = (x for x in table.reservations.values() if x.name == entry.name)
    old = next((x for x in same if not x.origin.is_for_one_grant), None)
    if not old and _count(table, for_one_grant=False) >= MAX_RESERVATIONS:
        detail = f"the node has {MAX_RESERVATIONS} reservations: release some"
        raise Rejected("too_many_reservations", detail)
    if entry.origin is not Origin.CONFIG:  # the file's hold even on a card that is too full now
        _check_fit(table, entry, old, now)
    if old:
        table.end_reservation(old, "it was replaced")
    table.add_reservation(entry)


def keep_room(table: LeaseTable, lease: LeaseEntry, now: float) -> None:
    """Keep an ending lease's claim for its successor, if it asked for that."""
    # A claim on the rest that never settled says nothing of what the engine needs.
    by_gpu = lease.peak_bytes if lease.claim.basis is Basis.REST else lease.claim.by_gpu
    if seconds := lease.request.keep_room_seconds:
        _set_aside(table, lease, lease.name, dict(by_gpu), Origin.KEPT, now + seconds)


def hand_over(
    table: LeaseTable, lease: LeaseEntry, before: dict[str, int], name: str, now: float
) -> None:
    """Keep what a lease's claim has just fallen by for the lease with this name."""
    freed = {uuid: n - lease.claim.by_gpu[uuid] for uuid, n in before.items()}
    _set_aside(table, lease, name, freed, Origin.HANDED, now + HANDED_SECONDS)


def take(table: LeaseTable, lease: LeaseEntry) -> None:
    """End the kept or handed room that a grant is about to turn into a claim."""
    taken = {x.id: x for card in table.cards_of(lease) for x in card.usage.rooms_for(lease)}
    for entry in taken.values():
        if entry.origin.is_for_one_grant:
            table.end_reservation(entry, f"{lease.name} has taken it")


def expire(table: LeaseTable, now: float) -> None:
    for entry in list(table.reservations.values()):
        if entry.expires_at is not None and now >= entry.expires_at:
            table.end_reservation(entry, "its time is up")


def process_gone(table: LeaseTable, process: ProcessId) -> None:
    for entry in [x for x in table.reservations.values() if x.root == process]:
        table.end_reservation(entry, f"pid {process.pid} has gone")


def _count(table: LeaseTable, *, for_one_grant: bool) -> int:
    return sum(x.origin.is_for_one_grant is for_one_grant for x in table.reservations.values())


def _set_aside(
    table: LeaseTable,
    lease: LeaseEntry,
    name: str,
    by_gpu: dict[str, int],
    origin: Origin,
    expires_at: float,
) -> None:
    by_gpu = {uuid: size_bytes for uuid, size_bytes in by_gpu.items() if size_bytes}
    if by_gpu and _count(table, for_one_grant=True) < MAX_RESERVATIONS:
        entry_id, uid = f"{lease.id}-{origin.value}-{lease.turns_granted}", lease.request.uid
        if earlier := table.reservations.get(entry_id):  # one turn has lowered the claim twice
            by_gpu = {uuid: n + earlier.by_gpu.get(uuid, 0) for uuid, n in by_gpu.items()}
            table.end_reservation(earlier, "it was replaced")
        entry = ReservationEntry(entry_id, name, by_gpu, uid, origin, expires_at=expires_at)
        table.add_reservation(entry)


def _check_fit(
    table: LeaseTable, entry: ReservationEntry, old: ReservationEntry | None, now: float
) -> None:
    reserve_bytes = table.rules.reserve_bytes
    for uuid, size_bytes in entry.by_gpu.items():
        card = table.cards[uuid]
        if why := card.stale(now):
            raise Rejected("gpu_unreadable", f"{card.gpu.label} cannot be read: {why}")
        others = [x for x in card.index.reservations.values() if x is not old]
        usage = card.usage_with([*others, entry])
        short_bytes = usage.unused_bytes + reserve_bytes - usage.free_bytes
        if short_bytes > 0 and usage.unused_bytes > card.usage.unused_bytes:
            tenants = admission.tenants(card.usage_with(others), None, reserve_bytes)
            held = ", ".join(f"{t['name']} {format_size(t['bytes'])}" for t in tenants[:8])
            raise Rejected(
                "no_room",
                f"no room to reserve {format_size(size_bytes)} on {card.gpu.label}: at most"
                f" {format_size(max(0, size_bytes - short_bytes))} fits"
                + (f", beside {held}" if held else ""),
            )
