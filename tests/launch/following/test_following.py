"""Restarts, refusals and pauses of the engines that a script starts."""

import contextlib
import os
import re
import shlex
import signal

import psutil
import pytest

from gpuledger.units import GIB
from tests.harness import until
from tests.launch.driving import is_alive, vllm

SOLO = "KV cache 6.50 GiB(, as usual)?; nothing else moved"


def engine(name, *flags, share=0.25):
    """A shell's words for the model engine. The variable hides them from the wrapper."""
    return shlex.join(map(str, vllm(name, "--gpu-memory-utilization", share, *flags))) + " $MORE"


def wait_for(bench, name):
    return f"until rm {bench.gate(name)} 2>/dev/null; do sleep 0.02; done"


def engine_pid(job, number=1):
    def pids():
        return re.findall(r"has started vllm serve \(pid (\d+)\)", job.err)[number - 1 :]

    return int(until(pids)[0])


def is_paused(pid):
    return is_alive(pid) and psutil.Process(pid).status() == psutil.STATUS_STOPPED


def test_each_restart_in_a_loop_takes_a_turn_and_gets_its_solo_cache(bench):
    bench.serve()
    job = bench.run("--claim", "0.3", "--", "bash", "-c", f"while :; do {engine('chat')}; done")
    job.sees(SOLO)
    first = bench.lease("chat")
    flags = "--gpu-memory-utilization", "0.4", "--sim-gate", bench.gate("other")
    neighbour = bench.run("--", *vllm("other", *flags))
    neighbour.sees("Snapshot taken")
    os.kill(engine_pid(job), signal.SIGTERM)
    job.sees("waiting for other to finish starting")
    assert is_paused(engine_pid(job, 2))
    bench.open("other")
    until(lambda: len(re.findall(SOLO, job.err)) == 2)
    second = bench.lease("chat", state="running", verdict="clean")
    assert (second["id"], second["turn"]) == (first["id"], 2)
    assert second["claimed_bytes"] == first["claimed_bytes"] == {bench.gpus[0]: int(9.6 * GIB)}


def test_control_a_restart_that_is_not_followed_loses_cache_to_a_neighbour(bench):
    bench.serve()
    script = engine("chat", "--sim-gate", bench.gate("chat"))
    job = bench.run("--", "bash", "-c", script, env={"GPULEDGER_DISABLE": "1"})
    job.sees("Snapshot taken")
    bench.outsider("3GiB")
    bench.open("chat")
    job.sees("Available KV cache memory: 3.50 GiB")


def test_a_hidden_engine_is_refused_as_if_it_were_spelled_out(bench):
    bench.serve()
    bench.outsider("20GiB")
    words = "--wait", "0", "--"
    spelled = bench.run(*words, *vllm("chat", "--gpu-memory-utilization", 0.6))
    assert spelled.wait() == 75
    hidden = bench.run(*words, "sh", "-c", f"while :; do {engine('chat', share=0.6)}; done")
    assert hidden.wait() == 75
    assert "no room for chat" in spelled.err
    assert hidden.err.endswith(spelled.err)
    assert not hidden.out
    assert not is_alive(engine_pid(hidden))


def test_a_refused_restart_stops_only_that_engine(bench):
    bench.serve()
    script = f"{engine('a')}; {engine('b', share=0.9)}; echo status $?; {engine('c')}"
    bench.outsider("8GiB")
    job = bench.run("--wait", "0", "--", "bash", "-c", script)
    job.sees(SOLO)
    os.kill(engine_pid(job), signal.SIGTERM)
    bench.lease("c", state="running")
    assert "no room for b" in job.err
    assert "status 143" in job.out
    assert job.stop() == 0


def test_a_lease_that_the_options_have_fixed_is_kept(bench):
    bench.serve()
    script = f"echo lease $GPULEDGER_LEASE; {engine('chat', share=0.5)}"
    job = bench.run("--name", "mine", "--memory", "8GiB", "--", "sh", "-c", script)
    job.sees("ready after")
    assert bench.lease("mine")["id"] == job.sees(r"lease (\w+)")[1]
    assert re.search("cannot reach vllm .* --gpu-memory-utilization .GPULEDGER_FRACTION", job.err)
    assert "will take 16.0 GiB, which is more than --memory" in job.err


def test_engines_side_by_side_each_get_a_lease_and_their_solo_caches(bench):
    bench.serve()
    job = bench.run("--", "sh", "-c", f"{engine('a')} & {engine('b')} & wait")
    until(lambda: len(re.findall(SOLO, job.err)) == 2)
    used = {x["name"]: x["used_bytes"][bench.gpus[0]] for x in bench.ledger()}
    assert used["a"] == used["b"] > 0


