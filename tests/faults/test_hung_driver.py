import psutil
import pytest

from gpuledger.units import GIB
from tests import fake_nvml
from tests.daemon.holders import holder
from tests.harness import GPULEDGER, free_port, until


def test_with_nvml_hung_in_a_turn_every_call_answers_and_engines_still_start(make_host):
    host = make_host(32 * GIB)
    host.serve("--unreadable-timeout", "5s")
    starter = holder(host).ask("starter", host.gpus, bytes=4 * GIB).granted().take(GIB)
    leaver, waiter = (host.client.create(name, host.gpus, bytes=GIB) for name in ("a", "b"))
    engine = "vllm", "serve", "asr", "--gpu-memory-utilization", "0.35", "--port", free_port()
    wrapper = host.spawn(GPULEDGER, "run", "--name", "asr", "--", *engine)
    host.lease("asr", state="queued")

    fake_nvml.set_faults(host.node, hang=True)
    assert host.client.release(leaver["id"])["state"] == "ended"
    assert starter.call("ready")["verdict"] == "unknown"
    assert host.client.get(waiter["id"], wait_seconds=60)["reason_code"] == "gpu_unreadable"
    assert (host.gpu()["stale"], host.gpu()["available_bytes"]) == (True, None)
    scrape = host.request("GET", "/metrics")[2].decode().splitlines()
    assert [x[-3:] for x in scrape if x.startswith("gpuledger_gpu_readable")] == ["0.0"]
    assert not [x for x in scrape if x.startswith("gpuledger_gpu_used_bytes")]
    assert [host.request("GET", path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
    assert starter.call("release")["state"] == "draining"
    starter.destroy()

    wrapper.says("WITHOUT a lease").says("Starting vLLM server")
    assert "asr" not in {name for name, lease in host.leases().items() if lease["turn"]}
    assert len(psutil.Process(host.daemon.pid).children()) <= 3  # no pile of stuck readers
    fake_nvml.set_faults(host.node)
    lease = host.lease("asr", state="running", verdict="unknown")
    assert lease["claimed_bytes"][host.gpus[0]] == pytest.approx(0.35 * 32 * GIB)
    until(lambda: host.gpu()["unleased_bytes"] == 0)
    assert wrapper.poll() is None


def test_a_turn_that_nvml_hung_in_is_not_clean_though_it_came_back(host):
    starter = holder(host).ask("starter", host.gpus, bytes=4 * GIB).granted().take(GIB)
    fake_nvml.set_faults(host.node, hang=True)
    until(lambda: host.gpu()["stale"])
    fake_nvml.set_faults(host.node)
    until(lambda: not host.gpu()["stale"])
    assert starter.call("ready")["verdict"] == "unknown"
