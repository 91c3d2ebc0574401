"""The real start lock: a flock on the socket's folder. `session.py` describes its protocol."""

import os

from gpuledger.api.address import private_folder
from gpuledger.client.http import Client
from gpuledger.linux.folder_lock import FolderLock


class SocketLock:
    def __init__(self, client: Client, *, is_used: bool = True) -> None:
        self._client, self._is_used = client, is_used
        self._lock = FolderLock("")

    @property
    def folder(self) -> str:
        """Looked up each time, because a daemon that starts late may create a better one."""
        return os.path.dirname(self._client.socket)

    def take(self, *, shared: bool) -> bool:
        folder = self.folder
        if folder != self._lock.folder:
            self._lock.release()
            self._lock = FolderLock(folder, 0o700 if folder == private_folder() else 0o755)
        # A program with two leases must not wait for itself.
        return not self._is_used or self._lock.is_held_by_twin() or self._lock.take(shared=shared)

    def share(self) -> None:
        self._lock.share()

    def release(self) -> None:
        self._lock.release()
