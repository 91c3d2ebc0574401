"""Chooses the card, finds what NVML says of our processes there, and writes the readings file."""

import contextlib
import datetime
import importlib.util
import json
import os
import platform
import tempfile
from pathlib import Path

import pytest

from gpuledger import __version__
from gpuledger.gpus.nvidia.nvml import NvmlBackend
from gpuledger.linux.proc import in_host_pid_namespace
from gpuledger.units import GIB, format_size
from tests.real_gpu.machine import ROOT, Machine
from tests.real_gpu.probe import why_no_gpu
from tests.real_gpu.replay import FORMAT

# The most that a test holds is an engine of 3 GiB, a neighbour and two contexts. The demo sizes
# itself.
NEEDED_BYTES = 6 * GIB
READINGS = Path(os.environ.get("GPULEDGER_READINGS") or ROOT / "build" / "gpu-readings.json")

_outcomes = {}
_written = []


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _outcomes[report.nodeid.rpartition("::")[2]] = report.outcome


def pytest_terminal_summary(terminalreporter):
    for line in _written:
        terminalreporter.write_line(line)


@pytest.fixture(scope="session")
def nvml():
    if why := why_no_gpu():
        pytest.skip(why)
    if importlib.util.find_spec("torch") is None:
        pytest.skip("torch is not installed here: `make test-gpu` installs it")
    with contextlib.closing(NvmlBackend()) as nvml:
        yield nvml


@pytest.fixture(scope="session")
def discovery(nvml):
    return nvml.discover(frozenset(), lambda index: None)


@pytest.fixture(scope="session")
def gpu(nvml, discovery):
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    gpu = next((g for g in discovery.gpus if wanted in (str(g.index), g.uuid)), None)
    if gpu is None:
        pytest.fail(f"NVML reads no GPU {wanted}: set CUDA_VISIBLE_DEVICES to an index or a UUID")
    if (free_bytes := gpu.capacity_bytes - nvml.used_bytes(gpu.uuid)) < NEEDED_BYTES:
        pytest.skip(
            f"{gpu.label} has {format_size(free_bytes)} free and these tests need"
            f" {format_size(NEEDED_BYTES)}: choose another with CUDA_VISIBLE_DEVICES"
        )
    return gpu


@pytest.fixture(scope="session")
def figures(discovery, gpu):
    """What goes into the file. A test adds its figures before it judges them."""
    figures = {
        "format": FORMAT,
        "simulated": gpu.name.startswith("Simulated"),
        "date": datetime.date.today().isoformat(),
        "gpuledger": __version__,
        "kernel": platform.release(),
        "driver": discovery.driver_version,
        "gpu": {"name": gpu.name, "capacity_bytes": gpu.capacity_bytes, "unified": gpu.unified},
        "tests": _outcomes,
    }
    yield figures
    READINGS.parent.mkdir(parents=True, exist_ok=True)
    READINGS.write_text(json.dumps(figures, indent=1) + "\n")
    _written.append(f"The readings of {gpu.label} ({gpu.name}) are in {READINGS}")


@contextlib.contextmanager
def _machine(nvml, gpu):
    # Not tmp_path: a socket's path must be short.
    with (
        tempfile.TemporaryDirectory(prefix="gl-") as folder,
        contextlib.closing(Machine(folder, nvml, gpu)) as machine,
    ):
        yield machine


@pytest.fixture
def machine(nvml, gpu, regime):
    with _machine(nvml, gpu) as machine:
        yield machine


@pytest.fixture(scope="session")
def regime(nvml, gpu, figures):
    """How NVML lists a process of ours: under `own` or `foreign` PIDs, `unsized`, or `unlisted`."""
    with _machine(nvml, gpu) as machine:
        tenant = machine.tenant()
        before = machine.sizes() or {}
        tenant.ask("open")
        tenant.ask("allocate", GIB)
        after = machine.sizes() or {}
    grown = {pid for pid, size in after.items() if (size or 0) - (before.get(pid) or 0) >= GIB}
    if grown:
        regime = "own" if tenant.pid in grown else "foreign"
    else:
        regime = "unsized" if after.keys() - before.keys() else "unlisted"
    figures |= tenant.versions
    figures["pids"] = {"regime": regime, "host_namespace": in_host_pid_namespace()}
    return regime


@pytest.fixture
def pids(regime):
    """Flags for a daemon that attributes if it can. Newer drivers translate PIDs in a container."""
    return "--pids", "trust" if regime == "own" else "ignore"


@pytest.fixture
def served(machine, pids):
    """With a daemon that excuses pauses. test_polling.py checks the default limit on them."""
    machine.serve(*pids, "--max-gap", "1m")
    return machine


@pytest.fixture
def _attribution(regime):
    if regime != "own":
        pytest.skip(f"NVML does not give our own PIDs with sizes here ({regime})")
