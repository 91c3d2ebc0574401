"""Identifies a process. This module does no I/O, because the core imports it."""

from typing import NamedTuple


class ProcessId(NamedTuple):
    """A process within one boot. The start time distinguishes processes that share a PID."""

    pid: int
    start_ticks: int
