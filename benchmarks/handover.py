"""How soon the next waiter hears that it has the turn, after a `ready` and after a death."""

import contextlib
import fcntl
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import rig
from gpuledger.units import GIB
from tests import fake_nvml
from tests.daemon.holders import holder
from tests.harness import Host

ROUNDS, DEATHS, STARTS = 500, 50, 50
LIST_SECONDS = 0.005  # users report 4.5 ms for one process list on an RTX 4090


def delay_ms(wait: Callable[[], object], act: Callable[[], object]) -> float:
    """Time from just before `act` until `wait`, which is already blocked, returns."""

    def waiting() -> float:
        wait()
        return time.perf_counter()

    with ThreadPoolExecutor(1) as pool:
        woken = pool.submit(waiting)
        time.sleep(0.01)
        began = time.perf_counter()
        act()
        return (woken.result() - began) * 1e3


@contextlib.contextmanager
def queued(host: Host) -> Iterator[Callable[[], object]]:
    """Queue a waiter, and yield the long poll that returns at its grant."""
    waiter = host.client.create("waiter", host.gpus, bytes=GIB)
    assert waiter["state"] == "queued"
    yield partial(host.client.get, waiter["id"], wait_seconds=30)
    assert host.client.ready(waiter["id"])["turn"] == 1
    host.client.release(waiter["id"])


def until_granted(host: Host, act: Callable[[], object]) -> float:
    with queued(host) as grant:
        return delay_ms(grant, act)


def after_ready(host: Host) -> float:
    first = host.client.create("first", host.gpus, bytes=GIB)
    host.client.get(first["id"], wait_seconds=30)
    delay = until_granted(host, partial(host.client.ready, first["id"], first["token"]))
    host.client.release(first["id"])
    return delay


def after_death(host: Host) -> float:
    first = holder(host).ask("first", host.gpus, bytes=4 * GIB).granted().take(2 * GIB)
    first.call("neighbours")  # so that the daemon has seen its memory
    return until_granted(host, first.kill)


def after_start(host: Host, list_seconds: float) -> tuple[float, int]:
    """Return the delay and the number of list calls for a `ready` just after an allocation."""
    fake_nvml.set_faults(host.node, list_seconds=list_seconds)
    first = holder(host).ask("first", host.gpus, bytes=4 * GIB).granted().take(2 * GIB)
    calls = []

    def ready() -> None:
        calls.append(fake_nvml.list_calls(host.node))
        host.client.ready(first.lease["id"], first.lease["token"])

    with queued(host) as grant:
        delay = delay_ms(grant, ready)
        calls.append(fake_nvml.list_calls(host.node))
    first.destroy()
    return delay, calls[1] - calls[0]


def cost_of_lists(host: Host) -> None:
    rounds = [(after_start(host, 0), after_start(host, LIST_SECONDS)) for _ in range(STARTS)]
    medians_ms = []
    for side, name in enumerate(("free", f"{LIST_SECONDS * 1e3:g} ms")):
        median_ms, calls = map(statistics.median, zip(*(r[side] for r in rounds), strict=True))
        figure = f"median {median_ms:.1f} ms, {calls:g} lists"
        rig.line(f"ready after a start, {name} lists", figure, "1 list", calls <= 1)
        medians_ms.append(median_ms)
    rig.line("the difference", f"{medians_ms[1] - medians_ms[0]:.1f} ms")


def after_unlock(host: Host) -> float:
    with open(host.folder / "lock", "w") as ours, open(host.folder / "lock") as theirs:
        fcntl.flock(ours, fcntl.LOCK_EX)
        return delay_ms(partial(fcntl.flock, theirs, fcntl.LOCK_EX), ours.close)


def spread(measure: Callable[[Host], float], host: Host, rounds: int) -> tuple[float, float, str]:
    times = [measure(host) for _ in range(rounds)]
    median, p99 = (
        statistics.median(times),
        statistics.quantiles(times, n=100, method="inclusive")[98],
    )
    return median, p99, f"median {median:.1f}, p99 {p99:.1f} ms"


def main() -> None:
    rig.heading("Hand-over of a turn")
    with rig.host([80 * GIB]) as host:
        fake_nvml.set_faults(host.node, list_seconds=0)
        median, p99, words = spread(after_ready, host, ROUNDS)
        rig.line("ready to the next grant", words, "5 and 25 ms", median <= 5 and p99 <= 25)
        _, p99, words = spread(after_death, host, DEATHS)
        rig.line("SIGKILL to the next grant", words, "100 ms", p99 <= 100)
        rig.line("baseline: a bare flock", spread(after_unlock, host, ROUNDS)[2])
        cost_of_lists(host)


if __name__ == "__main__":
    main()
