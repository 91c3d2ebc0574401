"""The records of a turn and its verdict."""

from __future__ import annotations

from gpuledger.core.memory.audit import Audit, Mover, Watch, WatchedTurn
from gpuledger.core.memory.hidden import HiddenTracker
from gpuledger.daemon.store.records.base import Identity, Record


class PartyRecord(Record, frozen=True):
    process: Identity | None
    name: str | None
    lease: str | None
    lease_id: str | None
    container: str | None
    tenant: str | None = None


class MoverRecord(Record, frozen=True):
    gpu: str
    party: PartyRecord
    start_bytes: int
    net_bytes: int
    peak_bytes: int

    @classmethod
    def of(cls, x: Mover) -> MoverRecord:
        return cls.copy(x, party=PartyRecord.copy(x.party))


class WatchRecord(Record, frozen=True):
    """A restart is a gap in the turn, so only what was already confirmed is worth keeping."""

    hidden: MoverRecord
    movers: dict[str, MoverRecord]
    crowd_peak_bytes: int
    own_peak_bytes: int
    own_seen: bool

    @classmethod
    def of(cls, x: Watch) -> WatchRecord:
        movers = {key: MoverRecord.of(mover) for key, mover in x.movers.items()}
        return cls.copy(x, hidden=MoverRecord.of(x.hidden), movers=movers)

    def load(self) -> Watch:
        return self.into(Watch, tracker=HiddenTracker(peak_bytes=self.hidden.peak_bytes))


class TurnRecord(Record, frozen=True):
    began_at: float
    watches: dict[str, WatchRecord]
    shared: bool
    gap: str | None
    corrections: dict[str, int | None]
    ended_at: float | None

    @classmethod
    def of(cls, x: WatchedTurn) -> TurnRecord:
        return cls.copy(x, watches={gpu: WatchRecord.of(w) for gpu, w in x.watches.items()})

    def load(self, number: int, audit: Audit | None, overdue: bool) -> WatchedTurn:
        """Load the turn. Format 1 keeps three of its fields in the lease's record."""
        watches = {gpu: watch.load() for gpu, watch in self.watches.items()}
        return self.into(WatchedTurn, watches=watches, number=number, audit=audit, overdue=overdue)


class AuditRecord(Record, frozen=True):
    verdict: str
    outcome: str
    sentence: str
    movers: tuple[MoverRecord, ...]

    @classmethod
    def of(cls, x: Audit) -> AuditRecord:
        movers = tuple(map(MoverRecord.of, x.movers))
        return cls(x.verdict.value, x.outcome.value, x.sentence, movers)
