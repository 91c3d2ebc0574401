"""Names a process. The core imports this, so it does no I/O."""

from typing import NamedTuple


class ProcessId(NamedTuple):
    """A process within one boot. The start time tells it from a later one with the same PID."""

    pid: int
    start_ticks: int
