"""How much of each second the daemon holds the driver's lock, by the fake NVML's counters."""

import time

from benchmarks import rig
from gpuledger.units import GIB
from tests import fake_nvml
from tests.daemon.holders import holder
from tests.daemon.store.churn import churner
from tests.harness import Host

GPUS = 8
LIST_SECONDS = 0.005
CHURN_PERIODS_SECONDS = 0.1, 0.02
SECONDS = 20
QUIET_SECONDS = 6  # a request stops waiting for quiet after 10 s


def report(host: Host, what: str, seconds: float, most_ms: float | None = None) -> None:
    before, began = fake_nvml.usage(host.node), time.monotonic()
    time.sleep(seconds)
    used, elapsed = fake_nvml.usage(host.node) - before, time.monotonic() - began
    list_ms = used.list_seconds / elapsed * 1e3
    figure = f"{list_ms:.0f} ms ({used.lists / elapsed:.1f}, {used.totals / elapsed:.0f})"
    if most_ms is None:
        rig.line(what, figure)
    else:
        rig.line(what, figure, f"{most_ms} ms", list_ms <= most_ms)


def states(host: Host) -> dict[str, str]:
    return {name: lease["state"] for name, lease in host.leases().items()}


def measure(host: Host) -> None:
    report(host, "no turn", SECONDS, 25)

    one = holder(host).ask("one", host.gpus[:1], bytes=8 * GIB).granted().take(4 * GIB)
    eight = holder(host).ask("eight", host.gpus, bytes=8 * GIB)
    report(host, "a turn, and an 8-GPU request queued", SECONDS, 120)
    assert states(host) == {"one": "starting", "eight": "queued"}

    one.call("ready")
    eight.granted()
    for gpu in range(GPUS):
        eight.take(4 * GIB, gpu)
    report(host, "an 8-GPU start", SECONDS)
    assert states(host) == {"one": "running", "eight": "starting"}

    eight.call("ready")
    holder(host).ask("waiter", host.gpus, bytes=8 * GIB)
    host.lease("waiter", reason_code="waiting_for_quiet")
    report(host, "an 8-GPU request that waits for quiet", QUIET_SECONDS)
    assert host.lease("waiter")["reason_code"] == "waiting_for_quiet"


def main() -> None:
    for period_seconds in CHURN_PERIODS_SECONDS:
        rig.heading(
            f"Lists of {LIST_SECONDS * 1e3:g} ms on {GPUS} GPUs,"
            f" of which {GPUS - 1} move every {period_seconds * 1e3:g} ms"
        )
        rig.line("each second", "in lists (lists, totals)")
        with rig.host([80 * GIB] * GPUS) as host:
            fake_nvml.set_faults(host.node, list_seconds=LIST_SECONDS)
            churner(host, range(GPUS - 1), period_seconds)
            measure(host)


if __name__ == "__main__":
    main()
