"""Matches a failure in a log to a turn in the daemon's history. docs/explain.md has the rules."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from gpuledger.api.documents import Entry
from gpuledger.engines.messages import Stage
from gpuledger.explain.diagnosis.evidence import LedgerEvidence
from gpuledger.explain.log.starts import LoggedStart

# Time stamps are truncated to the second, and a log collector's lag a little behind the event.
_SLACK_SECONDS = 2
_WIDEST_ZONE_SECONDS = 14 * 3600
_BUDGET_TOLERANCE = 0.02


@dataclass(frozen=True)
class TurnFinder:
    fetch: Callable[..., list[Entry]]  # takes the history's filters; returns the newest turn first
    name: str | None  # the lease that the user named
    host: str
    now: float

    def find(self, start: LoggedStart, is_last: bool) -> tuple[LedgerEvidence | None, str]:
        """Return the audit of the turn in which `start` failed, and why that turn was chosen."""
        stamp = start.last.stamp if start.last else None
        moments = stamp.moments(self.now) if stamp else set()
        moments = {moment for moment in moments if moment <= self.now + _WIDEST_ZONE_SECONDS}
        turns = [turn for turn in self._around(moments, _SLACK_SECONDS) if self._fits(start, turn)]
        if len({turn["lease"] for turn in turns}) > 1:
            return None, "Several leases were starting at that time: choose one with --name."
        if turns:
            return _found(turns[0], "the log's time stamp falls in it")
        if not self.name or not is_last:
            return None, ""
        if not stamp:
            turns = self.fetch(lease=self.name)
        elif not stamp.has_zone:
            turns = self._around(moments, _WIDEST_ZONE_SECONDS)
        for turn in turns:
            if _ended_alike(start, turn):
                return _found(turn, "the latest that ended this way, chosen by --name alone")
        return None, f"No turn of {self.name} in the history matches this log, so none was used."

    def _around(self, moments: set[float], slack: float) -> list[Entry]:
        """Fetch the turns that include one of these moments, give or take `slack` seconds."""
        return [
            turn
            for moment in sorted(moments, reverse=True)
            for turn in self.fetch(since=moment - slack, until=moment + slack, lease=self.name)
            if turn["first_at"] - slack <= moment <= (turn["ended_at"] or math.inf) + slack
        ]

    def _fits(self, start: LoggedStart, turn: Entry) -> bool:
        """Whether the turn's outcome, host and claim agree with the log."""
        if not _ended_alike(start, turn):
            return False
        if self.name:
            return True
        host = start.last.host if start.last else ""
        if host and host.partition(".")[0] != self.host.partition(".")[0]:
            return False
        budget = start.figures.get("budget_bytes")
        claims = (turn.get("claimed_bytes") or {}).values()
        return not budget or any(abs(n - budget) <= budget * _BUDGET_TOLERANCE for n in claims)


def _ended_alike(start: LoggedStart, turn: Entry) -> bool:
    """Whether the turn ended as this start did. A failure while serving belongs to no turn."""
    if start.kind == "oom_serving" and start.stopped_at is not Stage.UNKNOWN:
        return False
    survived = start.kind == "oom_waking" or not start.error
    return survived or turn.get("outcome") != "ready"


def _found(turn: Entry, why: str) -> tuple[LedgerEvidence, str]:
    when = datetime.fromtimestamp(turn["started_at"]).strftime("%Y-%m-%d %H:%M:%S")
    note = f"From the daemon's history: the turn of {turn['lease']} at {when} ({why})."
    return LedgerEvidence.of(turn), note
