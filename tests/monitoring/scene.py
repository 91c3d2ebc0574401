"""Contention on a shared node, played by real wrappers and model engines on simulated cards."""

import contextlib
import os
import re
import signal
import sys
import tempfile

from gpuledger.units import GIB
from tests.harness import GPULEDGER, Host, Outsider, free_port, until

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


def _vllm(name, share, *flags):
    return ["vllm", "serve", name, "--gpu-memory-utilization", share, "--port", free_port(), *flags]


def engine(host, name, share, *flags, gpu=0, wait="0s"):
    """Start a model engine under `gpuledger run`."""
    wrapper = [GPULEDGER, "run", "--name", name, "--gpus", gpu, "--wait", wait, "--retries", 0]
    return host.spawn(*wrapper, "--", *_vllm(name, share, *flags))


def crash(engine):
    """Kill a model engine's worker, and wait for its wrapper to exit."""
    os.kill(int(re.search(r"EngineCore\S* pid=(\d+)", engine.output)[1]), signal.SIGKILL)
    engine.wait()


def raced_start(host, name, share, outsider, size, *flags, gpu=0):
    """Start an engine with no wrapper, and have the outsider change to that size meanwhile."""
    gate = host.folder / "unwrapped.gate"
    gate.unlink(missing_ok=True)
    command = _vllm(name, share, "--sim-gate", gate, *flags)
    started = host.spawn(*command, env={"CUDA_VISIBLE_DEVICES": str(gpu)}).says("Snapshot taken")
    until(lambda: any(tenant["starting"] for tenant in host.gpu(gpu)["tenants"]))
    outsider.hold(size)
    gate.touch()
    return started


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


def running(host, name, size_bytes, *, gpu=0, kv_cache_bytes=None, **fields):
    """A lease that has had its turn. It is the caller's, and so is all that the caller starts."""
    lease = host.client.create(name, [host.gpus[gpu]], bytes=size_bytes, **fields)
    assert host.client.get(lease["id"], wait_seconds=60)["state"] == "starting"
    return host.client.ready(lease["id"], kv_cache_bytes=kv_cache_bytes)


def finding(host, code):
    """Wait for a finding with that code."""
    return until(
        lambda: next((x for x in host.client.status()["findings"] if x["code"] == code), None)
    )
