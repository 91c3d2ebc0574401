"""How long four engines take to be ready on one card: alone, in turns, and with `--overlap`.

    python -m benchmarks.overlap [--rounds 3] [--load-seconds 9 10 11 12]

The daemon, the wrappers and the correction are real. The card is simulated, and the engines are
model engines whose load is a timed wait: real ones would also share the disk, the bus and the GPU.
Times run from starting the wrappers until the ledger shows the last engine as running.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

from gpuledger.units import GIB
from tests import fake_nvml
from tests.harness import GPULEDGER, Host

TARGET_RATIO = 1.15


def start_together(library, engines, *flags):
    """The seconds until all are ready, and each one's cache, on a fresh card."""
    with (
        tempfile.TemporaryDirectory(prefix="gl-") as folder,
        contextlib.closing(Host(folder, library, [80 * GIB])) as host,
    ):
        host.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has bytecode
        host.environ["TMPDIR"] = folder  # for what a killed wrapper leaves behind
        host.serve()
        began = time.monotonic()
        jobs = [host.spawn(GPULEDGER, "run", *flags, "--", *argv) for argv in engines.values()]
        while True:
            caches = {name: lease["kv_cache_bytes"] for name, lease in host.leases().items()}
            if all(caches.get(name) for name in engines):
                return time.monotonic() - began, caches
            if failed := [job for job in jobs if job.poll() is not None]:
                raise SystemExit(failed[0].output)
            time.sleep(0.05)


def command(index, load_seconds):
    flags = f"--gpu-memory-utilization 0.22 --port 0 --sim-weights {4 + 2 * index}GiB"
    return f"vllm serve m{index} {flags} --sim-load-seconds {load_seconds}".split()


def measure(library, engines, rounds):
    """Print the table. True if overlapping met its target, with every cache as it is alone."""
    alone = {name: start_together(library, {name: argv}) for name, argv in engines.items()}
    solo_caches = {name: caches[name] for name, (_, caches) in alone.items()}
    slowest = max(alone, key=lambda name: alone[name][0])
    ways = {
        "slowest alone": ({slowest: engines[slowest]},),
        "in turns": (engines,),
        "--overlap": (engines, "--overlap"),
    }
    runs = {way: [] for way in ways}
    for _ in range(rounds):  # interleaved, so that a change in the machine's load hits all alike
        for way, arguments in ways.items():
            runs[way].append(start_together(library, *arguments))
    medians = {way: statistics.median(seconds for seconds, _ in runs[way]) for way in ways}
    ratios = {way: medians[way] / medians["slowest alone"] for way in ways}
    as_alone = {way: all(c.items() <= solo_caches.items() for _, c in runs[way]) for way in ways}
    print(f"{'':<16}{'median s':>10}{'(most)':>8}{'ratio':>8}  solo caches")
    for way in ways:
        most = max(seconds for seconds, _ in runs[way])
        print(
            f"{way:<16}{medians[way]:>10.2f}{most:>8.2f}{ratios[way]:>8.2f}"
            f"  {'yes' if as_alone[way] else 'NO'}"
        )
    print(f"{'target':<16}{TARGET_RATIO:>26.2f}  yes")
    return ratios["--overlap"] <= TARGET_RATIO and as_alone["--overlap"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--load-seconds", type=float, nargs=4, default=[9, 10, 11, 12])
    options = parser.parse_args()
    engines = {f"m{i}": command(i, seconds) for i, seconds in enumerate(options.load_seconds)}
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; simulated card and engines")
    with tempfile.TemporaryDirectory() as folder:
        met = measure(fake_nvml.build(Path(folder)), engines, options.rounds)
    raise SystemExit(0 if met else 1)


if __name__ == "__main__":
    main()
