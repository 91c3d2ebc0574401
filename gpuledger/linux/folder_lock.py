"""A flock on a folder itself, which works on a read-only mount too."""

import contextlib
import fcntl
import os


class FolderLock:
    """One thread uses each lock. A forked child holds none of its parent's."""

    def __init__(self, folder: str, mode: int = 0o755) -> None:
        self.folder, self._mode = folder, mode

    def take(self, *, shared: bool) -> bool:
        """Take the lock if it is free. Raises OSError if it can never be had."""
        self.release()
        with contextlib.suppress(OSError):
            os.makedirs(self.folder, self._mode)
            os.chmod(self.folder, self._mode)  # a strict umask would shut other users out
        fd = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_NB | (fcntl.LOCK_SH if shared else fcntl.LOCK_EX))
        except OSError as error:
            os.close(fd)
            if isinstance(error, BlockingIOError):
                return False
            raise
        _held[self] = fd
        return True

    def share(self) -> None:
        """Downgrade the lock to shared, if it is held."""
        with contextlib.suppress(KeyError, OSError):
            fcntl.flock(_held[self], fcntl.LOCK_NB | fcntl.LOCK_SH)

    def release(self) -> None:
        if self in _held:
            os.close(_held.pop(self))


def _close_in_child() -> None:
    """A flock lasts until the last copy of its descriptor is closed."""
    for lock in list(_held):
        lock.release()


_held: dict[FolderLock, int] = {}
os.register_at_fork(after_in_child=_close_in_child)
