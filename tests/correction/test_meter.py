"""The meter in this process, on a simulated card with a real daemon and a real neighbour."""

import contextlib

import pytest

from gpuledger.correction.meter import Meter
from gpuledger.correction.notes import read_notes
from gpuledger.inprocess import plugins
from gpuledger.units import GIB
from tests import fake_nvml
from tests.harness import GPULEDGER


class Rank:
    def __init__(self, host, folder):
        self.host, self.folder = host, str(folder)
        # With no lease of its own, a child of this process would be a member.
        wrapper = GPULEDGER, "run", "--claim", "8GiB", "--ready-log", "holding", "--"
        self.neighbour = host.outsider("2GiB", prefix=wrapper)
        self.lease = host.client.create("m", host.gpus, bytes=8 * GIB, exact=True)
        host.lease("m", state="starting")
        self.meter = Meter(self.folder, self.lease["id"], self.lease["token"])
        self.meter.join()
        self.context = host.node.open(0)
        self.context.allocate(GIB)

    def free_bytes(self):
        return self.context.mem_get_info()[0]

    def problem(self):
        (note,) = read_notes(self.folder)
        return note.problem


@pytest.fixture
def rank(host, tmp_path, monkeypatch):
    monkeypatch.setenv("GPULEDGER_SOCKET", host.socket)
    fake_nvml.set_profile(host.node, fake_nvml.IDEAL)
    rank = Rank(host, tmp_path)
    with contextlib.closing(rank.context):
        yield rank


def test_a_neighbour_that_comes_and_goes_around_the_read_is_still_counted(rank):
    rank.meter.attach(lambda uuids: uuids[0])
    initial_bytes = rank.meter.take_baseline(rank.free_bytes)

    def read():
        rank.neighbour.hold("5GiB")
        free_bytes = rank.free_bytes()
        rank.neighbour.hold("2GiB")
        return free_bytes

    def neighbours_bytes():
        return rank.host.client.neighbours(rank.lease["id"])[rank.host.gpus[0]]["bytes"]

    before, sample, after = neighbours_bytes(), rank.meter.measure(read), neighbours_bytes()
    assert before == after == 2 * GIB  # so a bracket on the neighbours would have seen nothing
    assert sample == (initial_bytes - 3 * GIB, 3 * GIB)


def test_a_read_during_which_its_own_memory_changed_is_repeated(rank):
    rank.meter.attach(lambda uuids: uuids[0])
    initial_bytes = rank.meter.take_baseline(rank.free_bytes)
    changes = [GIB]

    def read():
        free_bytes = rank.free_bytes()
        rank.context.allocate(changes.pop() if changes else 0)
        return free_bytes

    assert rank.meter.measure(read) == (initial_bytes - GIB, 0)


def test_memory_of_its_own_that_nvml_does_not_list_is_not_taken_for_a_neighbours(rank):
    held = [GIB]
    rank.meter.attach(lambda uuids: uuids[0], lambda: held[0])
    rank.meter.take_baseline(rank.free_bytes)
    rank.neighbour.hold("6GiB")  # stands for this rank's weights, under a PID that is no member
    held[0] = 5 * GIB
    assert rank.meter.measure(rank.free_bytes).moved_bytes == 0
    assert "NVML shows less" in rank.problem()


def test_a_rank_outside_the_lease_is_left_alone(rank):
    rank.meter.attach(lambda _: None)
    assert rank.meter.take_baseline(rank.free_bytes) == rank.free_bytes()
    assert "outside the lease" in rank.problem()


def test_a_daemon_that_stays_away_raises_nothing(rank, monkeypatch):
    monkeypatch.setattr("gpuledger.correction.meter.PATIENCE_SECONDS", 0.1)
    rank.host.daemon.destroy()
    meter = Meter(rank.folder, rank.lease["id"], rank.lease["token"])
    meter.join()
    assert meter.measure(rank.free_bytes) == (rank.free_bytes(), 0)
    assert any("no daemon answers" in (note.problem or "") for note in read_notes(rank.folder))


def test_without_the_wrappers_variables_there_is_no_meter_and_no_plugin(monkeypatch):
    monkeypatch.delenv("GPULEDGER_EXACT", raising=False)
    monkeypatch.setenv("GPULEDGER_LEASE", "of-a-wrapper-without-exact")
    monkeypatch.setattr("importlib.import_module", pytest.fail)
    plugins.vllm()
    assert Meter.from_environ() is None
