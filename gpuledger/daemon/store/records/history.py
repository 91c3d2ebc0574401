"""The records of history entries and memory samples."""

from msgspec import Struct

from gpuledger.api.documents import Disturbance


class EntryRecord(Struct, omit_defaults=True):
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


class UseRecord(Struct, frozen=True, omit_defaults=True):
    kind: str
    name: str
    bytes: int
    claimed_bytes: int | None = None
    estimated: bool = False


class SampleRecord(Struct):
    """A GPU's memory from this time until the next sample. Null means that it was not read."""

    at: float
    used_bytes: int | None
    tenants: list[UseRecord]


class HistoryPage(Struct):
    now: float
    entries: list[EntryRecord]
    truncated: bool
    memory: dict[str, list[SampleRecord]]
