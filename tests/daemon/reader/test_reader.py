"""What the reader reports, through real pynvml and the stand-in library."""

import os
import resource
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from gpuledger.core.polling import Poll
from gpuledger.core.readings import Unreadable
from gpuledger.daemon.reader.readings import NoDriver
from gpuledger.linux.proc import identify
from gpuledger.units import GIB, MIB
from tests import fake_nvml
from tests.daemon.reader.driven import Driven, children
from tests.daemon.reader.waiting import until
from tests.fake_nvml import COMPUTE, GRAPHICS, MPS, list_calls, set_faults

HOLD = (sys.executable, "-m", "gpuledger.sim", "hold")


@pytest.fixture
def mine(node):
    """This process, holding 1 GiB of GPU 0."""
    context = node.open(0)
    context.allocate(GIB)
    yield context
    context.close()


def sizes(reading):
    return {process.id.pid: process.used_bytes for process in reading.processes}


def first_reading(**options):
    with Driven(**options) as reader:
        reader.start()
        return replace(reader.read()[0], list_seconds=0)


def test_capacity_is_the_total_less_the_drivers_reserve(node):
    with Driven() as reader:
        assert reader.start() == node.gpus()
        assert reader.reader.discovery.driver_version == "580.95.05"
    control = "from pynvml import *; nvmlInit(); h = nvmlDeviceGetHandleByIndex(0)"
    control += "; print(nvmlDeviceGetMemoryInfo(h).total)"
    assert int(subprocess.check_output([sys.executable, "-c", control])) > 32 * GIB


def test_a_real_process_is_reported_with_its_size_and_ancestry(node, spawn):
    holder = spawn(*HOLD, "3GiB", "--gpu", "1")
    with Driven() as reader:
        empty, busy = reader.read()
    assert (empty.used_bytes, empty.processes) == (0, ())
    (process,) = busy.processes
    assert busy.used_bytes == process.used_bytes == 3 * GIB
    assert process.id == identify(holder.pid)
    assert process.ancestors[0] == identify(os.getpid())
    assert process.name == psutil.Process(holder.pid).name()


def test_there_is_one_entry_for_each_gpu_asked_for(node):
    second = node.gpus()[1]
    with Driven() as reader:
        unknown, known = reader.read(["GPU-other", second.uuid])
    assert unknown == Unreadable("GPU-other", "this node has no such GPU")
    assert known.gpu == second


def test_lists_are_read_only_when_the_total_moves_or_on_request(node, mine):
    with Driven() as reader:
        first = reader.read()[0]
        assert list_calls(node) == 1
        still = reader.read()[0]
        assert (still.listed, still.processes, list_calls(node)) == (False, first.processes, 1)
        assert [entry.listed for entry in reader.read(relist=[first.gpu.uuid])] == [True, False]
        mine.allocate(1)
        moved, other = reader.read()
        assert (sizes(moved), other.listed) == ({os.getpid(): GIB + 1}, False)
        assert fake_nvml.inits(node) == 1


def test_a_total_that_moves_during_the_list_is_unsteady_and_is_listed_again(node):
    set_faults(node, 0, drift_bytes=MIB)
    with Driven() as reader:
        reading = reader.read()[0]
        assert (reading.steady, reading.used_bytes, list_calls(node)) == (False, MIB, 1)
        set_faults(node, 0)
        with_the_same_total = node.open(0)
        with_the_same_total.allocate(MIB)
        reading = reader.read()[0]
        with_the_same_total.close()
        assert (reading.used_bytes, reading.listed, reading.steady) == (MIB, True, True)


@pytest.mark.parametrize("lists", [GRAPHICS, MPS, COMPUTE | GRAPHICS | MPS])
def test_a_process_counts_once_whichever_lists_it_is_in(node, mine, lists):
    set_faults(node, lists=lists)
    assert sizes(first_reading()) == {os.getpid(): GIB}


def test_an_unknown_size_is_none(node, mine):
    set_faults(node, unknown_sizes=True)
    assert sizes(first_reading()) == {os.getpid(): None}


def test_a_list_longer_than_the_buffer_is_read_whole(node, mine):
    set_faults(node, phantoms=3000)
    assert sizes(first_reading()) == {os.getpid(): GIB}


@pytest.mark.parametrize(
    ("faults", "processes"),
    [
        ({"empty_lists": True}, ()),
        ({"list_error": fake_nvml.NOT_SUPPORTED}, None),
        ({"list_error": fake_nvml.UNKNOWN}, None),
    ],
)
def test_the_total_is_reported_without_a_usable_list(node, mine, faults, processes):
    set_faults(node, **faults)
    reading = first_reading()
    assert (reading.used_bytes, reading.processes) == (GIB, processes)


@pytest.mark.parametrize(("driver", "listed"), [("535.54.03", False), ("535.104.05", True)])
def test_a_driver_whose_lists_are_unreliable_is_not_asked_for_them(node, mine, driver, listed):
    set_faults(node, driver=driver)
    reading = first_reading()
    assert reading.used_bytes == GIB
    assert (reading.processes is not None) == (list_calls(node) > 0) == listed


