"""The errors that end a command, and gpuledger's own exit statuses. Any package may import this."""

import errno
import os

# The numbers are those of sysexits.h.
NO_DAEMON = 69
NO_DRIVER = 69
NO_ROOM = 75
MISCONFIGURED = 78


class CommandError(Exception):
    """The user's command cannot work as written. The message is one line, and includes the fix."""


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
