"""What `gpuledger run` adds to a command: time to start, memory, and CPU while an engine serves.

    python -m benchmarks.wrapper [--starts 15] [--flood-mib 256] [--python OTHER_PYTHON]

The daemon, the socket and pynvml are real. The card is simulated, behind the tests' stand-in for
NVML, so the time that a real driver takes to initialise NVML is not in these figures.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.rig import heading, host, line
from gpuledger.units import GIB, MIB
from tests.harness import GPULEDGER, free_port

TARGET_MS, TARGET_MIB, TARGET_CORES = 300, 40, 0.005

# Read as vLLM's command line. It stamps its start, floods before and after it is ready, and stays.
ENGINE = """#!/bin/sh
date +%s%N
[ -n "$FLOOD_BYTES" ] || exit 0
flood() { yes "INFO [loggers.py:123] Avg throughput: 812.4 tokens/s" | head -c $1; echo; }
flood $((FLOOD_BYTES / 8))
echo "init engine (profile, create kv cache, warmup model) took 1.00 s"
flood $FLOOD_BYTES
echo FLOODED
read -r _
"""


def start_ms(argv, environ):
    began_ns = time.time_ns()
    done = subprocess.run(argv, env=environ, capture_output=True, check=True)
    return (int(done.stdout) - began_ns) / 1e6


def flood(argv, environ, flood_bytes):
    """MiB/s of output, the wrapper's peak RSS, and what it and its keeper hold between them."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, env=environ | {"FLOOD_BYTES": str(flood_bytes)}, **pipes) as job:
        tail, total_bytes = os.read(job.stdout.fileno(), 1), 0
        began = time.monotonic()
        while not tail.endswith(b"FLOODED\n"):
            chunk = os.read(job.stdout.fileno(), MIB)
            if not chunk:
                raise SystemExit("the engine ended before its flood did")
            tail, total_bytes = (tail + chunk[-8:])[-8:], total_bytes + len(chunk)
        rate = total_bytes / MIB / (time.monotonic() - began)
        wrapper = psutil.Process(job.pid)
        status = Path(f"/proc/{job.pid}/status").read_text()
        peak_bytes = int(status.partition("VmHWM:")[2].split()[0]) * 1024
        # The keeper is a fork, so most of its RSS is the wrapper's own pages, counted again.
        keeper_bytes = sum(child.memory_full_info().uss for child in wrapper.children())
        job.stdin.close()
    return rate, peak_bytes / MIB, (peak_bytes + keeper_bytes) / MIB


def measure(folder, environ, options):
    engine = folder / "vllm"
    engine.write_text(ENGINE)
    engine.chmod(0o755)
    command = [str(engine), "serve", "model", "--headless", "--gpu-memory-utilization", "0.3"]
    launcher = str(folder / "gpuledger.pyz")
    wrappers = {"installed": [GPULEDGER], "launcher": [sys.executable, launcher]}
    if options.python:
        wrappers["launcher, --python"] = [options.python, launcher]
    heading("The wrapper")
    bare_ms = statistics.median(start_ms(command, environ) for _ in range(options.starts))
    bare_rate, _, _ = flood(command, environ, options.flood_mib * MIB)
    line("bare command: start, output", f"{bare_ms:.0f} ms, {bare_rate:.0f} MiB/s")
    for name, wrapper in wrappers.items():
        argv = [*wrapper, "run", "--require-daemon", "--", *command]
        added = [start_ms(argv, environ) - bare_ms for _ in range(options.starts)]
        added_ms = statistics.median(added)
        rate, peak_mib, both_mib = flood(argv, environ, options.flood_mib * MIB)
        line(
            f"{name}: added to the start",
            f"{added_ms:.0f} ms (least {min(added):.0f})",
            f"at most {TARGET_MS} ms",
            added_ms <= TARGET_MS,
        )
        line(
            f"{name}: peak memory, with keeper",
            f"{both_mib:.1f} MiB ({peak_mib:.1f} without)",
            f"at most {TARGET_MIB} MiB",
            both_mib <= TARGET_MIB,
        )
        line(f"{name}: output", f"{rate:.0f} MiB/s")


def own_cpu_seconds(job):
    """The wrapper's and its keeper's, without the command's."""
    processes = [job.pid, *(child.pid for child in psutil.Process(job.pid).children())]
    tasks = (task for pid in processes for task in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def watch(on, options):
    """The cost of watching a script for further engines, on a machine with many processes."""
    crowd = f"for n in $(seq {options.processes}); do sleep 1d & done; echo up; wait"
    on.spawn("sh", "-c", crowd).says("up")
    for name, more in (("spelled out", ""), ("in a script", "$MORE")):
        script = f"vllm serve m --port {free_port()} --gpu-memory-utilization 0.3 {more}"
        job = on.spawn(GPULEDGER, "run", "--", "sh", "-c", script).says("ready after")
        before = own_cpu_seconds(job)
        time.sleep(options.seconds)
        cores = (own_cpu_seconds(job) - before) / options.seconds
        line(
            f"serving, {name}, {len(psutil.pids()):,} processes",
            f"{cores:.2%} of a core",
            f"under {TARGET_CORES:.1%}",
            cores < TARGET_CORES,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--starts", type=int, default=15)
    parser.add_argument("--flood-mib", type=int, default=256)
    parser.add_argument("--processes", type=int, default=1000, help="idle ones, beside the engine")
    parser.add_argument("--seconds", type=float, default=30, help="for which the engine serves")
    parser.add_argument("--python", help="also run the launcher on this other Python")
    options = parser.parse_args()
    with host([80 * GIB]) as on:
        measure(Path(on.socket).parent, on.environ, options)
        watch(on, options)


if __name__ == "__main__":
    main()
