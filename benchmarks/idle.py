"""Idle CPU, memory and scrape time, beside nvitop-exporter on the same cards at the same time."""

import contextlib
import http.client
import statistics
import time
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks import rig
from gpuledger.units import GIB
from tests.daemon.holders import running
from tests.harness import GPULEDGER, free_port, until

GPUS, PROCESSES, LEASES = 8, 64, 32
SETTLE_SECONDS, SECONDS, SCRAPES = 10, 60, 200


def scrape(port: int) -> tuple[float, bytes]:
    began = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        body = connection.getresponse().read()
    return (time.perf_counter() - began) * 1e3, body


def shows_processes(port: int) -> bool:
    with contextlib.suppress(OSError):
        return scrape(port)[1].count(b"\nprocess_gpu_memory_MiB{") == PROCESSES
    return False


def main() -> None:
    rig.heading(f"Idle, with {GPUS} GPUs and {PROCESSES} processes, {LEASES} of them leased")
    with rig.host([80 * GIB] * GPUS) as host:
        for n in range(LEASES):
            running(host, f"engine-{n}", 8 * GIB, 8 * GIB, n % GPUS)
        rig.crowd(host, PROCESSES - LEASES, GPUS)
        ports = urlsplit(host.url).port, free_port()
        exporter = Path(GPULEDGER).with_name("nvitop-exporter")
        peer = host.spawn(exporter, "--hostname", "node", "--port", ports[1])
        until(lambda: shows_processes(ports[1]))
        pids = host.daemon.pid, peer.pid
        time.sleep(SETTLE_SECONDS)  # both have yet to take in the new processes

        before = [rig.cpu_seconds(pid) for pid in pids]
        time.sleep(SECONDS)
        ours, theirs = (
            100 * (rig.cpu_seconds(pid) - then) / SECONDS
            for pid, then in zip(pids, before, strict=True)
        )
        rig.line("", "gpuledger / nvitop-exporter")
        rig.line("CPU, % of a core", f"{ours:.2f} / {theirs:.2f}", "a tenth", ours <= theirs / 10)

        times = [[scrape(port)[0] for port in ports] for _ in range(SCRAPES)]
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        rig.line("scrape, median ms", f"{ours:.1f} / {theirs:.1f}", "faster", ours < theirs)
        lines = [scrape(port)[1].count(b"\n") for port in ports]
        rig.line("lines in a scrape", f"{lines[0]} / {lines[1]}")

        ours, theirs = map(rig.rss_mib, pids)
        rig.line("RSS with any child, MiB", f"{ours:.1f} / {theirs:.1f}", "75", ours <= 75)


if __name__ == "__main__":
    main()
