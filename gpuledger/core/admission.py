"""Whether a claim fits on a GPU, and the sum that shows why not.

    available = capacity - other leases' max(claim, used) - unleased - unattributed - reserve

That is computed as what is free, plus the lease's own use, less what others have claimed and not
yet used. The two are equal, and this form stays right where NVML lists a shared buffer twice.
"""

from dataclasses import dataclass

from gpuledger.api.documents import Largest, Refusal, Room, Tenant
from gpuledger.core.lease import LeaseEntry
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.rules import REST_MIN_BYTES
from gpuledger.units import CONTEXT_BYTES, MIB, headroom_bytes


@dataclass(frozen=True)
class Fit:
    """What a lease's request comes to on one GPU."""

    card: TrackedGpu
    least_bytes: int  # the smallest claim that would do
    claim_bytes: int | None  # what it would get now, if that is enough
    raises: bool


def available_bytes(card: TrackedGpu, reserve_bytes: int, lease: LeaseEntry | None = None) -> int:
    """What `lease`, or a new one, could claim. Negative on an overcommitted card."""
    account = card.account
    available = account.free_bytes - reserve_bytes - account.unused_bytes
    if lease and (own := account.shares.get(lease.id)):
        available += own.used_bytes + own.unused_bytes
    return available


def fit(card: TrackedGpu, lease: LeaseEntry, reserve_bytes: int) -> Fit:
    want, held = lease.want, lease.claims[card.gpu.uuid]
    available = available_bytes(card, reserve_bytes, lease)
    size = _size(card, lease)
    if lease.turn_number:
        size = held if size is None else size
        return Fit(card, size, size if size <= max(held, available) else None, size > held)
    if lease.request.adopt:
        if not card.share(lease).attributed:  # its memory is already there, under no name
            available += card.account.unattributed_bytes
        return Fit(card, 0, max(0, available if size is None else min(size, available)), False)
    if size is None:
        least, size = max(REST_MIN_BYTES, want.min_bytes or 0), available
    else:
        least = size if want.min_bytes is None else min(size, want.min_bytes)
    return Fit(card, least, min(size, available) if least <= available else None, True)


def room(card: TrackedGpu, lease: LeaseEntry, reserve_bytes: int) -> Room:
    available = max(0, available_bytes(card, reserve_bytes, lease))
    # A neighbour's context counts already only as far as its use exceeds its claim.
    contexts = sum(
        min(CONTEXT_BYTES, max(0, share.claimed_bytes + CONTEXT_BYTES - share.used_bytes))
        for share in card.account.shares.values()
        if share.lease is not lease and share.claimed_bytes
    )
    gpu = card.gpu
    suggested = max(0, available - headroom_bytes(unified=gpu.unified) - contexts) // MIB * MIB
    return Room(
        capacity_bytes=gpu.capacity_bytes,
        free_bytes=card.account.free_bytes,
        available_bytes=available,
        suggested_bytes=suggested,
        unified=gpu.unified,
    )


def refusal(short: Fit, lease: LeaseEntry, reserve_bytes: int) -> Refusal:
    account = short.card.account
    tenants = [
        _tenant("lease", share.lease.name, share.used_bytes + share.unused_bytes)
        for share in account.shares.values()
        if share.lease is not lease
    ]
    tenants.sort(key=lambda tenant: -tenant["bytes"])
    if account.unleased_bytes:
        count = len(account.unleased)
        top = max(account.unleased, key=lambda holding: holding.listed_bytes)
        largest = Largest(pid=top.process.id.pid, name=top.process.name, bytes=top.listed_bytes)
        name = "1 process" if count == 1 else f"{count} processes"
        tenants.append(_tenant("unleased", name, account.unleased_bytes, count, largest))
    tenants.append(_tenant("unattributed", "no visible process", account.unattributed_bytes))
    tenants.append(_tenant("overlap", "listed twice", -account.overlap_bytes))
    tenants.append(_tenant("reserve", "--reserve", reserve_bytes))
    tenants = [tenant for tenant in tenants if tenant["bytes"]]
    return Refusal(gpu=short.card.gpu.uuid, needed_bytes=short.least_bytes, tenants=tenants)


def _tenant(
    kind: str, name: str, size_bytes: int, count: int | None = None, largest: Largest | None = None
) -> Tenant:
    return Tenant(kind=kind, name=name, bytes=size_bytes, count=count, largest=largest)


def _size(card: TrackedGpu, lease: LeaseEntry) -> int | None:
    want = lease.want
    if want.fraction is not None:
        return int(want.fraction * card.gpu.capacity_bytes)
    if want.free_fraction is not None:
        return max(REST_MIN_BYTES, int(want.free_fraction * card.account.free_bytes))
    return want.bytes
