"""`--exact` and `--overlap`, with the model engine, which corrects as the plugins do."""

import json
import os
import signal
import sys

import pytest

from gpuledger.daemon.bundle import NAME
from gpuledger.units import GIB
from tests.harness import UNSHARE, needs_namespaces, until
from tests.launch.driving import cache_gib, python, vllm

SOLO_GIB = 6.5
SIZE = ("--memory", "8GiB")


def gated(bench, name, *flags, engine=(), **options):
    command = vllm(name, "--sim-gate", bench.gate(name), *engine)
    return bench.run(*SIZE, *flags, "--", *command, **options)


@pytest.mark.parametrize(("held", "stock_gib"), [("6GiB", 4.5), ("3.5GiB", 7.0)])
def test_a_neighbour_changes_the_cache_and_with_exact_it_does_not(bench, held, stock_gib):
    bench.serve()
    for name, flags, expected_gib in [("stock", [], stock_gib), ("exact", ["--exact"], SOLO_GIB)]:
        neighbour = bench.outsider("4GiB")
        job = gated(bench, name, *flags)
        job.sees("Snapshot taken")
        neighbour.hold(held)
        bench.open(name)
        assert cache_gib(job) == expected_gib
        job.sees("ready after")
    assert "its measurement was corrected by" in job.err
    lease = bench.lease("exact", state="running", kv_cache_bytes=SOLO_GIB * GIB)
    assert (lease["verdict"], lease["overlapped"]) == ("corrected", False)
    assert lease["corrected_bytes"] == {bench.gpus[0]: (SOLO_GIB - stock_gib) * GIB}


def test_each_rank_corrects_for_its_own_gpu_and_the_last_ends_the_turn(bench):
    bench.cards(32 * GIB, 32 * GIB).serve()
    # A command that hides its log and its port leaves only the ranks to say that it is ready.
    quiet = bench.folder / "vllm"
    quiet.write_text(f'#!/bin/sh\nexec {bench.node.directory}/bin/vllm "$@" --port 0 >"$0.log"\n')
    quiet.chmod(0o755)
    command = [quiet, *vllm("m", "-tp", "2", "--sim-gate", bench.gate("m"))[1:]]
    job = bench.run(*SIZE, "--exact", "--gpus", "1,0", "--", *command)
    log = bench.folder / "vllm.log"
    until(lambda: log.exists() and "Snapshot taken" in log.read_text())
    bench.outsider("3GiB", "--gpu", "1")
    assert bench.lease("m")["state"] == "starting"
    bench.open("m")
    job.sees("ready after")
    assert bench.lease("m")["corrected_bytes"] == {bench.gpus[0]: 0, bench.gpus[1]: 3 * GIB}
    assert "Available KV cache memory: 6.50 GiB" in log.read_text()


def test_two_engines_of_one_lease_on_one_gpu_do_not_end_its_turn_early(bench):
    bench.serve()
    first, second = (
        " ".join(map(str, vllm(name, "--gpu-mem", "0.25", "--sim-gate", bench.gate(name))))
        for name in ("first", "second")
    )
    script = f'{first} & while [ ! -e "$0" ]; do sleep 0.02; done; {second} | sed -u "s/^/2: /"'
    flags = "--name", "pair", "--claim", "20GiB", "--exact", "--ready-log", "^2: .*init engine"
    job = bench.run(*flags, "--", "sh", "-c", script, bench.gate("next"))
    bench.open("first")
    job.sees("Starting vLLM server")
    bench.open("next")
    job.sees("^2: .*Snapshot taken")
    bench.outsider("2GiB")
    assert bench.lease("pair")["state"] == "starting"
    bench.open("second")
    job.sees("^2: .*Available KV cache memory: 6.50 GiB")
    assert bench.lease("pair", state="running")["verdict"] == "corrected"


