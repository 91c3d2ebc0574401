"""Finds where a lease's engine listens. Load must never reach a neighbour's server by mistake."""

import contextlib
import os
from typing import NamedTuple

from gpuledger.api.documents import LeaseState
from gpuledger.engines import Probe, read_command
from gpuledger.errors import MISCONFIGURED, CommandError, Failure
from gpuledger.linux import proc, sockets


class Endpoint(NamedTuple):
    url: str  # what comes before /v1
    unix_path: str | None = None
    is_own: bool = False  # the lease's processes own the socket, so no certificate need prove it


def endpoint_of(lease: LeaseState) -> Endpoint:
    """Read the address from its command, and check that only its processes listen there.

    Its sockets alone would not do, since an engine's workers listen on ports of their own.
    """
    holder = lease["holder_pid"]
    pids = [holder, *(process.id.pid for process in proc.descendants(holder))] if holder else []
    for pid in pids:
        if (probe := _probe(pid)) is None:
            continue
        prefix, scheme = probe.path.rpartition("/")[0], "https" if probe.tls else "http"
        if probe.unix_path:  # the path is as that process sees it
            start = "root" if os.path.isabs(probe.unix_path) else "cwd"
            path = f"/proc/{pid}/{start}/{probe.unix_path}"
            return Endpoint(f"{scheme}://localhost{prefix}", path, is_own=True)
        listeners = sockets.listeners(probe.port or 0)
        if listeners and listeners <= sockets.open_files(pids)[0]:
            host = f"[{probe.host}]" if ":" in probe.host else probe.host
            return Endpoint(f"{scheme}://{host}:{probe.port}{prefix}", is_own=True)
    raise Failure(
        MISCONFIGURED,
        f"cannot tell where {lease['name']} listens, as when it is in a container or another"
        " user's: give its address, such as --url http://127.0.0.1:8000",
    )


def _probe(pid: int) -> Probe | None:
    words = os.fsdecode(proc.read_file(pid, "cmdline")).split("\0")[:-1]
    with contextlib.suppress(CommandError):
        return read_command(words, {}, reads_files=False).engine.probe()
    return None
