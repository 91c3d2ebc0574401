"""Contention on a shared node, played by real wrappers and model engines on simulated cards."""

import contextlib
import sys
import tempfile

from gpuledger.units import GIB
from tests.harness import GPULEDGER, Host, Outsider, until

CAPACITY_BYTES = 80 * GIB

_HOLD = """
import ctypes, runpy, sys
ctypes.CDLL(None).prctl(15, sys.argv.pop(1).encode())  # PR_SET_NAME
runpy.run_module("gpuledger.sim", run_name="__main__")
"""


@contextlib.contextmanager
def node(library, *flags, gpus=1):
    """A host with a daemon on simulated cards, for a fixture that outlives one test."""
    with tempfile.TemporaryDirectory(prefix="gl-") as folder:
        host = Host(folder, library, [CAPACITY_BYTES] * gpus, fork=True)
        with contextlib.closing(host):
            sizes = ",".join(["80GiB"] * gpus)
            host.serve("--simulate", "--sim-dir", host.node.directory, "--sim-gpus", sizes, *flags)
            yield host


def engine(host, name, share, *flags, gpu=0, wait="0s"):
    """Start a model engine under `gpuledger run`."""
    wrapper = [GPULEDGER, "run", "--name", name, "--gpus", gpu, "--wait", wait, "--retries", 0]
    command = ["vllm", "serve", name, "--gpu-memory-utilization", share, "--port", 0, *flags]
    return host.spawn(*wrapper, "--", *command)


def named_outsider(host, name, size, gpu=0):
    argv = [sys.executable, "-c", _HOLD, name, "hold", size, "--gpu", gpu]
    return host.spawn(*argv, kind=Outsider).says("holding")


def disturbed_start(host, name, share, outsider, size, *flags):
    """Start an engine, and have the outsider change to that size while it loads."""
    gate = host.folder / f"{name}.gate"
    started = engine(host, name, share, "--sim-gate", gate, *flags).says("Snapshot taken")
    outsider.hold(size)
    gate.touch()
    return started


def finding(host, code):
    """Wait for a finding with that code."""
    return until(
        lambda: next((x for x in host.client.status()["findings"] if x["code"] == code), None)
    )
