"""Replays recordings of real cards, and rehearses the suite that makes them on a simulated one."""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpuledger.api.codes import State
from gpuledger.sim import SimulatedNode
from gpuledger.units import CONTEXT_BYTES, GIB
from tests import fake_nvml
from tests.real_gpu.probe import SKIPPED
from tests.real_gpu.recorder import timings
from tests.real_gpu.replay import replay, shortfalls

ROOT = Path(__file__).parents[3]
SUITE = ROOT / "tests" / "real_gpu"
UNLISTED_BYTES = fake_nvml.DEFAULT.context_bytes
NO_RECORDING = pytest.param(None, marks=pytest.mark.skip(reason="no real card has been recorded"))


@pytest.mark.parametrize(
    "name", sorted(path.name for path in SUITE.glob("recordings/*.json")) or [NO_RECORDING]
)
def test_the_ledger_judges_a_real_cards_start_and_drain_rightly(name):
    figures = json.loads((SUITE / "recordings" / name).read_text())
    assert figures["simulated"] is False
    assert shortfalls(figures) == []


def stand_ins(folder, library):
    """A card of 24 GiB, and an environment in which NVML and torch are stand-ins for it."""
    node = SimulatedNode.create(folder / "node", [24 * GIB])
    shutil.copy(SUITE / "rehearsal_torch.py", folder / "torch.py")
    # The suite drops GPULEDGER_SIM_DIR from its children's environment.
    (folder / "sitecustomize.py").write_text(
        f"import os; os.environ['GPULEDGER_SIM_DIR'] = {str(node.directory)!r}"
    )
    return node, fake_nvml.environ(library, node) | {
        "PYTHONPATH": str(folder),
        "CUDA_VISIBLE_DEVICES": "0",
        "GPULEDGER_READINGS": str(folder / "readings.json"),
    }


def run_suite(environ, *flags):
    plugins = "-p", "no:cacheprovider", "-p", "timeout"
    argv = [sys.executable, "-m", "pytest", *plugins, SUITE, *flags]
    # Other plugins take seconds to load, and the outer run's options would select no test.
    environ = environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    return subprocess.run(argv, env=environ, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory, nvml_library):
    """The file from a run of the whole suite, beside a tenant that holds most of the card."""
    node, environ = stand_ins(tmp_path_factory.mktemp("rehearsal"), nvml_library)
    tenant = node.open(0)
    tenant.allocate(16 * GIB)
    result = run_suite(environ)
    tenant.close()
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(Path(environ["GPULEDGER_READINGS"]).read_text())


@pytest.fixture
def figures(rehearsal):
    return copy.deepcopy(rehearsal)


def test_a_rehearsal_runs_every_check_and_is_marked_as_simulated(figures):
    assert figures["simulated"] is True
    assert set(figures["tests"].values()) == {"passed"}
    context_bytes = CONTEXT_BYTES + UNLISTED_BYTES
    assert figures["context"]["total_bytes"] == pytest.approx(context_bytes, abs=1)
    assert figures["correction"]["stock"]["kv_cache_bytes"] == GIB
    assert figures["correction"]["exact"]["kv_cache_bytes"] == 1.5 * GIB


def test_a_rehearsal_measures_the_stand_ins_habits(figures):
    costs = ["at_rest_bytes", "first_context_bytes", "second_context_bytes"]
    assert figures["unlisted"] == dict.fromkeys(costs, UNLISTED_BYTES)  # the tenant's is at rest
    assert figures["longest_call_seconds"]["lists"]["load"] >= 3 * fake_nvml.DEFAULT.list_seconds
    assert list(figures["load"]["of_no_daemon"]) == ["no_daemon", "idle_daemon", "in_a_turn"]


def test_its_file_replays_and_the_drain_waits_for_the_memory(figures):
    assert shortfalls(figures) == []
    start = figures["start"]
    _, entered = replay(figures)
    assert entered[State.ENDED]["used_bytes"] == 16 * GIB + UNLISTED_BYTES
    assert entered[State.ENDED]["used_bytes"] < entered[State.RUNNING]["used_bytes"]
    assert entered[State.ENDED]["at"] > start["events"]["gone"]


def test_it_replays_as_unknown_where_nvml_gives_no_list(figures):
    for reading in figures["start"]["readings"]:
        reading["processes"] = None
    assert replay(figures)[0].turn.audit.verdict.value == "unknown"
    figures["pids"]["regime"] = "unlisted"
    assert shortfalls(figures) == []


def test_a_list_that_lags_behind_the_total_is_measured_and_blames_nobody(figures):
    start = figures["start"]
    assert timings(start)["weights"]["disagreeing_readings"] == 0
    events, readings = start["events"], start["readings"]
    stale = [reading for reading in readings if reading["at"] <= events["weights"]][-1]
    for reading in readings:
        if events["weights"] < reading["at"] <= events["cache"]:
            reading["processes"] = stale["processes"]
    assert timings(start)["weights"]["disagreeing_readings"] > 0
    assert shortfalls(figures) == []


def test_a_hidden_gigabyte_during_the_start_fails_the_replay(figures):
    start = figures["start"]
    for reading in start["readings"]:
        if start["events"]["context"] < reading["at"] <= start["events"]["kill"]:
            reading["used_bytes"] += GIB
    assert "the verdict is disturbed" in shortfalls(figures)[0]


def test_memory_that_never_comes_back_fails_the_replay(figures):
    start = figures["start"]
    for reading in start["readings"]:
        if reading["at"] > start["events"]["kill"]:
            reading["used_bytes"] = max(reading["used_bytes"], 17 * GIB)
    assert "the drain" in shortfalls(figures)[0]


def test_without_a_driver_make_skips_before_it_installs_anything(tmp_path, nvml_library):
    node, environ = stand_ins(tmp_path, nvml_library)
    probe = [sys.executable, SUITE / "probe.py"]
    assert subprocess.run(probe, env=environ).returncode == 0
    fake_nvml.set_faults(node, init_error=fake_nvml.DRIVER_NOT_LOADED)
    assert subprocess.run(probe, env=environ).returncode == SKIPPED
    if not shutil.which("make"):
        pytest.skip("needs make")
    variables = f"PYTHON={sys.executable}", f"GPU_VENV={tmp_path / 'venv'}"
    argv = ["make", "--file", SUITE / "gpu.mk", "test-gpu", *variables]
    result = subprocess.run(argv, env=environ, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0
    assert "test-gpu: skipped" in result.stdout
    assert not (tmp_path / "venv").exists()


def test_on_a_full_card_the_suite_skips_and_writes_no_file(tmp_path, nvml_library):
    node, environ = stand_ins(tmp_path, nvml_library)
    tenant = node.open(0)
    tenant.allocate(20 * GIB)
    result = run_suite(environ)
    tenant.close()
    assert result.returncode == 0
    assert "has 4.0 GiB free and these tests need 6.0 GiB" in result.stdout
    assert not os.path.exists(environ["GPULEDGER_READINGS"])
