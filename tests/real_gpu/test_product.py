"""The product on real allocations. Each cure has a control that shows the disease."""

import json
import re
import subprocess

import pytest

from gpuledger.units import GIB, MIB, STILL_BYTES
from tests.harness import free_port, until
from tests.real_gpu.machine import GPULEDGER

NEIGHBOUR_BYTES = GIB // 2


def test_the_ledger_tells_a_leases_memory_from_an_outsiders(served, gpu, regime, figures):
    member, outsider = served.tenant(), served.tenant()
    outsider.ask("open")
    before_bytes = served.used_bytes()
    member.ask("lease", "member", gpu.uuid, 2 * GIB)
    member.ask("open")
    member.ask("allocate", GIB)
    own_bytes = served.used_bytes() - before_bytes
    verdict = member.ask("ready")
    outsider.ask("allocate", NEIGHBOUR_BYTES)

    def card():
        (found,) = (each for each in served.client.status()["gpus"] if each["uuid"] == gpu.uuid)
        return found

    until(lambda: abs(card()["used_bytes"] - served.used_bytes()) <= STILL_BYTES)
    lease = served.lease("member", state="running")
    used_bytes = lease["used_bytes"][gpu.uuid]
    figures["lease"] = {"verdict": verdict, "used_bytes": used_bytes, "cost_bytes": own_bytes}
    if regime == "own":
        assert (lease["attribution"], verdict) == ("process", "clean"), lease["reason"]
        assert used_bytes == pytest.approx(own_bytes, abs=STILL_BYTES)
        leases = {process["pid"]: process["lease"] for process in card()["processes"]}
        assert leases[member.pid] is not None
        assert leases[outsider.pid] is None
    else:
        assert (lease["attribution"], verdict) == ("device", "unknown"), lease["reason"]


def test_the_torch_helper_measures_a_peak_and_holds_a_program_to_its_claim(served, gpu, figures):
    tenant = served.tenant()
    tenant.ask("lease", "helper", gpu.uuid, GIB)
    tenant.ask("open")
    unheld = tenant.ask("peak", 2 * GIB)
    tenant.ask("hold_to_claim")
    beyond, within = tenant.ask("peak", 2 * GIB), tenant.ask("peak", GIB // 2)
    figures["helper"] = {"unheld": unheld, "beyond_claim": beyond, "within_claim": within}
    assert unheld["allocated_bytes"] == 2 * GIB
    assert beyond is None
    assert within["allocated_bytes"] == GIB // 2
    assert within["reserved_bytes"] == pytest.approx(GIB // 2, abs=2 * MIB)


@pytest.mark.timeout(600)
def test_the_race_costs_cache_and_an_engine_and_turns_cure_it(machine, gpu, figures):
    if gpu.mig_slot is not None:
        pytest.skip("the demo takes a whole card")
    demo = machine.spawn(*GPULEDGER, "demo", "--gpu", gpu.index, "--json", stdout=subprocess.PIPE)
    printed, _ = demo.communicate()
    if "and the demo needs" in demo.output:
        pytest.skip(demo.output.strip())
    assert printed, demo.output
    report = json.loads(printed)
    figures["race"] = {key: report[key] for key in ("fractions", "acts", "shortfalls")}
    assert (demo.returncode, report["shortfalls"]) == (0, [])


@pytest.mark.timeout(600)
@pytest.mark.usefixtures("_attribution")
def test_a_neighbour_costs_cache_and_with_exact_it_does_not(served, figures):
    neighbour = served.tenant()
    neighbour.ask("open")
    starts = figures["correction"] = {
        "solo": _start(served, "solo", None),
        "stock": _start(served, "stock", neighbour),
        "exact": _start(served, "exact", neighbour, "--exact"),
    }
    solo, stock, exact = (start["kv_cache_bytes"] for start in starts.values())
    assert stock == pytest.approx(solo - NEIGHBOUR_BYTES, abs=STILL_BYTES)
    assert exact == pytest.approx(solo, rel=0.01)
    assert [start["verdict"] for start in starts.values()] == ["clean", "disturbed", "corrected"]


def _start(machine, name, neighbour, *flags):
    """One start of the model engine, in which the neighbour allocates after the snapshot."""
    gate = machine.folder / f"{name}.gate"
    engine = "vllm", "serve", name, "--port", free_port(), "--sim-gate", gate
    run = "run", "--name", name, "--memory", "3GiB", "--require-daemon", "--retries", "0"
    job = machine.spawn(*GPULEDGER, *run, *flags, "--", *engine).says("Snapshot taken")
    if neighbour:
        neighbour.ask("allocate", NEIGHBOUR_BYTES)
    gate.touch()
    job.says("ready after")
    verdict = machine.lease(name, state="running")["verdict"]
    (cache_gib,) = re.findall(r"Available KV cache memory: (\S+) GiB", job.output)
    job.terminate()
    job.wait()
    until(lambda: name not in machine.leases())
    return {"kv_cache_bytes": round(float(cache_gib) * GIB), "verdict": verdict}
