"""Changes a claim between grants: lowers it on request, or settles a provisional one.

A lease with no size of its own gets a provisional claim, which is often the whole GPU. It keeps all
of that while it may still be loading, even if its turn is passed on. The claim is fixed at the
lease's peak use when the holder is ready. If the holder is not ready by the turn timeout, the claim
falls to the peak use so far, and follows that peak until the holder is ready.
"""

from gpuledger.core.admission import available_bytes
from gpuledger.core.effects import Rejected
from gpuledger.core.lease import Basis, Claim, LeaseEntry
from gpuledger.core.table import LeaseTable
from gpuledger.units import format_size


def lower(lease: LeaseEntry, claim_bytes: int) -> None:
    """Cap the claim on each GPU."""
    if claim_bytes > (most := max(lease.claim.by_gpu.values())):
        detail = f"bytes can only lower the claim, which is {most} ({format_size(most)})"
        raise Rejected("invalid_request", f"{detail}: ask for another turn to raise it")
    lease.claim = Claim({uuid: min(n, claim_bytes) for uuid, n in lease.claim.by_gpu.items()})


def track_peaks(table: LeaseTable, lease: LeaseEntry) -> None:
    """Follow the peak use of a lease that may still be loading, though its turn is over."""
    for uuid, watch in lease.turn.watches.items():
        used_bytes = table.cards[uuid].usage.share(lease).used_bytes
        watch.own_peak_bytes = max(watch.own_peak_bytes, used_bytes)


def settle(table: LeaseTable, lease: LeaseEntry, *, final: bool) -> None:
    """Set a provisional claim to the lease's peak use. If `final`, the claim becomes fixed."""
    if not lease.claim.provisional:
        return
    track_peaks(table, lease)
    sizes, basis = {}, lease.claim.basis
    for uuid, claimed_bytes in lease.claim.by_gpu.items():
        peak_bytes = lease.turn.watches[uuid].own_peak_bytes
        size = max(peak_bytes, 0 if basis is Basis.REST else claimed_bytes)
        room = available_bytes(table.cards[uuid], table.rules.reserve_bytes, lease)
        sizes[uuid] = min(size, max(claimed_bytes, room))  # a rise takes nothing from other claims
    if (claim := Claim(sizes, Basis.FIXED if final else basis)) != lease.claim:
        lease.claim = claim
        table.amend(lease)


def in_words(table: LeaseTable, lease: LeaseEntry) -> str:
    sizes = lease.claim.by_gpu.items()
    return ", ".join(f"{format_size(n)} on {table.cards[uuid].gpu.label}" for uuid, n in sizes)
