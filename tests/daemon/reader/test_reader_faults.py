"""The reader against a driver that is absent, hangs, crashes or loses a card."""

import asyncio
import ctypes.util
import signal
import subprocess
import sys

import psutil
import pytest

from gpuledger.core.polling import Poll
from gpuledger.core.readings import Reading, Unreadable
from gpuledger.daemon.reader.link import ChildFailed, Link
from gpuledger.daemon.reader.messages import Discover
from gpuledger.daemon.reader.readings import NoDriver
from gpuledger.linux.proc import identify
from gpuledger.sim import SimulatedNode
from gpuledger.units import GIB
from tests import fake_nvml
from tests.daemon.reader.driven import Driven, children
from tests.daemon.reader.waiting import until
from tests.fake_nvml import inits, set_faults


@pytest.fixture
def reader(node):
    with Driven(deadline_seconds=1.5) as reader:
        reader.read_until(True, True)
        yield reader


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="NVML is installed")
def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    with Driven() as reader, pytest.raises(NoDriver, match=r"libnvidia-ml\.so\.1 was not found"):
        reader.start()


def test_a_driver_with_no_gpu_says_so(node, tmp_path, monkeypatch):
    monkeypatch.setenv("GPULEDGER_SIM_DIR", str(tmp_path))
    with Driven() as reader, pytest.raises(NoDriver, match="sees no GPU"):
        reader.start()


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"init_error": fake_nvml.DRIVER_NOT_LOADED}, "not loaded: run `modprobe nvidia`"),
        ({"init_error": fake_nvml.VERSION_MISMATCH}, "different versions.*reboot"),
        ({"init_error": fake_nvml.UNKNOWN}, "Unknown Error.*re-created"),
        ({"hang_in_init": True}, "no answer in 4 s"),
        ({"lost": True}, "GPU 1: it has fallen off the bus"),
    ],
)
def test_a_failed_start_says_why_and_reading_begins_once_it_is_mended(node, faults, message):
    set_faults(node, **faults)
    with Driven(deadline_seconds=1) as reader:
        with pytest.raises(NoDriver, match=message):
            reader.start()
        assert isinstance(reader.read([node.gpus()[0].uuid])[0], Unreadable)
        set_faults(node)
        reader.read_until(True, True)


def test_a_driver_that_will_not_start_is_retried_with_back_off(node):
    set_faults(node, init_error=fake_nvml.VERSION_MISMATCH)
    with Driven(deadline_seconds=600) as reader:
        for _ in range(50):
            assert reader.read() == []
    assert inits(node) == 2


@pytest.mark.parametrize("argv", [["/no/such/python"], [sys.executable, "-c", "exit(7)"]])
def test_a_child_that_cannot_run_is_a_reason_and_not_an_exception(argv):
    with Driven(argv) as reader:
        (entry,) = reader.read(["GPU-any"])
    assert "could not start" in entry.why or "ended with status 7" in entry.why


@pytest.mark.parametrize(
    ("faults", "why"),
    [
        ({"lost": True}, "fallen off the bus"),
        ({"error": fake_nvml.UNKNOWN}, "Unknown Error"),
        ({"hang": True}, "no answer"),
        ({"hang_in_lists": True, "drift_bytes": 1}, "no answer"),
        ({"crash": True}, "crashed (Segmentation fault)"),
    ],
)
def test_a_bad_card_takes_no_other_with_it_and_comes_back(node, reader, faults, why):
    set_faults(node, 0, **faults)
    bad, _ = reader.read_until(False, True)
    assert bad.uuid == node.gpus()[0].uuid
    assert why in bad.why
    set_faults(node, 0)
    reader.read_until(True, True)
    until(lambda: reader.read() and len(children()) == 1)


def test_the_read_that_meets_a_crash_still_reports_the_other_cards(node):
    with Driven() as reader:
        reader.start()
        set_faults(node, 0, crash=True)
        assert [type(entry) for entry in reader.read()] == [Unreadable, Reading]


def test_other_cards_are_read_while_a_retry_of_the_bad_one_hangs(node):
    set_faults(node, 0, crash=True)
    with Driven() as reader:
        reader.start()
        set_faults(node, 0, hang=True)
        before = inits(node)
        until(lambda: reader.read() and inits(node) > before)
        for _ in range(20):
            assert isinstance(reader.read()[0], Reading)
            assert len(children()) == 2
    assert not children()