def test_engines_under_one_given_size_share_its_lease_and_take_turns(bench):
    bench.serve()
    script = f"{engine('a')} & {engine('b')} & wait"
    job = bench.run("--name", "both", "--claim", "20GiB", "--", "sh", "-c", script)
    until(lambda: len(re.findall(SOLO, job.err)) == 2)
    assert [(x["name"], x["turn"]) for x in bench.ledger()] == [("both", 2)]


def test_a_restart_beside_its_predecessors_orphaned_worker_takes_a_further_turn(bench):
    bench.serve()
    job = bench.run("--", "sh", "-c", f"{engine('chat')}; {engine('chat')}")
    job.sees(SOLO)
    until(lambda: bench.lease("chat")["state_seconds"] > 0.5)
    os.kill(engine_pid(job), signal.SIGKILL)
    until(lambda: len(re.findall(SOLO, job.err)) == 2)
    assert [(x["name"], x["turn"]) for x in bench.ledger()] == [("chat", 2)]
    assert job.err.count("has started") == 2


def test_an_engine_that_dies_in_its_turn_keeps_nobody_waiting_and_is_recorded(bench):
    bench.serve()
    script = f"{engine('a', '--sim-weights', '9GiB')}; {wait_for(bench, 'next')}; {engine('b')}"
    job = bench.run("--", "sh", "-c", script)
    bench.lease("a", state="running", reason_code="turn_released")
    bench.open("next")
    job.sees(SOLO)
    (entry,) = until(lambda: bench.client.history(lease="a", kind="exit")["entries"])
    assert (entry["outcome"], entry["failure"]) == ("failed", "no_kv_memory")


def test_an_engine_that_reached_the_gpu_first_is_not_called_clean(bench):
    bench.serve()
    script = f"{engine('a')}; {engine('b', '--sim-profile-gate', bench.gate('b'))}"
    job = bench.run("--", "sh", "-c", script)
    job.sees(SOLO)
    job.send_signal(signal.SIGSTOP)
    os.kill(engine_pid(job), signal.SIGTERM)
    until(lambda: 0 < bench.node.used_bytes(bench.gpus[0]) < 6 * GIB)
    until(lambda: bench.lease("a")["used_bytes"][bench.gpus[0]] > GIB)
    job.send_signal(signal.SIGCONT)
    job.sees("it may have reached the GPU before its turn")
    bench.open("b")
    job.sees("ready after .* verdict unknown")


@pytest.fixture
def paused(bench):
    """A wrapper whose engine is paused behind another start, in a session of the engine's own."""
    bench.serve()
    blocker = bench.gated("blocker", "--claim", "1GiB")
    bench.open("blocker")
    blocker.sees("ready after")
    script = f"echo begun; {wait_for(bench, 'go')}; setsid {engine('chat')} >/dev/null; exit"
    job = bench.run("--claim", "9GiB", "--", "sh", "-c", script)
    job.sees("begun")
    bench.gated("slow", "--claim", "1GiB").sees("waiting for command")
    bench.open("go")
    job.sees("waiting for slow")
    job.engine, job.keeper = psutil.Process(engine_pid(job)), psutil.Process(job.pid).children()[0]
    assert is_paused(job.engine.pid)
    yield job
    with contextlib.suppress(psutil.Error):
        for process in (*job.engine.children(), job.engine):
            process.kill()


@pytest.mark.parametrize("victims", ["wrapper", "keeper", "wrapper keeper"])
def test_no_kill_leaves_an_engine_paused(paused, victims):
    processes = [{"wrapper": paused, "keeper": paused.keeper}[name] for name in victims.split()]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that neither sees the other die
        for process in processes:
            process.send_signal(number)
    until(lambda: not is_paused(paused.engine.pid))


def test_a_stopped_wrappers_engine_is_resumed_and_registered_late(bench, paused):
    paused.send_signal(signal.SIGSTOP)
    until(lambda: bench.node.used_bytes(bench.gpus[0]) > 7 * GIB)
    paused.send_signal(signal.SIGCONT)
    bench.open("slow")
    bench.lease("chat", state="running", verdict="unknown")
    assert not is_paused(paused.engine.pid)


def test_sigterm_ends_a_paused_engine_and_its_wait(bench, paused):
    assert paused.stop() == 128 + signal.SIGTERM
    assert not is_alive(paused.engine.pid)
    assert "chat" not in bench.leases()


def test_with_no_daemon_a_hidden_engine_starts_and_is_registered_as_itself(bench):
    job = bench.alone("--", "sh", "-c", engine("chat"), env=bench.node.environ(bench.environ))
    job.sees("ready after")
    bench.serve()
    assert bench.lease("chat", state="running")["claimed_bytes"] == {bench.gpus[0]: 8 * GIB}
