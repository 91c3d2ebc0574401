"""The JSON that the API returns. The OpenAPI spec is generated from these types."""

from typing import Any

from msgspec import Struct

from gpuledger.core.findings import Finding
from gpuledger.core.lease import Refusal, Room


class ProcessUse(Struct):
    pid: int
    name: str
    used_bytes: int | None
    lease: str | None
    lease_id: str | None
    container: str | None


class GpuState(Struct):
    """One GPU. While it is stale, every figure that comes from a reading is null."""

    uuid: str
    aliases: tuple[str, ...]
    index: int
    label: str
    name: str
    unified: bool
    stale: bool
    problem: str | None
    per_process: bool
    capacity_bytes: int
    claimed_bytes: int
    reserve_bytes: int
    used_bytes: int | None = None
    free_bytes: int | None = None
    available_bytes: int | None = None
    unleased_bytes: int | None = None
    unattributed_bytes: int | None = None
    overlap_bytes: int | None = None
    age_seconds: float | None = None
    processes: list[ProcessUse] = []


class Disturbance(Struct):
    """A neighbour's net and largest change during a turn. Negative means freed."""

    gpu: str
    pid: int | None
    name: str | None
    lease: str | None
    lease_id: str | None
    container: str | None
    bytes: int
    peak_bytes: int


class Blocker(Struct):
    id: str
    name: str
    state: str
    turn_seconds: float | None
    usual_seconds: float | None


class LeaseState(Struct):
    """One engine instance's entry in the ledger."""

    id: str
    name: str
    uid: int
    state: str
    reason_code: str
    reason: str
    state_seconds: float
    turn: int
    gpus: tuple[str, ...]
    claimed_bytes: dict[str, int]
    used_bytes: dict[str, int | None]
    estimated_bytes: dict[str, int]
    attribution: str
    liveness: str
    ttl_seconds: float | None
    holder_pid: int | None
    config_key: str | None
    labels: dict[str, str]
    blocked_by: Blocker | None
    rooms: dict[str, Room]
    warning: str | None
    refusal: Refusal | None
    verdict: str | None
    audit: str | None
    disturbances: list[Disturbance]
    overlapped: bool
    corrected_bytes: dict[str, int] | None
    turn_seconds: float | None
    usual_seconds: float | None
    kv_cache_bytes: int | None
    usual_kv_cache_bytes: int | None


class NewLease(LeaseState):
    """A lease, with the token that changing it takes."""

    token: str


class Neighbours(Struct):
    """All that is in use on a GPU and is not the lease's own; null where that is not known."""

    bytes: int | None
    used_bytes: int | None


class Daemon(Struct):
    version: str
    driver_version: str | None
    host_pids: bool
    simulated: str | None


class Status(Struct):
    """The whole ledger, without ended and refused leases."""

    gpus: list[GpuState]
    leases: list[LeaseState]
    findings: list[Finding]
    daemon: Daemon


class Entry(Struct, omit_defaults=True):
    """A past turn, refusal or finding. Repeats are one entry: the latest, with their count."""

    kind: str
    started_at: float
    ended_at: float | None
    first_at: float
    count: int
    lease: str | None
    gpus: tuple[str, ...]
    message: str
    code: str | None = None
    severity: str | None = None
    turn: int | None = None
    outcome: str | None = None
    verdict: str | None = None
    disturbances: list[Disturbance] | None = None
    claimed_bytes: dict[str, int] | None = None
    kv_cache_bytes: int | None = None


class TenantUse(Struct, frozen=True, omit_defaults=True):
    kind: str
    name: str
    bytes: int
    claimed_bytes: int | None = None
    estimated: bool = False


class Sample(Struct):
    """A GPU's memory from this time until the next sample. Null means that it was not read."""

    at: float
    used_bytes: int | None
    tenants: list[TenantUse]


class History(Struct):
    now: float
    entries: list[Entry]
    truncated: bool
    memory: dict[str, list[Sample]]


class Problem(Struct, omit_defaults=True):
    """An error, as RFC 9457 has it. A refusal carries the refused lease."""

    type: str
    title: str
    status: int
    code: str
    detail: str
    lease: LeaseState | None = None


_PROCESS_FIELDS = ("pid", "holder_pid", "container", "largest")
_SENTENCES = ("audit", "reason", "message")


def without_processes(value: Any) -> Any:
    """A document, as plain containers, less everything that names a process."""
    if isinstance(value, list | tuple):
        return [without_processes(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {k: item if k == "labels" else without_processes(item) for k, item in value.items()}
    kept |= {key: None for key in _PROCESS_FIELDS if key in kept}
    for key in _SENTENCES:
        # Every sentence that names a process gives its PID.
        if "pid " in (kept.get(key) or ""):
            kept[key] = "this names a process: see `gpuledger status` on the node"
    if "processes" in kept:
        kept["processes"] = []
    if "peak_bytes" in kept:
        kept["name"] = None
    if kept.get("kind") == "unleased":
        kept["name"] = "no lease"
    return kept
