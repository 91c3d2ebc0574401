"""Identifies the caller on the Unix socket, from the credentials that the kernel gives."""

import os
import select
import socket
import struct
from collections.abc import Container
from dataclasses import dataclass
from stat import S_IWGRP, S_IWOTH

from aiohttp import web

from gpuledger.core.effects import Rejected
from gpuledger.linux import cgroups, proc
from gpuledger.linux.identity import ProcessId

_UCRED = struct.Struct("iII")
DOCKER_SOCKET = "/run/docker.sock"


@dataclass(frozen=True)
class Peer:
    pid: int  # 0 if the daemon cannot see into the caller's PID namespace
    uid: int

    @classmethod
    def of(cls, request: web.Request) -> "Peer":
        sock = request.get_extra_info("socket")
        if sock is None or _hung_up(sock.fileno()):
            # The caller timed out while the daemon was stalled. It would never use a new lease.
            raise Rejected("invalid_holder", "the caller has hung up")
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
        pid, uid, _ = _UCRED.unpack(credentials)
        return cls(pid, uid)

    @property
    def operator(self) -> bool:
        """Whether the caller is root or the daemon's user, in the daemon's PID namespace.

        Root in a container does not count. Its namespace is nested, so it has more PIDs.
        """
        return self.uid in (0, os.geteuid()) and self._shares_namespace

    @property
    def _shares_namespace(self) -> bool:
        theirs, ours = (proc.pid_in_namespace(pid) for pid in (self.pid, os.getpid()))
        return theirs is not None and len(theirs) == len(ours or ())

    def process(self) -> ProcessId | None:
        """Return the caller's process, or None if it is alive but cannot be identified."""
        if not self.pid:
            return None
        if identity := proc.identify(self.pid):
            return identity
        if proc.hidden(self.pid):
            return None
        raise Rejected("invalid_holder", "the caller has exited")

    def holder(self, holder_pid: int | None) -> ProcessId | None:
        """Return the caller, or its ancestor that has `holder_pid` in the caller's namespace."""
        caller = self.process()
        if caller is None or holder_pid is None:
            return caller
        depth = len(proc.pid_in_namespace(self.pid) or ())
        for candidate in (caller, *proc.ancestors(self.pid)):
            pids = proc.pid_in_namespace(candidate.pid) or (0,)
            if len(pids) != depth or pids[-1] != holder_pid:
                continue
            if candidate.pid == 1 and proc.in_host_pid_namespace():
                raise Rejected("invalid_holder", "the host's PID 1 never ends: name your shell")
            if proc.uid_of(candidate.pid) != self.uid:
                raise Rejected("invalid_holder", f"pid {holder_pid} belongs to another user")
            return candidate
        raise Rejected(
            "invalid_holder",
            f"pid {holder_pid} is not an ancestor of the caller in its PID namespace: in a shell,"
            " save $BASHPID outside any $(...), and pass that",
        )

    def member(self, pid: int, taken: Container[ProcessId]) -> ProcessId | None:
        """Return the process that the caller names as a member, if it may name that one.

        A container's process is the runtime's child, and often root's. Nothing in /proc says who
        asked for it, so the test is that the caller could have. `taken` are other leases' roots.
        """
        if not (caller := self.process()):
            return None
        if not (process := proc.identify(pid)):
            raise Rejected("invalid_holder", f"the daemon sees no process with pid {pid}")
        if process.start_ticks < caller.start_ticks or process in taken:
            raise Rejected("forbidden", f"pid {pid} is older than the caller, or another lease's")
        is_allowed = proc.uid_of(pid) == self.uid or self._could_have_started(pid)
        if not (self.operator or (self._shares_namespace and is_allowed)):
            raise Rejected(
                "forbidden",
                f"pid {pid} is another user's, and leads no container that the caller could have"
                " started: run the wrapper on the host, as root or in Docker's group",
            )
        return process

    def _could_have_started(self, pid: int) -> bool:
        """Whether the process leads a container of a runtime that the caller can use."""
        runtime, found = _container_led_by(pid), proc.stat(pid)
        if not (runtime and found):
            return False
        if (runtime_uid := proc.uid_of(found.parent_pid)) != 0 or runtime != "docker":
            return runtime_uid == self.uid  # Podman and rootless Docker serve their own user
        try:
            door = os.stat(DOCKER_SOCKET)
        except OSError:
            return True  # a daemon in a container cannot tell who may use Docker
        is_member = door.st_gid in proc.groups_of(self.pid)
        return door.st_uid == self.uid or bool(door.st_mode & (S_IWGRP if is_member else S_IWOTH))


def _container_led_by(pid: int) -> str | None:
    """The runtime's name, if this is a container's first process."""

    def workload(pid: int) -> cgroups.Workload | None:
        return cgroups.workload_of(os.fsdecode(proc.read_file(pid, "cgroup")))

    own, found = workload(pid), proc.stat(pid)
    if own and found and own.kind in ("docker", "podman") and workload(found.parent_pid) != own:
        return own.kind
    return None


def _hung_up(descriptor: int) -> bool:
    if descriptor < 0:
        return True
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    return bool(poller.poll(0))
