"""`--keep-room`, `--priority` and `--gpus auto`, with real wrappers and model engines."""

import json
import re
import signal
import sys

import pytest

from gpuledger.units import GIB
from tests.daemon.holders import holder, running
from tests.harness import until
from tests.launch.driving import cache_gib, python, vllm

KEEP = ("--keep-room", "5m")
SHOW = python("print('sees', os.environ['CUDA_VISIBLE_DEVICES']); time.sleep(600)")


def chat(bench, *flags):
    return bench.run("--memory", "20GiB", *flags, "--", *vllm("chat"))


def batch(bench):
    job = bench.gated("batch", "--claim", "20GiB", "--wait", "10m")
    job.sees("waiting for room")
    return job


@pytest.mark.parametrize(("flags", "victim"), [(KEEP, "engine"), (KEEP, "wrapper"), ((), "engine")])
def test_a_crashed_engine_restarts_into_its_room_past_a_waiting_job(bench, flags, victim):
    bench.serve()
    first = chat(bench, *flags)
    first.sees("ready after")
    job = batch(bench)
    worker = first.sees(r"EngineCore\S* pid=(\d+)")[1]
    bench.job("kill", "-KILL", worker if victim == "engine" else first.pid)
    until(lambda: "chat" not in bench.leases())
    if flags:
        assert cache_gib(chat(bench, *flags)) == cache_gib(first)
        assert job.out == ""
    else:
        job.sees("started")
        bench.open("batch")
        assert chat(bench, "--wait", "0").wait() == 75


def test_kept_room_that_nobody_takes_is_named_in_a_refusal_and_then_freed(bench):
    bench.serve()
    bench.run("--name", "gone", "--claim", "20GiB", "--keep-room", "5m", "--", "true").wait()
    refused = chat(bench, "--wait", "0")
    assert refused.wait() == 75
    refused.sees(r"^ +gone +20\.0 GiB +reservation")
    assert bench.run("--dry-run", "--name", "gone", "--claim", "20GiB", "--", "true").wait() == 0
    bench.run("--name", "gone", "--claim", "20GiB", "--keep-room", "1s", "--", "true").wait()
    chat(bench, "--wait", "10m").sees("ready after")
    assert bench.logged("reservation_ended")[-1]["why"] == "its time is up"


def test_a_successor_that_is_queued_before_its_predecessor_stops_gets_the_room_first(bench):
    bench.serve()
    old = chat(bench, *KEEP)
    old.sees("ready after")
    job = batch(bench)
    new = chat(bench, *KEEP, "--wait", "10m")
    new.sees("waiting for room")
    old.send_signal(signal.SIGTERM)
    new.sees("ready after")
    assert job.out == ""


def test_a_script_keeps_no_room_from_the_engine_that_takes_its_lease_over(bench):
    bench.serve()
    script = " ".join(map(str, vllm("$MODEL", "--gpu-memory-utilization", "0.9")))
    job = bench.run(*KEEP, "--wait", "0", "--", "sh", "-c", script, env={"MODEL": "chat"})
    job.sees("ready after")
    assert bench.client.status()["reservations"] == []


def test_a_higher_priority_starts_first_and_the_other_is_told(bench):
    bench.serve()
    bench.gated("first", "--claim", "1GiB").sees("started")
    low = bench.gated("low", "--claim", "1GiB", "--priority", "-1")
    low.sees("waiting for first")
    high = bench.gated("high", "--claim", "1GiB", "--priority", "5")
    until(lambda: re.search("behind high.*priority of 5", bench.lease("low")["reason"]))
    bench.open("first")
    high.sees("started")
    assert low.out == ""


def test_engines_launched_together_spread_over_unequal_cards_with_their_solo_caches(bench):
    bench.cards(32 * GIB, 32 * GIB, 80 * GIB).serve()
    auto = "--gpus", "auto", "--memory"
    pair = bench.run(*auto, "16GiB", "--", *vllm("pair", "-tp", "2"))
    bench.lease("pair")  # a single engine that came first could take one of the two equal cards
    others = [bench.run(*auto, "30GiB", "--", *vllm(name)) for name in ("a", "b")]
    for job in (pair, *others):
        job.sees("ready after")
    leases = bench.leases()
    assert [leases[name]["gpus"] for name in ("pair", "a", "b")] == [
        bench.gpus[:2],
        bench.gpus[2:],
        bench.gpus[2:],
    ]
    assert [cache_gib(job) for job in (pair, *others)] == [14.5, 28.5, 28.5]


