"""The doctor's check that the daemon can name engines with no lease, and watch their starts."""

import os
import socket

from gpuledger.api.documents import Status
from gpuledger.cli.doctor.check import HOST_PIDS_FIX, LIMITED, OK, UNKNOWN, Check
from gpuledger.cli.views import tables
from gpuledger.linux import proc

_NAME = "unwrapped"
_LOSS = "are not named, watched or waited for"
_CAP_SYS_PTRACE = 1 << 19


def check_unwrapped(status: Status, socket_path: str) -> Check:
    daemon, readable = status["daemon"], [gpu for gpu in status["gpus"] if not gpu["stale"]]
    if not tables.watches_tenants(status):
        detail = f"engines with no lease {_LOSS}, as this daemon is too old"
        return Check(
            _NAME, LIMITED, detail, "upgrade the daemon and restart it, which keeps leases"
        )
    if not readable:
        return Check(_NAME, UNKNOWN, "the daemon reads no GPU on which to see engines")
    own_namespace = not (daemon["host_pids"] or daemon["simulated"])
    if blind := [gpu["label"] for gpu in readable if not gpu["per_process"]]:
        detail = (
            f"engines with no lease {_LOSS} on {', '.join(blind)}, where the daemon has no list"
            " of processes"
        )
        fix = "restart it without `--pids ignore`, or see the per-process check"
        return Check(_NAME, LIMITED, detail, HOST_PIDS_FIX if own_namespace else fix)
    if own_namespace:
        detail = f"engines with no lease {_LOSS} if they are outside the daemon's PID namespace"
        return Check(_NAME, LIMITED, detail, HOST_PIDS_FIX)
    return _check_proc(_listener_pid(socket_path))


def _check_proc(pid: int) -> Check:
    """Check the daemon's own view of /proc, which a unit's ProtectProc makes differ from ours."""
    options, facts = _proc_options(pid), proc.read_file(pid, "status").decode(errors="replace")
    if options is None or not facts:
        detail = "the daemon's process is hidden from here, so its view of /proc is not known"
        return Check(_NAME, UNKNOWN, detail, "run `gpuledger doctor` as root on the host")
    fields = {key: rest.split() for key, _, rest in (x.partition(":") for x in facts.split("\n"))}
    may_trace = int(fields["CapEff"][0], 16) & _CAP_SYS_PTRACE
    # The kernel exempts the group that `gid=` names, and by default group 0.
    in_group = options.get("gid", "0") in (fields["Gid"][3], *fields["Groups"])
    hidepid = options.get("hidepid")
    if hidepid and not (may_trace or (in_group and hidepid != "ptraceable")):
        detail = f"other users' engines {_LOSS}, as the daemon's /proc has hidepid={hidepid}"
        fix = "remove ProtectProc from its unit, or add it to the group in /proc's `gid=` option"
        return Check(_NAME, LIMITED, detail, fix)
    detail = "engines with no lease are named, and their starts are watched"
    if not may_trace:
        detail += "; a model or a port that another user sets by a variable is not seen"
    return Check(_NAME, OK, detail)


def _proc_options(pid: int) -> dict[str, str] | None:
    """The options of the topmost mount on a process's /proc, or None if they cannot be read."""
    mounts = [line.split(" ") for line in os.fsdecode(proc.read_file(pid, "mounts")).split("\n")]
    found = [mount[3] for mount in mounts if mount[1:3] == ["/proc", "proc"]]
    return dict(option.partition("=")[::2] for option in found[-1].split(",")) if found else None


def _listener_pid(path: str) -> int:
    """The PID of the process that listens on a socket, or 0 if it cannot be seen from here."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect_ex(path)
        return connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)  # its first field
