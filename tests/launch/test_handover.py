"""A lease that changes hands: a late daemon, a signal that is survived, a release that is lost."""

import signal
import types

import pytest

from gpuledger.client import Refused
from gpuledger.client.runner import Driver
from gpuledger.client.session import Session
from gpuledger.client.socket_lock import SocketLock
from gpuledger.units import GIB
from tests import fake_nvml
from tests.daemon.holders import holder
from tests.harness import until
from tests.launch.driving import cache_gib, python, vllm

ALONE = ("--connect-timeout", "0")
SMALL = ("--claim", "1GiB")

SURVIVOR = """
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: print("survived", signal.Signals(number).name))
print("up")
time.sleep(600)
"""


def test_a_start_that_began_with_no_daemon_gets_the_first_turn(bench):
    first = bench.alone("--memory", "8GiB", "--", *vllm("a", "--sim-gate", bench.gate("a")))
    first.sees("Snapshot taken")
    second = bench.run("--connect-timeout", "5m", "--memory", "8GiB", "--", *vllm("b"))
    second.sees("waiting for a daemon")
    first.send_signal(signal.SIGSTOP)  # so that it loses the race to the daemon
    bench.serve()
    second.sees("waiting for a start that began with no daemon")
    first.send_signal(signal.SIGCONT)
    second.sees("waiting for a to finish starting")
    assert second.out == ""
    bench.open("a")
    assert cache_gib(first) == cache_gib(second) == 6.5


def test_a_turn_waits_for_a_start_that_began_while_the_daemon_was_away(bench):
    daemon = bench.serve()
    blocker = bench.client.create("blocker", bench.gpus, bytes=GIB)
    queued = bench.gated("queued", *SMALL)
    queued.sees("waiting for blocker")
    daemon.destroy()
    unleased = bench.gated("unleased", *ALONE, *SMALL)
    unleased.sees("started")
    unleased.send_signal(signal.SIGSTOP)  # it cannot register, so only its lock holds the turn up
    bench.serve()
    bench.client.release(blocker["id"], freed=True)
    queued.sees("waiting for another start")
    assert queued.out == ""
    unleased.send_signal(signal.SIGCONT)
    bench.open("unleased")
    queued.sees("started")


def test_a_turn_waits_for_such_a_start_that_registers_during_a_drain(bench):
    daemon = bench.serve()
    blocker = holder(bench).ask("blocker", bench.gpus, bytes=GIB).granted().take(GIB)
    queued = bench.gated("queued", *SMALL)
    queued.sees("waiting for blocker")
    daemon.destroy()
    unleased = bench.gated("unleased", *ALONE, *SMALL)
    unleased.sees("started")
    unleased.send_signal(signal.SIGSTOP)
    bench.serve()
    bench.client.release(bench.lease("blocker")["id"])
    unleased.send_signal(signal.SIGCONT)
    unleased.sees("registered")
    blocker.kill()
    queued.sees("waiting for unleased to finish starting")
    assert queued.out == ""


def test_a_start_on_an_unreadable_gpu_holds_up_no_start_on_a_healthy_one(bench):
    bench.cards(32 * GIB, 32 * GIB)
    blind = bench.gated("blind", *ALONE, *SMALL, "--gpus", "1", env={"LD_LIBRARY_PATH": ""})
    blind.sees("started")
    bench.serve()
    healthy = bench.gated("healthy", *SMALL)
    healthy.sees("started")
    assert "WARNING" not in healthy.err


def test_an_engine_registers_once_its_gpu_can_be_read_again_and_warns_once(bench):
    daemon = bench.serve("--unreadable-timeout", "1s")
    job = bench.gated("job", *SMALL, "--gpus", "0")
    job.sees("started")
    lease_id = bench.lease("job", state="starting")["id"]
    job.send_signal(signal.SIGSTOP)
    daemon.destroy()
    bench.serve("--unreadable-timeout", "1s", "--state-dir", bench.folder / "empty")
    fake_nvml.set_faults(bench.node, crash=True)
    probe = until(lambda: bench.gpu()["stale"] and refusal_code(bench))
    assert probe == "gpu_unreadable"
    job.send_signal(signal.SIGCONT)
    job.sees("runs on, with no lease: .* unreadable")
    fake_nvml.set_faults(bench.node)
    assert bench.lease("job", state="starting")["id"] != lease_id
    assert job.err.count("runs on, with no lease") == 1


def refusal_code(bench):
    try:
        lease = bench.client.create("probe", bench.gpus, bytes=GIB)
    except Refused as error:
        return error.code
    return bench.client.get(lease["id"], wait_seconds=60)["reason_code"]


def survivor(bench):
    bench.serve()
    job = bench.run("--name", "repl", *SMALL, "--ready-log", "up", "--", *python(SURVIVOR))
    job.sees("ready after")
    return job, bench.lease("repl", state="running")["id"]


@pytest.mark.fresh_clients
def test_a_sigint_that_the_command_survives_leaves_its_lease_alone(bench):
    job, lease_id = survivor(bench)
    job.send_signal(signal.SIGINT)
    job.sees("survived SIGINT")
    bench.gated("next", *SMALL).sees("started")
    assert bench.client.get(lease_id)["state"] == "running"
    job.send_signal(signal.SIGTERM)
    until(lambda: bench.client.get(lease_id)["reason_code"] == "released")


@pytest.mark.fresh_clients
def test_a_command_that_outlives_the_drain_of_a_sigterm_is_registered_again(bench):
    job, lease_id = survivor(bench)
    job.send_signal(signal.SIGTERM)
    job.sees("registered repl")
    lease = bench.lease("repl", state="running")
    assert lease["id"] == lease_id  # so the command's GPULEDGER_LEASE is good again
    assert lease["claimed_bytes"] == {bench.gpus[0]: GIB}


def test_a_second_start_does_not_ask_until_a_lost_release_is_acknowledged(bench):
    daemon = bench.serve()
    fields = {"name": "big", "gpus": bench.gpus, "bytes": 20 * GIB}
    driver = Driver(bench.socket, 60)
    owner = types.SimpleNamespace(request=lambda status: fields, warn=print)
    session = Session(owner, driver.waiter(lambda: False, print), SocketLock(driver.client))
    driver.run(session.acquire())
    old_id = session.lease["id"]
    daemon.destroy()
    assert driver.run(session.release()) is None
    bench.serve()
    assert bench.client.get(old_id)["state"] == "starting", "the control: the release was lost"
    driver.run(session.acquire())
    assert [lease["id"] for lease in bench.ledger()] == [session.lease["id"]] != [old_id]
    driver.run(session.release())


def test_a_wait_for_a_neighbours_later_turn_does_not_call_it_a_start(bench):
    bench.serve()
    bench.open("chat")
    bench.gated("chat", *SMALL).sees("ready after")
    bench.client.turn(bench.lease("chat", state="running")["id"])
    bench.lease("chat", state="starting")
    bench.gated("next", *SMALL).sees(r"waiting for chat to finish its turn \(")
