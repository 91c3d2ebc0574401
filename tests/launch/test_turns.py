"""Engines that start together, on simulated cards that real pynvml reads."""

import os
import signal

import psutil
import pytest

from gpuledger.sim import REPORT_CAPACITY_BYTES
from gpuledger.units import GIB
from tests.harness import UNSHARE, needs_namespaces, until
from tests.launch.driving import cache_gib, is_alive, vllm

SHARES = {"asr": "0.35", "aligner": "0.20"}
SOLO_GIB = {"asr": 4.72, "aligner": 2.82}


def engine(bench, name, *flags):
    gate = ("--sim-gate", bench.gate(name))
    return vllm(name, "--gpu-memory-utilization", SHARES[name], *gate, *flags)


@pytest.fixture
def card(bench):
    return bench.cards(REPORT_CAPACITY_BYTES)


def start_in_turn(bench, prefix=()):
    """Both are asked for while neither has loaded, and both get their solo caches."""
    jobs = {"asr": bench.run("--", *engine(bench, "asr"), prefix=prefix)}
    jobs["asr"].sees("Snapshot taken")
    jobs["aligner"] = bench.run("--", *engine(bench, "aligner"), prefix=prefix)
    jobs["aligner"].sees(r"waiting for asr to finish starting \(\S+ s so far")
    assert jobs["aligner"].out == ""
    bench.open(*jobs)
    assert {name: cache_gib(job) for name, job in jobs.items()} == SOLO_GIB
    for job in jobs.values():
        job.sees("ready after")
    return jobs


def test_without_gpuledger_two_engines_spoil_each_others_cache(card):
    jobs = {
        name: card.job(*engine(card, name, "--sim-profile-gate", card.gate(f"{name}-profile")))
        for name in SHARES
    }
    for step, gates in (("Snapshot taken", SHARES), ("Weights loaded", ["asr-profile"])):
        for job in jobs.values():
            job.sees(step)
        card.open(*gates)
    assert cache_gib(jobs["asr"]) < SOLO_GIB["asr"] - 1
    card.open("aligner-profile")  # any sooner, and its death could give the memory back in time
    assert jobs["aligner"].wait() == 1
    jobs["aligner"].sees("No available memory for the cache blocks")


def test_under_gpuledger_both_get_their_solo_cache(card):
    card.serve()
    jobs = start_in_turn(card)
    assert "aligner claims 6.3 GiB on GPU 0 (--gpu-memory-utilization 0.20)" in jobs["aligner"].err
    assert "KV cache 2.82 GiB; nothing else moved" in jobs["aligner"].err
    assert card.lease("asr", state="running")["kv_cache_bytes"] == round(4.72 * GIB)
    assert [job.stop() for job in jobs.values()] == [0, 0]
    until(lambda: not card.ledger())
    card.run("--", *engine(card, "asr")).sees("KV cache 4.72 GiB, as usual; nothing else moved")


@needs_namespaces
def test_engines_in_containers_are_attributed_to_the_byte(card):
    card.serve()
    jobs = start_in_turn(card, prefix=UNSHARE)
    (uuid,) = card.gpus
    held = card.node.processes(uuid)
    for name, job in jobs.items():
        pids = {child.pid for child in psutil.Process(job.pid).children(recursive=True)}
        lease = card.lease(name, state="running")
        assert (lease["attribution"], lease["verdict"]) == ("process", "clean")
        assert lease["used_bytes"][uuid] == sum(held[pid] for pid in pids & set(held)) > 0


@needs_namespaces
def test_a_daemon_in_a_sidecar_still_serialises_and_counts_nothing_twice(card):
    card.serve(prefix=UNSHARE)
    jobs = start_in_turn(card, prefix=UNSHARE)
    assert "verdict unknown" in jobs["asr"].err
    assert [lease["attribution"] for lease in card.ledger()] == ["device", "device"]
    (gpu,) = card.client.status()["gpus"]
    assert gpu["available_bytes"] == gpu["free_bytes"]
    assert card.gated("big", "--claim", "0.5", "--wait", "0").wait() == 75
    card.gated("small", "--claim", "0.4").sees("started")


