"""The doctor's checks of the driver, the GPUs and the kernel, as this process sees them."""

import asyncio
import os
from collections.abc import Iterator

from gpuledger.api.documents import Status
from gpuledger.cli.doctor.check import BROKEN, HOST_PIDS_FIX, LIMITED, LOSS, OK, UNKNOWN, Check
from gpuledger.core.readings import Reading, Unreadable
from gpuledger.daemon.reader.readings import NoDriver, Reader
from gpuledger.daemon.reader.supervisor import START_DEADLINES
from gpuledger.gpus.backend import PhysicalCard
from gpuledger.gpus.nvidia import driver
from gpuledger.linux.pidfd import open_pidfd
from gpuledger.linux.proc import in_host_pid_namespace
from gpuledger.units import GIB, format_size

_NAMESPACE = "PID namespace"
_CARD_FIX = (
    "compare with `nvidia-smi`, and look for Xid errors in `dmesg`; a lost or hung card needs a"
    " reset or a reboot"
)


def check_node(status: Status | None, timeout_seconds: float) -> list[Check]:
    host_pids, simulated = in_host_pid_namespace(), bool(status and status["daemon"]["simulated"])
    reader = Reader(trust_pids=host_pids, deadline_seconds=timeout_seconds / START_DEADLINES)
    gpu_checks = asyncio.run(_check_gpus(reader, host_pids, simulated))
    return [*gpu_checks, _check_namespace(host_pids, status), _check_pidfds()]


async def _check_gpus(reader: Reader, host_pids: bool, simulated: bool) -> list[Check]:
    try:
        try:
            await reader.start()
        except NoDriver as error:
            if not reader.cards:
                return [_no_driver(error, simulated)]
        entries = await reader.read(None)
        cards = reader.cards
    finally:
        await reader.close()
    readings = [entry for entry in entries if isinstance(entry, Reading)]
    found = reader.discovery
    checks = [
        Check("driver", OK, f"NVIDIA {found.driver_version or '(version unknown)'}"),
        *map(_check_reading, readings),
        *_unreadable(cards, [entry for entry in entries if isinstance(entry, Unreadable)]),
    ]
    if readings:
        checks += [_check_figures(readings, host_pids, found.too_old_for_lists)]
        checks += [_check_mps(readings), *_check_compute_modes(cards, readings)]
    if any(card.why is None for card in cards):
        checks += [_check_mig(cards, readings)]
    return checks


def _no_driver(error: NoDriver, simulated: bool) -> Check:
    check = Check.broken("driver", error)
    fix = check.fix or "see whether `nvidia-smi` answers, and read `dmesg`"
    if simulated:
        detail = f"the daemon's cards are simulated, and need none ({check.detail})"
        fix = f"for real cards, {fix}; then serve without --simulate"
        return Check("driver", LIMITED, detail, fix)
    return check._replace(fix=f"{fix}. `gpuledger demo` needs no GPU.")


def _check_reading(reading: Reading) -> Check:
    gpu = reading.gpu
    use = f"{format_size(reading.used_bytes)} of {format_size(gpu.capacity_bytes)} in use"
    whose = " (unified: the host's memory)" if gpu.unified else ""
    return Check(gpu.label, OK, f"{gpu.name}, {use}{whose}")


def _unreadable(cards: list[PhysicalCard], entries: list[Unreadable]) -> Iterator[Check]:
    for card in cards:
        if card.why:
            fix = "upgrade the driver, or give this user the card" if card.lasting else _CARD_FIX
            yield Check(f"GPU {card.number}", BROKEN, card.why, fix)
    reported = {card.why for card in cards}
    for entry in entries:
        if entry.why not in reported:
            yield Check("GPU", BROKEN, f"{entry.uuid}: {entry.why}", _CARD_FIX)


def _check_figures(readings: list[Reading], host_pids: bool, too_old: bool) -> Check:
    name = "per-process"
    if too_old:
        detail = f"this driver's process lists cannot be relied on, so {LOSS}"
        return Check(name, LIMITED, detail, "upgrade to driver 535.104.05 or later")
    if not host_pids:
        fix = "run `gpuledger doctor` in the host's PID namespace"
        return Check(name, UNKNOWN, "cannot be checked from this PID namespace", fix)
    if blind := [reading.gpu.label for reading in readings if _lacks_figures(reading)]:
        detail = f"the driver shows no processes with sizes on {', '.join(blind)}, so {LOSS}"
        fix = "run on Linux itself rather than WSL2, with a /proc that shows every user's processes"
        return Check(name, LIMITED, detail, fix)
    if not any(reading.processes for reading in readings):
        fix = "run this again while an engine is up"
        return Check(name, UNKNOWN, "no process is on a GPU to check sizes with", fix)
    return Check(name, OK, "the driver gives each process's memory")


