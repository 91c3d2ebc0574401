"""What gpuledger assumes of the driver, checked against CUDA's own figures."""

import asyncio
import statistics
import time

import pynvml
import pytest

from gpuledger.core.rules import UNLISTED_RISE_BYTES, Rules
from gpuledger.linux.proc import in_host_pid_namespace
from gpuledger.units import GIB, HEADROOM_BYTES, STILL_BYTES
from tests.harness import until
from tests.real_gpu.recorder import Recorder, timings
from tests.real_gpu.replay import shortfalls

CALLS = 100


def test_capacity_and_free_memory_are_cudas(machine, gpu, figures):
    tenant = machine.tenant()
    uuid = tenant.ask("open")
    free_bytes, total_bytes = tenant.ask("mem_get_info")
    nvml_free_bytes = gpu.capacity_bytes - machine.used_bytes()
    figures["capacity"] = {
        "cuda_total_bytes": total_bytes,
        "cuda_free_bytes": free_bytes,
        "nvml_free_bytes": nvml_free_bytes,
    }
    assert uuid == gpu.uuid or gpu.mig_slot is not None
    assert gpu.capacity_bytes == pytest.approx(total_bytes, abs=STILL_BYTES)
    assert nvml_free_bytes == pytest.approx(free_bytes, abs=STILL_BYTES)


def test_a_context_fits_in_the_room_that_suggestions_leave(machine, figures):
    tenant = machine.tenant()
    before_bytes = machine.used_bytes()
    tenant.ask("open")
    context_bytes = machine.used_bytes() - before_bytes
    listed_bytes = (machine.sizes() or {}).get(tenant.pid)
    figures["context"] = {"total_bytes": context_bytes, "listed_bytes": listed_bytes}
    assert 0 < context_bytes <= HEADROOM_BYTES


@pytest.mark.usefixtures("_attribution")
def test_a_contexts_unlisted_memory_is_too_little_to_pass_for_a_stranger(machine, figures):
    def unlisted_bytes():
        return machine.used_bytes() - sum(size or 0 for size in machine.sizes().values())

    costs = figures["unlisted"] = {"at_rest_bytes": unlisted_bytes()}
    for name in ("first_context_bytes", "second_context_bytes"):
        tenant, before_bytes = machine.tenant(), unlisted_bytes()
        tenant.ask("open")
        costs[name] = unlisted_bytes() - before_bytes
    assert max(costs["first_context_bytes"], costs["second_context_bytes"]) < UNLISTED_RISE_BYTES


def test_a_daemon_left_to_choose_trusts_no_foreign_pids(machine, gpu, regime):
    machine.serve()
    (card,) = (each for each in machine.client.status()["gpus"] if each["uuid"] == gpu.uuid)
    assert not card["per_process"] or (in_host_pid_namespace() and regime != "foreign")


@pytest.mark.usefixtures("_attribution")
def test_a_process_figure_follows_cudas_free_memory(machine, figures):
    """Any difference between the two goes into the cache's size under --exact."""
    tenant = machine.tenant()
    tenant.ask("open")
    changes = figures["attribution"] = []
    for call, size_bytes in [("allocate", GIB), ("allocate", GIB // 4), ("free", GIB // 4)]:
        listed_bytes, (free_bytes, _) = machine.sizes()[tenant.pid], tenant.ask("mem_get_info")
        tenant.ask(call, size_bytes)
        changes.append(
            {
                "asked_bytes": size_bytes if call == "allocate" else -size_bytes,
                "cuda_bytes": free_bytes - tenant.ask("mem_get_info")[0],
                "listed_bytes": machine.sizes()[tenant.pid] - listed_bytes,
            }
        )
    for change in changes:
        assert max(change.values()) - min(change.values()) <= STILL_BYTES / 4, change


def test_no_call_is_so_slow_as_to_leave_a_gap_in_the_readings(machine, gpu, figures):
    handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
    calls = {
        "total": machine.used_bytes,
        "all_lists": machine.sizes,
        "compute_list": lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(handle),
        "graphics_list": lambda: pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle),
        "mps_list": lambda: pynvml.nvmlDeviceGetMPSComputeRunningProcesses(handle),
        "uuid": lambda: pynvml.nvmlDeviceGetUUID(handle),
    }
    tenant = machine.tenant()
    tenant.ask("open")
    costs = figures["calls"] = {"idle": {name: _cost(call) for name, call in calls.items()}}
    tenant.ask("work")
    rounds = tenant.ask("rounds")
    costs["under_load"] = {name: _cost(call) for name, call in calls.items()}
    until(lambda: tenant.ask("rounds") > rounds)  # the load lasted
    for cost in costs.values():
        seconds = 2 * cost["total"]["p95_seconds"] + cost["all_lists"]["p95_seconds"]
        # A rehearsal shares its cores with other tests, and its timings say nothing of a driver.
        assert figures["simulated"] or seconds < Rules.max_gap_seconds


def _cost(call):
    """None for a call that this card or driver does not offer."""
    seconds = []
    for _ in range(CALLS):
        began = time.perf_counter()
        try:
            call()
        except pynvml.NVMLError:
            return None
        seconds.append(time.perf_counter() - began)
    return {
        "median_seconds": statistics.median(seconds),
        "p95_seconds": statistics.quantiles(seconds, n=20, method="inclusive")[-1],
        "max_seconds": max(seconds),
    }


def test_a_start_is_not_taken_for_its_own_neighbour_and_a_kill_drains(machine, regime, figures):
    """A context or a free that shows in the total before the list would be a false `disturbed`."""
    recorder = Recorder(machine.card.uuid, trust_pids=regime == "own")
    start = figures["start"] = asyncio.run(recorder.record(machine.tenant()))
    steps = figures["timings"] = timings(start)
    assert shortfalls(figures) == [], steps
    gone_seconds = start["events"]["gone"] - start["events"]["kill"]
    assert steps["kill"]["total_settled_seconds"] - gone_seconds < Rules.drain_grace_seconds
