"""The doctor's checks of the socket, and of the daemon behind it."""

import grp
import os
import stat
from collections.abc import Iterator

from gpuledger import __version__
from gpuledger.api.address import denial
from gpuledger.cli.doctor.check import LOSS, Check, CheckStatus
from gpuledger.cli.doctor.launcher import check_launcher
from gpuledger.client import Client, Document, LedgerError


def check_daemon(socket: str | None, timeout_seconds: float) -> tuple[list[Check], Document]:
    """The checks, and the daemon's status (empty, if none answers)."""
    client = Client(socket, patience_seconds=0, timeout_seconds=timeout_seconds)
    try:
        on_disk = _check_socket(client.socket)
    except LedgerError as error:
        on_disk = Check.broken("socket", error)
    if on_disk.status is CheckStatus.BROKEN:
        return [
            on_disk,
            Check("daemon", CheckStatus.UNKNOWN, "cannot be asked without its socket"),
        ], {}
    checks = [on_disk, check_launcher(os.path.dirname(client.socket))]
    try:
        status = client.status()
    except LedgerError as error:
        return [*checks, Check.broken("daemon", error)], {}
    if not isinstance(status.get("daemon"), dict):
        fix = "point --socket or GPULEDGER_SOCKET at the socket of `gpuledger serve`"
        return [
            *checks,
            Check("daemon", CheckStatus.BROKEN, "another program answers there", fix),
        ], {}
    return [*checks, *_check_status(status)], status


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
        return Check("socket", CheckStatus.BROKEN, f"nothing is at {path} ({error.strerror})", fix)
    if not stat.S_ISSOCK(found.st_mode):
        fix = "give the path of the socket itself; in a container, mount its folder, not the file"
        return Check("socket", CheckStatus.BROKEN, f"{path} is not a socket", fix)
    if not os.access(path, os.W_OK, effective_ids=True):
        raise denial(path)
    try:
        group = grp.getgrgid(found.st_gid).gr_name
    except KeyError:
        group = str(found.st_gid)
    detail = f"{path}, mode {stat.S_IMODE(found.st_mode):04o}, group {group}"
    if found.st_mode & stat.S_IWOTH:
        detail += "; every user may take leases"
    return Check("socket", CheckStatus.OK, detail)


def _check_status(status: Document) -> Iterator[Check]:
    daemon = status["daemon"]
    count = len(status.get("gpus", []))
    kind = "simulated GPU" if daemon.get("simulated") else "GPU"
    answers = f"answers, with {count} {kind}{'s' * (count > 1)}"
    yield from list(_troubles(status)) or [Check("daemon", CheckStatus.OK, answers)]
    if daemon.get("version") == __version__:
        yield Check("versions", CheckStatus.OK, f"client and daemon are both {__version__}")
    else:
        detail = f"this client is {__version__}, and the daemon is {daemon.get('version')}"
        fix = "install the same version in both places and restart the daemon, which keeps leases"
        yield Check("versions", CheckStatus.LIMITED, detail, fix)


def _troubles(status: Document) -> Iterator[Check]:
    gpus = status.get("gpus", [])
    stale = [f"{gpu['label']} ({gpu['problem']})" for gpu in gpus if gpu["stale"]]
    if stale or not gpus:
        detail = f"answers, but cannot read {', '.join(stale) or 'any GPU'}"
        fix = "read the daemon's log; if the GPUs can be read from here, restart the daemon"
        yield Check("daemon", CheckStatus.BROKEN, detail, fix)
    for finding in status.get("findings", []):
        if finding["code"] == "store_failing":
            fix = "free space in its --state-dir, or make that writable; do not restart it first"
            yield Check("daemon", CheckStatus.BROKEN, f"answers, but {finding['message']}", fix)
    if blind := [gpu["label"] for gpu in gpus if not gpu["stale"] and not gpu.get("per_process")]:
        detail = f"answers, but has no per-process figures for {', '.join(blind)}: {LOSS}"
        fix = (
            "if it was given `--pids ignore` (or GPULEDGER_PIDS), restart it without; otherwise"
            " see the per-process and PID namespace checks"
        )
        yield Check("daemon", CheckStatus.LIMITED, detail, fix)
