"""The record of one GPU's memory accounts."""

from __future__ import annotations

from msgspec import Struct

from gpuledger.core.memory.accounts import Holding, Leftover, MemoryAccounts
from gpuledger.core.readings import Process
from gpuledger.gpus.model import Gpu
from gpuledger.linux.identity import ProcessId

Identity = tuple[int, int]  # a process's PID and start time


class GpuRecord(Struct, frozen=True):
    uuid: str
    index: int
    name: str
    capacity_bytes: int
    unified: bool
    mig_slot: int | None
    aliases: tuple[str, ...] = ()

    @classmethod
    def of(cls, x: Gpu) -> GpuRecord:
        return cls(x.uuid, x.index, x.name, x.capacity_bytes, x.unified, x.mig_slot, x.aliases)

    def load(self) -> Gpu:
        return Gpu(
            self.uuid,
            self.index,
            self.name,
            self.capacity_bytes,
            self.unified,
            self.mig_slot,
            self.aliases,
        )


class ProcessRecord(Struct, frozen=True):
    id: Identity
    used_bytes: int | None
    name: str
    ancestors: tuple[Identity, ...]
    container: str | None

    @classmethod
    def of(cls, x: Process) -> ProcessRecord:
        return cls(x.id, x.used_bytes, x.name, x.ancestors, x.container)

    def load(self) -> Process:
        ancestors = tuple(ProcessId(*ancestor) for ancestor in self.ancestors)
        return Process(ProcessId(*self.id), self.used_bytes, self.name, ancestors, self.container)


class HoldingRecord(Struct, frozen=True):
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

    @classmethod
    def of(cls, x: Holding) -> HoldingRecord:
        return cls(
            process=ProcessRecord.of(x.process),
            since=x.since,
            listed=x.listed,
            settled_bytes=x.settled_bytes,
            lingering_bytes=x.lingering_bytes,
            lingering_since=x.lingering_since,
            anchor_bytes=x.anchor_bytes,
            grown_bytes=x.grown_bytes,
            grew_at=x.grew_at,
            orphan_of=x.orphan_of,
        )

    def load(self) -> Holding:
        return Holding(
            process=self.process.load(),
            since=self.since,
            listed=self.listed,
            settled_bytes=self.settled_bytes,
            lingering_bytes=self.lingering_bytes,
            lingering_since=self.lingering_since,
            anchor_bytes=self.anchor_bytes,
            grown_bytes=self.grown_bytes,
            grew_at=self.grew_at,
            orphan_of=self.orphan_of,
        )


class LeftoverRecord(Struct, frozen=True):
    lease_id: str
    lease: str
    bytes: int
    unassigned_bytes: int
    since: float

    @classmethod
    def of(cls, x: Leftover) -> LeftoverRecord:
        return cls(x.lease_id, x.lease, x.bytes, x.unassigned_bytes, x.since)

    def load(self) -> Leftover:
        return Leftover(self.lease_id, self.lease, self.bytes, self.unassigned_bytes, self.since)


class BooksRecord(Struct, frozen=True):
    gpu: GpuRecord
    holdings: dict[int, HoldingRecord]
    unlisted_bytes: int | None
    estimates: dict[str, int]
    seen: set[str]
    leftover: LeftoverRecord | None
    high_bytes: int
    high_at: float
    last_unassigned_bytes: int

    @classmethod
    def of(cls, x: MemoryAccounts) -> BooksRecord:
        return cls(
            gpu=GpuRecord.of(x.gpu),
            holdings={pid: HoldingRecord.of(holding) for pid, holding in x.holdings.items()},
            unlisted_bytes=x.unlisted_bytes,
            estimates=x.estimates,
            seen=x.seen,
            leftover=LeftoverRecord.of(x.leftover) if x.leftover else None,
            high_bytes=x.high_bytes,
            high_at=x.high_at,
            last_unassigned_bytes=x.last_unassigned_bytes,
        )

    def load(self) -> MemoryAccounts:
        return MemoryAccounts(
            gpu=self.gpu.load(),
            holdings={pid: holding.load() for pid, holding in self.holdings.items()},
            unlisted_bytes=self.unlisted_bytes,
            estimates=self.estimates,
            seen=self.seen,
            leftover=self.leftover.load() if self.leftover else None,
            high_bytes=self.high_bytes,
            high_at=self.high_at,
            last_unassigned_bytes=self.last_unassigned_bytes,
        )
