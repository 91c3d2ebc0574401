"""Changes a claim between grants: lowers it on request, or settles a provisional one."""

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


def settle(table: LeaseTable, lease: LeaseEntry, now: float) -> None:
    """Fix a provisional claim at the lease's peak use, unless a GPU cannot be read."""
    if not lease.claim.provisional or any(card.stale(now) for card in table.cards_of(lease)):
        return
    sizes = {}
    for uuid, claimed_bytes in lease.claim.by_gpu.items():
        used_bytes = table.cards[uuid].usage.share(lease).used_bytes
        least_bytes = 0 if lease.claim.basis is Basis.REST else claimed_bytes
        sizes[uuid] = max(lease.turn.watches[uuid].own_peak_bytes, used_bytes, least_bytes)
    lease.claim = Claim(sizes)
    table.amend(lease)


def in_words(table: LeaseTable, lease: LeaseEntry) -> str:
    sizes = lease.claim.by_gpu.items()
    return ", ".join(f"{format_size(n)} on {table.cards[uuid].gpu.label}" for uuid, n in sizes)
