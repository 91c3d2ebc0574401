"""Reads processes from /proc: who they are, how they are related, and what they use.

A process that has gone gives None, or an empty result. A shortage of descriptors or memory raises
OSError instead, so that a busy daemon never mistakes a live process for a dead one.

PIDs are those of the mounted /proc. In a PID namespace that has no /proc mount of its own, they
differ from the PIDs that system calls take.
"""

import os
import time
from contextlib import suppress
from typing import NamedTuple

from gpuledger.linux.identity import ProcessId

# The kernel gives the first PID namespace this fixed inode (PROC_PID_INIT_INO).
_HOST_PID_NAMESPACE = "pid:[4026531836]"
_PF_FORKNOEXEC = 0x40
_MAX_ANCESTORS = 256


class Stat(NamedTuple):
    """Fields of /proc/PID/stat. The name is not the command line, which can hold API keys."""

    id: ProcessId
    name: str
    parent_pid: int
    exited: bool
    is_stopped: bool = False
    is_fork: bool = False  # it still runs its parent's program


def read_file(pid: int, name: str) -> bytes:
    """The content of /proc/PID/NAME. Empty if the process has gone or is hidden from this user."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def stat(pid: int) -> Stat | None:
    """Describe a process that is in /proc, even as a zombie."""
    # The name is in brackets, and may itself hold brackets and spaces.
    head, _, tail = read_file(pid, "stat").rpartition(b")")
    if not head:
        return None
    fields = tail.split(maxsplit=20)
    state, parent_pid, threads, start_ticks = fields[0], fields[1], fields[17], fields[19]
    return Stat(
        ProcessId(pid, int(start_ticks)),
        head.partition(b"(")[2].decode(errors="replace"),
        int(parent_pid),
        # The state is the main thread's. Other threads can outlive it, and still hold the GPU.
        exited=state in (b"Z", b"X") and int(threads) <= 1,
        is_stopped=state == b"T",
        is_fork=bool(int(fields[6]) & _PF_FORKNOEXEC),
    )


def identify(pid: int) -> ProcessId | None:
    """The live process with this PID. A stopped process is alive, and a zombie is not."""
    found = stat(pid)
    return None if found is None or found.exited else found.id


def hidden(pid: int) -> bool:
    """Whether the process exists but /proc hides it from this user (`hidepid`)."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return stat(pid) is None


def command_line(pid: int) -> list[str]:
    """The process's arguments. They may hold API keys, so never store, log or serve them."""
    return os.fsdecode(read_file(pid, "cmdline")).rstrip("\0").split("\0")


def environment(pid: int) -> dict[str, str]:
    """The variables that the process started with. Empty for another user's, except to root."""
    entries = (entry.partition("=") for entry in os.fsdecode(read_file(pid, "environ")).split("\0"))
    return {name: value for name, _, value in entries if name}


def own_pid() -> int:
    """This process's PID in /proc, which is not always `os.getpid()`."""
    return int(os.readlink("/proc/self"))


def ancestors(pid: int) -> tuple[ProcessId, ...]:
    """The parent, then its parent, and so on, as far as /proc shows them."""
    return tuple(parent.id for parent in _walk_up(pid))


def own_ancestors() -> list[Stat]:
    """This process's ancestors, nearest first. Empty if /proc cannot be read."""
    try:
        return _walk_up(own_pid())
    except OSError:
        return []


def descendants(pid: int | None = None, since_ticks: int = 0) -> list[Stat]:
    """The live descendants of a process, by default this one. Parents come before their children.

    Children that started before `since_ticks` are left out, with all their descendants.
    This reads every process in /proc. It never raises: what cannot be read is left out.
    """
    children: dict[int, list[Stat]] = {}
    try:
        pid = pid or own_pid()
        for entry in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if (process := stat(int(entry))) and not process.exited:
                    children.setdefault(process.parent_pid, []).append(process)
    except OSError:
        return []
    found = [child for child in children.pop(pid, []) if child.id.start_ticks >= since_ticks]
    for process in found:  # the list grows as the loop runs
        found.extend(children.pop(process.id.pid, []))
    return found


def family(pid: int) -> list[Stat]:
    """A live process, followed by its descendants. It never raises."""
    with suppress(OSError):
        if (root := stat(pid)) and not root.exited:
            return [root, *descendants(pid)]
    return []


def now_ticks() -> int:
    """The current time, in the unit and on the clock of `ProcessId.start_ticks`."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


def uid_of(pid: int) -> int | None:
    """The process's effective user."""
    uids = _numbers(pid, "status", b"Uid:")
    return uids[1] if uids else None


def groups_of(pid: int) -> set[int]:
    """The process's effective and supplementary groups."""
    return {*_numbers(pid, "status", b"Gid:")[1:2], *_numbers(pid, "status", b"Groups:")}


def pid_in_namespace(pid: int) -> tuple[int, ...] | None:
    """The process's PID in each namespace that it is in, outermost first."""
    return _numbers(pid, "status", b"NSpid:") or None


def written_bytes(pid: int) -> int:
    """How much the process has written so far, to files, pipes and terminals."""
    return sum(_numbers(pid, "io", b"wchar:"))


def cpu_seconds(pid: int) -> float:
    """The processor time of the process, and of the children that it has reaped."""
    ticks = read_file(pid, "stat").rpartition(b")")[2].split()[11:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def anonymous_bytes(pid: int) -> int:
    """The process's resident memory, less what is shared or backed by a file."""
    pages = read_file(pid, "statm").split()
    return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE") if pages else 0


def host_memory() -> tuple[int, int]:
    """The host's (total, available) memory in bytes. Raises KeyError if either is not reported."""
    with open("/proc/meminfo", "rb") as file:
        kib = dict(line.split()[:2] for line in file)
    return int(kib[b"MemTotal:"]) << 10, int(kib[b"MemAvailable:"]) << 10


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def in_host_pid_namespace() -> bool:
    """Whether this process is in the host's PID namespace, where the driver's PIDs are valid."""
    try:
        return os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE
    except OSError:
        return False


def _walk_up(pid: int) -> list[Stat]:
    chain: list[Stat] = []
    child = stat(pid)
    while child and child.parent_pid and len(chain) < _MAX_ANCESTORS:
        parent = stat(child.parent_pid)
        if parent is None or parent.id.start_ticks > child.id.start_ticks:
            # The parent exited during the walk. Continue from the process that adopted the child.
            again = stat(child.id.pid)
            if again is None or again.id != child.id or again.parent_pid == child.parent_pid:
                break
            child = again
            continue
        chain.append(parent)
        child = parent
    return chain


def _numbers(pid: int, name: str, key: bytes) -> tuple[int, ...]:
    """The numbers on the line of /proc/PID/NAME that starts with `key`."""
    # Not `splitlines`: the kernel escapes a newline in a process's name, but not a carriage return.
    for line in read_file(pid, name).split(b"\n"):
        if line.startswith(key):
            return tuple(map(int, line.split()[1:]))
    return ()
