"""What the user asked of one run, and the ways in which a run ends without its command."""

import errno
import os
import re
from typing import NamedTuple

from gpuledger.units import Size

NO_DAEMON = 69
NO_ROOM = 75
MISCONFIGURED = 78


class Options(NamedTuple):
    command: list[str]
    name: str | None
    memory: Size | None
    claim: Size | None
    min_memory: Size | None
    gpus: str | None
    wait_seconds: float
    retries: int
    restart_if_shrunk: bool
    exact: bool
    overlap: bool
    ready_url: str | None
    ready_port: int | None
    ready_log: re.Pattern[str] | None
    plateau_seconds: float
    socket: str | None
    connect_seconds: float
    require_daemon: bool
    labels: list[tuple[str, str]]
    dry_run: bool
    json: bool


class Failure(Exception):
    """The command is not started: the exit status, and the lines that say why and what to do."""

    def __init__(self, status: int, *lines: str) -> None:
        super().__init__(*lines)
        self.status = status
        self.lines = lines

    @classmethod
    def cannot_execute(cls, program: str, code: int) -> "Failure":
        if code == errno.ENOENT:
            return cls(127, f"cannot run {program}: not found. Check its name, PATH and #! line")
        fix = "Check that it is a program, and that this user may execute it"
        return cls(126, f"cannot run {program}: {os.strerror(code)}. {fix}")
