"""The records of history: the body of an entry, and the tenants of a memory sample.

A query converts them to the API's documents by field name. So a field that is added here is served
only once its document in `api/documents.py` has it too.
"""

from msgspec import Struct


class DisturbanceRecord(Struct, frozen=True):
    gpu: str
    pid: int | None
    name: str | None
    lease: str | None
    lease_id: str | None
    container: str | None
    bytes: int
    peak_bytes: int
    tenant: str | None = None


class EntryRecord(Struct, frozen=True, omit_defaults=True):
    """A turn, start, exit, refusal, finding or summary.

    The row's columns override `ended_at`, `first_at` and `count`, which change after it is written.
    """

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
    disturbances: tuple[DisturbanceRecord, ...] | None = None
    claimed_bytes: dict[str, int] | None = None
    kv_cache_bytes: int | None = None
    tenant: str | None = None
    lost_bytes: int | None = None
    status: int | None = None
    signal: int | None = None
    failure: str | None = None
    peak_bytes: dict[str, int] | None = None


class UseRecord(Struct, frozen=True, omit_defaults=True):
    """One tenant's memory in a sample."""

    kind: str
    name: str
    bytes: int
    claimed_bytes: int | None = None
    estimated: bool = False
