"""The wrapper when the daemon is missing, killed, frozen or forgetful, and under systemd."""

import json
import os
import signal
import socket
import sys

import pytest

from gpuledger.linux.folder_lock import FolderLock
from gpuledger.units import GIB
from tests import fake_nvml
from tests.harness import GPULEDGER, UNSHARE, free_port, needs_namespaces, needs_root, until
from tests.launch.driving import cache_gib, python, vllm

ALONE = ("--connect-timeout", "0")
SMALL = ("--claim", "1GiB")


def test_with_no_daemon_engines_start_one_at_a_time_and_register_later(bench):
    first = bench.alone("--memory", "8GiB", "--", *vllm("a", "--sim-gate", bench.gate("a")))
    first.sees("Snapshot taken")
    second = bench.alone("--memory", "8GiB", "--", *vllm("b"))
    second.sees("waiting for another start")
    assert "WARNING: no daemon answers" in second.err
    assert second.out == ""
    bench.open("a")
    assert cache_gib(first) == cache_gib(second) == 6.5
    second.sees("ready after")
    bench.serve()
    for name in "ab":
        lease = bench.lease(name, state="running")
        assert lease["claimed_bytes"] == {bench.gpus[0]: 8 * GIB}
        assert (lease["attribution"], lease["verdict"]) == ("process", "unknown")


def test_with_no_daemon_and_no_nvml_a_fraction_is_still_applied(bench):
    del bench.environ["LD_LIBRARY_PATH"]
    assert cache_gib(bench.alone("--memory", "0.25", "--", *vllm("m"))) == 6.5


def test_with_no_nvml_llama_server_gets_no_margin_made_up_from_another_card(bench):
    program = bench.folder / "llama-server"
    program.write_text('#!/bin/sh\necho "margin ${LLAMA_ARG_FIT_TARGET:-unset}"\n')
    program.chmod(0o755)
    command = "--memory", "0.5", "--", program, "-m", "f.gguf"
    seeing, blind = bench.alone(*command), bench.alone(*command, env={"LD_LIBRARY_PATH": ""})
    assert (seeing.wait(), seeing.out) == (0, "margin 16384\n")
    assert (blind.wait(), blind.out) == (0, "margin unset\n")
    assert "the size cannot be applied" in blind.err


def test_a_gpu_that_the_daemon_does_not_know_stops_no_engine(bench):
    bench.serve()
    other = type(bench.node).create(bench.folder / "other", [32 * GIB])
    env = {"GPULEDGER_SIM_DIR": str(other.directory)}
    job = bench.run("--memory", "8GiB", "--", *vllm("m"), env=env)
    assert cache_gib(job) == 6.5
    assert "WARNING: the daemon does not know this container's GPUs" in job.err
    assert bench.run("--require-daemon", "--", "true", env=env).wait() == 69


def test_a_claim_that_was_lowered_to_nothing_is_registered_again(bench):
    daemon = bench.serve()
    job = bench.gated("asleep", *SMALL)
    job.sees("started")
    bench.client.ready(bench.lease("asleep")["id"], bytes=0)
    bench.open("asleep")
    job.sees("ready after")
    daemon.destroy()
    bench.serve("--state-dir", bench.folder / "empty")
    assert bench.lease("asleep", state="running")["claimed_bytes"][bench.gpus[0]] <= 1


@pytest.mark.parametrize("inner", ["lease", "run"])
def test_a_client_inside_a_wrapper_that_registered_again_does_not_queue_behind_it(bench, inner):
    daemon = bench.serve()
    code = "import gpuledger\nwith gpuledger.lease('inner', memory='1GiB'): print('inside')"
    commands = {
        "lease": [sys.executable, "-c", code],
        "run": [GPULEDGER, "run", *SMALL, "--", "echo", "inside"],
    }
    script = 'echo started; while [ ! -e "$0" ]; do sleep 0.02; done; exec "$@"'
    command = "sh", "-c", script, bench.gate("outer"), *commands[inner]
    job = bench.run("--name", "outer", *SMALL, "--ready-log", "^never$", "--", *command)
    job.sees("started")
    daemon.destroy()
    bench.serve("--state-dir", bench.folder / "empty")
    bench.lease("outer", state="starting")
    bench.open("outer")
    job.sees("^inside")


def test_a_waiter_on_the_lock_tries_the_daemon_before_it_starts(bench):
    bench.gated("first", *ALONE, *SMALL).sees("started")
    waiter = bench.gated("waiter", *ALONE, *SMALL)
    waiter.sees("waiting for another start")
    bench.serve()
    bench.lease("first", state="starting")
    bench.open("first", "waiter")
    waiter.sees("ready after .* Nothing else moved")
    assert "registered" not in waiter.err


def test_a_wrapper_that_finds_no_daemon_waits_for_a_start_that_one_granted(bench):
    daemon = bench.serve()
    bench.gated("granted", *SMALL).sees("started")
    daemon.destroy()
    late = bench.gated("late", *ALONE, *SMALL)
    late.sees("waiting for another start")
    bench.open("granted")
    late.sees("started")


