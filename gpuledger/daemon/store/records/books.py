"""The record of one GPU's memory accounts."""

from __future__ import annotations

from msgspec import field

from gpuledger.core.memory.accounts import Holding, MemoryAccounts
from gpuledger.daemon.store.records.base import Identity, Record


class GpuRecord(Record, frozen=True):
    uuid: str
    index: int
    name: str
    capacity_bytes: int
    unified: bool
    mig_slot: int | None
    aliases: tuple[str, ...] = ()


class ProcessRecord(Record, frozen=True):
    id: Identity
    used_bytes: int | None
    name: str
    ancestors: tuple[Identity, ...]
    container: str | None
    uid: int | None = None


class RaceRecord(Record, frozen=True):
    sentence: str
    lost_bytes: int | None
    is_harmful: bool


class HoldingRecord(Record, frozen=True):
    process: ProcessRecord
    since: float
    listed: bool
    settled_bytes: int
    lingering_bytes: int
    lingering_since: float
    anchor_bytes: int
    grown_bytes: int
    grew_at: float
    orphan_of: tuple[str, str] | None
    race: RaceRecord | None = None

    @classmethod
    def of(cls, x: Holding) -> HoldingRecord:
        race = x.race and RaceRecord.copy(x.race)
        return cls.copy(x, process=ProcessRecord.copy(x.process), race=race)


class LeftoverRecord(Record, frozen=True):
    lease_id: str
    lease: str
    bytes: int
    unassigned_bytes: int
    since: float


class BooksRecord(Record, frozen=True):
    gpu: GpuRecord
    holdings: dict[int, HoldingRecord]
    unlisted_bytes: int | None
    estimates: dict[str, int]
    seen: set[str]
    leftover: LeftoverRecord | None
    high_bytes: int
    high_at: float
    last_unassigned_bytes: int
    starter_falls: dict[str, tuple[int, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, x: MemoryAccounts) -> BooksRecord:
        holdings = {pid: HoldingRecord.of(holding) for pid, holding in x.holdings.items()}
        leftover = x.leftover and LeftoverRecord.copy(x.leftover)
        return cls.copy(x, gpu=GpuRecord.copy(x.gpu), holdings=holdings, leftover=leftover)

    def load(self) -> MemoryAccounts:
        return self.into(MemoryAccounts)
