"""The doctor's checks of the socket, and of the daemon behind it."""

import grp
import os
import stat
from collections.abc import Iterator

from gpuledger import __version__
from gpuledger.api.address import denial
from gpuledger.api.documents import Status
from gpuledger.cli.doctor.check import BROKEN, LIMITED, LOSS, OK, UNKNOWN, Check
from gpuledger.cli.doctor.launcher import check_launcher
from gpuledger.cli.doctor.tenants import check_unwrapped
from gpuledger.client import Client, LedgerError


def check_daemon(socket: str | None, timeout_seconds: float) -> tuple[list[Check], Status | None]:
    """Return the checks, and the daemon's status if it answers."""
    client = Client(socket, patience_seconds=0, timeout_seconds=timeout_seconds)
    try:
        on_disk = _check_socket(client.socket)
    except LedgerError as error:
        on_disk = Check.broken("socket", error)
    if on_disk.status == BROKEN:
        return [on_disk, Check("daemon", UNKNOWN, "cannot be asked without its socket")], None
    checks = [on_disk, check_launcher(os.path.dirname(client.socket))]
    try:
        status = client.status()
    except LedgerError as error:
        return [*checks, Check.broken("daemon", error)], None
    if not isinstance(status.get("daemon"), dict):
        fix = "point --socket or GPULEDGER_SOCKET at the socket of `gpuledger serve`"
        return [*checks, Check("daemon", BROKEN, "another program answers there", fix)], None
    return [*checks, *_check_status(status), check_unwrapped(status, client.socket)], status


def _check_socket(path: str) -> Check:
    try:
        found = os.stat(path)
    except PermissionError:
        raise denial(path) from None
    except OSError as error:
        fix = (
            "start `gpuledger serve`, or point GPULEDGER_SOCKET at its socket; in a container,"
            " mount the socket's folder"
        )
        return Check("socket", BROKEN, f"nothing is at {path} ({error.strerror})", fix)
    if not stat.S_ISSOCK(found.st_mode):
        fix = "give the path of the socket itself; in a container, mount its folder, not the file"
        return Check("socket", BROKEN, f"{path} is not a socket", fix)
    if not os.access(path, os.W_OK, effective_ids=True):
        raise denial(path)
    try:
        group = grp.getgrgid(found.st_gid).gr_name
    except KeyError:
        group = str(found.st_gid)
    detail = f"{path}, mode {stat.S_IMODE(found.st_mode):04o}, group {group}"
    if found.st_mode & stat.S_IWOTH:
        detail += "; every user may take leases"
    return Check("socket", OK, detail)


def _check_status(status: Status) -> Iterator[Check]:
    daemon = status["daemon"]
    count = len(status.get("gpus", []))
    kind = "simulated GPU" if daemon.get("simulated") else "GPU"
    answers = f"answers, with {count} {kind}{'s' * (count > 1)}"
    yield from list(_problems(status)) or [Check("daemon", OK, answers)]
    if daemon.get("version") == __version__:
        yield Check("versions", OK, f"client and daemon are both {__version__}")
    else:
        detail = f"this client is {__version__}, and the daemon is {daemon.get('version')}"
        fix = "install the same version in both places and restart the daemon, which keeps leases"
        yield Check("versions", LIMITED, detail, fix)


def _problems(status: Status) -> Iterator[Check]:
    gpus = status.get("gpus", [])
    stale = [f"{gpu['label']} ({gpu['problem']})" for gpu in gpus if gpu["stale"]]
    if stale or not gpus:
        detail = f"answers, but cannot read {', '.join(stale) or 'any GPU'}"
        fix = "read the daemon's log; if the GPUs can be read from here, restart the daemon"
        yield Check("daemon", BROKEN, detail, fix)
    for finding in status.get("findings", []):
        if finding["code"] == "store_failing":
            fix = "free space in its --state-dir, or make that writable; do not restart it first"
            yield Check("daemon", BROKEN, f"answers, but {finding['message']}", fix)
    if blind := [gpu["label"] for gpu in gpus if not gpu["stale"] and not gpu.get("per_process")]:
        detail = f"answers, but has no per-process figures for {', '.join(blind)}: {LOSS}"
        fix = (
            "if it was given `--pids ignore` (or GPULEDGER_PIDS), restart it without; otherwise"
            " see the per-process and PID namespace checks"
        )
        yield Check("daemon", LIMITED, detail, fix)
