"""Where the socket is. The daemon and its clients must come to the same answer."""

import grp
import os
import stat

from gpuledger.api.errors import SocketDenied

DEFAULT_PORT = 10127  # of the read-only TCP listener

_SHARED_FOLDER = "/run/gpuledger"
_SOCKET_NAME = "gpuledger.sock"
_MAX_PATH_BYTES = 107  # sun_path, less its terminator


def socket_path(given: str | None = None) -> str:
    """Return the first of: `given`, $GPULEDGER_SOCKET, the node's socket, this user's socket."""
    path = given or os.environ.get("GPULEDGER_SOCKET") or _default_path()
    path = os.path.abspath(path)
    if len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise SocketDenied(
            f"the socket path {path} is too long: Linux allows {_MAX_PATH_BYTES} bytes"
        )
    return path


def private_folder() -> str:
    # Not $XDG_RUNTIME_DIR: a login shell has it and a cron job does not, yet they must meet.
    return f"/tmp/gpuledger-{os.geteuid()}"


def denial(path: str) -> SocketDenied:
    """Explain a refused connection by the socket, or by the folder that hides it."""
    obstacle = path
    while not os.path.exists(obstacle):
        obstacle = os.path.dirname(obstacle)
    gid = os.stat(obstacle).st_gid
    try:
        group = f"{grp.getgrgid(gid).gr_name} ({gid})"
    except KeyError:
        group = str(gid)
    return SocketDenied(
        f"permission denied on {obstacle}: join its group, {group} (in a container, --group-add"
        f" {gid}), or start the daemon with a --socket-group of yours"
    )


def _default_path() -> str:
    if os.path.lexists(_SHARED_FOLDER) or os.access(os.path.dirname(_SHARED_FOLDER), os.W_OK):
        return os.path.join(_SHARED_FOLDER, _SOCKET_NAME)
    folder = private_folder()
    if os.path.lexists(folder):
        found = os.lstat(folder)
        if found.st_uid != os.geteuid() or found.st_mode != stat.S_IFDIR | 0o700:
            raise SocketDenied(
                f"{folder} is not a folder of your own with mode 0700: remove it, or set"
                " GPULEDGER_SOCKET"
            )
    return os.path.join(folder, _SOCKET_NAME)
