"""Verdicts, held against scenarios whose truth is known."""

import pytest

from gpuledger.api.codes import Verdict
from gpuledger.core.memory import hidden
from gpuledger.core.memory.audit import WatchedTurn
from gpuledger.units import STILL_BYTES
from tests.fake_nvml.profiles import PROFILES
from tests.model_check.audit import judge
from tests.model_check.nvml import Nvml
from tests.model_check.scenarios import HIDDEN, LISTED, UNDISTURBED, Scenario, reported


@pytest.mark.parametrize("profile", PROFILES)
def test_no_verdict_is_wrong_on_any_card(profile):
    assert judge(LISTED + HIDDEN, [profile], range(1))[1] == []


def test_no_undisturbed_turn_is_disturbed_and_at_most_2_percent_are_unknown():
    verdicts, wrong = judge(UNDISTURBED, PROFILES, range(4))
    assert wrong == []
    assert verdicts["unknown"] <= 0.02 * verdicts.total()


@pytest.mark.parametrize("list_seconds", [0.02, 0.1])
def test_slow_lists_make_verdicts_unknown_and_never_wrong(list_seconds):
    verdicts, wrong = judge(UNDISTURBED + LISTED + HIDDEN, ["desktop"], range(2), list_seconds)
    assert wrong == []
    assert verdicts["unknown"]


@pytest.mark.parametrize("story", LISTED)
def test_the_verdict_names_exactly_those_who_moved_and_by_how_much(story):
    for seed in range(4):
        audit, truth = Scenario(seed, story, "nvswitch").run()
        assert (audit.verdict, reported(audit)) == (Verdict.DISTURBED, truth)


@pytest.mark.parametrize("story", ["invisible_takes", "invisible_frees"])
def test_a_hidden_gigabyte_that_lasts_is_blamed_on_a_stranger(story):
    assert judge([story], ["nvswitch", "desktop"], range(2)) == ({"disturbed": 4}, [])


# Each control takes one rule away, and a verdict goes wrong.


def test_one_threshold_for_all_movers_would_blame_an_nvswitch_start_for_its_own_memory(monkeypatch):
    monkeypatch.setattr(hidden, "UNLISTED_RISE_BYTES", STILL_BYTES)
    assert judge(["nothing"], ["nvswitch"], range(4))[1]


def test_a_context_that_is_listed_late_would_be_blamed_on_a_stranger_if_its_end_were_not_checked(
    monkeypatch,
):
    see = hidden.HiddenTracker.see
    monkeypatch.setattr(hidden.HiddenTracker, "see", lambda x, a, b, _, **k: see(x, a, b, 0, **k))
    assert any(judge(["nothing"], ["default"], [seed])[1] for seed in range(40))


def test_without_gaps_slow_lists_would_call_disturbed_turns_clean(monkeypatch):
    monkeypatch.setattr(WatchedTurn, "miss", lambda *_: None)
    assert judge(["takes_and_returns"], ["default"], range(6), 0.1)[1]


def test_on_unified_memory_a_start_is_clean_only_because_its_host_memory_is_known(monkeypatch):
    assert judge(["nothing"], ["unified"], range(2))[0] == {"clean": 2}
    monkeypatch.setattr(Nvml, "_host_bytes", lambda *_: 0)
    assert judge(["nothing"], ["unified"], range(2))[0] == {"unknown": 2}