def _lacks_figures(reading: Reading) -> bool:
    if reading.processes is None:
        return True
    if not reading.processes:
        return reading.used_bytes > GIB and not reading.gpu.unified
    return any(process.used_bytes is None for process in reading.processes)


def _has_mps(reading: Reading) -> bool:
    return any(process.name == driver.MPS_SERVER_NAME for process in reading.processes or ())


def _check_mps(readings: list[Reading]) -> Check:
    if served := [reading.gpu.label for reading in readings if _has_mps(reading)]:
        detail = (
            f"a server is on {', '.join(served)}; where the driver charges its clients' memory to"
            " it, their use is estimated"
        )
        return Check("MPS", OK, detail)
    if any(map(_lacks_figures, readings)):
        return Check("MPS", UNKNOWN, "a server cannot be seen without the process lists")
    return Check("MPS", OK, "no server is on a GPU")


def _check_compute_modes(cards: list[PhysicalCard], readings: list[Reading]) -> Iterator[Check]:
    modes = {card.number: card.compute_mode for card in cards if card.compute_mode}
    served = {reading.gpu.index for reading in readings if _has_mps(reading)}
    closed = {i: mode for i, mode in modes.items() if mode != "default" and i not in served}
    for index, mode in closed.items():
        who = "no" if mode == "prohibited" else "only one"
        detail = f"GPU {index} is in {mode} mode, so {who} process can use it"
        fix = f"`nvidia-smi -i {index} -c DEFAULT`, unless it is set for MPS"
        yield Check("compute mode", BROKEN if mode == "prohibited" else LIMITED, detail, fix)
    if modes and not closed:
        yield Check("compute mode", OK, "several processes may share a GPU")


def _check_mig(cards: list[PhysicalCard], readings: list[Reading]) -> Check:
    split = [card.number for card in cards if card.mig and card.why is None]
    if not split:
        return Check("MIG", OK, "not in use")
    indices = {reading.gpu.index for reading in readings}
    if empty := [f"GPU {index}" for index in split if index not in indices]:
        detail = f"on, with no instances in sight, on {', '.join(empty)}"
        return Check("MIG", LIMITED if readings else BROKEN, detail, driver.MIG_FIX)
    labels = ", ".join(f"GPU {index}" for index in split)
    return Check("MIG", OK, f"each instance of {labels} is a GPU of its own in the ledger")


def _check_namespace(host_pids: bool, status: Status | None) -> Check:
    """Check the daemon's PID namespace or, with no daemon, this one. Engines may be in any."""
    if status is None:
        if host_pids:
            return Check(_NAMESPACE, OK, "the host's")
        detail = f"not the host's; for a daemon here: {LOSS}"
        return Check(_NAMESPACE, LIMITED, detail, HOST_PIDS_FIX)
    if status["daemon"]["simulated"]:
        return Check(_NAMESPACE, OK, "simulated cards do not need the host's")
    if status["daemon"]["host_pids"]:
        return Check(_NAMESPACE, OK, "the daemon is in the host's")
    # Outside the host's namespace, only a daemon with `--pids trust` has per-process figures.
    readable = [gpu for gpu in status["gpus"] if not gpu["stale"]]
    if any(gpu["per_process"] for gpu in readable):
        return _check_trust(status["daemon"]["driver_version"])
    if not readable:
        detail = "the daemon is not in the host's, and reads no GPU to show whether that matters"
        return Check(_NAMESPACE, UNKNOWN, detail)
    return Check(_NAMESPACE, LIMITED, f"the daemon is not in the host's: {LOSS}", HOST_PIDS_FIX)


def _check_trust(driver_version: str | None) -> Check:
    detail = "the daemon is not in the host's, and has `--pids trust`"
    numbers = driver.parse_version(driver_version)
    if numbers and numbers < driver.FIRST_TO_TRANSLATE_PIDS:
        detail += (
            f", but driver {driver_version} gives the host's PIDs, so memory may be put down to"
            " the wrong process"
        )
        fix = f"{HOST_PIDS_FIX}; or use the open kernel module from 565.57.01"
        return Check(_NAMESPACE, LIMITED, detail, fix)
    return Check(_NAMESPACE, OK, f"{detail}, which takes the open kernel module")


def _check_pidfds() -> Check:
    try:
        os.close(open_pidfd(os.getpid()))
    except OSError:
        detail = "not available, so a holder's exit is found by polling, a little later"
        fix = "use Linux 5.3 or later, and let the seccomp profile allow pidfd_open"
        return Check("pidfds", LIMITED, detail, fix)
    return Check("pidfds", OK, "the kernel reports a holder's exit at once")
