"""`--exact` on SGLang's real sizing code: 0.4 of the 79.5 GiB that are free, less 10.25."""

import pytest

from tests.harness import UNSHARE, needs_namespaces
from tests.real_engines.stage import cache_gib, staged, zygote

SOLO_GIB = 21.55
# What the neighbour does and when, and what stock SGLang makes of it.
SCENES = [
    (0, "load", SOLO_GIB),
    (8, "load", 13.55),
    (25, "load", "ValueError"),
    (8, "imports", 18.35),
]


@pytest.fixture(scope="session")
def forks(sglang):
    with zygote(sglang) as path:
        yield path


@pytest.fixture
def stage(nvml_library, sglang, forks):
    with staged(nvml_library, sglang, forks) as stage:
        yield stage


@pytest.mark.parametrize(("change_gib", "during", "stock_gib"), SCENES)
def test_stock_sglang_is_charged_for_its_neighbour(stage, change_gib, during, stock_gib):
    assert cache_gib(stage.disturb(change_gib, during=during)) == stock_gib


@pytest.mark.parametrize(("change_gib", "during"), [scene[:2] for scene in SCENES])
def test_with_exact_it_gets_its_solo_cache(stage, change_gib, during):
    assert cache_gib(stage.disturb(change_gib, "--exact", during=during)) == SOLO_GIB
    assert stage.verdict() == ("corrected" if change_gib else "clean")


@pytest.mark.parametrize(("flags", "expected_gib"), [((), 26.35), (("--exact",), 18.35)])
def test_what_a_neighbour_frees_is_credited_to_stock_sglang_only(stage, flags, expected_gib):
    assert cache_gib(stage.disturb(-8, *flags)) == expected_gib  # 0.4 of 71.5, less 10.25


@needs_namespaces
def test_it_corrects_from_inside_a_pid_namespace(stage):
    assert cache_gib(stage.disturb(8, "--exact", prefix=UNSHARE)) == SOLO_GIB


def test_it_is_found_through_the_installed_package_and_in_the_users_list(stage):
    job = stage.disturb(8, "--exact", installed=True, env={"SGLANG_PLUGINS": "another"})
    assert cache_gib(job) == SOLO_GIB


def test_sizing_after_graph_capture_is_left_alone(stage):
    job = stage.disturb(8, "--exact", env={"SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": "1"})
    assert (cache_gib(job), stage.verdict()) == (13.55, "disturbed")
    job.sees("not corrected: SGLang is set to size its cache again")
