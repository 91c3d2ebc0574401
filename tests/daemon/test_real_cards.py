"""Verdicts, drains and findings on cards with real habits, from a real daemon and processes."""

import time

import pytest

from gpuledger.units import GIB, MIB
from tests import fake_nvml
from tests.daemon.holders import holder, running
from tests.daemon.store.churn import churner
from tests.fake_nvml.fixtures import play, watched
from tests.fake_nvml.profiles import DESKTOP, GRAPHICS, NVSWITCH, PROFILES, UNIFIED
from tests.harness import until
from tests.monitoring.test_metrics import scrape_daemon

__all__ = ["play"]

KINDS = ["nvswitch", "desktop", "mig", "unified"]
NOBODY = 1 << 23  # no process has this PID


@pytest.fixture
def served(make_host, play):
    """Makes a host with one card of that profile, and a daemon."""

    def make(profile):
        host = make_host(32 * GIB)
        host.residents = play(host, profile)
        host.serve()
        return host

    return make


def starting(host):
    """A lease that has its turn on the first GPU, and no context yet."""
    return holder(host).ask("engine", [host.gpu()["uuid"]], bytes=8 * GIB).granted()


def movers(lease):
    return {mover["pid"]: mover["peak_bytes"] for mover in lease["disturbances"]}


