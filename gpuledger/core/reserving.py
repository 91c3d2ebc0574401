"""Makes and ends reservations. `reservation.py` has what counts inside one."""

from dataclasses import replace

from gpuledger.api.codes import Code
from gpuledger.core import admission
from gpuledger.core.effects import Rejected
from gpuledger.core.lease import Basis, LeaseEntry
from gpuledger.core.reservation import Origin, ReservationEntry, room_id
from gpuledger.core.rules import HANDED_SECONDS, MAX_RESERVATIONS
from gpuledger.core.table import LeaseTable
from gpuledger.linux.identity import ProcessId
from gpuledger.units import format_size


def reserve(table: LeaseTable, entry: ReservationEntry, now: float) -> None:
    """Admit a reservation like a claim. It replaces an operator's of the same name."""
    table.check_gpus(entry.by_gpu)
    standing = [x for x in table.reservations.values() if not x.origin.is_for_one_grant]
    old = next((x for x in standing if x.name == entry.name), None)
    if old and old.origin is Origin.CONFIG and entry.origin is not Origin.CONFIG:
        detail = f"{old.name} is in the config file, which wins at each start: change it there"
        raise Rejected("invalid_request", detail)
    if not old and len(standing) >= MAX_RESERVATIONS:
        detail = f"the node has {MAX_RESERVATIONS} reservations: release some"
        raise Rejected("too_many_reservations", detail)
    if entry.origin is not Origin.CONFIG:  # the file's hold even on a card that is too full now
        _check_fit(table, entry, old, now)
    if old:
        table.end_reservation(old, "it was replaced")
    table.add_reservation(entry)


def keep_room(table: LeaseTable, lease: LeaseEntry, now: float) -> None:
    """Keep an ending lease's claim for its successor, if it asked for that."""
    by_gpu = lease.claim.by_gpu
    if lease.claim.basis is Basis.REST:  # it never settled, so it is not what the engine needs
        by_gpu = {uuid: min(n, lease.peak_bytes.get(uuid, 0)) for uuid, n in by_gpu.items()}
    if seconds := lease.request.keep_room_seconds:
        _set_aside(table, lease, lease.name, by_gpu, Origin.KEPT, now + seconds)


def hand_over(
    table: LeaseTable, lease: LeaseEntry, before: dict[str, int], name: str, now: float
) -> None:
    """Keep what a lease's claim has just fallen by for the lease with this name.

    What falls back into an operator's reservation is handed only to a lease that it is for.
    """
    table.amend(lease)
    freed = {uuid: n - lease.claim.by_gpu[uuid] for uuid, n in before.items()}
    for card in table.cards_of(lease):
        uuid, uid = card.gpu.uuid, lease.request.uid
        home = card.usage.home_of(lease.name, uid)
        if home and home is not card.usage.home_of(name, uid):
            freed[uuid] = max(0, freed[uuid] - home.unused_bytes)
    _set_aside(table, lease, name, freed, Origin.HANDED, now + HANDED_SECONDS)


def take(table: LeaseTable, lease: LeaseEntry) -> None:
    """End the kept or handed room that a grant is about to turn into a claim.

    Its part on other GPUs stays, as another replica may come for that.
    """
    taken = {card.gpu.uuid: card.usage.rooms_for(lease) for card in table.cards_of(lease)}
    for entry in {x.id: x for rooms in taken.values() for x in rooms}.values():
        if entry.origin.is_for_one_grant:
            table.end_reservation(entry, f"{lease.name} has taken it")
            rest = {uuid: n for uuid, n in entry.by_gpu.items() if entry not in taken.get(uuid, ())}
            if rest:
                table.add_reservation(replace(entry, by_gpu=rest))


def expire(table: LeaseTable, now: float) -> None:
    for entry in list(table.reservations.values()):
        is_due = entry.expires_at is not None and now >= entry.expires_at
        if is_due and not _is_awaited(table, entry):
            table.end_reservation(entry, "its time is up")


def process_gone(table: LeaseTable, process: ProcessId) -> None:
    for entry in [x for x in table.reservations.values() if x.root == process]:
        table.end_reservation(entry, f"pid {process.pid} has gone")


def _is_awaited(table: LeaseTable, entry: ReservationEntry) -> bool:
    """Whether a lease has come for kept or handed room, and only waits for its turn."""
    cards = [table.cards[uuid] for uuid in entry.by_gpu.keys() & table.cards.keys()]
    return entry.origin.is_for_one_grant and any(
        lease.reason.code is not Code.WAITING_FOR_ROOM and entry in card.usage.rooms_for(lease)
        for card in cards
        for lease in card.leases.values()
        if lease.name == entry.name
    )


def _set_aside(
    table: LeaseTable,
    lease: LeaseEntry,
    name: str,
    by_gpu: dict[str, int],
    origin: Origin,
    expires_at: float,
) -> None:
    by_gpu = {uuid: size_bytes for uuid, size_bytes in by_gpu.items() if size_bytes}
    uid, rooms = lease.request.uid, table.reservations.values()
    if by_gpu and sum(x.uid == uid and x.origin.is_for_one_grant for x in rooms) < MAX_RESERVATIONS:
        entry_id = room_id(lease.id, origin, lease.turns_granted if origin is Origin.HANDED else 0)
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
