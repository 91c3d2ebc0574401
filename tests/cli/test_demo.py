import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from gpuledger.cli.demo import shortfalls
from gpuledger.cli.demo.acts import EngineResult
from gpuledger.sim import SimulatedNode
from gpuledger.units import GIB
from tests import fake_nvml
from tests.sim.driving import eventually

DEMO = (sys.executable, "-m", "gpuledger", "demo")

# As much of torch as the demo uses, with its caching allocator, on a simulated card.
TORCH = """
import os, types
from gpuledger.sim import SimulatedNode

uint8 = "uint8"
_context = SimulatedNode.from_environ().open(os.environ["CUDA_VISIBLE_DEVICES"])
_context.allocate(1 << 29)
_cached = []

class empty:
    def __init__(self, size, dtype, device):
        _context.allocate(size)
        self._size = size
    def numel(self):
        return self._size
    def __del__(self):
        _cached.append(self._size)

def _empty_cache():
    while _cached:
        _context.free(_cached.pop())

cuda = types.SimpleNamespace(
    empty_cache=_empty_cache, mem_get_info=lambda ordinal: _context.mem_get_info()
)
"""


@pytest.fixture
def scratch():
    """The demo's TMPDIR. pytest's own folders are too deep to hold a Unix socket."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def demo(scratch, *flags, environ=os.environ):
    env = {**environ, "TMPDIR": str(scratch)}
    return subprocess.run([*DEMO, *flags], env=env, capture_output=True, text=True)


def leftovers(scratch):
    """Files, and live processes, that came from a demo with this TMPDIR."""
    return list(scratch.iterdir()) + [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("TMPDIR") == str(scratch)
    ]


def caches_gib(act):
    return [round(outcome["kv_cache_bytes"] / GIB, 2) for outcome in act.values()]


def test_the_race_costs_cache_and_an_engine_and_gpuledger_cures_it(scratch):
    users = {"GPULEDGER_DISABLE": "1", "GPULEDGER_SIM_DIR": "/none", "CUDA_VISIBLE_DEVICES": ""}
    result = demo(scratch, "--json", environ=os.environ | users)
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    alone, race, cure = report["acts"].values()
    assert report["simulated"] is True
    assert caches_gib(alone) == caches_gib(cure) == [4.72, 2.82]
    assert race["asr"]["serving"]
    assert 0 < race["asr"]["kv_cache_bytes"] < 3 * GIB
    assert "No available memory for the cache blocks" in race["aligner"]["error"]
    lost_bytes = alone["asr"]["kv_cache_bytes"] - race["asr"]["kv_cache_bytes"]
    assert race["asr"]["estimated_loss_bytes"] == pytest.approx(lost_bytes, rel=0.2)
    assert "engine aligner" in race["asr"]["finding"]
    eventually(lambda: not leftovers(scratch))


def test_it_says_that_the_card_is_simulated_and_fits_80_plain_columns(scratch):
    result = demo(scratch)
    lines = result.stdout.splitlines()
    assert result.returncode == 0, result.stderr
    assert "The card is simulated" in result.stdout
    assert "daemon  | start_raced: asr" in result.stdout
    assert all(len(line) <= 80 and line.isprintable() for line in lines)
    (row,) = (line.split() for line in lines if line.startswith("aligner (0.20)"))
    assert (row[2], row[4], row[-2]) == ("2.82", "died", "2.82")


@pytest.mark.parametrize(
    ("number", "marker"), [(signal.SIGINT, "load.gate"), (signal.SIGTERM, "socket")]
)
def test_an_interrupted_demo_leaves_nothing_behind(scratch, number, marker):
    with subprocess.Popen(
        DEMO,
        env=os.environ | {"TMPDIR": str(scratch)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        eventually(lambda: any(scratch.glob(f"*/{marker}")))
        assert len(leftovers(scratch)) > 2
        process.send_signal(number)
        assert process.stderr.read() == b""
    assert process.returncode == 128 + number
    eventually(lambda: not leftovers(scratch))


@pytest.mark.parametrize(
    ("act", "name", "change", "words"),
    [
        ("at_once", "asr", {"kv_cache_bytes": 400}, "smaller cache"),
        ("at_once", "asr", {"serving": False}, "smaller cache"),
        ("at_once", "aligner", {"error": "CUDA out of memory."}, "no engine died"),
        ("at_once", "asr", {"watched": True}, "no start_raced"),
        ("with_gpuledger", "asr", {"kv_cache_bytes": 401}, "asr did not"),
        ("with_gpuledger", "aligner", {"serving": False}, "aligner did not"),
    ],
)
def test_each_claim_is_checked_against_the_run(act, name, change, words):
    solo = {"asr": EngineResult(400, True, None, []), "aligner": EngineResult(200, True, None, [])}
    dead = EngineResult(-300, False, "No available memory for the cache blocks.", [])
    race = {"asr": EngineResult(100, True, None, []), "aligner": dead}
    acts = {"alone": solo, "at_once": race, "with_gpuledger": dict(solo)}
    assert shortfalls(acts, 0) == []
    acts[act][name] = replace(acts[act][name], **change)
    (sentence,) = shortfalls(acts, 0)
    assert words in sentence


def test_a_run_in_which_the_race_is_not_cured_fails():
    script = (
        "import sys; from gpuledger.cli.demo import _ACTS, acts\n"
        "def uncured(stage):\n"
        "    for gate in list(stage.folder.glob('*.gate')): gate.unlink()\n"
        "    return acts.at_once(stage)\n"
        "_ACTS['with_gpuledger'] = uncured, 'Still at once.'\n"
        "from gpuledger.cli import main; sys.exit(main(['demo']))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1
    assert "did not serve with its solo cache" in result.stderr
    assert "took turns" not in result.stdout


@pytest.fixture
def card(tmp_path):
    return SimulatedNode.create(tmp_path / "node", [8 * GIB, 24 * GIB])


@pytest.fixture
def machine(card, tmp_path):
    """An environment in which NVML and torch are stand-ins, on simulated cards."""
    (tmp_path / "torch.py").write_text(TORCH)
    # The demo drops GPULEDGER_SIM_DIR from its children's environment, and the stand-ins need it.
    (tmp_path / "sitecustomize.py").write_text(
        f"import os; os.environ['GPULEDGER_SIM_DIR'] = {str(card.directory)!r}"
    )
    return fake_nvml.environ(fake_nvml.build(tmp_path / "lib"), card) | {
        "PYTHONPATH": str(tmp_path)
    }


def test_with_gpu_the_models_shrink_to_what_is_free(scratch, card, machine):
    card.open(1).allocate(12 * GIB)
    result = demo(scratch, "--gpu", "1", "--json", environ=machine)
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert report["simulated"] is False
    assert sum(report["fractions"].values()) * 24 <= 12 - 3
    assert caches_gib(report["acts"]["alone"]) == caches_gib(report["acts"]["with_gpuledger"])


@pytest.mark.parametrize(
    ("gpu", "without", "words"),
    [
        ("0", "room", "GPU 0 has 6.0 GiB free and the demo needs 7.3 GiB"),
        ("2", "such a card", "there is no GPU 2"),
        ("1", "driver", "cannot read GPU 1"),
        ("1", "torch", "--gpu needs torch"),
        ("1", "cuda", "asr did not start: AssertionError: Torch not compiled with CUDA"),
    ],
)
def test_with_gpu_it_refuses_in_one_line(scratch, card, machine, tmp_path, gpu, without, words):
    card.open(0).allocate(2 * GIB)
    if without == "driver":
        fake_nvml.set_faults(card, init_error=fake_nvml.DRIVER_NOT_LOADED)
    if without == "torch":
        with (tmp_path / "sitecustomize.py").open("a") as file:
            file.write("\nimport sys; sys.modules['torch'] = None")
    if without == "cuda":
        (tmp_path / "torch.py").write_text("raise AssertionError('Torch not compiled with CUDA')")
    result = demo(scratch, "--gpu", gpu, "--json", environ=machine)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert words in line
