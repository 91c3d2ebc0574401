"""The stand-in library has a card's habits, and the reader gives real cards' figures through it."""

import json
import mmap
import os
import signal
import subprocess
import sys

import pytest

from gpuledger.sim import SimulatedNode
from gpuledger.units import GIB, MIB
from tests import fake_nvml
from tests.daemon.reader.driven import Driven
from tests.fake_nvml.profiles import DEFAULT, DESKTOP, MIG, NVSWITCH, REAL_CARDS, UNIFIED
from tests.harness import until

HOLD = (sys.executable, "-m", "gpuledger.sim", "hold")
PRELUDE = """
import json, time
from pynvml import *
nvmlInit()
card, other = map(nvmlDeviceGetHandleByIndex, (0, 1))
def sizes(processes):
    return sorted(process.usedGpuMemory for process in processes)
"""


def ask(expression):
    """Evaluate this in a new process, with pynvml's names and handles for both cards."""
    code = f"{PRELUDE}print(json.dumps({expression}))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def first_reading():
    with Driven() as reader:
        reader.start()
        return reader.read()[0]


@pytest.fixture
def hold(node):
    """Opens a context of this process on GPU 0."""
    contexts = []

    def open_context(size_bytes):
        contexts.append(node.open(0))
        contexts[-1].allocate(size_bytes)

    yield open_context
    for context in contexts:
        context.close()


@pytest.mark.parametrize("name", REAL_CARDS)
def test_the_reader_reports_a_real_cards_figures_idle_and_loaded(node, spawn, name):
    card = REAL_CARDS[name]
    node = SimulatedNode.create(node.directory, [card.capacity_bytes])
    with fake_nvml.playing(node, card.profile), Driven() as reader:
        reader.start()
        idle = reader.read()[0]
        for process in card.load:
            spawn(*HOLD, f"{process.used_bytes // MIB}MiB")
        loaded = reader.read()[0]
        assert reader.reader.discovery.driver_version == card.driver
    for reading, capture in (idle, card.idle), (loaded, card.loaded):
        assert reading.gpu.capacity_bytes == (card.total_mib - card.reserved_mib) * MIB
        assert round(reading.used_bytes / MIB) == capture.used_mib
        # nvidia-smi's rounded figures add up only to within 2 MiB.
        free_mib = round((reading.gpu.capacity_bytes - reading.used_bytes) / MIB)
        assert abs(free_mib - capture.free_mib) <= 2
        sizes = sorted(process.used_bytes for process in reading.processes)
        assert sizes == sorted(process.used_bytes for process in capture.listed)


def test_each_context_costs_memory_that_no_list_shows(node, hold):
    fake_nvml.set_profile(node, NVSWITCH)
    hold(GIB)
    hold(GIB)
    reading = first_reading()
    assert reading.used_bytes == 2 * GIB + 2 * 73 * MIB
    assert [process.used_bytes for process in reading.processes] == [2 * GIB]


def test_a_desktop_has_graphics_processes_and_one_in_both_lists(node):
    with fake_nvml.playing(node, DESKTOP):
        compute, graphics = ask(
            "[sizes(nvmlDeviceGetComputeRunningProcesses(card)),"
            " sizes(nvmlDeviceGetGraphicsRunningProcesses(card))]"
        )
    assert compute == [25 * MIB]
    assert graphics == [mib * MIB for mib in (3, 4, 25, 120, 200)]


def test_faults_override_a_profile_and_leave_it_when_they_are_cleared(node, hold):
    fake_nvml.set_profile(node, NVSWITCH)
    hold(GIB)
    fake_nvml.set_faults(node, list_seconds=0, empty_lists=True)
    reading = first_reading()
    assert (reading.used_bytes, reading.processes) == (GIB + 73 * MIB, ())
    before = fake_nvml.usage(node)
    assert before.lists > 0 == before.list_seconds
    fake_nvml.set_faults(node)
    assert len(first_reading().processes) == 1
    used = fake_nvml.usage(node) - before
    assert used.list_seconds == pytest.approx(used.lists * NVSWITCH.list_seconds)


