"""Groups a GPU's memory by tenant: each lease and reservation, and the other processes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpuledger.core.lease import Phase
from gpuledger.core.memory.accounts import Holding
from gpuledger.core.memory.tracked_gpu import TrackedGpu


@dataclass(frozen=True)
class TenantShare:
    kind: str
    name: str
    members: Sequence[Holding]
    used_bytes: int
    claimed_bytes: int = 0
    starting: bool = False
    estimated: bool = False
    lease_id: str | None = None

    @property
    def engine(self) -> str | None:
        return next((h.process.engine.kind for h in self.members if h.process.engine), None)

    @property
    def is_unsized(self) -> bool:
        """Whether the driver gives no figure for it. Its memory is then unattributed."""
        return not (self.estimated or self.used_bytes) and any(h.unsized for h in self.members)


def of_gpu(card: TrackedGpu) -> list[TenantShare]:
    """The tenants, the largest first. With the unattributed memory, they add up to the use."""
    found = [*_leased(card), *_reserved(card), *_unleased(card)]
    return sorted(found, key=lambda tenant: -max(tenant.used_bytes, tenant.claimed_bytes))


def _leased(card: TrackedGpu) -> Iterator[TenantShare]:
    usage = card.usage
    for share in (*usage.shares.values(), *usage.strays.values()):
        lease = share.lease
        yield TenantShare(
            "lease",
            lease.name,
            usage.members(lease),
            share.used_bytes,
            share.claimed_bytes,
            starting=lease.phase is Phase.STARTING and lease.turn.is_start,
            estimated=not share.attributed,
            lease_id=lease.id,
        )


def _reserved(card: TrackedGpu) -> Iterator[TenantShare]:
    """A lease inside a reservation has a row of its own, so its use is not in this one."""
    for share in card.usage.reserved.values():
        members = [holding for holding in share.members if holding.listed]
        roots = {holding.process.engine.root for holding in members if holding.process.engine}
        yield TenantShare(
            "reservation",
            share.entry.name,
            members,
            sum(holding.listed_bytes for holding in members),
            share.reserved_bytes,
            starting=not roots.isdisjoint(card.starts.by_root),
        )


def _unleased(card: TrackedGpu) -> Iterator[TenantShare]:
    """Group by the first that applies: the engine, the container or unit, or the process."""
    groups: dict[object, list[Holding]] = {}
    for holding in card.usage.unreserved:
        process = holding.process
        key = process.engine.root if process.engine else process.container or process.id
        groups.setdefault(key, []).append(holding)
    for members in groups.values():
        process = members[0].process
        start = card.starts.by_root.get(process.engine.root) if process.engine else None
        yield TenantShare(
            "unleased",
            process.engine.name if process.engine else process.container or process.name,
            members,
            sum(holding.listed_bytes for holding in members),
            start.claimed_bytes if start else 0,
            starting=start is not None,
        )
