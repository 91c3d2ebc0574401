import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuledger.cli import serve
from gpuledger.client import ApiError, Client
from gpuledger.units import GIB
from tests.faults.hanging_disk import HangingDisk
from tests.harness import needs_namespaces, until

pytestmark = [
    needs_namespaces,
    pytest.mark.skipif(not os.access("/dev/fuse", os.R_OK | os.W_OK), reason="needs /dev/fuse"),
]


@pytest.fixture
def host(make_host):
    host = make_host()
    host.client = Client(host.socket, patience_seconds=0, timeout_seconds=20)
    return host


@pytest.fixture
def disk(host):
    disk = HangingDisk(host)
    host.serve()
    yield disk
    disk.close()


def findings(host):
    return {finding["code"]: finding["message"] for finding in host.client.status()["findings"]}


def states(host):
    return {name: lease["state"] for name, lease in host.leases().items()}


def start(host, name, **fields):
    lease = host.client.create(name, host.gpus, bytes=GIB, **fields)
    host.client.get(lease["id"], wait_seconds=30)
    return host.client.ready(lease["id"], kv_cache_bytes=GIB // 2)


def test_a_disk_that_hangs_stops_no_turn_and_all_is_saved_when_it_returns(host, disk):
    first = host.client.create("a", host.gpus, bytes=GIB)
    disk.hang()
    host.client.create("b", host.gpus, bytes=GIB)
    host.client.ready(first["id"])
    host.lease("b", state="starting")
    assert "the disk gave no answer" in until(lambda: findings(host))["store_failing"]
    with pytest.raises(ApiError, match="the disk gave no answer") as refusal:
        host.client.history()
    assert refusal.value.code == "history_unavailable"
    assert [host.request("GET", path)[0] for path in ("/healthz", "/metrics")] == [200, 200]

    disk.resume()
    until(lambda: not findings(host))
    host.client.create("c", host.gpus, bytes=GIB)  # stored before it is acknowledged, once more
    host.daemon.destroy()
    host.serve()
    assert states(host) == {"a": "running", "b": "starting", "c": "queued"}
    (turn,) = host.client.history(kind="turn")["entries"]
    assert (turn["lease"], turn["count"]) == ("a", 1)


def test_a_daemon_starts_on_a_hung_disk_and_later_takes_up_its_history_and_baselines(host, disk):
    until(lambda: start(host, "old", config_key="k")["verdict"] == "clean")
    host.daemon.destroy()
    disk.hang()
    host.serve()
    start(host, "new")
    assert "the disk gave no answer" in until(lambda: findings(host))["store_failing"]

    disk.resume()
    until(lambda: not findings(host))
    host.daemon.destroy()
    host.serve()
    assert states(host) == {"new": "running"}
    assert {x["lease"] for x in host.client.history(kind="turn")["entries"]} == {"old", "new"}
    assert start(host, "old", config_key="k")["usual_kv_cache_bytes"] == GIB // 2


def test_a_default_state_folder_that_hangs_is_chosen_without_its_answer(host, monkeypatch):
    with ThreadPoolExecutor(1) as pool, contextlib.closing(HangingDisk(host)) as disk:
        disk.hang()
        monkeypatch.setattr(serve, "_SYSTEM_STATE", host.state_dir)
        assert pool.submit(serve._default_state_dir).result(20) == host.state_dir


@pytest.mark.parametrize("mid_write", [False, True])
def test_sigterm_on_a_hung_disk_frees_the_socket_and_leaves_a_sound_store(host, disk, mid_write):
    host.daemon.destroy()
    host.serve(fresh=True)
    start(host, "a")
    disk.hang()
    if mid_write:
        host.client.create("b", host.gpus, bytes=GIB)
    host.daemon.terminate()
    until(lambda: host.logged("stopped"), 20)
    assert not os.path.exists(host.socket)

    disk.resume()  # the kernel ends no process before its files are flushed
    assert host.daemon.wait() == 0
    host.serve()
    assert states(host)["a"] == "running"
    assert not host.logged("store_damaged")