def findings(host):
    return [finding["code"] for finding in host.client.status()["findings"]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_starters_own_unlisted_memory_is_not_a_strangers(served, kind):
    host = served(PROFILES[kind])
    engine = starting(host).take(4 * GIB)
    watched(host)
    lease = engine.call("ready")
    assert (lease["verdict"], movers(lease)) == ("clean", {}), lease["audit"]
    assert list(lease["used_bytes"].values()) == [4 * GIB]


@pytest.mark.parametrize("kind", KINDS)
def test_a_listed_neighbour_is_named_though_it_gives_its_memory_back(served, kind):
    host = served(PROFILES[kind])
    neighbour = host.outsider("1MiB")
    engine = starting(host).take(4 * GIB)
    for size in ("129MiB", "1MiB"):
        neighbour.hold(size)
        watched(host)
    lease = engine.call("ready")
    assert (lease["verdict"], movers(lease)) == ("disturbed", {neighbour.pid: 128 * MIB})


@pytest.mark.parametrize("change_bytes", [GIB, -GIB], ids=["takes", "frees"])
def test_a_strangers_hidden_gigabyte_is_still_reported(served, change_bytes):
    host = served(NVSWITCH)
    fake_nvml.set_resident(host.node, NOBODY, 0, GIB)
    engine = starting(host).take(4 * GIB)
    watched(host)
    fake_nvml.set_resident(host.node, NOBODY, 0, GIB + change_bytes)
    watched(host)
    lease = engine.call("ready")
    assert lease["verdict"] == "disturbed"
    # Nothing tells the starter's own unlisted memory from the stranger's.
    assert movers(lease) == {None: pytest.approx(change_bytes, abs=NVSWITCH.context_bytes)}


def test_a_process_that_is_only_in_the_graphics_list_is_named(served):
    host = served(DESKTOP)
    pid, (lists, used_bytes) = host.residents[1], DESKTOP.residents[1]
    assert lists == GRAPHICS
    engine = starting(host).take(4 * GIB)
    for change_bytes in (128 * MIB, 0):
        fake_nvml.set_resident(host.node, pid, lists, used_bytes + change_bytes)
        watched(host)
    lease = engine.call("ready")
    assert (lease["verdict"], movers(lease)) == ("disturbed", {pid: 128 * MIB})


def test_on_unified_memory_a_starters_own_host_memory_disturbs_nothing(served):
    host = served(UNIFIED)
    engine = starting(host)
    fake_nvml.set_host_memory(host.node, pids=[engine.pid])
    engine.take(4 * GIB)
    engine.eval(f"len(heap := b'x' * {GIB})")
    watched(host)
    assert host.gpu()["used_bytes"] > 5 * GIB
    lease = engine.call("ready")
    assert (lease["verdict"], movers(lease)) == ("clean", {}), lease["audit"]


def test_on_unified_memory_other_host_memory_makes_the_verdict_unknown(served):
    host = served(UNIFIED)
    engine = starting(host).take(4 * GIB)
    fake_nvml.set_host_memory(host.node, 2 * GIB)
    watched(host)
    lease = engine.call("ready")
    assert lease["verdict"] == "unknown", lease["audit"]
    assert "start_disturbed" not in findings(host)


@pytest.fixture
def crowded(make_host):
    """Makes 8 GPUs with lists of 20 ms: a turn on the first, and churn on the others."""

    def make(*flags):
        host = make_host(*[32 * GIB] * 8)
        fake_nvml.set_faults(host.node, list_seconds=0.02)
        host.serve(*flags)
        neighbour = host.outsider("1MiB")
        engine = starting(host).take(4 * GIB)
        churner(host, range(1, 8), 0.02)
        watched(host)
        return host, engine, neighbour

    return make


def other_cards_are_listed(host, calls):
    def so_far():
        return sum(fake_nvml.list_calls(host.node, gpu) for gpu in range(1, 8))

    before = so_far()
    until(lambda: so_far() >= before + calls)


def test_a_card_in_a_turn_is_read_between_the_other_cards_lists(crowded):
    host, engine, neighbour = crowded()
    other_cards_are_listed(host, 1)
    neighbour.hold("4097MiB")
    other_cards_are_listed(host, 4)
    neighbour.hold("1MiB")
    lease = engine.call("ready")
    assert (lease["verdict"], movers(lease)) == ("disturbed", {neighbour.pid: 4 * GIB})


def test_300_ms_of_a_neighbour_during_the_other_cards_lists_is_never_clean(crowded):
    host, engine, neighbour = crowded("--max-gap", "100ms")
    other_cards_are_listed(host, 1)
    neighbour.hold("4097MiB")
    time.sleep(0.3)
    neighbour.hold("1MiB")
    assert engine.call("ready")["verdict"] in ("disturbed", "unknown")


@pytest.mark.parametrize(("max_gap", "verdict"), [("100ms", "unknown"), ("1m", "clean")])
def test_a_turn_that_was_not_watched_for_longer_than_the_limit_is_unknown(
    make_host, max_gap, verdict
):
    host = make_host()
    host.serve("--max-gap", max_gap)
    engine = starting(host).take(4 * GIB)
    fake_nvml.set_faults(host.node, hang=True)
    time.sleep(0.3)
    fake_nvml.set_faults(host.node)
    assert engine.call("ready")["verdict"] == verdict


@pytest.mark.parametrize("lag_seconds", [0, 1])
def test_a_drain_on_a_churning_card_ends_when_the_memory_has_gone(host, lag_seconds):
    engine = holder(host).ask("engine", host.gpus, bytes=20 * GIB).granted()
    engine.take(19 * GIB, lag_seconds=lag_seconds).call("ready")
    fake_nvml.set_faults(host.node, list_seconds=0.02)
    churner(host, [0], 0.02)
    engine.stdin.close()
    until(lambda: "engine" not in host.leases())
    assert host.node.used_bytes(host.gpus[0]) <= 2 * GIB
    assert "its memory is free" in host.client.get(engine.lease["id"])["reason"]
    assert "orphaned_memory" not in findings(host)


@pytest.mark.longest
@pytest.mark.parametrize("fault", [{"error": fake_nvml.UNKNOWN}, {"hang": True}], ids=str)
def test_a_gpu_that_is_unreadable_from_the_start_is_reported(make_host, fault):
    host = make_host(32 * GIB, 32 * GIB)
    fake_nvml.set_faults(host.node, 1, **fault)
    host.serve()
    running(host, "engine", 4 * GIB, GIB)
    until(lambda: "gpu_unreadable" in findings(host))
    scrape = scrape_daemon(host)
    assert [scrape.values("gpu_readable", gpu=index) for index in "01"] == [[1], [0]]
    assert scrape.values("gpu_used_bytes", gpu="1") == []
    fake_nvml.set_faults(host.node)
    until(lambda: scrape_daemon(host).values("gpu_readable") == [1, 1])
