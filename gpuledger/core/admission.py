"""Whether a claim fits on a GPU, and the sum that shows why not.

    available = capacity - other leases' max(claim, used) - unleased - unattributed - reserve

A reservation counts like a lease: as its size, or as what is inside it if that is more.

That is computed as what is free, plus the lease's own use, less what others have claimed and not
yet used. The two are equal, and this form stays right where NVML lists a shared buffer twice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuledger import sizing
from gpuledger.api.documents import Largest, Refusal, Room, Tenant
from gpuledger.core.lease import LeaseEntry
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.memory.usage import Usage
from gpuledger.units import format_size


@dataclass(frozen=True)
class Fit:
    """What a lease's request comes to on one GPU."""

    card: TrackedGpu
    least_bytes: int  # the smallest claim that would do
    claim_bytes: int | None  # what it would get now, if that is enough
    raises: bool  # it needs more than the lease has


def available_bytes(card: TrackedGpu, reserve_bytes: int, lease: LeaseEntry | None = None) -> int:
    """What `lease`, or a new one, could claim. Negative on an overcommitted card."""
    usage = card.usage
    available = usage.free_bytes - reserve_bytes - usage.unused_bytes
    if lease is None:
        return available
    if lease.asked.ignores_unleased or lease.adopting:  # a share is a guess, so it refuses nobody
        available += usage.awaited_bytes
    if card.gpu.uuid in lease.asked.room_held_by:
        available = min(0, available)
    own = usage.share(lease)
    return available + own.used_bytes + own.unused_bytes + reserved_bytes(card, lease)


def reserved_bytes(card: TrackedGpu, lease: LeaseEntry) -> int:
    """The unused room that is reserved for this lease."""
    usage = card.usage
    return sum(usage.reserved[entry.id].unused_bytes for entry in usage.rooms_for(lease))


def fit(card: TrackedGpu, lease: LeaseEntry, reserve_bytes: int) -> Fit:
    want, held = lease.asked.want, lease.claim.by_gpu[card.gpu.uuid]
    available = available_bytes(card, reserve_bytes, lease)
    size = _size(card, lease)
    if lease.adopting:
        if not card.usage.share(lease).attributed:  # its memory is already there, under no name
            available += card.usage.unattributed_bytes
        return Fit(card, 0, max(held, available if size is None else min(size, available)), False)
    if lease.phase.has_claim:
        if want.wake or size is None or size >= min(lease.claim.by_gpu.values()):
            size = max(held, size or 0)  # only a size below every claim is a request to lower them
        return Fit(card, size, size if size <= max(held, available) else None, size > held)
    return Fit(card, *sizing.first_claim(size, want.min_bytes, available), True)


def never_fits(fit: Fit, lease: LeaseEntry, reserve_bytes: int) -> bool:
    """Whether the request would not fit even if the GPU were empty."""
    is_too_large = fit.least_bytes > fit.card.gpu.capacity_bytes - reserve_bytes
    return is_too_large and fit.raises and lease.asked.want.free_fraction is None


def rooms(cards: Sequence[TrackedGpu], lease: LeaseEntry, reserve_bytes: int) -> dict[str, Room]:
    """How much room each GPU has for the lease now."""
    found = {}
    for card in cards:
        gpu, available = card.gpu, max(0, available_bytes(card, reserve_bytes, lease))
        shares = card.usage.shares.values()
        others = [(x.claimed_bytes, x.used_bytes) for x in shares if x.lease is not lease]
        found[gpu.uuid] = Room(
            capacity_bytes=gpu.capacity_bytes,
            free_bytes=card.usage.free_bytes,
            available_bytes=available,
            suggested_bytes=sizing.suggested_bytes(available, others, unified=gpu.unified),
            unified=gpu.unified,
        )
    return found


def tight_fit(fits: Sequence[Fit], rooms: Mapping[str, Room]) -> str | None:
    """The warning for a grant that leaves less than the suggested headroom."""
    for fit in fits:
        room = rooms[fit.card.gpu.uuid]
        if fit.raises and fit.least_bytes > room["suggested_bytes"]:
            host = "its host memory, " if room["unified"] else ""
            return (
                f"it leaves only {format_size(room['available_bytes'] - fit.least_bytes)} on"
                f" {fit.card.gpu.label}, and {host}CUDA contexts and the engine's margin, which sit"
                " outside a claim, may need more"
            )
    return None


def refusal(short: Fit, lease: LeaseEntry, reserve_bytes: int) -> Refusal:
    card = short.card
    found = tenants(card.usage, lease, reserve_bytes)
    holder = lease.asked.room_held_by.get(card.gpu.uuid)
    if holder and (held_bytes := available_bytes(card, reserve_bytes)) > 0:
        found.append(_tenant("waiter", holder, held_bytes))
    return Refusal(gpu=card.gpu.uuid, needed_bytes=short.least_bytes, tenants=found)


def elsewhere(
    cards: Mapping[str, TrackedGpu], lease: LeaseEntry, reserve_bytes: int, now: float
) -> list[str]:
    """The other GPUs on which a new lease that has been refused for its size would fit."""
    if lease.phase.has_claim or not (figures := lease.answer.refusal):
        return []
    return [
        uuid
        for uuid, card in cards.items()
        if uuid not in lease.gpus
        and not card.stale(now)
        and available_bytes(card, reserve_bytes) >= figures["needed_bytes"]
    ]


def tenants(usage: Usage, lease: LeaseEntry | None, reserve_bytes: int) -> list[Tenant]:
    """Everything on a GPU that is not available to the lease, each byte once."""
    own_rooms = usage.rooms_for(lease) if lease else []
    found = [
        _tenant("lease", share.lease.name, share.used_bytes + share.unused_bytes)
        for share in (*usage.shares.values(), *usage.strays.values())
        if share.lease is not lease
    ]
    for room in usage.reserved.values():
        unused_bytes = 0 if room.entry in own_rooms else room.unused_bytes
        used_bytes = sum(holding.listed_bytes for holding in room.members)
        found.append(_tenant("reservation", room.entry.name, used_bytes + unused_bytes))
    found.sort(key=lambda tenant: -tenant["bytes"])
    if unreserved_bytes := sum(holding.listed_bytes for holding in usage.unreserved):
        count = len(usage.unreserved)
        top = max(usage.unreserved, key=lambda holding: holding.listed_bytes)
        largest = Largest(pid=top.process.id.pid, name=top.process.name, bytes=top.listed_bytes)
        name = "1 process" if count == 1 else f"{count} processes"
        found.append(_tenant("unleased", name, unreserved_bytes, count, largest))
    found += [
        _tenant("starting", "a starting engine's share", 0 if lease else usage.awaited_bytes),
        _tenant("unattributed", "no visible process", usage.unattributed_bytes),
        _tenant("overlap", "listed twice", -usage.overlap_bytes),
        _tenant("reserve", "--reserve", reserve_bytes),
    ]
    return [tenant for tenant in found if tenant["bytes"]]


def _tenant(
    kind: str, name: str, size_bytes: int, count: int | None = None, largest: Largest | None = None
) -> Tenant:
    return Tenant(kind=kind, name=name, bytes=size_bytes, count=count, largest=largest)


def _size(card: TrackedGpu, lease: LeaseEntry) -> int | None:
    want = lease.asked.want
    if want.wake:
        return lease.full_claims[card.gpu.uuid]
    if want.fraction is not None:
        return int(want.fraction * card.gpu.capacity_bytes)
    if want.free_fraction is not None:
        return max(sizing.REST_MIN_BYTES, int(want.free_fraction * card.usage.free_bytes))
    return want.bytes
