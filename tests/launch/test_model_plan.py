"""`--memory auto`, the check of a size, and what the planner learns from real starts."""

import json
import os
from types import SimpleNamespace

import pytest

from gpuledger.engines import read_command
from gpuledger.launch import exits, model_plan
from gpuledger.launch.model_plan import ModelPlan
from gpuledger.launch.process.log_tail import LogTail
from gpuledger.units import GIB
from tests.harness import until
from tests.launch.driving import cache_gib, python, vllm
from tests.planning.driving import CARD
from tests.planning.models import EIGHT_B, write_model

REQUEST_GIB = 4


@pytest.fixture
def model(bench):
    """A checkpoint of 14.97 GiB. The model engine is told what else it needs."""
    return write_model(bench.folder / "model", EIGHT_B)


def serve(model, activations="1GiB", *flags):
    return vllm(model, "--sim-weights", "15GiB", "--sim-activations", activations, *flags)


def plan(bench, command):
    return json.loads(bench.cli("plan", "--json", "--", *command).stdout)["engines"][0]


def test_auto_claims_what_the_plan_says_on_a_card_that_has_room(bench, model):
    bench.cards(20 * GIB, 32 * GIB).serve()
    command = serve(model)
    job = bench.run("--memory", "auto", "--gpus", "auto", "--requests", "2", "--", *command)
    job.sees("planned .* for the model and 2 requests .*estimated")
    assert 2 * REQUEST_GIB <= cache_gib(job) < 3 * REQUEST_GIB
    assert bench.lease("model")["gpus"] == bench.gpus[1:]


def test_a_clean_start_replaces_the_estimate_at_any_size_and_outlasts_the_daemon(bench, model):
    bench.serve()
    command = serve(model, "512MiB")
    before = plan(bench, command)
    job = bench.run("--memory", "28GiB", "--", *command)
    job.sees("ready after")
    until(lambda: plan(bench, command)["basis"] == "measured")
    job.stop()
    bench.daemon.destroy()
    bench.serve()
    after = plan(bench, command)
    assert (before["basis"], after["basis"]) == ("estimated", "measured")
    assert after["margin_bytes"] < before["margin_bytes"]
    assert after["needed_bytes"] < before["needed_bytes"]
    assert plan(bench, [*command, "--max-num-seqs", "8"])["basis"] == "estimated"


def test_a_start_that_lacked_cache_teaches_the_next_but_a_disturbed_one_does_not(bench, model):
    bench.serve()
    command = serve(model, "9GiB", "--sim-gate", bench.gate("go"))
    disturbed = bench.run("--memory", "auto", "--retries", "0", "--", *command)
    disturbed.sees("Snapshot taken")
    bench.outsider("1GiB")
    bench.open("go")
    assert (disturbed.wait(), plan(bench, command)["basis"]) == (1, "estimated")
    assert bench.run("--memory", "auto", "--", *command).wait() == 1
    second = bench.run("--memory", "auto", "--", *command)
    second.sees("planned .*measured")
    assert cache_gib(second) >= REQUEST_GIB


@pytest.mark.parametrize(("size", "outcome"), [("4GiB", "short"), ("28GiB", "enough")])
def test_a_dry_run_says_whether_the_model_fits_and_refuses_nothing(bench, model, size, outcome):
    bench.serve()
    job = bench.run("--memory", size, "--dry-run", "--json", "--", *serve(model))
    assert (job.wait(), json.loads(job.out)["model"]) == (0, outcome)
    assert ("looks too small" in job.out) == (outcome == "short")


def test_a_real_run_warns_of_a_size_that_looks_too_small_and_starts_all_the_same(bench, model):
    bench.serve()
    job = bench.run("--", *vllm(model, "--gpu-memory-utilization", "0.2"))
    job.sees("warning: its size looks too small")
    job.sees("ready after")


@pytest.mark.parametrize("fault", ["missing", "hung", "not vllm"])
def test_no_fault_of_the_plan_stops_a_start(bench, model, fault):
    bench.serve()
    (model / "config.json").unlink()
    if fault == "hung":
        os.mkfifo(model / "config.json")
    command = python("print('Snapshot taken')") if fault == "not vllm" else vllm(model)
    job = bench.run("--memory", "auto", "--", *command)
    job.sees("--memory auto has no plan, so the command sizes itself")
    job.sees("Snapshot taken|Available KV cache")


def logging(bench, model, *lines):
    """A `vllm serve` that only prints these lines."""
    script = bench.folder / "vllm"
    script.write_text("\n".join(["#!/bin/sh", "cat <<'END'", *lines, "END", "exec sleep 600", ""]))
    script.chmod(0o755)
    return [script, "serve", model]


@pytest.mark.parametrize("logs_free", [True, False])
def test_what_a_neighbour_keeps_from_an_extensible_cache_is_not_learned(bench, model, logs_free):
    """The engine takes 16 GiB. Its budget is 30, but only 20 are free, and it leaves 1."""
    bench.cards(32 * GIB).serve()
    bench.outsider("11.5GiB")  # and its own context takes 0.5
    until(lambda: bench.client.status()["gpus"][0]["free_bytes"] < 21 * GIB)
    free = "Free memory on device (20.0/32.0 GiB) on startup. Desired GPU memory utilization is"
    command = logging(
        bench,
        model,
        "Available KV cache memory: 14.5 GiB",
        *[f"{free} (0.9375, 30.0 GiB)."] * logs_free,
        "Extended KV cache to 384 blocks (3.00 GiB).",
        "init engine (profile, create kv cache, warmup model) took 1 s",
    )
    bench.run("--claim", "19GiB", "--", *command, "--gpu-memory-utilization", "0.9375")
    until(lambda: plan(bench, command)["basis"] == "measured")
    found = plan(bench, command)
    assert (found["weights_bytes"] + found["overhead_bytes"]) / GIB == pytest.approx(16, abs=0.1)


def test_a_fault_in_learning_does_not_reach_the_wrapper(monkeypatch, model):
    planned = ModelPlan(SimpleNamespace(requests=1, socket=str(model / "none.sock")))
    planned._read(read_command(["vllm", "serve", str(model)], {}))
    faults = []
    monkeypatch.setattr(model_plan, "_kinds", lambda _: [CARD])
    monkeypatch.setattr(exits, "transcript", lambda _: faults.append(1) or 1 / 0)
    planned.learn(SimpleNamespace(placement=None), None, LogTail(), {"verdict": "clean"})
    assert faults == [1]


def test_a_claim_is_checked_against_a_cache_that_the_flags_fix(bench, model):
    bench.serve()
    command = serve(model, "1GiB", "--kv-cache-memory-bytes", "5G")
    job = bench.run("--claim", "18GiB", "--dry-run", "--json", "--", *command)
    assert (job.wait(), json.loads(job.out)["model"]) == (0, "short")
