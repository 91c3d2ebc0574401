"""The doctor's check that other users cannot replace the launcher, which engines run."""

import contextlib
import os
import stat
from pathlib import Path

from gpuledger.cli.doctor.check import BROKEN, LIMITED, OK, Check

_NAME = "launcher"
_LAUNCHER = "gpuledger.pyz"


def check_launcher(socket_folder: str, mountinfo: str = "/proc/self/mountinfo") -> Check:
    folder = Path(socket_folder).resolve()
    launcher = folder / _LAUNCHER
    if _is_empty_dir_volume(folder, mountinfo):
        return Check(_NAME, OK, f"only this pod's containers can write to {folder}")
    for path in (launcher, folder, *folder.parents):
        mode = _mode(path)
        # In a sticky folder, only an entry's owner can rename or remove it.
        if mode & stat.S_IWOTH and not (stat.S_ISDIR(mode) and mode & stat.S_ISVTX):
            detail = (
                f"every user can write to {path} (mode {stat.S_IMODE(mode):04o}), and so replace"
                " the launcher that engines run"
            )
            fix = f"`chmod o-w {path}`, then restart the daemon, which writes the launcher again"
            return Check(_NAME, BROKEN, detail, fix)
    if _mode(folder) & stat.S_IWOTH:
        detail = (
            f"every user can create files in {folder}, and so leave a launcher there for engines"
            " to run before the daemon has written its own"
        )
        return Check(_NAME, LIMITED, detail, "give --socket a folder of its own")
    return Check(_NAME, OK, f"{folder} is not open to every user")


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except OSError:
        return 0


def _is_empty_dir_volume(folder: Path, mountinfo: str) -> bool:
    """Kubernetes gives an emptyDir mode 0777, inside a folder that only the kubelet can enter."""
    with contextlib.suppress(OSError), open(mountinfo, "rb") as mounts:
        for line in mounts:
            source, mount_point = line.split(b" ")[3:5]
            if mount_point == os.fsencode(folder) and b"/kubernetes.io~empty-dir/" in source:
                return True
    return False
