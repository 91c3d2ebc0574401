"""SGLang's GPUs, settings and log lines."""

import pytest

from gpuledger.engines import Probe
from gpuledger.gpus.model import GpuMemory
from gpuledger.units import CONTEXT_BYTES, GIB, MARGIN_BYTES, MIB
from tests.engines.cards import CAPACITY_BYTES, EMPTY, picked, read, warned

SERVE = "sglang serve --model-path M"


@pytest.mark.parametrize(
    "start", [SERVE, "sglang serve M", "python -m sglang.launch_server --model M"]
)
def test_its_fraction_is_of_what_is_free_and_not_of_the_card(start):
    engine = read(f"{start} --mem-fraction-static 0.5").engine
    assert (engine.demand().fraction, engine.demand().free_fraction) == (None, 0.5)
    assert (engine.name(), engine.probe()) == ("M", Probe("/health", 30000))


def test_underscores_are_not_dashes():
    assert read(f"{SERVE} --mem_fraction_static 0.5").engine.demand().free_fraction is None


@pytest.mark.parametrize(
    ("flags", "indices"),
    [
        ("--tp 2", [0, 1]),
        ("--tp-size 2 --dp-size 2", [0, 1, 2, 3]),
        ("--tp-size 2 --dp-size 2 --enable-dp-attention", [0, 1]),
        ("--tp-size 2 --base-gpu-id 1 --gpu-id-step 2", [1, 3]),
        ("--tp-size 4 --nnodes 2", [0, 1]),
        ("--tp-size 2 --pp-size 2 --nnodes 2", [0, 1]),
        ("--use-ray", None),
    ],
)
def test_it_picks_gpus_as_sglang_does(flags, indices):
    assert picked(f"{SERVE} {flags}") == indices


@pytest.mark.parametrize("free_bytes", [13 * GIB, 40 * GIB, CAPACITY_BYTES])
def test_a_setting_follows_the_fullest_card_and_leaves_room_for_activations(free_bytes):
    setting = read(SERVE).engine.setting(12 * GIB, [*EMPTY, GpuMemory(CAPACITY_BYTES, free_bytes)])
    static_bytes = float(setting.args[1]) * (free_bytes - CONTEXT_BYTES)
    assert 0 <= 12 * GIB - MARGIN_BYTES - static_bytes < MIB


def test_a_budget_that_leaves_nothing_for_weights_has_no_setting():
    assert read(SERVE).engine.setting(GIB, EMPTY) is None


def test_no_fraction_on_a_shared_card_gets_a_warning():
    assert "nearly all that is free" in warned(SERVE, shared=True)
    assert not warned(SERVE, shared=True, sized=True)


def test_it_is_ready_after_warm_up_and_adds_up_each_ranks_pools():
    engine = read(f"{SERVE} --tp 2").engine
    for sizes in ("K size: 2.00 GB, V size: 2.00 GB", "KV size: 0.50 GB"):
        for rank in (0, 1):
            engine.read(f"[12:00:01 TP{rank}] KV Cache is allocated. #tokens: 9, {sizes}")
    assert not engine.read("[12:00:02 TP0] Memory pool end. avail mem=9.00 GB").allocated
    assert engine.read("[12:00:09] The server is fired up and ready to roll!") == (True, 4.5 * GIB)
