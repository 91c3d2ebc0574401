"""Warns a lease's holder that it keeps others waiting, or uses far more than it claims."""

from collections.abc import Callable

from gpuledger import sizing
from gpuledger.api.documents import LeaseState
from gpuledger.client.waiting import Flow, call
from gpuledger.units import format_duration, format_size

_LONG_TURN_SECONDS = 30
_QUEUE_POLL_SECONDS = 5


class Reminders:
    def __init__(self, warn: Callable[[str], None], advice: str) -> None:
        """`advice` says how to end a first turn."""
        self._warn, self._advice = warn, advice
        self._due = 0, 0.0  # a turn's number, and its age at the next look at the queue
        self._was_far_over = False

    def check_turn(self, lease: LeaseState | None) -> Flow[None]:
        """Tell the holder of a long turn who waits for it. Each reminder doubles the interval."""
        if not lease or lease["state"] != "starting" or not (seconds := lease["turn_seconds"]):
            return
        turn, due_seconds = self._due
        if turn != lease["turn"]:
            due_seconds = max(_LONG_TURN_SECONDS, 1.5 * (lease["usual_seconds"] or 0))
        if seconds < due_seconds:
            return
        leases = (yield from call(lambda api: api.status()))["leases"]
        names = [x["name"] for x in leases if (by := x["blocked_by"]) and by["id"] == lease["id"]]
        self._due = lease["turn"], 2 * seconds if names else seconds + _QUEUE_POLL_SECONDS
        if names:
            who = f"{names[0]} and {len(names) - 1} more wait" if names[1:] else f"{names[0]} waits"
            held = f"it has held the turn for {format_duration(seconds)}, and {who} for it"
            self._warn(f"{held}. {self._advice}" if lease["turn"] == 1 else held)

    def check_use(self, lease: LeaseState) -> None:
        for uuid, claimed_bytes in lease["claimed_bytes"].items():
            used_bytes = lease["used_bytes"][uuid] or 0
            if sizing.is_far_over(claimed_bytes, used_bytes) and not self._was_far_over:
                self._was_far_over = True
                self._warn(
                    f"it uses {format_size(used_bytes)} and claims only"
                    f" {format_size(claimed_bytes)}. Others are admitted by its claim whenever it"
                    " uses less: raise the claim, or limit the program"
                )