def test_calls_are_counted_by_kind_and_by_card(node):
    fake_nvml.set_faults(node, list_seconds=0.002)
    ask(
        "[nvmlDeviceGetMemoryInfo(card).used, nvmlDeviceGetComputeRunningProcesses(card),"
        " nvmlDeviceGetGraphicsRunningProcesses(other),"
        " nvmlDeviceGetGraphicsRunningProcesses(other),"
        " nvmlDeviceGetMPSComputeRunningProcesses(other)]"
    )
    assert fake_nvml.usage(node, 0) == (1, 1, 0, 0, 0.002)
    assert fake_nvml.usage(node, 1) == (0, 0, 2, 1, 0.006)
    assert fake_nvml.usage(node) == (1, 1, 2, 1, 0.008)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_total_waits_for_another_cards_list_and_not_for_its_caller(node, spawn, fate):
    fake_nvml.set_faults(node, 1, list_seconds=0.5)
    total = "print(flush=True); input(); nvmlDeviceGetMemoryInfo(card); print(time.monotonic())"
    waiter = spawn(sys.executable, "-c", PRELUDE + total)
    listing = "print(time.monotonic(), flush=True); nvmlDeviceGetComputeRunningProcesses(other)"
    lister = spawn(sys.executable, "-c", f"{PRELUDE}{listing}; input()")
    until(lambda: fake_nvml.list_calls(node, 1))
    lister.send_signal(fate)
    answered_at, _ = waiter.communicate(b"\n")
    assert float(answered_at) - float(lister.line) >= 0.5


def test_a_list_that_hangs_leaves_the_other_cards_readable(node, spawn):
    fake_nvml.set_profile(node, DEFAULT)
    fake_nvml.set_faults(node, 0, hang_in_lists=True)
    listing = "print(flush=True); nvmlDeviceGetComputeRunningProcesses(card)"
    lister = spawn(sys.executable, "-c", PRELUDE + listing)
    until(lambda: fake_nvml.list_calls(node, 0))
    assert ask("nvmlDeviceGetComputeRunningProcesses(other)") == []
    assert lister.poll() is None


def test_compute_instances_share_memory_and_each_lists_its_own_processes(node, hold, spawn):
    fake_nvml.set_profile(node, MIG, 0)
    hold(GIB)
    spawn(*HOLD, "2GiB")
    first, second = ask(
        "[(nvmlDeviceGetMemoryInfo(h, nvmlMemory_v2).used,"
        "  sizes(nvmlDeviceGetComputeRunningProcesses(h)))"
        " for h in (nvmlDeviceGetMigDeviceHandleByIndex(card, slot) for slot in (0, 2))]"
    )
    used_bytes = 3 * GIB + 2 * MIG.context_bytes
    assert (first, second) == ([used_bytes, [GIB]], [used_bytes, [2 * GIB]])
    assert sorted(process.used_bytes for process in first_reading().processes) == [GIB, 2 * GIB]


def test_on_unified_memory_meminfo_is_the_card(node, hold, nvml_library, monkeypatch):
    for name, value in fake_nvml.meminfo_environ(nvml_library).items():
        monkeypatch.setenv(name, value)
    fake_nvml.set_profile(node, UNIFIED, 0)
    fake_nvml.set_host_memory(node, 3 * GIB)
    hold(GIB)
    with Driven() as reader:
        reading = reader.read()[0]
        assert (reading.gpu.unified, reading.gpu.capacity_bytes) == (True, 32 * GIB)
        assert reading.used_bytes == 4 * GIB + UNIFIED.context_bytes
        fake_nvml.set_host_memory(node, pids=[os.getpid()])
        before_bytes = reader.read()[0].used_bytes
        with mmap.mmap(-1, 128 * MIB, mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
            grown_bytes = reader.read()[0].used_bytes - before_bytes
    assert grown_bytes == pytest.approx(128 * MIB, abs=8 * MIB)
