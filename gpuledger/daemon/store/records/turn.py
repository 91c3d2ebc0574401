"""The records of a turn and its verdict."""

from __future__ import annotations

from msgspec import Struct

from gpuledger.api.codes import Outcome, Verdict
from gpuledger.core.memory.audit import Audit, Mover, Party, Watch, WatchedTurn
from gpuledger.core.memory.hidden import HiddenTracker
from gpuledger.daemon.store.records.books import Identity
from gpuledger.linux.identity import ProcessId


class PartyRecord(Struct, frozen=True):
    process: Identity | None
    name: str | None
    lease: str | None
    lease_id: str | None
    container: str | None

    @classmethod
    def of(cls, x: Party) -> PartyRecord:
        return cls(x.process, x.name, x.lease, x.lease_id, x.container)

    def load(self) -> Party:
        return Party(
            self.process and ProcessId(*self.process),
            self.name,
            self.lease,
            self.lease_id,
            self.container,
        )


class MoverRecord(Struct, frozen=True):
    gpu: str
    party: PartyRecord
    start_bytes: int
    net_bytes: int
    peak_bytes: int

    @classmethod
    def of(cls, x: Mover) -> MoverRecord:
        return cls(x.gpu, PartyRecord.of(x.party), x.start_bytes, x.net_bytes, x.peak_bytes)

    def load(self) -> Mover:
        return Mover(self.gpu, self.party.load(), self.start_bytes, self.net_bytes, self.peak_bytes)


class WatchRecord(Struct, frozen=True):
    """A restart is a gap in the turn, so only what was already confirmed is worth keeping."""

    hidden: MoverRecord
    movers: dict[str, MoverRecord]
    crowd_peak_bytes: int
    own_peak_bytes: int
    own_seen: bool

    @classmethod
    def of(cls, x: Watch) -> WatchRecord:
        hidden = MoverRecord.of(x.hidden)
        movers = {key: MoverRecord.of(mover) for key, mover in x.movers.items()}
        return cls(hidden, movers, x.crowd_peak_bytes, x.own_peak_bytes, x.own_seen)

    def load(self) -> Watch:
        movers = {key: mover.load() for key, mover in self.movers.items()}
        tracker = HiddenTracker(peak_bytes=self.hidden.peak_bytes)
        hidden = self.hidden.load()
        return Watch(
            hidden, movers, self.crowd_peak_bytes, self.own_peak_bytes, self.own_seen, tracker
        )


class TurnRecord(Struct, frozen=True):
    began_at: float
    watches: dict[str, WatchRecord]
    shared: bool
    gap: str | None
    corrections: dict[str, int | None]
    ended_at: float | None

    @classmethod
    def of(cls, x: WatchedTurn) -> TurnRecord:
        watches = {uuid: WatchRecord.of(watch) for uuid, watch in x.watches.items()}
        return cls(x.began_at, watches, x.shared, x.gap, x.corrections, x.ended_at)

    def load(self) -> WatchedTurn:
        watches = {uuid: watch.load() for uuid, watch in self.watches.items()}
        return WatchedTurn(
            self.began_at, watches, self.shared, self.gap, self.corrections, self.ended_at
        )


class AuditRecord(Struct, frozen=True):
    verdict: str
    outcome: str
    sentence: str
    movers: tuple[MoverRecord, ...]

    @classmethod
    def of(cls, x: Audit) -> AuditRecord:
        movers = tuple(map(MoverRecord.of, x.movers))
        return cls(x.verdict.value, x.outcome.value, x.sentence, movers)

    def load(self) -> Audit:
        movers = tuple(mover.load() for mover in self.movers)
        return Audit(Verdict(self.verdict), Outcome(self.outcome), self.sentence, movers)
