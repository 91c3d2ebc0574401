"""Runs pytest on the platforms, in namespaces of its own. The arguments are pytest's.

pytest is PID 1 there. However it ends, the kernel ends every node and server with it, and drops
their mounts and networks. The nodes' disks go too, as they are in memory.
That leaves one cgroup, which this module removes.
"""

import contextlib
import fcntl
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.platforms import supplies
from tests.platforms.supplies import CACHE, LOGS, REPOSITORY, Unavailable

DISK_GIB, MEMORY_GIB = 4, 10
STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
UNSHARE = "unshare --cgroup --mount --net --pid --fork --kill-child --mount-proc"
PRIVATE_MOUNTS = """
    mount -t tmpfs -o size=100%,mode=755 tmpfs /run
    umount -R /sys/fs/cgroup
    mount -t cgroup2 none /sys/fs/cgroup
"""


def main(arguments):
    _check_machine()
    with _only_run(), _cgroup() as cgroup:
        _check_namespaces(cgroup)
        supplies.fetch()
        shutil.rmtree(LOGS, ignore_errors=True)
        LOGS.mkdir(parents=True)
        pytest = [sys.executable, "-m", "pytest", *(arguments or ["tests/platforms"])]
        return subprocess.call(
            _isolated(cgroup, pytest),
            cwd=REPOSITORY,
            env=os.environ | {"GPULEDGER_PLATFORMS_ISOLATED": "1"},
        )


def _isolated(cgroup, argv):
    join = ["sh", "-ec", 'echo $$ >"$0"; exec "$@"', cgroup / "cgroup.procs"]
    inside = ["sh", "-ec", f'{PRIVATE_MOUNTS} exec "$@"', "sh"]
    return ["setpriv", "--pdeathsig=KILL", *join, *UNSHARE.split(), *inside, *argv]


def _check_machine():
    if platform.machine() != "x86_64" or not shutil.which("apt-get"):
        raise Unavailable("it needs Debian on x86-64")
    if os.geteuid():
        raise Unavailable("it needs root, to make namespaces and boot nodes in them")
    if shutil.disk_usage(REPOSITORY).free < DISK_GIB << 30:
        raise Unavailable(f"it needs {DISK_GIB} GiB free in {REPOSITORY}")
    if psutil.virtual_memory().available < MEMORY_GIB << 30:
        raise Unavailable(f"it needs {MEMORY_GIB} GiB of free memory")


def _check_namespaces(cgroup):
    probe = subprocess.run(_isolated(cgroup, ["true"]), capture_output=True, text=True)
    if probe.returncode:
        raise Unavailable(f"this machine refuses namespaces or mounts: {probe.stderr.strip()}")


@contextlib.contextmanager
def _only_run():
    CACHE.mkdir(exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Unavailable(f"another run is using {CACHE}") from None
        yield


@contextlib.contextmanager
def _cgroup():
    """A new cgroup below this process's own. It is removed once the last process has left."""
    mounts = subprocess.getoutput("findmnt --noheadings --types cgroup2 --output TARGET").split()
    if not mounts:
        raise Unavailable("it needs cgroup v2, which this machine has not mounted")
    own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    cgroup = Path(mounts[0], own, f"gpuledger-platforms-{os.getpid()}")
    try:
        cgroup.mkdir()
    except OSError as error:
        raise Unavailable(f"this machine refuses a new cgroup: {error}") from None
    try:
        yield cgroup
    finally:
        while "populated 1" in (cgroup / "cgroup.events").read_text():
            time.sleep(0.1)
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)


def _stop(number, _):
    """Unwind once, so that a second Ctrl-C cannot cut the clean-up short."""
    for other in STOP_SIGNALS:
        signal.signal(other, signal.SIG_IGN)
    sys.exit(128 + number)


if __name__ == "__main__":
    for number in STOP_SIGNALS:
        signal.signal(number, _stop)
    try:
        sys.exit(main(sys.argv[1:]))
    except Unavailable as error:
        sys.exit(f"The platform tests cannot run: {error}")
