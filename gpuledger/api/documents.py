"""The JSON that the API returns. The OpenAPI spec is generated from these types.

An older daemon leaves out the fields that were added after it: those marked "new". A
client reads those with `get`.

A TCP listener beyond loopback hides processes. A field's mark says what that listener serves:

    Public       the value
    Private      null, or an empty list: the field names a process
    Sentence     the text, unless it names a process
    TenantName   the name, unless the tenant is a process with no lease
    Tenants      the rows, with those that have no lease summed into one
    no mark      nothing: the field is left out

Documents that never reach such a listener have no marks. To add a field, declare it here with a
mark, fill it in `daemon/views.py`, and describe it in docs/api.md.
"""

from typing import Annotated, TypedDict, TypeVar

from gpuledger.api.codes import FindingCode, Severity

_T = TypeVar("_T")
Public = Annotated[_T, "public"]
Private = Annotated[_T, "private"]
Sentence = Annotated[_T, "sentence"]
TenantName = Annotated[_T, "tenant name"]
Tenants = Annotated[_T, "tenants"]


class Room(TypedDict):
    """One GPU as a lease found it at its grant or refusal."""

    capacity_bytes: Public[int]
    free_bytes: Public[int]
    available_bytes: Public[int]
    suggested_bytes: Public[int]
    unified: Public[bool]  # new


class Largest(TypedDict):
    pid: int
    name: str
    bytes: int


class Tenant(TypedDict):
    """One line of a refusal's sum."""

    kind: Public[str]
    name: TenantName[str]
    bytes: Public[int]
    count: Public[int | None]
    largest: Private[Largest | None]


class Refusal(TypedDict):
    gpu: Public[str]
    needed_bytes: Public[int]
    tenants: Public[list[Tenant]]


class Finding(TypedDict):
    code: Public[FindingCode]
    severity: Public[Severity]
    message: Sentence[str]
    gpu: Public[str | None]
    lease: Public[str | None]
    lease_id: Public[str | None]
    pid: Private[int | None]
    bytes: Public[int | None]
    holds: Public[bool]  # new


class FindingEvent(Finding):
    """A finding in the event stream, as it opens or clears."""

    open: Public[bool]


class ProcessUse(TypedDict):
    pid: int
    name: str
    used_bytes: int | None
    lease: str | None
    lease_id: str | None
    container: str | None


class GpuTenant(TypedDict):
    """Whoever holds or claims memory on a GPU."""

    name: TenantName[str]
    kind: Public[str]
    engine: Public[str | None]
    used_bytes: Public[int | None]
    claimed_bytes: Public[int]
    starting: Public[bool]
    estimated: Public[bool]
    lease_id: Public[str | None]
    pids: Private[list[int]]


class GpuState(TypedDict):
    """One GPU. While it is stale, every figure that comes from a reading is null."""

    uuid: Public[str]
    aliases: Public[list[str]]  # new
    index: Public[int]
    label: Public[str]
    name: Public[str]
    unified: Public[bool]
    stale: Public[bool]
    problem: Public[str | None]
    per_process: Public[bool]
    capacity_bytes: Public[int]
    claimed_bytes: Public[int]
    reserve_bytes: Public[int]
    reserved_bytes: Public[int]  # new
    used_bytes: Public[int | None]
    free_bytes: Public[int | None]
    available_bytes: Public[int | None]
    unleased_bytes: Public[int | None]
    unattributed_bytes: Public[int | None]
    overlap_bytes: Public[int | None]
    age_seconds: Public[float | None]  # new
    tenants: Tenants[list[GpuTenant]]  # new
    processes: Private[list[ProcessUse]]


class Disturbance(TypedDict):
    """A neighbour's net and largest change during a turn. A negative change is memory freed."""

    gpu: Public[str]
    pid: Private[int | None]
    name: Private[str | None]
    lease: Public[str | None]
    lease_id: Public[str | None]
    container: Private[str | None]
    tenant: Private[str | None]  # new
    bytes: Public[int]
    peak_bytes: Public[int]


class Blocker(TypedDict):
    id: Public[str]
    name: Public[str]
    state: Public[str]
    turn_seconds: Public[float | None]
    usual_seconds: Public[float | None]


