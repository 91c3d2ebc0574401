"""Opens and clears findings without flapping.

A condition that memory can cross back and forth must hold for a while before its finding opens,
and be absent for longer before it clears. While a finding is open its threshold is eased, and its
severity only rises.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from gpuledger.api.codes import FindingCode, Severity
from gpuledger.units import STILL_BYTES

_RANK = {severity: rank for rank, severity in enumerate(Severity)}

# Seconds to open, and to clear. Other findings follow from events, and open and clear at once.
_DELAYS = {
    FindingCode.OVER_CLAIM: (5, 30),
    FindingCode.CLAIM_SQUEEZED: (5, 30),
    FindingCode.OVER_RESERVATION: (5, 30),
    FindingCode.OUTSIDE_CLAIM: (5, 30),
    FindingCode.UNLEASED_USE: (5, 30),
    FindingCode.LOW_HEADROOM: (5, 30),
    FindingCode.GPU_UNREADABLE: (5, 30),
}

# Each round of a crash loop has a new lease, and a reservation has none.
_OF_NAMES = (FindingCode.ENGINE_FAILED, FindingCode.OVER_RESERVATION)
_OF_PROCESSES = (FindingCode.UNLEASED_USE, FindingCode.ORPHANED_MEMORY, FindingCode.START_RACED)
_OF_LEASES = (
    FindingCode.START_DISTURBED,
    FindingCode.KV_CACHE_SHRUNK,
    FindingCode.TURN_OVERDUE,
    FindingCode.ENGINE_FAILED,
)

_Key = tuple[FindingCode, str | None, str | None, int | None]


@dataclass(frozen=True)
class Condition:
    code: FindingCode
    severity: Severity
    message: str
    gpu: str | None = None
    lease: str | None = None
    lease_id: str | None = None
    pid: int | None = None
    bytes: int | None = None
    holds: bool = True  # False once its cause has gone, until it clears

    @property
    def key(self) -> _Key:
        """Its identity. A PID that only names the current culprit is no part of that."""
        lease = self.lease if self.code in _OF_NAMES else self.lease_id
        return self.code, self.gpu, lease, self.pid if self.code in _OF_PROCESSES else None


@dataclass
class _Tracked:
    finding: Condition
    since: float
    seen_at: float
    open: bool = False


class Board:
    def __init__(self) -> None:
        self._entries: dict[_Key, _Tracked] = {}

    def __iter__(self) -> Iterator[Condition]:
        """The open findings, the most severe first."""
        found = [entry.finding for entry in self._entries.values() if entry.open]
        return iter(sorted(found, key=lambda finding: -_RANK[finding.severity]))

    def easing_bytes(
        self, code: FindingCode, gpu: str, lease_id: str | None = None, pid: int | None = None
    ) -> int:
        """How far memory must come back past its threshold for this finding to stop holding."""
        entry = self._entries.get((code, gpu, lease_id, pid))
        return STILL_BYTES if entry and entry.open else 0

    def review(
        self, holding: Iterable[Condition], blind: Collection[str], now: float
    ) -> Iterator[tuple[Condition, bool]]:
        """Take the conditions that hold now, and yield what opened, worsened or cleared.

        A finding about memory does not clear on a `blind` GPU, which is one that cannot be read.
        """
        current = {finding.key: finding for finding in holding}
        for key, finding in current.items():
            entry = self._entries.setdefault(key, _Tracked(finding, now, now))
            worse = _RANK[finding.severity] > _RANK[entry.finding.severity]
            kept = entry.open and not worse
            entry.finding = replace(finding, severity=entry.finding.severity) if kept else finding
            entry.seen_at = now
            if not kept and now - entry.since >= _DELAYS.get(finding.code, (0, 0))[0]:
                entry.open = True
                yield entry.finding, True
        for key in [key for key in self._entries if key not in current]:
            entry = self._entries[key]
            if not entry.open:
                del self._entries[key]
            elif entry.finding.gpu in blind and entry.finding.code not in _OF_LEASES:
                entry.seen_at = now
            elif now - entry.seen_at >= _DELAYS.get(entry.finding.code, (0, 0))[1]:
                del self._entries[key]
                yield replace(entry.finding, holds=False), False
            elif entry.finding.holds:
                entry.finding = replace(entry.finding, holds=False)
