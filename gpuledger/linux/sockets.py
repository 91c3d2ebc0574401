"""Finds out who owns a listening TCP socket. Sockets are named as /proc/PID/fd names them."""

import contextlib
import os
from collections.abc import Iterable

_LISTEN = "0A"  # the state, in /proc/net/tcp


def listeners(port: int) -> set[str]:
    """The sockets that listen on this port, in this network namespace."""
    found = set()
    for table in ("/proc/self/net/tcp", "/proc/self/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as rows:
            for fields in map(str.split, rows):
                if fields[3] == _LISTEN and fields[1].endswith(f":{port:04X}"):
                    found.add(f"socket:[{fields[9]}]")
    return found


def open_files(pids: Iterable[int]) -> tuple[set[str], bool]:
    """The files and sockets that these processes have open, and whether any process hid its own."""
    found, hidden = set(), False
    for pid in pids:
        try:
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    found.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
        except OSError as error:
            hidden |= isinstance(error, PermissionError)
    return found, hidden
