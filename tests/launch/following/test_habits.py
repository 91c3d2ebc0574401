"""Scripts that work unfollowed, and must work followed: job control, `su`, their own lease."""

import os
import re
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest

from gpuledger.client.runner import Driver
from gpuledger.launch.following.shared_turn import SharedTurn
from gpuledger.units import GIB
from tests.harness import GPULEDGER, needs_root, until
from tests.launch import stand_ins
from tests.launch.following.test_following import SOLO, engine, engine_pid, is_paused, wait_for


def behind_another_start(bench, script):
    """Run the script so that its engine is paused for a while, and then let it go."""
    bench.serve()
    job = bench.run("--", "bash", "-c", f"echo begun; {wait_for(bench, 'go')}; {script}")
    job.sees("begun")
    bench.gated("slow", "--claim", "1GiB").sees("waiting for command")
    bench.open("go")
    job.sees("waiting for slow")
    assert is_paused(engine_pid(job))
    bench.open("slow")
    return job


@pytest.mark.parametrize(
    "script",
    [
        "set -m; {a} & fg %1",
        "set -em; {a}; exit",
        "set -m; {a} & {b} & wait $!",
        pytest.param("runuser -m -u root -- env PATH=$PATH {a}; exit", marks=needs_root),
    ],
)
def test_a_parent_that_notices_a_stopped_child_does_not_notice_the_pause(bench, script):
    job = behind_another_start(bench, script.format(a=engine("a"), b=engine("b")))
    count = 1 + ("{b}" in script)
    until(lambda: job.poll() is not None or len(re.findall(SOLO, job.err)) == count)
    assert job.poll() is None, job.err
    assert not any(is_paused(p.pid) for p in psutil.Process(job.pid).children(recursive=True))


def test_a_script_that_uses_its_lease_keeps_it(bench):
    bench.serve()
    turn = f'{GPULEDGER} turn "$GPULEDGER_LEASE" --claim 9GiB -- true'
    script = bench.folder / "start.sh"
    script.write_text(f"{engine('chat')} &\n{wait_for(bench, 'go')}\n{turn}\necho gave $?\nwait\n")
    job = bench.run("--", "sh", script)
    job.sees(SOLO)
    bench.open("go")
    assert job.sees(r"gave (\d+)")[1] == "0", job.err
    assert [x["claimed_bytes"] for x in bench.ledger()] == [{bench.gpus[0]: 9 * GIB}]


def test_a_comment_is_no_use_of_the_lease(bench):
    bench.serve()
    bench.run("--", "sh", "-c", f"# usage: gpuledger run -- this\n{engine('chat')}").sees(SOLO)
    assert list(bench.leases()) == ["chat"]


def test_an_engine_starts_in_a_turn_that_its_script_has_taken(bench):
    bench.serve()
    turn = f"{GPULEDGER} turn $GPULEDGER_LEASE -- {engine('chat')}"
    job = bench.run(
        "--claim", "9GiB", "--ready-log", "begun", "--", "sh", "-c", f"echo begun; {turn}"
    )
    job.sees("Available KV cache memory: 6.50 GiB")


def test_a_restart_does_not_lose_its_room_to_a_waiter(bench):
    bench.serve()
    job = bench.run("--wait", "0", "--", "sh", "-c", f"while :; do {engine('a', share=0.6)}; done")
    job.sees("ready after")
    bench.gated("waiter", "--claim", "20GiB", "--wait", "5m")
    bench.lease("waiter", state="queued")
    os.kill(engine_pid(job), signal.SIGTERM)
    until(lambda: job.err.count("ready after") == 2 or bench.lease("waiter")["state"] != "queued")
    assert bench.lease("waiter")["state"] == "queued"


def test_a_script_gets_the_room_that_it_kept_on_a_full_card(bench):
    bench.serve()
    bench.gated("other", "--claim", "23GiB").sees("started")
    bench.open("other")
    for _ in range(2):
        job = bench.run("--keep-room", "5m", "--wait", "0", "--", "sh", "-c", engine("chat"))
        job.sees(SOLO)
        assert not bench.client.status()["reservations"]
        job.stop()
        until(lambda: bench.client.status()["reservations"])


def test_a_container_that_a_script_starts_is_not_taken_for_its_engine(bench):
    bench.serve()
    stand_ins.install(bench)
    script = "PORT=0 docker container run --gpus all image vllm serve $MORE m; exit"
    job = bench.run("--", "sh", "-c", script)
    job.sees("outside the lease|has started")
    assert "has started" not in job.err


def test_a_supervisor_that_is_up_outlives_a_refusal_and_keeps_its_status(bench):
    bench.serve()
    bench.outsider("20GiB")
    (importing := bench.folder / "vllm").write_text("import time; time.sleep(600)")
    big = f"{sys.executable} {importing} serve big --gpu-memory-utilization 0.6"
    script = f"echo up; {wait_for(bench, 'go')}; {big} || echo carried on"
    job = bench.run("--wait", "0", "--ready-log", "up", "--", "sh", "-c", script)
    job.sees("ready after")
    bench.open("go")
    assert (job.wait(), job.out) == (0, "up\ncarried on\n")
    assert "no room for big" in job.err


