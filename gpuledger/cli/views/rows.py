"""A GPU's memory as rows that add up to its capacity: one for each tenant, then the rest."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuledger import sizing
from gpuledger.api.documents import GpuState, GpuTenant, LeaseState, ProcessUse, Status
from gpuledger.units import GIB, format_duration, format_size

_MOST_PIDS = 4
_NO_LEASE = "no lease"


class Row(NamedTuple):
    """One part of a GPU's memory."""

    kind: str  # a tenant's kind; or unattributed, overlap or free
    name: str
    state: str = ""
    used_bytes: int | None = None
    claimed_bytes: int | None = None
    estimated: bool = False
    note: str = ""
    lease_id: str | None = None
    kv_cache_bytes: int | None = None


def of_gpu(gpu: GpuState, status: Status) -> list[Row]:
    rows = of_tenants(gpu, status)
    if gpu["stale"]:
        return rows
    if hidden := gpu["unattributed_bytes"]:
        rows.append(Row("unattributed", "unattributed", "", hidden, note="no visible process"))
    if overlap := gpu["overlap_bytes"]:
        rows.append(Row("overlap", "listed twice", "", -overlap, note="shared by processes"))
    return [*rows, Row("free", "free", "", gpu["free_bytes"])]


def of_tenants(gpu: GpuState, status: Status) -> list[Row]:
    """Leases come first, in the ledger's order, so that they keep their places as they grow."""
    by_id = {lease["id"]: lease for lease in status["leases"]}
    places: dict[str | None, int] = {lease_id: n for n, lease_id in enumerate(by_id)}
    processes = {process["pid"]: process for process in gpu["processes"]}
    terms = _reservation_terms(gpu["uuid"], status)
    rows = [
        _leased(tenant, lease, gpu["uuid"])
        if (lease := by_id.get(tenant["lease_id"] or ""))
        else _unleased(tenant, processes, terms)
        for tenant in tenants(gpu, status)
    ]
    return sorted(rows, key=lambda r: (places.get(r.lease_id, len(places)), r.kind == "unleased"))


def tenants(gpu: GpuState, status: Status) -> list[GpuTenant]:
    if "tenants" in gpu:
        return gpu["tenants"]
    return list(_tenants_of_first_release(gpu, status["leases"]))


def is_asleep(lease: LeaseState) -> bool:
    """A sleeper that is waking, or has been released, is shown in that state instead."""
    return lease.get("asleep", False) and lease["state"] == "running"


def figures(rows: Sequence[Row]) -> list[str]:
    """Format each row's use in GiB, rounded so that the column adds up to the rounded total.

    Rows of 1.004, 1.003 and 1.003 would print as 1.00 each, under a total of 3.01. The row that
    was nearest to rounding up takes the difference, and prints as 1.01.
    """
    exact = [(row.used_bytes or 0) * 100 / GIB for row in rows]
    hundredths = [round(value) for value in exact]
    error = round(sum(exact)) - sum(hundredths)
    sign = 1 if error > 0 else -1
    nearest = sorted(range(len(rows)), key=lambda n: sign * (hundredths[n] - exact[n]))
    for n in nearest[: abs(error)]:
        hundredths[n] += sign
    return [
        "?" if row.used_bytes is None else f"{'~' * row.estimated}{value / 100:.2f}"
        for row, value in zip(rows, hundredths, strict=True)
    ]


def _leased(tenant: GpuTenant, lease: LeaseState, uuid: str) -> Row:
    state, note, cache = lease["state"], lease["verdict"] or "", lease["kv_cache_bytes"]
    if uuid not in lease["gpus"]:
        note, cache = "did not claim this GPU", None
    elif is_asleep(lease):
        full = lease.get("full_bytes", {}).get(uuid)
        state, note, cache = "asleep", f"wakes to {format_size(full)}" if full else "", None
    sizes = tenant["used_bytes"], tenant["claimed_bytes"]
    return Row("lease", lease["name"], state, *sizes, tenant["estimated"], note, lease["id"], cache)


def _unleased(
    tenant: GpuTenant, processes: Mapping[int, ProcessUse], terms: Mapping[str, str]
) -> Row:
    """The row of a reservation, or of processes with no lease."""
    kind, name, pids = tenant["kind"], tenant["name"], tenant["pids"]
    members = [processes[pid] for pid in pids if pid in processes]
    # An engine is known by its kind. A container's or a unit's name does not say what it runs.
    programs = [tenant["engine"]] if tenant["engine"] else [p["name"] for p in members]
    containers = [process["container"] for process in members]
    listed = f"pid {' '.join(map(str, pids[:_MOST_PIDS]))}" if pids else ""
    if len(pids) > _MOST_PIDS:
        listed += f" and {len(pids) - _MOST_PIDS} more"
    state = "reserved" if kind == "reservation" else _NO_LEASE
    words = [*programs[:_MOST_PIDS], listed, *containers[:_MOST_PIDS]]
    if kind == "reservation":
        words.insert(0, terms.get(name, ""))
    if tenant["starting"]:
        state, words = "starting", [state, *words]
    note = ", ".join(word for word in dict.fromkeys(words) if word and word != name)
    sizes = tenant["used_bytes"], tenant["claimed_bytes"] or None
    return Row(kind, name, state, *sizes, tenant["estimated"], note)


def _reservation_terms(uuid: str, status: Status) -> dict[str, str]:
    """Say what each reservation on a GPU is for. A row has no id, so namesakes get no words."""
    terms: dict[str, str] = {}
    for entry in status.get("reservations", []):
        if uuid in entry["reserved_bytes"]:
            words = [f"for {' '.join(entry['selectors'])}"] if entry["selectors"] else []
            if entry["left_seconds"] is not None:
                words.append(f"{format_duration(entry['left_seconds'])} left")
            terms[entry["name"]] = "" if entry["name"] in terms else ", ".join(words)
    return terms


def _tenants_of_first_release(gpu: GpuState, leases: Sequence[LeaseState]) -> Iterator[GpuTenant]:
    """A 0.1.0 daemon sends no tenants. Each of its leases is one, and so is each other process."""
    uuid = gpu["uuid"]
    blank = GpuTenant(
        name=_NO_LEASE,
        kind="unleased",
        engine=None,
        used_bytes=None,
        claimed_bytes=0,
        starting=False,
        estimated=False,
        lease_id=None,
        pids=[],
    )
    for lease in leases:
        if uuid in lease["used_bytes"] and (
            (used := sizing.used_bytes(lease, uuid)) or lease["turn"]
        ):
            yield blank | {
                "name": lease["name"],
                "kind": "lease",
                "used_bytes": used,
                "claimed_bytes": lease["claimed_bytes"].get(uuid, 0),
                "estimated": uuid in lease["estimated_bytes"],
                "lease_id": lease["id"],
            }
    others = [process for process in gpu["processes"] if process["lease"] is None]
    for other in sorted(others, key=lambda process: -(process["used_bytes"] or 0)):
        used = other["used_bytes"]
        yield blank | {"name": other["name"], "used_bytes": used, "pids": [other["pid"]]}
    if gpu["unleased_bytes"] and not others:  # the listener hides processes
        yield blank | {"used_bytes": gpu["unleased_bytes"]}