class LeaseState(TypedDict):
    """A whole lease, as the API returns it: one engine instance's entry in the ledger."""

    id: Public[str]
    name: Public[str]
    uid: Public[int]
    state: Public[str]
    reason_code: Public[str]
    reason: Sentence[str]
    state_seconds: Public[float]
    turn: Public[int]
    gpus: Public[list[str]]
    claimed_bytes: Public[dict[str, int]]
    used_bytes: Public[dict[str, int | None]]
    estimated_bytes: Public[dict[str, int]]
    full_bytes: Public[dict[str, int]]  # new
    asleep: Public[bool]  # new
    priority: Public[int]  # new
    gpu_count: Public[int | None]  # new
    keep_room_seconds: Public[float]  # new
    fits_on: Public[list[str]]  # new
    outside_bytes: Public[dict[str, int]]  # new
    attribution: Public[str]
    liveness: Public[str]
    ttl_seconds: Public[float | None]
    holder_pid: Private[int | None]
    config_key: Public[str | None]
    labels: Public[dict[str, str]]
    blocked_by: Public[Blocker | None]
    rooms: Public[dict[str, Room]]
    warning: Public[str | None]
    refusal: Public[Refusal | None]
    verdict: Public[str | None]
    audit: Sentence[str | None]
    disturbances: Public[list[Disturbance]]
    overlapped: Public[bool]
    corrected_bytes: Public[dict[str, int] | None]
    turn_seconds: Public[float | None]
    usual_seconds: Public[float | None]
    kv_cache_bytes: Public[int | None]
    usual_kv_cache_bytes: Public[int | None]


class NewLease(LeaseState):
    """A new lease, with the token that is needed to change it."""

    token: str


class Reservation(TypedDict):
    """Memory that is set aside under a name."""

    id: Public[str]
    name: Public[str]
    origin: Public[str]
    uid: Public[int]
    selectors: Private[list[str]]
    reserved_bytes: Public[dict[str, int]]
    used_bytes: Public[dict[str, int | None]]
    left_seconds: Public[float | None]


class ReservationEvent(Reservation):
    """A reservation in the event stream, as it is made or ends."""

    ended_because: Sentence[str | None]


class Reservations(TypedDict):
    reservations: list[Reservation]


class StartFigures(TypedDict):
    """What one clean start logged, on each GPU. The planner learns from these."""

    budget_bytes: int
    kv_cache_bytes: int | None
    lacked_cache: bool
    weights_bytes: int | None
    max_concurrency: float | None
    request_bytes: int | None
    compiled: bool
    checkpoint_bytes: int | None


class PastStarts(TypedDict):
    starts: list[StartFigures]


class Neighbours(TypedDict):
    """The memory in use on a GPU that is not the lease's own, or null if that is not known."""

    bytes: int | None
    used_bytes: int | None


class Daemon(TypedDict):
    version: Public[str]
    driver_version: Public[str | None]
    host_pids: Public[bool]
    simulated: Public[str | None]
    node: Public[str]  # new


class Status(TypedDict):
    """The whole ledger, without ended and refused leases."""

    gpus: Public[list[GpuState]]
    leases: Public[list[LeaseState]]
    reservations: Public[list[Reservation]]  # new
    findings: Public[list[Finding]]
    daemon: Public[Daemon]


class _Entry(TypedDict):
    kind: Public[str]
    started_at: Public[float]
    ended_at: Public[float | None]
    first_at: Public[float]
    count: Public[int]
    lease: Public[str | None]
    gpus: Public[list[str]]
    message: Sentence[str]


class Entry(_Entry, total=False):
    """Something that happened. Repeats are one entry: the latest, with their count."""

    code: Public[str | None]
    severity: Public[str | None]
    turn: Public[int | None]
    outcome: Public[str | None]
    verdict: Public[str | None]
    disturbances: Public[list[Disturbance] | None]
    claimed_bytes: Public[dict[str, int] | None]
    kv_cache_bytes: Public[int | None]
    tenant: Private[str | None]
    lost_bytes: Public[int | None]
    status: Public[int | None]
    signal: Public[int | None]
    failure: Public[str | None]
    peak_bytes: Public[dict[str, int] | None]


class _TenantUse(TypedDict):
    kind: Public[str]
    name: TenantName[str]
    bytes: Public[int]


class TenantUse(_TenantUse, total=False):
    claimed_bytes: Public[int | None]
    estimated: Public[bool]


class Sample(TypedDict):
    """A GPU's memory from this time until the next sample. Null means that it was not read."""

    at: Public[float]
    used_bytes: Public[int | None]
    tenants: Tenants[list[TenantUse]]


class History(TypedDict):
    now: Public[float]
    entries: Public[list[Entry]]
    truncated: Public[bool]
    memory: Public[dict[str, list[Sample]]]


class _Problem(TypedDict):
    type: str
    title: str
    status: int
    code: str
    detail: str


class Problem(_Problem, total=False):
    """An error, as RFC 9457 has it. A refusal carries the refused lease."""

    lease: LeaseState | None
