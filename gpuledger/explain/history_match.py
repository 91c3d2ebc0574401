"""Ties a failure in a log to a turn in the daemon's history, where there is evidence for it."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from gpuledger.explain.log.messages import Stage
from gpuledger.explain.log.starts import LoggedStart

Turn = dict[str, Any]

# Stamps are cut to the second, and a collector's come a little after the event.
_SLACK_SECONDS = 2
_WIDEST_ZONE_SECONDS = 14 * 3600
_BUDGET_TOLERANCE = 0.02


class Turns:
    """`fetch` takes the history's filters, and returns its turns, newest first."""

    def __init__(
        self, fetch: Callable[..., list[Turn]], name: str | None, host: str, now: float
    ) -> None:
        self._fetch = fetch
        self._name = name
        self._host = host
        self._now = now

    def witness(self, start: LoggedStart, last: bool) -> tuple[Turn | None, str]:
        """The turn in which `start` failed, and a sentence on why that one."""
        stamp = start.last.stamp if start.last else None
        moments = stamp.moments(self._now) if stamp else set()
        moments = {moment for moment in moments if moment <= self._now + _WIDEST_ZONE_SECONDS}
        turns = [turn for turn in self._around(moments, _SLACK_SECONDS) if self._fits(start, turn)]
        if len({turn["lease"] for turn in turns}) > 1:
            return None, "Several leases were starting at that time: choose one with --name."
        if turns:
            return turns[0], _found(turns[0], "the log's time stamp falls in it")
        if not self._name or not last:
            return None, ""
        if not stamp:
            turns = self._fetch(lease=self._name)
        elif not stamp.has_zone:
            turns = self._around(moments, _WIDEST_ZONE_SECONDS)
        for turn in turns:
            if _ended_alike(start, turn):
                return turn, _found(turn, "the latest that ended this way, chosen by --name alone")
        return None, f"No turn of {self._name} in the history matches this log, so none was used."

    def _around(self, moments: set[float], slack: float) -> list[Turn]:
        return [
            turn
            for moment in sorted(moments, reverse=True)
            for turn in self._fetch(since=moment - slack, until=moment + slack, lease=self._name)
            if _first_at(turn) - slack <= moment <= turn["ended_at"] + slack
        ]

    def _fits(self, start: LoggedStart, turn: Turn) -> bool:
        if not _ended_alike(start, turn):
            return False
        if self._name:
            return True
        host = start.last.host if start.last else ""
        if host and host.partition(".")[0] != self._host.partition(".")[0]:
            return False
        budget, claims = start.figures.get("budget_bytes"), turn["claimed_bytes"].values()
        return not budget or any(abs(n - budget) <= budget * _BUDGET_TOLERANCE for n in claims)


def _first_at(turn: Turn) -> float:
    return float(turn.get("first_at") or turn["started_at"])


def _ended_alike(start: LoggedStart, turn: Turn) -> bool:
    """Whether the turn could be this start's. A failure while serving is in no turn."""
    if start.kind == "oom_serving" and start.stopped_at is not Stage.UNKNOWN:
        return False
    survived = start.kind == "oom_waking" or not start.error
    return survived or turn["outcome"] != "ready"


def _found(turn: Turn, why: str) -> str:
    when = datetime.fromtimestamp(turn["started_at"]).strftime("%Y-%m-%d %H:%M:%S")
    return f"From the daemon's history: the turn of {turn['lease']} at {when} ({why})."
