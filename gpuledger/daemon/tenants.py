"""A GPU's tenants as the status, the history and the metrics give them, each with its bound."""

from collections import Counter

from gpuledger.api.documents import GpuTenant
from gpuledger.core.memory import tenants
from gpuledger.core.memory.tenants import TenantShare
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.daemon.store.records.history import UseRecord

HIDDEN_NAME = "no lease"  # for all the unleased tenants, on a listener that hides processes

_OTHERS = "others"
_MAX_UNLEASED_ROWS = 64
_MAX_NAMES = 16
_SERIES_SECONDS = 60  # a shorter-lived process gets no series of its own


def rows(card: TrackedGpu, now: float) -> list[GpuTenant]:
    """The rows of the status. On a stale GPU only the claims are known, and not their use."""
    found = tenants.of_gpu(card)
    if card.stale(now):
        return [_row(t) | {"used_bytes": None, "pids": []} for t in found if t.kind != "unleased"]
    if rest := [tenant for tenant in found if tenant.kind == "unleased"][_MAX_UNLEASED_ROWS:]:
        dropped = set(map(id, rest))
        found = [tenant for tenant in found if id(tenant) not in dropped]
        found.append(TenantShare("unleased", _OTHERS, (), sum(t.used_bytes for t in rest)))
    return list(map(_row, found))


def sample(card: TrackedGpu) -> list[UseRecord]:
    """The rows of the history, in which tenants with the same name are one."""
    by_name: dict[tuple[str, str], UseRecord] = {}
    for tenant in tenants.of_gpu(card):
        key = tenant.kind, tenant.name
        twin = by_name.get(key, UseRecord(*key, 0))
        claimed = (twin.claimed_bytes or 0) + tenant.claimed_bytes
        by_name[key] = UseRecord(
            *key,
            twin.bytes + tenant.used_bytes,
            None if tenant.kind == "unleased" else claimed,
            twin.estimated or tenant.estimated,
        )
    found = sorted(by_name.values(), key=lambda use: -max(use.bytes, use.claimed_bytes or 0))
    rest = UseRecord("other", _OTHERS, sum(use.bytes for use in found[_MAX_NAMES:]))
    hidden = UseRecord("unattributed", "unattributed", card.usage.unattributed_bytes)
    return [use for use in (*found[:_MAX_NAMES], rest, hidden) if use.bytes or use.claimed_bytes]


def series(card: TrackedGpu, now: float, *, hide: bool) -> Counter[tuple[str, str]]:
    """The use by name and kind, for the metrics. A figure that was not measured is left out."""
    used: Counter[tuple[str, str]] = Counter()
    names: set[str] = set()
    for tenant in tenants.of_gpu(card):
        name = tenant.name
        if tenant.kind == "unleased":
            is_lasting = any(now - holding.since >= _SERIES_SECONDS for holding in tenant.members)
            if (tenant.engine or is_lasting) and len(names) < _MAX_NAMES:
                names.add(name)
            name = HIDDEN_NAME if hide else name if name in names else _OTHERS
        if not (tenant.estimated or tenant.is_unsized):
            used[name, tenant.kind] += tenant.used_bytes
    return used


def _row(tenant: TenantShare) -> GpuTenant:
    return GpuTenant(
        name=tenant.name,
        kind=tenant.kind,
        engine=tenant.engine,
        used_bytes=None if tenant.is_unsized else tenant.used_bytes,
        claimed_bytes=tenant.claimed_bytes,
        starting=tenant.starting,
        estimated=tenant.estimated,
        lease_id=tenant.lease_id,
        pids=[holding.process.id.pid for holding in tenant.members if holding.listed],
    )