def test_a_nested_run_does_not_wait_for_the_lock_of_the_one_around_it(bench):
    job = bench.alone("--ready-log", "never", "--", GPULEDGER, "run", "--", "echo", "inner")
    assert (job.wait(), job.out) == (0, "inner\n")


def test_require_daemon_exits_69_and_starts_nothing(bench):
    job = bench.alone("--require-daemon", "--", "echo", "started")
    assert (job.wait(), job.out) == (69, "")
    assert "gpuledger serve" in job.err


def test_a_daemon_that_comes_within_the_connect_timeout_is_used(bench):
    job = bench.gated("early", "--connect-timeout", "5m", *SMALL)
    job.sees("waiting for a daemon")
    bench.serve()
    job.sees("started")
    assert "WARNING" not in job.err


@needs_root
def test_a_forbidden_socket_is_an_error_and_no_reason_to_fall_back(bench):
    bench.run_folder.mkdir()
    with socket.create_server(bench.socket, family=socket.AF_UNIX):
        os.chown(bench.socket, 54321, 54321)
        os.chmod(bench.socket, 0o660)
        ordinary = ("setpriv", "--bounding-set", "-dac_override")
        job = bench.run("--", "echo", "started", prefix=ordinary)
        assert (job.wait(), job.out) == (78, "")
    (said,) = job.err.splitlines()
    assert "join its group, 54321" in said


def test_a_daemon_killed_in_mid_turn_comes_back_to_the_same_queue_and_no_engine_notices(bench):
    daemon = bench.serve()
    jobs = {}
    for name in "abc":
        command = vllm(name, "--gpu-memory-utilization", "0.25", "--sim-gate", bench.gate(name))
        jobs[name] = bench.run("--", *command)
        bench.lease(name)
    jobs["a"].sees("Snapshot taken")

    def ledger():
        return [(lease["id"], lease["state"], lease["turn"]) for lease in bench.ledger()]

    before = ledger()
    daemon.send_signal(signal.SIGKILL)
    jobs["c"].sees("waiting for a daemon")
    bench.serve()
    assert ledger() == before
    for name, job in jobs.items():
        job.sees("Snapshot taken")
        bench.open(name)
        job.sees("ready after .* KV cache 6.50 GiB")
        assert "WARNING" not in job.err
    assert ledger() == [(lease_id, "running", 1) for lease_id, _, _ in before]


def test_ready_reaches_a_daemon_that_was_down_at_the_time(bench):
    daemon = bench.serve()
    job = bench.gated("job", *SMALL)
    lease_id = bench.lease("job", state="starting")["id"]
    job.sees("started")
    daemon.destroy()
    bench.open("job")
    job.sees("loaded")
    bench.serve()
    assert bench.lease("job", state="running")["id"] == lease_id


@pytest.mark.parametrize("is_ready", [False, True], ids=["loading", "running"])
def test_a_daemon_that_lost_its_store_lets_no_waiter_pass_an_engine(bench, is_ready):
    daemon = bench.serve()
    engine = bench.gated("engine", "--claim", "20GiB")
    engine.sees("started")
    if is_ready:
        bench.open("engine")
        engine.sees("ready after")
    waiter = bench.gated("waiter", "--claim", "40%", "--wait", "5m")
    waiter.sees("waiting")
    daemon.destroy()
    bench.serve("--state-dir", bench.folder / "empty")
    lease = bench.lease("engine", state="running" if is_ready else "starting")
    assert list(lease["claimed_bytes"].values()) == [20 * GIB]
    bench.open("engine")
    assert bench.lease("waiter", reason_code="waiting_for_room")["turn"] == 0
    assert waiter.out == ""


def test_an_operators_release_stops_no_engine_and_is_not_undone(bench):
    bench.serve()
    holder = bench.gated("holder", *SMALL)
    holder.sees("started")
    waiter = bench.gated("waiter", *SMALL)
    bench.client.release(bench.lease("waiter", state="queued")["id"])
    assert (waiter.wait(), waiter.out) == (75, "")
    bench.client.release(bench.lease("holder", state="starting")["id"])
    holder.sees("the lease was released")
    bench.open("holder")
    holder.sees("loaded")
    until(lambda: not bench.ledger())
    assert "registered" not in holder.err


@pytest.mark.fresh_clients
def test_a_frozen_daemon_holds_up_no_output_signal_or_exit(bench):
    daemon = bench.serve()
    running = bench.gated("running", *SMALL)
    running.sees("started")
    queued = bench.gated("queued", *SMALL)
    queued.sees("waiting for running")
    daemon.send_signal(signal.SIGSTOP)
    bench.open("running")
    running.sees("loaded")
    assert [job.stop() for job in (queued, running)] == [143, 143]
    late = bench.alone("--", "echo", "started")
    assert (late.wait(), late.out) == (0, "started\n")
    assert "WITHOUT a lease" in late.err


