"""Finds out who owns a listening TCP socket. Sockets are named as /proc/PID/fd names them."""

import contextlib
import os
from collections.abc import Iterable

FIRST_INTERNAL_PORT = 29500  # torch.distributed listens here, or above, before a model loads
_LISTEN = "0A"  # the state, in /proc/net/tcp


def listeners(port: int) -> set[str]:
    """The sockets that listen on this port, in this network namespace."""
    return {name for name, number in listening("self").items() if number == port}


def listening(pid: int | str) -> dict[str, int]:
    """The port of each listening socket in a process's network namespace."""
    found = {}
    for table in (f"/proc/{pid}/net/tcp", f"/proc/{pid}/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as rows:
            for fields in map(str.split, rows):
                if fields[3] == _LISTEN:
                    found[f"socket:[{fields[9]}]"] = int(fields[1].rpartition(":")[2], 16)
    return found


def shares_hosts_network(pid: int) -> bool:
    return shares_network(pid, 1)


def shares_network(pid: int, other: int | str) -> bool:
    """Whether two processes are in one network namespace. True if that cannot be told."""
    try:  # each namespace's table has an inode of its own, and any user may see it
        return os.stat(f"/proc/{pid}/net/tcp").st_ino == os.stat(f"/proc/{other}/net/tcp").st_ino
    except OSError:
        return True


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
