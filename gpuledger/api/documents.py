"""The JSON that the API returns. The OpenAPI spec is generated from these types.

An older daemon leaves out the fields that were added after it: `Room.unified`, `GpuState.aliases`
and `GpuState.age_seconds`. A client reads those with `get`.
"""

from typing import TypedDict

from gpuledger.api.codes import FindingCode, Severity


class Room(TypedDict):
    """One GPU as a lease found it at its grant or refusal."""

    capacity_bytes: int
    free_bytes: int
    available_bytes: int
    suggested_bytes: int
    unified: bool


class Largest(TypedDict):
    pid: int
    name: str
    bytes: int


class Tenant(TypedDict):
    """One line of a refusal's sum."""

    kind: str
    name: str
    bytes: int
    count: int | None
    largest: Largest | None


class Refusal(TypedDict):
    gpu: str
    needed_bytes: int
    tenants: list[Tenant]


class Finding(TypedDict):
    code: FindingCode
    severity: Severity
    message: str
    gpu: str | None
    lease: str | None
    lease_id: str | None
    pid: int | None
    bytes: int | None


class ProcessUse(TypedDict):
    pid: int
    name: str
    used_bytes: int | None
    lease: str | None
    lease_id: str | None
    container: str | None


class GpuState(TypedDict):
    """One GPU. While it is stale, every figure that comes from a reading is null."""

    uuid: str
    aliases: list[str]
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
    used_bytes: int | None
    free_bytes: int | None
    available_bytes: int | None
    unleased_bytes: int | None
    unattributed_bytes: int | None
    overlap_bytes: int | None
    age_seconds: float | None
    processes: list[ProcessUse]


class Disturbance(TypedDict):
    """A neighbour's net and largest change during a turn. Negative means freed."""

    gpu: str
    pid: int | None
    name: str | None
    lease: str | None
    lease_id: str | None
    container: str | None
    bytes: int
    peak_bytes: int


class Blocker(TypedDict):
    id: str
    name: str
    state: str
    turn_seconds: float | None
    usual_seconds: float | None


class LeaseState(TypedDict):
    """One engine instance's entry in the ledger."""

    id: str
    name: str
    uid: int
    state: str
    reason_code: str
    reason: str
    state_seconds: float
    turn: int
    gpus: list[str]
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


class Neighbours(TypedDict):
    """All that is in use on a GPU and is not the lease's own; null where that is not known."""

    bytes: int | None
    used_bytes: int | None


class Daemon(TypedDict):
    version: str
    driver_version: str | None
    host_pids: bool
    simulated: str | None


class Status(TypedDict):
    """The whole ledger, without ended and refused leases."""

    gpus: list[GpuState]
    leases: list[LeaseState]
    findings: list[Finding]
    daemon: Daemon


class _Entry(TypedDict):
    kind: str
    started_at: float
    ended_at: float | None
    first_at: float
    count: int
    lease: str | None
    gpus: list[str]
    message: str


class Entry(_Entry, total=False):
    """A past turn, refusal or finding. Repeats are one entry: the latest, with their count."""

    code: str | None
    severity: str | None
    turn: int | None
    outcome: str | None
    verdict: str | None
    disturbances: list[Disturbance] | None
    claimed_bytes: dict[str, int] | None
    kv_cache_bytes: int | None


class _TenantUse(TypedDict):
    kind: str
    name: str
    bytes: int


class TenantUse(_TenantUse, total=False):
    claimed_bytes: int | None
    estimated: bool


class Sample(TypedDict):
    """A GPU's memory from this time until the next sample. Null means that it was not read."""

    at: float
    used_bytes: int | None
    tenants: list[TenantUse]


class History(TypedDict):
    now: float
    entries: list[Entry]
    truncated: bool
    memory: dict[str, list[Sample]]


class _Problem(TypedDict):
    type: str
    title: str
    status: int
    code: str
    detail: str


class Problem(_Problem, total=False):
    """An error, as RFC 9457 has it. A refusal carries the refused lease."""

    lease: LeaseState | None
