"""Twenty model engines on eight cards, launched together, with and without `--gpus auto`."""

import math

from benchmarks import rig
from benchmarks.starts import start
from gpuledger.units import GIB
from tests.harness import GPULEDGER

ENGINES, GPUS = 20, 8
# Three fit on a card. A start takes about 30 s, which is short for a real one.
COMMAND = "vllm serve m --gpu-memory-utilization 0.3 --port 0 --sim-load-seconds 29.6"


def main() -> None:
    rig.heading(f"{ENGINES} engines on {GPUS} GPUs")
    with rig.host([80 * GIB] * GPUS) as host:
        solo_seconds, (solo_cache,) = start(host, [()], COMMAND)
        best_seconds = solo_seconds * math.ceil(ENGINES / GPUS)
        rig.line("the best possible: three solo starts in a row", f"{best_seconds:.1f} s")
        for way, flags in {"--gpus auto": ["--gpus", "auto"], "left on GPU 0": []}.items():
            prefix = [GPULEDGER, "run", "--require-daemon", *flags, "--"]
            seconds, caches = start(host, [prefix] * ENGINES, COMMAND)
            whole, ratio = caches.count(solo_cache), seconds / best_seconds
            words = f"{seconds:.1f} s ({ratio:.2f}x), {whole} whole "
            rig.line(way, words, "1.1x, all whole" * bool(flags), ratio <= 1.1 and whole == ENGINES)


if __name__ == "__main__":
    main()
