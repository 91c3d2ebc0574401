"""Whether a claim fits on a GPU, and the sum that shows why not.

    available = capacity - other leases' max(claim, used) - unleased - unattributed - reserve

That is computed as what is free, plus the lease's own use, less what others have claimed and not
yet used. The two are equal, and this form stays right where NVML lists a shared buffer twice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuledger import sizing
from gpuledger.api.documents import Largest, Refusal, Room, Tenant
from gpuledger.core.lease import LeaseEntry
from gpuledger.core.memory.tracked_gpu import TrackedGpu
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
    if lease and (own := usage.shares.get(lease.id)):
        available += own.used_bytes + own.unused_bytes
    return available


def fit(card: TrackedGpu, lease: LeaseEntry, reserve_bytes: int) -> Fit:
    want, held = lease.asked.want, lease.claim.by_gpu[card.gpu.uuid]
    available = available_bytes(card, reserve_bytes, lease)
    size = _size(card, lease)
    if lease.adopting:
        if not card.usage.share(lease).attributed:  # its memory is already there, under no name
            available += card.usage.unattributed_bytes
        return Fit(card, 0, max(held, available if size is None else min(size, available)), False)
    if lease.phase.has_claim:
        if size is None or size >= min(lease.claim.by_gpu.values()):
            size = max(held, size or 0)  # only a size below every claim is a request to lower them
        return Fit(card, size, size if size <= max(held, available) else None, size > held)
    return Fit(card, *sizing.first_claim(size, want.min_bytes, available), True)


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
    usage = short.card.usage
    tenants = [
        _tenant("lease", share.lease.name, share.used_bytes + share.unused_bytes)
        for share in (*usage.shares.values(), *usage.strays.values())
        if share.lease is not lease
    ]
    tenants.sort(key=lambda tenant: -tenant["bytes"])
    if usage.unleased_bytes:
        count = len(usage.unleased)
        top = max(usage.unleased, key=lambda holding: holding.listed_bytes)
        largest = Largest(pid=top.process.id.pid, name=top.process.name, bytes=top.listed_bytes)
        name = "1 process" if count == 1 else f"{count} processes"
        tenants.append(_tenant("unleased", name, usage.unleased_bytes, count, largest))
    tenants.append(
        _tenant("starting", "the rest of a starting engine's share", usage.awaited_bytes)
    )
    tenants.append(_tenant("unattributed", "no visible process", usage.unattributed_bytes))
    tenants.append(_tenant("overlap", "listed twice", -usage.overlap_bytes))
    tenants.append(_tenant("reserve", "--reserve", reserve_bytes))
    tenants = [tenant for tenant in tenants if tenant["bytes"]]
    return Refusal(gpu=short.card.gpu.uuid, needed_bytes=short.least_bytes, tenants=tenants)


def _tenant(
    kind: str, name: str, size_bytes: int, count: int | None = None, largest: Largest | None = None
) -> Tenant:
    return Tenant(kind=kind, name=name, bytes=size_bytes, count=count, largest=largest)


def _size(card: TrackedGpu, lease: LeaseEntry) -> int | None:
    want = lease.asked.want
    if want.fraction is not None:
        return int(want.fraction * card.gpu.capacity_bytes)
    if want.free_fraction is not None:
        return max(sizing.REST_MIN_BYTES, int(want.free_fraction * card.usage.free_bytes))
    return want.bytes