def test_two_engines_of_one_lease_that_load_at_once_are_not_called_corrected(bench):
    bench.serve()
    small, large = (
        " ".join(map(str, vllm(name, "--gpu-mem", share, "--sim-profile-gate", bench.gate(name))))
        for name, share in (("small", "0.15"), ("large", "0.45"))
    )
    script = f"{small} & {large} & wait"
    job = bench.run("--name", "pair", "--claim", "20GiB", "--exact", "--", "sh", "-c", script)
    job.sees("(?s)Weights loaded.*Weights loaded")
    bench.outsider("2GiB")
    bench.open("small")  # in this order both survive
    job.sees("init engine")
    bench.open("large")
    job.sees("not corrected: two of its engines measured on one GPU at once")
    assert bench.lease("pair", state="running")["verdict"] == "disturbed"


def test_overlapping_starts_load_together_and_an_ordinary_one_waits_for_them(bench):
    bench.serve()
    jobs = [gated(bench, name, "--overlap") for name in "ab"]
    for job in jobs:
        job.sees("Snapshot taken")
    ordinary = gated(bench, "ordinary")
    ordinary.sees("waiting for [ab] to finish starting")
    bench.open("a", "b", "ordinary")
    assert [cache_gib(job) for job in (*jobs, ordinary)] == [SOLO_GIB] * 3
    verdicts = [bench.lease(name, state="running")["verdict"] for name in ("a", "b", "ordinary")]
    assert verdicts == ["corrected", "corrected", "clean"]


def test_a_start_that_shared_its_turn_uncorrected_says_so_and_is_tried_again_alone(bench):
    bench.serve()
    command = " ".join(map(str, vllm("m", "--gpu-mem", "0.25", "--sim-gate", bench.gate("m"))))
    script = bench.folder / "serve.sh"
    script.write_text(f"#!/bin/sh\nunset GPULEDGER_EXACT\nexec {command}\n")
    script.chmod(0o755)
    flags = "--name", "m", "--claim", "8GiB", "--ready-log", "init engine", "--overlap"
    job = bench.run(*flags, "--", script)
    job.sees("stopped and run a second time")
    job.sees("Snapshot taken")
    bench.outsider("2GiB")
    bench.open("m")
    job.sees(r"(?s)not corrected: no rank .* started again, alone.*ready after")
    job.sees(r"(?s)memory: 4.50 GiB.*memory: 6.50 GiB")
    turns = bench.client.history(kind="turn")["entries"]
    assert sorted(turn["verdict"] for turn in turns) == ["clean", "disturbed"]
    assert not bench.lease("m", state="running")["overlapped"]


def test_a_cache_that_no_longer_fits_is_left_smaller_and_not_called_corrected(bench):
    bench.serve()
    neighbour = bench.outsider("22GiB")
    job = gated(bench, "m", "--exact")
    job.sees("Snapshot taken")
    neighbour.hold("25GiB")
    bench.open("m")
    assert cache_gib(job) == SOLO_GIB - 3
    job.sees("not corrected: others took 3.0 GiB, so its full cache no longer fits")
    assert bench.lease("m")["verdict"] == "disturbed"


def test_a_daemon_that_restarts_in_mid_start_still_gives_the_figure(bench):
    daemon = bench.serve()
    job = gated(bench, "m", "--exact")
    job.sees("Snapshot taken")
    daemon.send_signal(signal.SIGKILL)
    bench.outsider("2GiB")
    bench.serve()
    bench.open("m")
    assert cache_gib(job) == SOLO_GIB


def test_a_daemon_that_has_forgotten_the_lease_stops_no_engine(bench):
    daemon = bench.serve()
    job = gated(bench, "m", "--exact")
    job.sees("Snapshot taken")
    daemon.destroy()
    bench.serve("--state-dir", bench.folder / "empty")
    bench.lease("m", state="starting")
    bench.open("m")
    assert cache_gib(job) == SOLO_GIB
    job.sees("its measurement was not corrected")
    assert bench.lease("m", state="running")["corrected_bytes"] is None


def test_with_no_daemon_it_says_so_and_starts(bench):
    job = bench.alone(*SIZE, "--overlap", "--", *vllm("m"))
    assert cache_gib(job) == SOLO_GIB
    assert "with no lease, its measurement is not corrected" in job.err


