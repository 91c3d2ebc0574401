"""The lock that keeps start-ups apart when no daemon does."""

import contextlib
import fcntl
import os
import threading


class FolderLock:
    """A flock on a folder itself, which works on a read-only mount too.

    On the socket's folder, a start holds it exclusively until a daemon has taken that start into
    account, and shared from then on.
    """

    def __init__(self, folder: str, private: bool = False) -> None:
        self.folder = folder
        self._mode = 0o700 if private else 0o755
        self._fd: int | None = None
        self._guard = threading.Lock()

    def take(self, *, shared: bool) -> bool:
        """Take it if it is free. Raises OSError where it cannot be had at all."""
        with self._guard:
            if self._fd is None:
                with contextlib.suppress(OSError):
                    os.makedirs(self.folder, self._mode, exist_ok=True)
                self._fd = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(self._fd, fcntl.LOCK_NB | (fcntl.LOCK_SH if shared else fcntl.LOCK_EX))
            except BlockingIOError:
                return False
            return True

    def share(self) -> None:
        """Turn an exclusive hold into a shared one. A lock that was released stays so."""
        with self._guard, contextlib.suppress(OSError):
            if self._fd is not None:
                fcntl.flock(self._fd, fcntl.LOCK_NB | fcntl.LOCK_SH)

    def release(self) -> None:
        with self._guard:
            if self._fd is not None:
                os.close(self._fd)
                self._fd = None
