"""The real start lock: a flock on the socket's folder. `session.py` describes its protocol."""

import os

from gpuledger.api.address import private_folder
from gpuledger.client.http import Client
from gpuledger.linux import proc, sockets
from gpuledger.linux.folder_lock import FolderLock


class SocketLock:
    def __init__(self, client: Client, *, only_shared: bool = False) -> None:
        self._client, self._only_shared = client, only_shared
        self._lock = FolderLock("")

    @property
    def folder(self) -> str:
        """Looked up each time, because a daemon that starts late may create a better one."""
        return os.path.dirname(self._client.socket)

    def take(self, *, shared: bool) -> bool:
        folder = self.folder
        self._lock.release()
        self._lock = FolderLock(folder, 0o700 if folder == private_folder() else 0o755)
        return self._lock.take(shared=shared or self._only_shared) or self._is_held_by_kin()

    def share(self) -> None:
        self._lock.share()

    def release(self) -> None:
        self._lock.release()

    def _is_held_by_kin(self) -> bool:
        """Whether this process or an ancestor has the lock. Its start may be waiting for ours."""
        pids = [os.getpid(), *(process.id.pid for process in proc.own_ancestors())]
        return os.path.realpath(self._lock.folder) in sockets.open_files(pids)[0]