@pytest.mark.parametrize(
    ("flags", "env", "index"),
    [((), {}, 2), (("--placement", "pack"), {}, 0), ((), {"CUDA_VISIBLE_DEVICES": "0,1"}, 1)],
)
def test_the_command_is_shown_the_chosen_gpu_as_a_dry_run_foretold(bench, flags, env, index):
    bench.cards(*[32 * GIB] * 3).serve()
    running(bench, "a", 20 * GIB, 0)
    running(bench, "b", 10 * GIB, 0, gpu=1)
    options = "--gpus", "auto", "--claim", "8GiB", *flags
    dry = bench.run(*options, "--dry-run", "--json", "--", *SHOW, env=env)
    assert (dry.wait(), json.loads(dry.out)["gpus"]) == (0, [bench.gpus[index]])
    job = bench.run(*options, "--", *SHOW, env=env)
    assert job.sees(r"sees (\S+)")[1] == bench.gpus[index]
    job.sees(f"is placed on GPU {index}")


def test_a_restart_goes_back_to_its_kept_room_as_a_dry_run_foretold(bench):
    bench.cards(32 * GIB, 32 * GIB).serve()
    running(bench, "a", 8 * GIB, 0)
    options = "--name", "chat", "--claim", "8GiB", *KEEP
    bench.run(*options, "--gpus", "0", "--", "true").wait()
    until(lambda: "chat" not in bench.leases())
    dry = bench.run(*options, "--gpus", "auto", "--dry-run", "--json", "--", *SHOW)
    assert (dry.wait(), json.loads(dry.out)["gpus"]) == (0, bench.gpus[:1])
    assert (
        bench.run(*options, "--gpus", "auto", "--", *SHOW).sees(r"sees (\S+)")[1] == bench.gpus[0]
    )


def test_a_card_on_which_its_fraction_is_below_its_floor_is_no_candidate(bench):
    bench.cards(80 * GIB, 16 * GIB).serve()
    running(bench, "a", 70 * GIB, 0)
    size = "--claim", "0.5", "--min-memory", "12GiB"
    assert bench.run("--gpus", "auto", *size, "--wait", "0", "--", "true").wait() == 75


def test_with_no_daemon_it_takes_the_freest_card_and_later_registers_there(bench):
    bench.cards(32 * GIB, 32 * GIB)
    first = bench.alone("--gpus", "auto", "--memory", "8GiB", "--", *vllm("a"))
    second = bench.alone("--gpus", "auto", "--memory", "8GiB", "--", *vllm("b"))
    for job in (first, second):
        job.sees("ready after")
    bench.serve()
    leases = [bench.lease(name, state="running") for name in "ab"]
    assert sorted(uuid for lease in leases for uuid in lease["gpus"]) == sorted(bench.gpus)
    assert all(min(lease["used_bytes"].values()) > 8 * GIB for lease in leases)


def test_a_refusal_says_which_other_gpu_has_room(bench):
    bench.cards(32 * GIB, 32 * GIB).serve()
    running(bench, "a", 20 * GIB, 0)
    job = chat(bench, "--wait", "0")
    assert job.wait() == 75
    job.sees("There is room on GPU 1")


def test_more_gpus_than_there_are_is_refused_for_good(bench):
    bench.serve()
    job = bench.run("--gpus", "auto", "--", *vllm("pair", "-tp", "2"))
    assert job.wait() == 78
    job.sees("needs more GPUs of one model")


def test_python_takes_auto_a_priority_and_labels_and_wakes_with_no_size(bench):
    bench.cards(32 * GIB, 32 * GIB).serve()
    holder(bench).ask("a", bench.gpus[:1], bytes=20 * GIB).granted().call("ready")
    program = """if True:
        import gpuledger, sys
        terms = {"memory": "20GiB", "gpus": "auto", "priority": 3, "labels": {"a": "b"}}
        with gpuledger.lease("job", **terms) as x:
            x.ready()
            with x.turn(memory="1GiB"): pass
            with x.turn(wake=True): pass
            print(*x.gpus, x.bytes >> 30, flush=True)
            sys.stdin.read()
    """
    env = {"CUDA_VISIBLE_DEVICES": ",".join(bench.gpus)}
    bench.spawn(sys.executable, "-c", program, env=env).says(f"{bench.gpus[1]} 20")
    assert bench.lease("job", priority=3, labels={"a": "b"})["asleep"] is False


def test_gpus_all_claims_and_shows_every_gpu(bench):
    bench.cards(32 * GIB, 32 * GIB).serve()
    shows = python("print(*map(os.getenv, sys.argv[1:]))", "CUDA_VISIBLE_DEVICES", "GPULEDGER_GPUS")
    job = bench.run("--gpus", "all", "--", *shows, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert (job.wait(), job.out) == (0, f"0,1 {','.join(bench.gpus)}\n"), job.err