def test_a_driver_that_hides_its_reserve_is_refused_rather_than_guessed_at(node):
    set_faults(node, driver="470.82.01")
    with Driven() as reader, pytest.raises(NoDriver, match=r"capacity is unknown.*510\.39"):
        reader.start()


def test_lists_are_not_read_when_their_pids_cannot_be_trusted(node, mine):
    reading = first_reading(trust_pids=False)
    assert (reading.used_bytes, reading.processes, list_calls(node)) == (GIB, None, 0)


def test_unified_memory_is_the_hosts(node, mine):
    set_faults(node, 0, unified=True)
    reading = first_reading()
    assert reading.gpu.unified
    assert reading.gpu.capacity_bytes == psutil.virtual_memory().total
    assert 0 < reading.used_bytes < reading.gpu.capacity_bytes
    assert sizes(reading) == {os.getpid(): GIB}


@pytest.mark.parametrize("compute_instances", [1, 2])
def test_each_mig_gpu_instance_is_one_device(node, mine, spawn, compute_instances):
    set_faults(node, 0, mig=2, compute_instances=compute_instances)
    holder = spawn(*HOLD, "2GiB")
    with Driven() as reader:
        first, second, whole = reader.read()
    assert [first.gpu.label, second.gpu.label] == ["GPU 0:0", f"GPU 0:{2 * compute_instances}"]
    assert first.gpu.capacity_bytes == second.gpu.capacity_bytes == 16 * GIB
    assert (first.used_bytes, sizes(first)) == (GIB, {os.getpid(): GIB})
    assert (second.used_bytes, sizes(second)) == (2 * GIB, {holder.pid: 2 * GIB})
    assert whole.gpu == node.gpus()[1]


def test_mig_reconfiguration_is_followed_and_a_reused_handle_is_not_believed(node):
    with Driven() as reader:
        reader.start()
        set_faults(node, 0, mig=2)
        old = reader.read_until(True, True, True)[0].gpu
        set_faults(node, 0, mig=4)
        assert isinstance(reader.read([old.uuid])[0], Unreadable)
        assert reader.read_until(*[True] * 5)[0].gpu.capacity_bytes == 8 * GIB
        set_faults(node, 0)
        assert [entry.gpu for entry in reader.read_until(True, True)] == node.gpus()


def test_mps_device_enumeration_does_not_reach_the_library(node, monkeypatch):
    monkeypatch.setenv("NVML_MPS_DEVICE_ENUMERATION", "1")
    control = [sys.executable, "-c", "import pynvml; pynvml.nvmlInit()"]
    assert subprocess.run(control, capture_output=True).returncode
    assert first_reading().gpu == node.gpus()[0]


def test_the_child_imports_nothing_from_the_working_directory(node, tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    assert first_reading().gpu == node.gpus()[0]


def test_the_child_lowers_its_open_files_limit_before_it_starts_nvml(node):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    try:
        with Driven() as reader:
            reader.start()
            (child,) = children()
            assert max(child.rlimit(psutil.RLIMIT_NOFILE)) == min(4096, limits[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_child_keeps_reading_a_watched_total_while_no_question_comes(node):
    watched, other = (gpu.uuid for gpu in node.gpus())
    with Driven() as reader:
        reader.poll(Poll(sweep=True, watched=[watched]))
        before = [fake_nvml.usage(node, n) for n in range(2)]
        until(lambda: (fake_nvml.usage(node, 0) - before[0]).totals >= 1)
        assert fake_nvml.usage(node, 1) == before[1]
        assert reader.read([other])[0].steady


def test_the_time_in_the_driver_is_counted_by_kind_of_call(node):
    set_faults(node, list_seconds=0.05)
    with Driven() as reader:
        reader.read()
        seconds = reader.reader.seconds
    assert seconds["list"] >= fake_nvml.usage(node).list_seconds >= 0.1
    assert min(seconds["total"], seconds["discovery"]) > 0


def test_on_unified_memory_a_reading_has_the_host_memory_of_a_whole_process_tree(node, spawn):
    set_faults(node, 0, unified=True)
    code = "import sys; held = b'x' * (200 << 20); print(flush=True); sys.stdin.read()"
    shell = spawn("sh", "-c", '"$0" -c "$1"; exit', sys.executable, code)
    with Driven() as reader:
        unified, plain = reader.poll(Poll(sweep=True, host_roots={"a": [identify(shell.pid)]}))
    assert 200 * MIB < unified.host_bytes["a"] < 230 * MIB
    assert plain.host_bytes == {}


def test_the_child_loads_none_of_the_daemons_libraries():
    code = "import sys, gpuledger.daemon.reader.__main__; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "pynvml" in loaded
    assert not loaded & {"asyncio", "psutil", "msgspec", "aiohttp"}


def test_the_simulated_child_reads_the_same_as_nvml(node, mine):
    argv = [sys.executable, "-m", "gpuledger.sim.reader"]
    assert first_reading(argv=[*argv, str(node.directory)]) == first_reading()
    with pytest.raises(NoDriver, match="has no simulated cards"):
        first_reading(argv=[*argv, str(node.directory / "none")])