@needs_namespaces
def test_where_nvml_does_not_show_the_engine_it_is_left_alone_and_that_is_said_once(bench):
    bench.cards(32 * GIB, 32 * GIB).serve(prefix=UNSHARE)
    job = gated(bench, "m", "--overlap", engine=["-tp", "2"])
    job.sees("Snapshot taken")
    bench.outsider("2GiB")
    bench.open("m")
    assert cache_gib(job) == SOLO_GIB - 2
    job.sees("not corrected: NVML does not show")
    lease = bench.lease("m", state="running")
    assert (lease["verdict"], lease["overlapped"]) == ("unknown", False)
    assert job.err.count("not corrected") == 1


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (["llama-server", "-m", "f.gguf"], "there is no plugin for llama-server"),
        (["env", "PYTHONPATH=/x", "vllm", "serve", "m"], "the command resets PYTHONPATH"),
    ],
)
def test_what_cannot_be_corrected_takes_an_ordinary_turn(bench, command, why):
    job = bench.run("--dry-run", "--overlap", "--", *command)
    job.sees(f"takes an ordinary turn, uncorrected: {why}")


LOOK = """
import importlib.metadata, json
(point,) = importlib.metadata.entry_points(group="vllm.general_plugins")
point.load()()
folder = os.environ["GPULEDGER_EXACT"]
print(json.dumps({
    "folder": folder,
    "path": os.environ["PYTHONPATH"],
    "plugins": os.environ.get("VLLM_PLUGINS"),
    "importable": sorted(name for name in os.listdir(folder) if not name.endswith(".note")),
    "imported": [name for name in sys.modules if name.startswith(("gpuledger", "yaml", "pynvml"))],
}))
"""


@pytest.mark.parametrize("listed", [None, "lora"])
def test_the_launcher_brings_the_plugin_and_shadows_nothing(bench, listed):
    bench.serve()
    other_version = bench.folder / "site" / "gpuledger"
    other_version.mkdir(parents=True)
    (other_version / "__init__.py").write_text("raise SystemExit('the wrong one')")
    env = {"PYTHONPATH": str(other_version.parent)} | ({"VLLM_PLUGINS": listed} if listed else {})
    launcher = sys.executable, "-S", "-I", bench.run_folder / NAME
    job = bench.job(*launcher, "run", "--exact", "--", *python(LOOK), env=env)
    assert job.wait() == 0, job.err
    seen = json.loads(job.out)
    assert seen["path"] == f"{other_version.parent}:{seen['folder']}"
    assert seen["plugins"] == (listed and "lora,gpuledger_exact,gpuledger")
    assert [name.split("-")[0] for name in seen["importable"]] == [
        "_gpuledger_exact",
        "gpuledger_exact",
    ]
    assert seen["imported"] == []
    assert not os.path.exists(seen["folder"])
    assert "layout is not known (ModuleNotFoundError: No module named 'vllm')" in job.err


def test_a_stop_signal_just_before_the_start_leaves_no_plugin_behind(bench):
    bench.serve()
    job = gated(bench, "m", "--exact")
    while not any(bench.folder.glob("gpuledger-exact-*")):  # `until` would sleep through it
        assert job.poll() is None, job.err
    job.stop()
    assert list(bench.folder.glob("gpuledger-exact-*")) == []


def test_a_stop_signal_ends_a_wrapper_whose_plugin_is_stuck_on_the_disk(bench):
    bench.serve()
    stuck = (
        "import sys, time, gpuledger.cli, gpuledger.correction.plugin as plugin;"
        "plugin.unpack = lambda _: (print('stuck', flush=True), time.sleep(3600));"
        "sys.exit(gpuledger.cli.main())"
    )
    job = bench.job(sys.executable, "-c", stuck, "run", *SIZE, "--exact", "--", *vllm("m"))
    job.sees("stuck")
    assert job.stop() == 128 + signal.SIGTERM
