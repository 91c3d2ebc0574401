"""Opens the daemon's sockets, and provides the lock that keeps a second daemon out."""

import contextlib
import fcntl
import os
import socket
from pathlib import Path


class SetupFailed(Exception):
    """The daemon cannot start with these settings. The message is one line, with the fix."""


class NotInGroup(SetupFailed):
    """The daemon is not in the socket's group. Unlike with a busy port, a retry cannot help."""


class Lock:
    """An flock on a file. The kernel drops it when this process dies, however it dies."""

    def __init__(self, path: Path, what: Path, flag: str) -> None:
        """`what` is the thing that the lock guards, and `flag` is the flag that chooses it."""
        self._path, self._what, self._flag = path, what, flag
        self._descriptor: int | None = None

    def hold(self) -> None:
        """Take the lock, or take it again if its file has been deleted or replaced."""
        if self._descriptor is not None and is_same_file(self._path, os.fstat(self._descriptor)):
            return
        self.release()
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.release()
            if not isinstance(error, BlockingIOError):
                raise
            raise SetupFailed(
                f"another daemon is already using {self._what}: stop it, or give this one"
                f" another {self._flag}"
            ) from None

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def is_same_file(path: Path, known: os.stat_result) -> bool:
    """Return whether `path` still names the file that `known` describes."""
    try:
        return os.path.samestat(path.lstat(), known)
    except OSError:
        return False


def unix(path: Path, mode: int, gid: int | None) -> socket.socket:
    """Return a socket that is bound to `path`, but not yet listening."""
    with contextlib.ExitStack() as undo:
        sock = undo.enter_context(socket.socket(socket.AF_UNIX))
        # The file is open to all until it has its group and mode. A client that connects in that
        # time gets "connection refused", and retries. "Permission denied" would make it give up.
        umask = os.umask(0)
        try:
            sock.bind(str(path))
        finally:
            os.umask(umask)
        undo.callback(path.unlink, missing_ok=True)
        if gid is not None:
            _give_to_group(path, gid)
        path.chmod(mode)
        undo.pop_all()
    return sock


def tcp(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        both = family == socket.AF_INET6 and address[0] == "::"
        return socket.create_server(address, family=family, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        errno = getattr(error, "errno", None) or 0
        why = os.strerror(errno) if errno > 0 else "no such address"
        raise SetupFailed(
            f"cannot listen on {host}:{port} ({why}): give --listen another address, or off"
        ) from None


def answers(path: Path) -> bool:
    """Return whether any process listens on this socket. Never blocks."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            return False
        except BlockingIOError:  # its backlog is full
            pass
    return True


def _give_to_group(path: Path, gid: int) -> None:
    try:
        os.chown(path, -1, gid)
    except PermissionError:
        raise NotInGroup(
            f"cannot give the socket to group {gid}: add the daemon's user to that group"
        ) from None
