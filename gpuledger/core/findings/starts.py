"""Findings about a lease's turns."""

from collections.abc import Iterator
from dataclasses import replace

from gpuledger.api.codes import FindingCode, Outcome, Severity, Verdict
from gpuledger.core.findings.board import Condition
from gpuledger.core.lease import Basis, LeaseEntry
from gpuledger.core.memory.audit import Audit
from gpuledger.core.rules import Rules
from gpuledger.units import format_duration, format_size

_TOLERANCE = 0.05


def conditions(lease: LeaseEntry, rules: Rules) -> Iterator[Condition]:
    def about(code: FindingCode, severity: Severity, message: str, size: int | None) -> Condition:
        return Condition(code, severity, message, lease.gpus[0], lease.name, lease.id, bytes=size)

    cache, usual = lease.kv_cache_bytes, lease.usual_kv_cache_bytes
    if audit := lease.disturbed:
        top = audit.movers[0]
        message = f"the turn of {lease.name} was disturbed: {audit.sentence}"
        severity = Severity.WARNING if _suffered(lease, audit) else Severity.INFO
        finding = about(FindingCode.START_DISTURBED, severity, message, top.peak_bytes)
        yield replace(finding, gpu=top.gpu, pid=top.party.process and top.party.process.pid)
    if cache is not None and usual and cache < usual * (1 - _TOLERANCE):
        message = (
            f"the KV cache of {lease.name} is {format_size(cache, 2)}, {1 - cache / usual:.0%} less"
            f" than its usual {format_size(usual, 2)}; {_cause(lease)}"
        )
        severity = Severity.CRITICAL if cache < usual / 2 else Severity.WARNING
        yield about(FindingCode.KV_CACHE_SHRUNK, severity, message, usual - cache)
    if lease.turn.overdue:
        late = f"has not said that it is ready within {format_duration(rules.turn_seconds)}"
        message = f"{lease.name} {late}, so its turn was passed on"
        if lease.claim.basis is Basis.REST:
            claim = format_size(max(lease.claim.by_gpu.values()))
            message += f"; it had claimed all that was left, and now claims its peak use, {claim}"
        yield about(FindingCode.TURN_OVERDUE, Severity.WARNING, message, None)


def _suffered(lease: LeaseEntry, audit: Audit) -> bool:
    """Whether the start failed, or enough moved to matter to its cache."""
    if audit.outcome is Outcome.FAILED:
        return True
    cache, usual = lease.kv_cache_bytes, lease.usual_kv_cache_bytes
    if cache is not None and usual:
        return abs(cache - usual) > usual * _TOLERANCE
    moved = max(abs(sum(m.net_bytes for m in audit.movers if m.gpu == gpu)) for gpu in lease.gpus)
    return moved > (cache or max(lease.claim.by_gpu.values())) * _TOLERANCE


def _cause(lease: LeaseEntry) -> str:
    if lease.disturbed:
        return f"during its turn {lease.disturbed.sentence}"
    if lease.turn.audit and lease.turn.audit.verdict in (Verdict.CLEAN, Verdict.CORRECTED):
        return "no neighbour disturbed its start (a cold compile or a fuller card does this too)"
    return "whether a neighbour moved during its turn is not known"
