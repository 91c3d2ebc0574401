"""`--exact` on vLLM's real worker: 0.4 of 80 GiB, less 10 of weights, 2 of activations and 0.25."""

import pytest

from gpuledger.units import GIB
from tests.harness import UNSHARE, needs_namespaces
from tests.real_engines.stage import cache_gib, staged, zygote

SOLO_GIB = 19.75
STOCK_GIB = {0: SOLO_GIB, 8: 11.75, 25: -5.25, -8: 27.75, -20: "AssertionError"}

everywhere = pytest.mark.parametrize(
    "prefix", [pytest.param((), id="host"), pytest.param(UNSHARE, id="ns", marks=needs_namespaces)]
)


@pytest.fixture(scope="session")
def forks(vllm):
    with zygote(vllm) as path:
        yield path


@pytest.fixture
def stage(nvml_library, vllm, forks):
    with staged(nvml_library, vllm, forks) as stage:
        yield stage


@pytest.fixture
def extensible(vllm):
    if vllm.version == "0.30.0":
        pytest.skip("0.30 has no extensible cache")
    return {"extensible": True, "graphs_gib": 1}


@pytest.mark.parametrize("change_gib", STOCK_GIB)
def test_stock_vllm_is_charged_for_its_neighbour(stage, change_gib):
    assert cache_gib(stage.disturb(change_gib)) == STOCK_GIB[change_gib]


@everywhere
@pytest.mark.parametrize("change_gib", STOCK_GIB)
def test_with_exact_it_gets_its_solo_cache(stage, change_gib, prefix):
    job = stage.disturb(change_gib, "--exact", prefix=prefix)
    assert cache_gib(job) == SOLO_GIB
    assert stage.verdict() == ("corrected" if change_gib else "clean")
    assert stage.lease("m")["corrected_bytes"] == {stage.gpus[0]: change_gib * GIB}
    pids = [process["pid"] for process in stage.gpu()["processes"]]
    assert (int(job.sees(r"pid=([0-9]+);")[1]) in pids) == (not prefix)


@pytest.mark.parametrize(("flags", "expected_gib"), [((), 10.75), (("--exact",), 18.75)])
def test_a_neighbour_during_the_graph_estimate(stage, flags, expected_gib):
    job = stage.disturb(8, *flags, during="graph estimate", graphs_gib=1)
    assert cache_gib(job) == expected_gib


@everywhere
@pytest.mark.parametrize(("flags", "expected_gib"), [((), 10.75), (("--exact",), 18.75)])
def test_a_neighbour_during_warm_up(stage, extensible, flags, expected_gib, prefix):
    job = stage.disturb(8, *flags, during="warm-up", prefix=prefix, **extensible)
    assert cache_gib(job) == expected_gib
    assert stage.verdict() == ("corrected" if flags else "disturbed")


def test_the_extensible_cache_still_stops_at_what_is_physically_free(stage, extensible):
    job = stage.disturb(60, "--exact", during="warm-up", **extensible)
    # The card, less the neighbour, the context, the engine, its activations and vLLM's margin.
    assert cache_gib(job) == 80 - 60 - 0.5 - 11.25 - 2 - 1.5
    assert stage.verdict() == "disturbed"
    job.sees("not corrected: others took 60.0 GiB")


def test_a_neighbour_that_changes_every_20_ms_spoils_stock_vllms_cache(stage):
    job = stage.start(during="load")
    job.sees("at the gate")
    stage.restless_neighbour()
    stage.open("m")
    assert SOLO_GIB - 7 <= cache_gib(job) <= SOLO_GIB - 1


@everywhere
def test_a_neighbour_that_changes_every_20_ms_leaves_it_its_solo_cache(stage, prefix):
    # A shared turn is granted with no wait for the card to be still.
    stage.restless_neighbour()
    job = stage.start("--overlap", graphs_gib=1, prefix=prefix)
    assert (cache_gib(job), stage.verdict()) == (SOLO_GIB - 1, "corrected")


def test_two_starts_overlap_and_each_gets_its_solo_cache(stage):
    jobs = [stage.start("--overlap", name=name, during="load") for name in "ab"]
    for job in jobs:
        job.sees("at the gate")
    stage.open("a", "b")
    assert [cache_gib(job) for job in jobs] == [SOLO_GIB] * 2
    assert [stage.verdict(name) for name in "ab"] == ["corrected"] * 2


def test_a_worker_started_afresh_finds_the_plugin_on_its_path_and_in_the_users_list(stage):
    job = stage.disturb(8, "--exact", cold=True, env={"VLLM_PLUGINS": "another"})
    assert cache_gib(job) == SOLO_GIB


def test_a_worker_that_has_only_the_variables_gets_it_through_the_installed_package(stage):
    assert cache_gib(stage.disturb(8, "--exact", installed=True)) == SOLO_GIB


def test_the_installed_plugin_does_nothing_without_exact(stage):
    assert cache_gib(stage.disturb(8, installed=True)) == STOCK_GIB[8]


def test_a_vllm_that_measures_per_process_is_left_alone(stage):
    job = stage.disturb(8, "--exact", per_process=True)
    assert (cache_gib(job), stage.verdict()) == (STOCK_GIB[8], "disturbed")
    job.sees("not corrected: this vLLM measures its own process")
