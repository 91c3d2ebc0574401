"""Who a PID is, from /proc.

"Gone" is an answer, and a shortage of descriptors or memory is not: these functions raise
OSError for that, so that a busy daemon never takes a live process for a dead one.
"""

import os
from typing import NamedTuple

from gpuledger.linux.identity import ProcessId

# The kernel gives the first PID namespace this fixed inode (PROC_PID_INIT_INO).
_HOST_PID_NAMESPACE = "pid:[4026531836]"
_MOST_ANCESTORS = 256


class Stat(NamedTuple):
    """What /proc/PID/stat says. The name is never the command line, which holds API keys."""

    id: ProcessId
    name: str
    parent_pid: int
    exited: bool


def read_file(pid: int, name: str) -> bytes | None:
    """The file /proc/PID/NAME, or None if the process is gone or hidden from this user."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall() or None
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None


def stat(pid: int) -> Stat | None:
    """A process that is in /proc, even as a zombie."""
    text = read_file(pid, "stat")
    if text is None:
        return None
    # A name may hold any byte, brackets and spaces among them.
    head, _, tail = text.rpartition(b")")
    fields = tail.split(maxsplit=20)
    state, parent_pid, threads, start_ticks = fields[0], fields[1], fields[17], fields[19]
    return Stat(
        ProcessId(pid, int(start_ticks)),
        head.partition(b"(")[2].decode(errors="replace"),
        int(parent_pid),
        # The state is the first thread's, which may end long before the others.
        exited=state in (b"Z", b"X") and int(threads) <= 1,
    )


def identify(pid: int) -> ProcessId | None:
    """The live process with this PID. A stopped process is alive, and a zombie is not."""
    found = stat(pid)
    return None if found is None or found.exited else found.id


def hidden(pid: int) -> bool:
    """Whether the process exists, and /proc keeps it from this user (hidepid)."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return stat(pid) is None


def ancestors(pid: int) -> tuple[ProcessId, ...]:
    """The parent, then its parent, and so on, as far as /proc shows them."""
    return tuple(parent.id for parent in _walk_up(pid))


def own_pid() -> int:
    """This process's PID in /proc.

    It differs from `os.getpid()` in a PID namespace that has no /proc mount of its own.
    """
    return int(os.readlink("/proc/self"))


def own_ancestors() -> list[Stat]:
    """This process's ancestors, nearest first. Empty if /proc cannot be read."""
    try:
        return _walk_up(own_pid())
    except OSError:
        return []


def _walk_up(pid: int) -> list[Stat]:
    chain: list[Stat] = []
    child = stat(pid)
    while child and child.parent_pid and len(chain) < _MOST_ANCESTORS:
        parent = stat(child.parent_pid)
        if parent is None or parent.id.start_ticks > child.id.start_ticks:
            # The parent ended during the walk. Continue from the process that adopted the child.
            again = stat(child.id.pid)
            if again is None or again.id != child.id or again.parent_pid == child.parent_pid:
                break
            child = again
            continue
        chain.append(parent)
        child = parent
    return chain


def uid_of(pid: int) -> int | None:
    """The effective user."""
    uids = _status_numbers(pid, b"Uid")
    return uids[1] if uids else None


def pid_in_namespace(pid: int) -> tuple[int, ...] | None:
    """The process's PID in each namespace that it is in, outermost first."""
    return _status_numbers(pid, b"NSpid")


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def in_host_pid_namespace() -> bool:
    """Whether the driver's PIDs can be looked up in this /proc."""
    try:
        return os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE
    except OSError:
        return False


def _status_numbers(pid: int, key: bytes) -> tuple[int, ...] | None:
    # The kernel escapes a newline in the name, but not a carriage return.
    for line in (read_file(pid, "status") or b"").split(b"\n"):
        if line.startswith(key + b":"):
            return tuple(map(int, line.split()[1:]))
    return None
