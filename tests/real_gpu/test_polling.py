"""What the daemon's polling and a model's load do to each other."""

import statistics
import time

import pytest

from gpuledger.core.rules import STALE_SECONDS
from gpuledger.units import GIB
from tests.harness import until

CLAIM_BYTES = 3 * GIB
CONDITIONS = ["no_daemon", "idle_daemon", "in_a_turn"]


@pytest.fixture
def loads(figures):
    """Loads in one measurement, which must span several of an idle daemon's polls."""
    return 1 if figures["simulated"] else 20


@pytest.mark.timeout(900)
def test_a_load_is_timed_with_no_daemon_an_idle_one_and_in_a_turn(
    machine, gpu, pids, loads, figures
):
    """The figures are the result. The order is reversed each round, so that drift cancels."""
    tenant = machine.tenant()
    tenant.ask("open")
    tenant.ask("load", loads)  # to warm up
    seconds = {condition: [] for condition in CONDITIONS}
    for number in range(1 if figures["simulated"] else 8):
        for condition in reversed(CONDITIONS) if number % 2 else CONDITIONS:
            if condition == "no_daemon":
                machine.stop_serving()
            elif not machine.daemon:
                machine.serve(*pids)
            if condition == "in_a_turn":
                tenant.ask("lease", "load", gpu.uuid, CLAIM_BYTES)
            seconds[condition].append(tenant.ask("load", loads))
            if condition == "in_a_turn":
                assert machine.leases()["load"]["state"] == "starting"
                tenant.ask("release")
                until(lambda: not machine.leases())
    medians = {condition: statistics.median(times) for condition, times in seconds.items()}
    ratios = {condition: median / medians["no_daemon"] for condition, median in medians.items()}
    figures["load"] = {"seconds": seconds, "of_no_daemon": ratios}


@pytest.mark.usefixtures("_attribution")
def test_a_lone_start_is_clean_at_the_default_max_gap(machine, gpu, pids, loads, figures):
    machine.serve(*pids)
    tenant = machine.tenant()
    tenant.ask("lease", "lone", gpu.uuid, CLAIM_BYTES)
    tenant.ask("open")
    tenant.ask("load", loads)
    tenant.ask("allocate", GIB)
    verdict = tenant.ask("ready")
    audit = machine.lease("lone", state="running")["audit"]
    figures["default_max_gap"] = {"verdict": verdict, "audit": audit}
    # A rehearsal shares its cores with other tests, so the daemon may pause for longer.
    assert verdict in (["clean", "unknown"] if figures["simulated"] else ["clean"]), audit


@pytest.mark.parametrize("call", ["total", "lists"])
def test_no_call_blocks_during_a_start_until_the_card_is_stale(machine, call, loads, figures):
    """A call that blocks for longer than --max-gap makes a verdict `unknown`."""
    read = machine.used_bytes if call == "total" else machine.sizes
    tenant = machine.tenant()
    longest = figures.setdefault("longest_call_seconds", {})[call] = {}
    for step, arguments in {"open": (), "load": (loads,)}.items():
        tenant.tell(step, *arguments)
        seconds = []
        while not seconds or not tenant.answers():
            began = time.perf_counter()
            read()
            seconds.append(time.perf_counter() - began)
            time.sleep(0.01)
        longest[step] = max(seconds)
    assert max(longest.values()) < STALE_SECONDS
