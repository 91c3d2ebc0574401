"""The ledger's clock, which pauses while the daemon is not running.

After a restart the clock resumes from the stored time. So downtime counts towards no timeout, and
no stored timestamp needs adjusting. Time for which the daemon was frozen or starved of CPU is left
out too.
"""

import time
from collections.abc import Callable

TICK_SECONDS = 1.0  # the daemon reads the clock at least this often
_AWAY_SECONDS = 4.0  # a longer interval between two reads is a pause, and counts as one tick


class Clock:
    def __init__(self, start: float, after_pause: Callable[[float], None]) -> None:
        """`after_pause` is called with the time, whenever the clock has skipped a pause."""
        self._now, self._after_pause = start, after_pause
        self._asked_at = time.monotonic()

    def now(self) -> float:
        asked_at = time.monotonic()
        elapsed, self._asked_at = asked_at - self._asked_at, asked_at
        if elapsed > _AWAY_SECONDS:
            self._now += TICK_SECONDS
            self._after_pause(self._now)
        else:
            self._now += elapsed
        return self._now
