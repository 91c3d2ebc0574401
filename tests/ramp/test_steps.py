"""The choice of each step, against engines whose cost is known."""

import itertools

import pytest

from gpuledger.ramp.card import CardFigures
from gpuledger.ramp.steps import RampStep, RampStop, next_concurrency, recommended
from gpuledger.units import GIB, MIB


def climb(room_bytes, cost, kept_bytes=0):
    """Ramp an engine that keeps its memory. Return the steps, and why they ended."""

    def card(concurrency):
        used_bytes = max(cost(concurrency), kept_bytes)
        assert used_bytes <= room_bytes, f"out of memory at {concurrency}"
        return CardFigures(used_bytes, room_bytes - used_bytes, used_bytes, 0)

    steps = []
    while isinstance(chosen := next_concurrency(card(0), steps, 256, GIB), int):
        full = RampStop("memory", "") if card(chosen).headroom_bytes < GIB else None
        steps.append(RampStep(chosen, card(chosen), stop=full))
    return steps, chosen


def test_it_ends_at_the_exact_limit_of_any_steady_cost():
    for room_gib, each_mib in itertools.product((2, 5, 17, 40), (7, 64, 300, 1000)):
        steps, _ = climb(room_gib * GIB, lambda n, each=each_mib * MIB: n * each)
        assert recommended(steps) == min(256, (room_gib - 1) * 1024 // each_mib)
        assert len(steps) <= 10


@pytest.mark.parametrize("earlier", [5, 17, 20])
def test_memory_that_earlier_load_left_behind_does_not_lure_it_too_far(earlier):
    # Up to the earlier load, each step looks free. Doubling from 16 would need 12.5 GiB.
    steps, stop = climb(9 * GIB, lambda n: n * 400 * MIB, earlier * 400 * MIB)
    assert (stop.code, recommended(steps)) == ("memory", 20)


def test_with_no_figures_of_memory_it_doubles_up_to_the_limit():
    steps = []
    while isinstance(chosen := next_concurrency(None, steps, 12, GIB), int):
        steps.append(RampStep(chosen))
    assert ([step.concurrency for step in steps], chosen.code) == ([1, 2, 4, 8, 12], "limit")
