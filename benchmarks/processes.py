"""What 2,000 short-lived GPU processes, each with a name of its own, leave behind in the daemon."""

import re
import sys

from benchmarks import rig
from gpuledger.units import GIB, MIB

PROCESSES, ROUNDS = 2000, 10

# Each lives long enough for an idle daemon to list it.
_JOBS = """
import os, sys, time
from gpuledger.sim import SimulatedNode
node, (first, count) = SimulatedNode.from_environ(), map(int, sys.argv[1:])
for n in range(first, first + count):
    if not os.fork():
        with open("/proc/self/comm", "w") as name:
            name.write(f"job-{n}")
        context = node.open(n % 8)
        context.allocate((100 + n % 900) << 20)
        time.sleep(1.5)
        os._exit(0)
    time.sleep(0.05)
"""


def main() -> None:
    rig.heading(f"{PROCESSES:,} short-lived processes on 8 GPUs")
    with rig.host([80 * GIB] * 8) as host:
        sizes, series, each = [], set(), PROCESSES // ROUNDS
        for first in range(0, PROCESSES, each):
            host.spawn(sys.executable, "-c", _JOBS, first, each).wait()
            scrape = host.request("GET", "/metrics")[2].decode()
            series |= set(re.findall(r"gpuledger_tenant_used_bytes{.*}", scrape))
            sizes.append(rig.rss_mib(host.daemon.pid))
        words = f"{sizes[0]:.1f} to {sizes[-1]:.1f} MiB"
        rig.line(f"RSS after {each} and {PROCESSES:,}", words, "75 MiB", max(sizes) <= 75)
        rig.line("tenant series ever scraped", str(len(series)), "one a GPU", len(series) <= 8)
        history = host.client.history(points=2000)
        names = {t["name"] for gpu in history["memory"].values() for s in gpu for t in s["tenants"]}
        rig.line("names in the history's samples", str(len(names)))
        rig.line("entries in the history", str(len(history["entries"])))
        stored_bytes = sum(path.stat().st_size for path in host.state_dir.iterdir())
        rig.line("the store, with its log", f"{stored_bytes / MIB:.1f} MiB")


if __name__ == "__main__":
    main()