def test_a_child_that_outlasts_sigkill_is_neither_awaited_nor_joined_by_more(
    node, reader, monkeypatch
):
    with monkeypatch.context() as patch:
        # Only a real driver can put a process beyond SIGKILL.
        patch.setattr(subprocess.Popen, "kill", lambda _: None)
        (stuck,) = children()
        set_faults(node, 0, hang=True)
        reader.read_until(False, True)
        before = inits(node)
        for _ in range(200):
            reader.read()
        assert (inits(node), len(children())) == (before, 2)
    stuck.kill()
    until(lambda: reader.read() and inits(node) > before)


def test_a_slow_driver_costs_the_read_but_no_card_is_blamed(node):
    wide = SimulatedNode.create(node.directory, [GIB] * 16)
    uuids = [gpu.uuid for gpu in wide.gpus()]
    with Driven(deadline_seconds=2) as reader:
        reader.read_until(*[True] * 16)
        set_faults(wide, list_seconds=0.15)
        assert {entry.why for entry in reader.read(relist=uuids)} == {
            "the driver is too slow to answer"
        }
        set_faults(wide)
        assert all(entry.processes == () for entry in reader.read_until(*[True] * 16))
    assert inits(wide) == 1


def test_a_running_child_is_kept_when_new_ones_meet_a_version_mismatch(node, reader):
    set_faults(node, 0, error=fake_nvml.UNKNOWN, init_error=fake_nvml.VERSION_MISMATCH)
    until(lambda: reader.read_until(False, True) and inits(node) > 2)
    set_faults(node, 0, init_error=fake_nvml.VERSION_MISMATCH)
    reader.read_until(True, True)


def test_a_killed_child_is_replaced_within_the_next_read(node):
    with Driven() as reader:
        reader.start()
        (child,) = children()
        child.kill()
        until(lambda: identify(child.pid) is None)
        assert [type(entry) for entry in reader.read()] == [Reading, Reading]


def test_a_child_killed_after_its_own_polls_costs_the_watched_card_no_reading(node):
    code = (
        "import os, runpy, gpuledger.daemon.reader.child as child;"
        "poll = child._Cards.poll_totals;"
        "child._Cards.poll_totals = lambda *args: (poll(*args), os.kill(os.getpid(), 9));"
        "runpy.run_module('gpuledger.daemon.reader', run_name='__main__')"
    )
    with Driven([sys.executable, "-c", code]) as reader:
        reader.start()
        reader.read()
        (child,) = [found for found in psutil.Process().children() if code in found.cmdline()]
        reader.poll(Poll(sweep=True, watched=[node.gpus()[0].uuid]))
        until(lambda: identify(child.pid) is None)
        assert [type(entry) for entry in reader.read()] == [Reading, Reading]


def test_a_child_stuck_in_the_driver_dies_with_its_parent(node, spawn):
    set_faults(node, hang_in_init=True)
    code = "import asyncio, gpuledger.daemon.reader.readings as r; print(flush=True)"
    code += "; asyncio.run(r.Reader(trust_pids=True, deadline_seconds=600).start())"
    parent = spawn(sys.executable, "-c", code)
    until(lambda: inits(node))
    (child,) = children(parent.pid)
    parent.send_signal(signal.SIGKILL)
    until(lambda: identify(child.pid) is None)


def test_a_child_that_stops_in_mid_reply_times_out_and_is_killed():
    code = "import os, time; os.write(0, bytes([0, 0, 1, 0, 128])); time.sleep(600)"
    descriptors = psutil.Process().num_fds()
    driven = Driven([sys.executable, "-c", code])
    with driven as reader, pytest.raises(NoDriver, match="stopped in mid-reply"):
        reader.start()
    assert not [child for child in psutil.Process().children() if code in child.cmdline()]
    assert psutil.Process().num_fds() == descriptors


def test_a_child_that_dies_between_requests_names_the_card_that_it_was_on():
    link = Link([sys.executable, "-c", "import os; os.write(1, bytes([3]))"])
    until(link.has_exited)
    with pytest.raises(ChildFailed) as caught:
        asyncio.run(link.ask(Discover(frozenset()), 30))
    link.kill()
    assert caught.value.card == 3