def test_two_gpus_start_in_parallel(bench):
    bench.cards(32 * GIB, 32 * GIB).serve()
    first = bench.run("--gpus", "1", "--", *engine(bench, "asr"))
    second = bench.run("--", "CUDA_VISIBLE_DEVICES=0", *engine(bench, "aligner"))
    for job in (first, second):
        job.sees("Snapshot taken")
    assert bench.lease("asr", state="starting")["gpus"] == [bench.gpus[1]]
    assert bench.lease("aligner", state="starting")["gpus"] == [bench.gpus[0]]
    assert all(bench.node.used_bytes(uuid) for uuid in bench.gpus)


def test_overlapping_multi_gpu_starts_all_finish(bench):
    bench.cards(*[32 * GIB] * 3).serve()
    command = ("-tp", "2", "--gpu-memory-utilization", "0.25")
    jobs = [bench.run("--gpus", pair, "--", *vllm("m", *command)) for pair in ("0,1", "1,2", "2,0")]
    for job in jobs:
        job.sees("ready after .* nothing else moved")
    assert len({cache_gib(job) for job in jobs}) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
@pytest.mark.fresh_clients
def test_a_signal_while_queued_starts_nothing_and_leaves_the_queue(card, number):
    card.serve()
    card.gated("first", "--claim", "1GiB").sees("started")
    waiter = card.gated("waiter", "--claim", "1GiB")
    card.lease("waiter", state="queued")
    waiter.send_signal(number)
    assert waiter.wait() == (-number if number == signal.SIGKILL else 128 + number)
    until(lambda: [lease["name"] for lease in card.ledger()] == ["first"])
    assert waiter.out == ""


def test_a_killed_starter_passes_the_turn_on_once_its_lagging_memory_has_gone(card):
    card.serve()
    card.open("asr", "aligner")
    stall = ("--sim-profile-gate", card.gate("never"), "--sim-lag-seconds", "2")
    starter = card.run("--", *engine(card, "asr", *stall))
    starter.sees("Weights loaded")
    waiter = card.run("--", *engine(card, "aligner"))
    card.lease("aligner", state="queued")
    starter.send_signal(signal.SIGKILL)
    waiter.sees("ready after .* KV cache 2.82 GiB; nothing else moved")


@pytest.mark.fresh_clients
def test_sigterm_starts_draining_while_the_engine_still_shuts_down(card):
    card.serve()
    script = "trap 'echo lingering' TERM; echo up; while :; do sleep 0.05; done"
    job = card.run("--name", "slow", "--ready-log", "up", "--", "sh", "-c", script)
    job.sees("ready after")
    lease_id = card.lease("slow", state="running")["id"]
    job.send_signal(signal.SIGTERM)
    job.sees("lingering")
    until(lambda: card.client.get(lease_id)["reason_code"] == "released")
    assert job.poll() is None


def kill_front_end(bench):
    """Returns the worker that it leaves."""
    (worker,) = bench.node.processes(bench.gpus[0])
    psutil.Process(worker).parent().kill()
    return worker


def test_without_gpuledger_a_killed_front_ends_worker_spoils_the_restart(card):
    command = ("big", "--gpu-memory-utilization", "0.6")
    card.job(*vllm(*command)).sees("init engine")
    worker = kill_front_end(card)
    restart = card.job(*vllm(*command))
    try:
        restart.sees("on startup is less than desired")
    finally:
        os.kill(worker, signal.SIGKILL)


def test_a_restart_straight_after_the_front_end_is_killed_gets_its_solo_cache(card):
    card.serve()
    command = ("big", "--gpu-memory-utilization", "0.6", "--sim-lag-seconds", "1")
    first = card.run("--", *vllm(*command))
    first.sees("ready after")
    worker = kill_front_end(card)
    restart = card.run("--", *vllm(*command))
    restart.sees("ready after .* as usual; nothing else moved")
    assert cache_gib(restart) == cache_gib(first)
    assert first.wait() == 137
    assert not is_alive(worker)


def test_under_a_simulating_daemon_vllm_is_the_model_engine(bench):
    bench.environ = {"GPULEDGER_SOCKET": bench.socket, "PATH": os.defpath}
    bench.serve("--simulate", "--sim-dir", bench.folder / "simulated", "--max-gap", "3s")
    bench.run("--memory", "12GiB", "--", *vllm("asr")).sees("ready after .* nothing else moved")
