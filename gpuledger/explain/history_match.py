"""Matches a start in a log to an entry in the daemon's history. docs/explain.md has the rules.

The entry is a lease's turn, or the start of an engine that nobody wrapped. Both are turns here.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from gpuledger.api.documents import Entry
from gpuledger.engines.messages import StartStage
from gpuledger.engines.parsing.flags import model_name
from gpuledger.explain.diagnosis.evidence import LedgerEvidence
from gpuledger.explain.log.starts import LoggedStart

# Time stamps are truncated to the second, and a log collector's lag a little behind the event.
_SLACK_SECONDS = 2
_WIDEST_ZONE_SECONDS = 14 * 3600
_BUDGET_TOLERANCE = 0.02


@dataclass(frozen=True)
class TurnFinder:
    fetch: Callable[..., list[Entry]]  # takes the history's filters; returns the newest turn first
    name: str | None  # the lease or engine that the user named
    host: str
    now: float
    capacities: Callable[[], Mapping[str, int]] = dict  # each GPU's bytes, by UUID

    def find(self, start: LoggedStart, is_last: bool) -> tuple[LedgerEvidence | None, str]:
        """Return the audit of the turn in which `start` ran, and why that turn was chosen."""
        # An unwrapped start ends once the cache is allocated, which may be long before `last`.
        stamps = [seen.stamp for seen in (start.last, start.sizing) if seen and seen.stamp]
        moments = {moment for stamp in stamps for moment in stamp.moments(self.now)}
        moments = {moment for moment in moments if moment <= self.now + _WIDEST_ZONE_SECONDS}
        turns = [turn for turn in self._around(moments, _SLACK_SECONDS) if self._fits(start, turn)]
        turns = [turn for turn in turns if _is_named_alike(start, turn)] or turns
        if len(set(map(_name, turns))) > 1:
            return None, "Several engines were starting at that time: choose one with --name."
        if turns:
            return self._found(turns[0], "the log's time stamp falls in it")
        if not self.name or not is_last:
            return None, ""
        if not stamps:
            turns = self.fetch(lease=self.name)
        elif not stamps[0].has_zone:
            turns = self._around(moments, _WIDEST_ZONE_SECONDS)
        for turn in turns:
            if _ended_alike(start, turn):
                return self._found(turn, "the latest that ended this way, chosen by --name alone")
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
        """Whether the turn's outcome, host, neighbours and claim agree with the log."""
        if not _ended_alike(start, turn):
            return False
        if self.name:
            return True
        host = start.last.host if start.last else ""
        if host and host.partition(".")[0] != self.host.partition(".")[0]:
            return False
        if any(start.core.endswith(f"pid={m['pid']}") for m in turn.get("disturbances") or ()):
            return False  # the log's engine was that turn's neighbour
        budget = start.figures.get("budget_bytes")
        claims = (turn.get("claimed_bytes") or {}).values()
        if not budget or not (claims or turn["lease"]):
            return True
        return any(abs(claim - budget) <= budget * _BUDGET_TOLERANCE for claim in claims)

    def _found(self, turn: Entry, why: str) -> tuple[LedgerEvidence, str]:
        when = datetime.fromtimestamp(turn["started_at"]).strftime("%Y-%m-%d %H:%M:%S")
        what = "turn" if turn["lease"] else "unwrapped start"
        sizes = [size for uuid, size in self.capacities().items() if uuid in turn["gpus"]]
        audit = replace(
            LedgerEvidence.of(turn),
            capacity_bytes=min(sizes, default=None),
            is_unwrapped=not turn["lease"],
            lost_bytes=turn.get("lost_bytes"),
        )
        return audit, f"From the daemon's history: the {what} of {_name(turn)} at {when} ({why})."


def _name(turn: Entry) -> str | None:
    return turn["lease"] or turn.get("tenant")


def _is_named_alike(start: LoggedStart, turn: Entry) -> bool:
    """Whether the turn has the name that the log's model would give it."""
    return "model" in start.words and _name(turn) == model_name(start.words["model"])


def _ended_alike(start: LoggedStart, turn: Entry) -> bool:
    """Whether the turn ended as this start did. A failure while serving belongs to no turn."""
    if start.kind == "oom_serving" and start.stopped_at is not StartStage.UNKNOWN:
        return False
    if start.kind == "oom_waking" or not start.error:
        return turn.get("outcome") != "failed" or not start.is_ready
    # An unwrapped engine counts as ready once it holds its share, and may still fail after that.
    return turn.get("outcome") != "ready" or (not turn["lease"] and _is_named_alike(start, turn))
