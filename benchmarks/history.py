"""Peak memory while three status pages ask for 7 days of a full store."""

import contextlib
import sqlite3
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import rig
from gpuledger.units import GIB, MIB
from tests.daemon.store import stores
from tests.harness import Host

GPUS, TABS = 8, 3
SAMPLES, ENTRIES = 250_000, 50_000  # the most that 0.1.0 keeps
DAY_SECONDS = 86400


def fill_as_released(host: Host, tenants: int) -> None:
    """Fill the store as 0.1.0 would if every GPU changed every 2 s. That covers 17 hours."""
    now, seconds = time.time(), 2 * SAMPLES // GPUS
    with stores.format_1(host.state_dir / "ledger.db") as db:
        stores.add_samples(db, host.gpus, (now - n for n in range(seconds, 0, -2)), tenants)
        for n in range(ENTRIES):
            stores.add_turn(db, host.gpus[n % GPUS], now - seconds * (1 - n / ENTRIES), f"job-{n}")


def peak_rss_mib(pid: int) -> float:
    """Sum the kernel's RSS high-water marks for the daemon and its child."""
    texts = (Path(f"/proc/{process.pid}/status").read_text() for process in rig.family(pid))
    return sum(int(text.partition("VmHWM:")[2].split()[0]) for text in texts) / 1024


def ask(host: Host, what: str, points: int = 600, limit: int = 500) -> None:
    since = int(time.time() - 7 * DAY_SECONDS)
    url = f"{host.url}v1/history?since={since}&points={points}&limit={limit}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(_tab: int) -> int:
        with opener.open(url) as response:
            return len(response.read())

    began = time.perf_counter()
    with ThreadPoolExecutor(TABS) as pool:
        reply_mib = max(pool.map(fetch, range(TABS))) / MIB
    seconds, peak = time.perf_counter() - began, peak_rss_mib(host.daemon.pid)
    rig.line(what, f"{peak:.1f} MiB, {seconds:.1f} s, {reply_mib:.1f} MiB", "100 MiB", peak < 100)


def main() -> None:
    rig.heading(f"{TABS} requests at once for 7 days of a full store, on {GPUS} GPUs")
    rig.line("", "peak RSS, time for all, a reply")
    for tenants in (4, 16):
        with rig.host([80 * GIB] * GPUS) as host:
            host.daemon.terminate()
            host.daemon.wait()
            path = host.state_dir / "ledger.db"
            path.unlink()
            fill_as_released(host, tenants)
            host.serve()
            with contextlib.closing(sqlite3.connect(path)) as db:
                (count,) = db.execute("SELECT count(*) FROM samples").fetchone()
            size = f"{path.stat().st_size / MIB:.0f} MiB, {count} samples"
            rig.line(f"the store, with {tenants} tenants in a sample", size)
            rig.line("before any request", f"{peak_rss_mib(host.daemon.pid):.1f} MiB")
            ask(host, "600 points and 500 entries")
            ask(host, "the most that may be asked for", points=2000, limit=1000)


if __name__ == "__main__":
    main()
