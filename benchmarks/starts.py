"""Eight model engines on one card: under gpuledger, all at once, and staggered with `sleep`."""

import re
import time
from collections.abc import Sequence

from benchmarks import rig
from gpuledger.units import GIB
from tests.harness import GPULEDGER, Child, Host, until

ENGINES = 8
COMMAND = (  # a start takes about 10 s in all
    "vllm serve m --gpu-memory-utilization 0.11 --port 0 --sim-weights 3GiB --sim-load-seconds 9.6"
)
SERVING = "Starting vLLM server"


def start(
    host: Host, prefixes: Sequence[Sequence[str]], command: str = COMMAND
) -> tuple[float, list[str | None]]:
    """Seconds until each engine serves or has died, and the caches of those that serve."""
    began = time.monotonic()
    children = [host.spawn(*p, *command.split()) for p in prefixes]
    for child in children:
        until(lambda c=child: c.poll() is not None or SERVING in c.output, seconds=600)
    seconds, caches = time.monotonic() - began, [_cache(child) for child in children]
    for child in children:
        child.destroy()
    time.sleep(1.5)  # for the card to be still again
    return seconds, caches


def _cache(child: Child) -> str | None:
    found = re.search(r"Available KV cache memory: (\S+)", child.output)
    return found[1] if found and SERVING in child.output else None


def main() -> None:
    rig.heading(f"{ENGINES} engines on one GPU")
    with rig.host([80 * GIB]) as host:
        solos = [start(host, [()]) for _ in range(ENGINES)]
        total, (solo_cache,) = sum(seconds for seconds, _ in solos), solos[0][1]
        rig.line("the sum of their solo starts", f"{total:.1f} s, {solo_cache} GiB each")

        def staggered(seconds: float) -> list[list[str]]:
            return [["sh", "-c", f'sleep {n * seconds}; exec "$@"', "sh"] for n in range(ENGINES)]

        ways = {
            "gpuledger run": [[GPULEDGER, "run", "--require-daemon", "--"]] * ENGINES,
            "all at once": staggered(0),
            "sleep 5 between them, a guess too short": staggered(5),
            "sleep 15 between them, a safe guess": staggered(15),
        }
        for way, prefixes in ways.items():
            seconds, caches = start(host, prefixes)
            whole, dead = caches.count(solo_cache), caches.count(None)
            words = f"{seconds:.1f} s ({seconds / total:.2f}x), {whole} whole, {dead} dead"
            target = "1.05x, all whole" if way == "gpuledger run" else ""
            rig.line(way, f"{words} ", target, seconds <= 1.05 * total and whole == ENGINES)


if __name__ == "__main__":
    main()