def test_a_helper_file_can_use_the_variables_after_the_lease_is_replaced(bench):
    bench.serve()
    helper, script = bench.folder / "helper.sh", bench.folder / "start.sh"
    helper.write_text(
        f'{wait_for(bench, "go")}; {GPULEDGER} turn "$GPULEDGER_LEASE" --claim 9GiB -- true\n'
        "echo gave $?\n"
    )
    script.write_text(f"sh {helper} &\n{engine('a')}\n{engine('b')}\n")
    job = bench.run("--", "sh", script)
    job.sees(SOLO)
    os.kill(engine_pid(job), signal.SIGTERM)
    until(lambda: len(re.findall(SOLO, job.err)) == 2)
    bench.open("go")
    assert job.sees(r"gave (\d+)")[1] == "0", job.err
    claims = [(x["name"], x["claimed_bytes"]) for x in bench.ledger()]
    assert claims == [("b", {bench.gpus[0]: 9 * GIB})]


def test_the_size_that_was_given_is_kept_from_one_model_to_the_next(bench):
    bench.serve()
    script = f"{engine('a', share=0.5)}; {engine('b')}"
    job = bench.run("--claim", "20GiB", "--wait", "0", "--", "sh", "-c", script)
    job.sees("ready after")
    bench.gated("waiter", "--claim", "20GiB", "--wait", "5m")
    bench.lease("waiter", state="queued")
    os.kill(engine_pid(job), signal.SIGTERM)
    job.sees(f"{SOLO}|no room")
    assert bench.lease("waiter")["state"] == "queued"


def test_the_restart_of_an_engine_that_slept_claims_its_whole_size_again(bench):
    bench.serve()
    job = bench.run("--", "sh", "-c", f"while :; do {engine('chat')}; done")
    job.sees(SOLO)
    assert bench.job(GPULEDGER, "turn", "chat", "--claim", "1GiB", "--", "true").wait() == 0
    os.kill(engine_pid(job), signal.SIGTERM)
    until(lambda: len(re.findall(SOLO, job.err)) == 2)
    assert bench.lease("chat", state="running")["claimed_bytes"] == {bench.gpus[0]: 8 * GIB}


@pytest.mark.parametrize("use", ["", ": $GPULEDGER_LEASE;"])
def test_each_exit_under_a_lease_that_stays_is_recorded_once(bench, use):
    bench.serve()
    script = f"{use} {engine('a')}; {engine('a', '--sim-weights', '9GiB')}; {engine('a')}"
    job = bench.run("--name", "a", "--claim", "9GiB", "--", "sh", "-c", script)
    job.sees(SOLO)
    os.kill(engine_pid(job), signal.SIGTERM)
    until(lambda: len(re.findall(SOLO, job.err)) == 2)
    assert bench.lease("a")["turn"] == 3
    job.stop()

    def exits():
        entries = bench.client.history(lease="a", kind="exit")["entries"]
        return sorted((x["outcome"], x.get("failure"), x["count"]) for x in entries)

    until(lambda: any(outcome == "stopped" for outcome, _, _ in exits()))
    assert exits() == [("failed", "no_kv_memory", 1), ("stopped", None, 1), ("unknown", None, 1)]


def test_a_restart_while_the_daemon_is_away_waits_for_the_start_lock(bench):
    daemon = bench.serve()
    job = bench.alone("--", "sh", "-c", f"while :; do {engine('chat')}; done")
    job.sees(SOLO)
    daemon.kill()
    daemon.wait()
    bench.gated("slow", "--connect-timeout", "0").sees("started")
    os.kill(engine_pid(job), signal.SIGTERM)
    job.sees("waiting for another start|WITHOUT a turn")
    assert is_paused(engine_pid(job, 2))
    bench.open("slow")
    until(lambda: job.err.count("ready after") == 2)


def test_a_grant_that_is_heard_of_late_is_not_taken_for_the_scripts_turn(bench):
    bench.serve()
    lease = bench.client.create("chat", bench.gpus, bytes=GIB)
    bench.lease("chat", state="starting")
    bench.client.ready(lease["id"])
    session = SimpleNamespace(ticket=SimpleNamespace(id=lease["id"], token=lease["token"]))
    turn = SharedTurn(Driver(bench.client.socket, 10), session, print)
    turn.take(lambda: False).result()
    session.lease = bench.client.get(lease["id"]) | {"turn_seconds": 60}
    assert not turn.is_overtaken(1)
    session.lease["turn"] += 1
    assert turn.is_overtaken(1)
    turn.close()
