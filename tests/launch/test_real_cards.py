"""Wrapped engines on cards with real habits."""

import pytest

from gpuledger.sim import REPORT_CAPACITY_BYTES
from gpuledger.units import GIB
from tests import fake_nvml
from tests.fake_nvml.fixtures import play, watched
from tests.fake_nvml.profiles import DEFAULT, NVSWITCH, PROFILES, UNIFIED
from tests.launch.driving import cache_gib, python, vllm
from tests.launch.test_turns import SOLO_GIB, engine, start_in_turn

__all__ = ["play"]


@pytest.fixture(params=["nvswitch", "desktop", "mig", "unified"])
def card(request, bench, play):
    play(bench.cards(REPORT_CAPACITY_BYTES), PROFILES[request.param])
    bench.serve()
    return bench


def test_two_engines_that_start_together_get_their_solo_caches_and_are_clean(card):
    for name in start_in_turn(card):
        lease = card.lease(name, state="running")
        assert (lease["attribution"], lease["verdict"]) == ("process", "clean"), lease["audit"]


def test_an_engine_that_takes_no_turn_spoils_the_cache_and_is_named(card):
    asr = card.run("--retries", "0", "--", *engine(card, "asr"))
    asr.sees("Snapshot taken")
    aligner = card.job(*engine(card, "aligner", "--sim-profile-gate", card.gate("never")))
    card.open("aligner")
    aligner.sees("Weights loaded")
    (aligner_pid,) = (pid for pid, size in card.node.processes(card.gpus[0]).items() if size > GIB)
    card.open("asr")
    assert cache_gib(asr) < SOLO_GIB["asr"] - 1
    lease = card.lease("asr", state="running")
    assert lease["verdict"] == "disturbed"
    assert [mover["pid"] for mover in lease["disturbances"]] == [aligner_pid]


@pytest.fixture
def nvswitch(bench, play):
    play(bench.cards(32 * GIB, 32 * GIB), NVSWITCH)
    bench.serve()
    return bench


def tensor_parallel(bench, share):
    """Start it, and let it go on once the daemon has had many looks at its contexts."""
    flags = "-tp", "2", "--gpu-memory-utilization", share, "--sim-gate", bench.gate("asr")
    job = bench.run("--", *vllm("asr", *flags))
    job.sees("Snapshot taken")
    watched(bench)
    bench.open("asr")
    return job


def test_a_lone_tensor_parallel_start_is_clean(nvswitch):
    tensor_parallel(nvswitch, "0.5").sees("ready after")
    lease = nvswitch.lease("asr", state="running")
    assert (len(lease["gpus"]), lease["verdict"]) == (2, "clean"), lease["audit"]
    assert nvswitch.client.status()["findings"] == []


def test_a_lone_start_that_fails_for_its_own_reasons_is_run_once(nvswitch):
    job = tensor_parallel(nvswitch, "0.05")
    assert job.wait() == 1
    assert "No available memory for the cache blocks" in job.out + job.err
    assert (job.out + job.err).count("Snapshot taken") == 1


def test_on_unified_memory_the_rest_leaves_3_gib_more_for_the_engines_host_memory(bench, play):
    play(bench.cards(32 * GIB, 32 * GIB), UNIFIED)
    fake_nvml.set_profile(bench.node, DEFAULT, 1)
    bench.serve()
    budget = python("print(os.environ['GPULEDGER_BYTES'])")
    jobs = [bench.run("--gpus", gpu, "--memory", "rest", "--", *budget) for gpu in "01"]
    unified_bytes, ordinary_bytes = (int(job.sees(r"^\d+$")[0]) for job in jobs)
    assert ordinary_bytes - unified_bytes == 3 * GIB


@pytest.mark.parametrize(
    ("kind", "lost_gib", "verdict"), [("default", 0, "corrected"), ("unified", 2, "disturbed")]
)
def test_exact_stands_aside_on_unified_memory(bench, play, kind, lost_gib, verdict):
    play(bench.cards(REPORT_CAPACITY_BYTES), PROFILES[kind])
    bench.serve()
    neighbour = bench.outsider("1GiB")
    job = bench.run("--exact", "--retries", "0", "--", *engine(bench, "asr"))
    job.sees("Snapshot taken")
    neighbour.hold("3GiB")
    bench.open("asr")
    assert cache_gib(job) == pytest.approx(SOLO_GIB["asr"] - lost_gib, abs=0.005)
    assert bench.lease("asr", state="running")["verdict"] == verdict
