"""Keeps the socket, its lock and the launcher in their folder for as long as the daemon runs.

Anything may delete them: a cleaner of /tmp, a package script, or an operator. Without the socket
the daemon is unreachable, and without the launcher a container cannot start its engine.
"""

import contextlib
import os
import socket
import stat
import time
import zipfile
from pathlib import Path

import structlog

from gpuledger.api.address import private_folder
from gpuledger.daemon import bundle, listeners, portable
from gpuledger.daemon.listeners import SetupFailed

log = structlog.get_logger()


class SocketFolder:
    def __init__(self, path: Path, mode: int, gid: int | None) -> None:
        self.path, self._mode, self._gid = path, mode, gid
        self._lock = listeners.Lock(path.with_name(f"{path.name}.lock"), path, "--socket")
        self._folder: os.stat_result | None = None  # as it was at the start
        self._socket: os.stat_result | None = None
        self._has_published = False
        self._launcher_problem: str | None = None

    def is_reachable(self) -> bool:
        """Return whether the path still leads to this daemon's socket."""
        return self._socket is not None and listeners.is_same_file(self.path, self._socket)

    def bind(self) -> socket.socket | None:
        """Create whichever of the folder, the lock and the socket is missing.

        Returns the socket if it is new, bound but not yet listening. Raises SetupFailed.
        """
        try:
            self._make_folder()
            self._lock.hold()
            if self.is_reachable():
                return None
            self._clear_path()
            sock = listeners.unix(self.path, self._mode, self._gid)
            self._socket = self.path.lstat()
            self._folder = self._folder or self.path.parent.stat()
        except OSError as error:
            raise SetupFailed(
                f"cannot serve at {self.path} ({error.strerror}): run as the owner of"
                f" {self.path.parent}, or give another --socket"
            ) from None
        return sock

    def has_launcher(self) -> bool:
        """Return whether this daemon has published a launcher, and a whole one is still there.

        It may be another daemon's. Otherwise two daemons in one folder would overwrite each
        other's launcher for ever.
        """
        path = self.path.with_name(bundle.NAME)
        is_whole = self._has_published and os.path.isfile(path) and zipfile.is_zipfile(path)
        return is_whole and portable.is_published(path.parent)

    def publish_launcher(self) -> bool:
        """Write the launcher, and return whether that worked. Each new reason is logged once."""
        try:
            if (target := self.path.with_name(bundle.NAME)).is_dir():
                _set_aside(target)
            bundle.publish(self.path.parent)
        except OSError as error:
            if (why := error.strerror or str(error)) != self._launcher_problem:
                log.error("launcher_not_published", folder=str(self.path.parent), why=str(error))
            self._launcher_problem = why
            return False
        self._has_published, self._launcher_problem = True, None
        return True

    def close(self) -> None:
        """Remove this daemon's socket. The folder stays, because containers have it mounted."""
        if self.is_reachable():
            self.path.unlink(missing_ok=True)
        self._lock.release()

    def _make_folder(self) -> None:
        """Create the folder if it is missing. A re-created folder gets its old mode and group."""
        folder, before = self.path.parent, self._folder
        if not folder.exists():
            mode = 0o700 if str(folder) == private_folder() else 0o755
            mode = stat.S_IMODE(before.st_mode) if before else mode
            folder.mkdir(mode, parents=True)
            if before:
                with contextlib.suppress(PermissionError):
                    os.chown(folder, before.st_uid, before.st_gid)
            folder.chmod(mode)  # whatever the umask
        elif before and (owner := folder.stat().st_uid) not in (before.st_uid, os.geteuid(), 0):
            raise SetupFailed(f"{folder} has been replaced by a folder of user {owner}: remove it")

    def _clear_path(self) -> None:
        """Remove a stale socket. Any other file is an error at the start, and later is renamed."""
        path = self.path
        if not os.path.lexists(path):
            return
        if stat.S_ISSOCK(path.lstat().st_mode):
            if listeners.answers(path):
                raise SetupFailed(f"something else answers at {path}: give another --socket")
            path.unlink()
        elif self._folder:
            _set_aside(path)
        else:
            raise SetupFailed(
                f"{path} exists and is not a socket: move it, or give another --socket"
            )


def _set_aside(path: Path) -> None:
    """Rename whatever has taken a file's place, such as the folder that Docker makes to mount."""
    kept = path.rename(path.with_name(f"{path.name}.replaced-{time.time_ns()}"))
    log.warning("set_aside", path=str(path), kept_as=str(kept))
