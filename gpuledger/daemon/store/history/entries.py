"""Makes the history's entries from the ledger's effects, and says which are repeats."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from gpuledger.core.effects import (
    Effect,
    Exited,
    Found,
    TurnEnded,
    TurnRefused,
    UnleasedStartEnded,
)
from gpuledger.core.memory.audit import Audit, Mover
from gpuledger.daemon import views
from gpuledger.daemon.store.records.history import DisturbanceRecord, EntryRecord
from gpuledger.units import STILL_BYTES


def of(effect: Effect, at: float) -> EntryRecord | None:
    """The entry for a turn, a start with no lease, an exit or a refusal, which happened `at`."""
    match effect:
        case TurnEnded(lease=lease):
            return replace(
                _audited("turn", lease.gpus, effect.audit, at - effect.seconds, at),
                lease=lease.name,
                turn=effect.number,
                claimed_bytes=effect.claims,
                kv_cache_bytes=lease.kv_cache_bytes,
            )
        case UnleasedStartEnded(gpu=gpu, share_bytes=share_bytes):
            return replace(
                _audited("start", (gpu,), effect.audit, at - effect.seconds, at),
                tenant=effect.engine.name,
                claimed_bytes={gpu: share_bytes} if share_bytes else None,
                lost_bytes=effect.lost_bytes,
            )
        case Exited(lease=lease, report=report):
            at -= effect.seconds_ago
            return replace(
                EntryRecord("exit", at, at, at, 1, lease.name, lease.gpus, effect.sentence),
                outcome=report.outcome.value,
                status=report.status,
                signal=report.signal,
                failure=report.failure,
                claimed_bytes=effect.claims,
                peak_bytes=dict(lease.peak_bytes) or None,
                disturbances=_disturbances(effect.movers),
            )
        case TurnRefused(lease=lease, reason=reason):
            entry = EntryRecord("refusal", at, at, at, 1, lease.name, lease.gpus, reason.sentence)
            return replace(entry, code=reason.code.value)
    return None


def of_finding(effect: Found, at: float) -> EntryRecord:
    finding, ended_at = effect.finding, None if effect.open else at
    gpus = (finding.gpu,) if finding.gpu else ()
    entry = EntryRecord("finding", at, ended_at, at, 1, finding.lease, gpus, finding.message)
    return replace(entry, code=finding.code.value, severity=finding.severity.value)


def signature(entry: EntryRecord) -> str:
    """What must be equal for an entry to count as a repeat of the last one on its subject."""
    if entry.kind == "exit":  # a crash loop is one entry, whatever the neighbours do meanwhile
        return repr((entry.outcome, entry.status, entry.signal, entry.failure))
    movers = sorted({m.lease or m.tenant or m.name or "" for m in entry.disturbances or ()})
    cache = entry.kv_cache_bytes and entry.kv_cache_bytes // STILL_BYTES
    found = repr((entry.outcome, entry.verdict, entry.severity, entry.turn == 1, movers, cache))
    if (entry.turn or 0) > 1:  # only the claim tells a sleep from a wake
        found += repr(entry.claimed_bytes)
    if not (entry.lease or entry.tenant):  # only the message tells two processes' findings apart
        found += entry.message
    return found


def _audited(
    kind: str, gpus: tuple[str, ...], audit: Audit, began: float, ended: float
) -> EntryRecord:
    return replace(
        EntryRecord(kind, began, ended, began, 1, None, gpus, audit.sentence),
        outcome=audit.outcome.value,
        verdict=audit.verdict.value,
        disturbances=_disturbances(audit.movers),
    )


def _disturbances(movers: Iterable[Mover]) -> tuple[DisturbanceRecord, ...]:
    return msgspec.convert(views.disturbances(movers), tuple[DisturbanceRecord, ...])
