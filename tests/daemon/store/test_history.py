import pytest

from gpuledger.client import Refused
from gpuledger.units import GIB
from tests import fake_nvml
from tests.daemon.holders import holder, running
from tests.harness import until


def test_a_restart_loop_is_one_entry_with_a_count(host):
    for _ in range(5):
        with pytest.raises(Refused):
            host.client.create("huge", host.gpus, bytes=99 * GIB)
    host.client.ready(host.client.create("other", host.gpus, bytes=GIB)["id"])
    for _ in range(4):
        lease = host.client.create("loop", host.gpus, bytes=GIB)
        host.client.get(lease["id"], wait_seconds=30)
        host.client.release(lease["id"])
    entries = [entry for entry in host.client.history()["entries"] if entry["kind"] != "exit"]
    assert [(e["lease"], e["count"], e.get("outcome")) for e in entries] == [
        ("loop", 4, "failed"),
        ("other", 1, "ready"),
        ("huge", 5, None),
    ]
    assert entries[0]["first_at"] < entries[0]["started_at"] < entries[0]["ended_at"]
    assert host.client.history(limit=2)["truncated"]
    assert host.client.history(gpu="GPU-another")["entries"] == []
    assert len(host.client.history(until=entries[1]["started_at"] - 1e-4)["entries"]) == 1


def test_a_sleep_and_a_wake_are_two_entries_with_their_claims(host):
    lease = host.client.ready(host.client.create("chat", host.gpus, bytes=8 * GIB)["id"])
    for size_bytes in (GIB, 8 * GIB):
        host.client.turn(lease["id"], bytes=size_bytes)
        host.client.get(lease["id"], wait_seconds=30)
        host.client.ready(lease["id"])
    wake, sleep, _ = host.client.history(kind="turn")["entries"]
    assert [entry["claimed_bytes"][host.gpus[0]] for entry in (sleep, wake)] == [GIB, 8 * GIB]


def test_the_gap_of_a_clean_restart_begins_only_when_the_daemon_stops(host):
    stopped_at = host.client.history()["now"]
    host.daemon.terminate()
    host.daemon.wait()
    host.serve()
    samples = host.client.history(points=100)["memory"][host.gpus[0]]
    [gap] = [sample for sample in samples[1:] if sample["used_bytes"] is None]
    assert gap["at"] > stopped_at


def test_memory_is_kept_by_tenant_and_the_daemons_absence_is_a_gap(host):
    def samples():
        return host.client.history(points=100)["memory"][host.gpus[0]]

    running(host, "a", 4 * GIB, 3 * GIB)
    host.outsider("2GiB")
    unlisted_bytes = 2 * fake_nvml.DEFAULT.context_bytes
    used_bytes = 5 * GIB + unlisted_bytes
    until(lambda: samples()[-1]["used_bytes"] == used_bytes)
    tenants = [(t["kind"], t["bytes"], t.get("claimed_bytes")) for t in samples()[-1]["tenants"]]
    assert tenants == [
        ("lease", 3 * GIB, 4 * GIB),
        ("unleased", 2 * GIB, None),
        ("unattributed", unlisted_bytes, None),
    ]
    host.daemon.destroy()
    host.serve()
    assert [sample["used_bytes"] for sample in samples()[-3:]] == [used_bytes, None, used_bytes]


def test_a_gpu_that_is_no_more_ends_its_samples(make_host):
    host = make_host()
    fake_nvml.set_faults(host.node, mig=2)
    host.serve()
    gone = host.gpu()["uuid"]
    until(lambda: host.client.history(points=9)["memory"].get(gone))
    fake_nvml.set_faults(host.node)
    until(lambda: [gpu["uuid"] for gpu in host.client.status()["gpus"]] == host.gpus)
    until(lambda: host.client.history(points=9)["memory"][gone][-1]["used_bytes"] is None)


def test_starts_with_different_caches_stay_apart_and_a_late_figure_is_kept(host):
    for cache_bytes in (GIB, 2 * GIB):
        lease = host.client.create("a", host.gpus, bytes=4 * GIB)
        host.client.get(lease["id"], wait_seconds=30)
        host.client.ready(lease["id"], kv_cache_bytes=cache_bytes)
    lease = host.client.create("a", host.gpus, bytes=4 * GIB, exact=True)
    host.client.get(lease["id"], wait_seconds=30)
    host.client.allocated(lease["id"], gpu=host.gpus[0], corrected_bytes=0)
    host.client.ready(lease["id"], turn=1, kv_cache_bytes=3 * GIB)
    entries = host.client.history(kind="turn")["entries"]
    assert [entry["kv_cache_bytes"] for entry in entries] == [3 * GIB, 2 * GIB, GIB]


def test_a_finding_that_worsens_gets_a_new_entry_and_a_restart_is_no_repeat(host):
    def found():
        entries = host.client.history(kind="finding")["entries"]
        return [(e["severity"], e["count"], e["ended_at"] is None) for e in entries]

    running(host, "a", 20 * GIB, 20 * GIB)
    host.outsider("2GiB")
    until(lambda: found() == [("info", 1, True)])
    holder(host).ask("waiter", host.gpus, bytes=10 * GIB, wait_seconds=600)
    until(lambda: found() == [("warning", 1, True), ("info", 1, False)])
    host.daemon.destroy()
    host.serve()
    until(lambda: found()[0][2])
    assert found() == [("warning", 1, True), ("warning", 1, False), ("info", 1, False)]