@needs_namespaces
def test_a_lease_with_a_ttl_is_renewed_and_taken_again_if_it_lapses(bench):
    bench.serve("--ttl", "2s", prefix=UNSHARE)
    holder = bench.gated("holder", *SMALL)
    holder.sees("started")
    bench.gated("waiter", *SMALL)
    ids = [bench.lease(name)["id"] for name in ("holder", "waiter")]
    control = bench.client.create("unrenewed", bench.gpus, bytes=GIB)
    until(lambda: bench.client.get(control["id"])["reason_code"] == "ttl_expired")
    assert [lease["id"] for lease in bench.ledger()] == ids
    holder.send_signal(signal.SIGSTOP)
    until(lambda: bench.client.get(ids[0])["reason_code"] == "ttl_expired")
    holder.send_signal(signal.SIGCONT)
    holder.sees("registered holder")


@pytest.mark.parametrize("fault", [{"init_error": fake_nvml.VERSION_MISMATCH}, {"crash": True}])
def test_with_no_nvml_of_its_own_it_uses_the_daemons_gpus_only_where_that_is_sure(bench, fault):
    bench.cards(32 * GIB, 32 * GIB).serve()
    broken = type(bench.node).create(bench.folder / "broken", [GIB])
    fake_nvml.set_faults(broken, **fault)
    env = {"GPULEDGER_SIM_DIR": str(broken.directory)}
    shows = python("print(os.environ['CUDA_VISIBLE_DEVICES'], os.environ.get('GPULEDGER_GPUS'))")
    by_uuid = bench.run("--gpus", bench.gpus[1], "--", *shows, env=env)
    by_index = bench.run("--gpus", "1", "--", *shows, env=env)
    strict = bench.run("--require-daemon", "--gpus", "1", "--", *shows, env=env)
    assert [job.wait() for job in (by_uuid, by_index, strict)] == [0, 0, 69], by_index.err
    assert by_uuid.out.split() == [bench.gpus[1]] * 2
    assert by_index.out == "1 None\n"
    assert "WARNING: cannot read the GPUs" in by_index.err


def test_with_no_nvml_of_its_own_it_takes_the_daemons_only_gpu(bench):
    bench.serve()
    job = bench.run("--dry-run", "--json", "--", "true", env={"LD_LIBRARY_PATH": ""})
    assert (job.wait(), json.loads(job.out)["gpus"]) == (0, bench.gpus)


def test_systemd_is_asked_for_time_while_queued_and_told_once_the_engine_answers(bench):
    bench.serve()
    bench.gated("first", *SMALL).sees("started")
    port, address = free_port(), str(bench.folder / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address)
        systemd.settimeout(60)

        def hears(word):
            while word not in (message := systemd.recv(4096).decode()):
                assert "READY" not in message
            return message

        command = vllm("m", "--port", port)
        job = bench.run("--memory", "8GiB", "--", *command, env={"NOTIFY_SOCKET": address})
        assert "STATUS=waiting for first" in hears("EXTEND_TIMEOUT_USEC=")
        bench.open("first")
        hears("READY=1")
        socket.create_connection(("127.0.0.1", port)).close()
        job.send_signal(signal.SIGTERM)
        hears("STOPPING=1")


@pytest.mark.parametrize("command", [("run",), ("turn", "chat")])
def test_a_socket_path_that_is_too_long_gets_one_line(bench, command):
    done = bench.cli(*command, "--socket", "/" + "x" * 200, "--", "true")
    assert (done.returncode, done.stderr.count("\n")) == (78, 1)


def test_an_inner_wrapper_does_not_wait_for_a_daemon_that_is_away(bench):
    daemon = bench.serve()
    inner = GPULEDGER, "run", "--connect-timeout", "1h", "--", "echo", "inside"
    script = 'echo started; while [ ! -e "$0" ]; do sleep 0.02; done; exec "$@"'
    command = "sh", "-c", script, bench.gate("outer"), *inner
    job = bench.run(*SMALL, "--ready-log", "^never$", "--", *command)
    job.sees("started")
    daemon.destroy()
    bench.open("outer")
    job.sees("^inside")


def test_the_rest_is_not_registered_again_as_a_fixed_claim_before_it_is_ready(bench):
    daemon = bench.serve("--turn-timeout", "1h")
    job = bench.gated("job")
    job.sees("started")
    bench.client.release_turn(bench.lease("job")["id"])
    lock = FolderLock(str(bench.run_folder))
    until(lambda: lock.take(shared=False))  # the wrapper has seen that its turn is over
    lock.release()
    daemon.destroy()
    bench.serve("--state-dir", bench.folder / "empty")
    bench.lease("job", state="running")
    bench.open("job")
    bench.lease("job", claimed_bytes={bench.gpus[0]: 0})
