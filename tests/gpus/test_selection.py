"""Which GPUs CUDA shows, and which `--gpus` chooses."""

import pytest

from gpuledger.errors import CommandError
from gpuledger.gpus.model import Device
from gpuledger.gpus.selection import select_devices, visible_devices
from gpuledger.units import GIB
from tests.engines.cards import CARDS, MIXED

SPLIT = [
    CARDS[0],
    Device("MIG-aa", 1, "H100 MIG 3g.40gb", 40 * GIB),
    Device("MIG-bb", 1, "H100 MIG 1g.10gb", 10 * GIB),
]


def visible(devices, listed, **environ):
    return visible_devices(devices, {"CUDA_VISIBLE_DEVICES": listed, **environ})


@pytest.mark.parametrize(
    ("listed", "indices"),
    [
        ("", []),
        ("2,0", [2, 0]),
        (" 1, 3 ,", [1, 3]),
        ("0,2,-1,1", [0, 2]),
        ("1,9,2", [1]),
        ("1gpu,2", [1, 2]),
        ("1,1", []),
        ("all", []),
        ("GPU-33ab,GPU-1", [3, 1]),
        ("GPU-", []),
        ("0,GPU-11ab", [0]),
        ("GPU-11ab,0", [1]),
    ],
)
def test_the_variable_is_read_as_cuda_reads_it(listed, indices):
    assert [card.index for card in visible(CARDS, listed)] == indices


def test_without_the_variable_every_card_is_visible():
    assert visible_devices(CARDS, {}) == CARDS


def test_an_index_among_different_cards_is_refused_only_where_it_is_ambiguous():
    with pytest.raises(CommandError, match=r"T400, H100.*CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        visible(MIXED, "1")
    assert visible(MIXED, "1", CUDA_DEVICE_ORDER="PCI_BUS_ID") == [MIXED[1]]
    assert visible(MIXED, "GPU-11ab") == [MIXED[1]]
    assert visible(MIXED, "0,1,2") == visible_devices(MIXED, {}) == MIXED
    assert visible(MIXED, "") == []


def test_a_process_gets_one_mig_instance():
    assert visible(SPLIT, "MIG-bb,MIG-aa") == [SPLIT[2]]
    assert visible(SPLIT, "1") == [SPLIT[1]]
    assert visible(SPLIT, "0") == [SPLIT[0]]
    with pytest.raises(CommandError, match="MIG-bb"):
        visible(SPLIT, "MIG-GPU-11ab/1/0")


@pytest.mark.parametrize(
    ("devices", "text", "places", "listed"),
    [
        (CARDS, "3, 1", [3, 1], "3,1"),
        (CARDS, "GPU-2,0", [2, 0], "2,0"),
        (MIXED, "1", [1], "1"),
        (SPLIT, "MIG-b", [2], "MIG-bb"),
        (CARDS[2:], "3", [1], "GPU-33ab"),
    ],
)
def test_the_child_sees_exactly_the_gpus_that_were_chosen(devices, text, places, listed):
    chosen, environ = select_devices(devices, text)
    assert chosen == [devices[place] for place in places]
    assert environ["CUDA_VISIBLE_DEVICES"] == listed
    assert visible_devices(devices, environ) == chosen


@pytest.mark.parametrize(
    ("devices", "text", "message"),
    [
        (MIXED, "7", r"'7' is not a GPU here; choose from 0 \(T400\), 1 \(H100\), 2"),
        (CARDS, "", "is not a GPU here"),
        (CARDS, "\x1b[2J", r"'\\x1b\[2J'"),
        (CARDS, "GPU-", "fits several"),
        (CARDS, "1,GPU-11", "twice"),
        (SPLIT, "1", "fits several GPUs; choose from MIG-aa"),
        (SPLIT, "MIG-aa,MIG-bb", "one MIG instance"),
        ([], "0", "there are none"),
    ],
)
def test_a_bad_choice_is_told_what_exists(devices, text, message):
    with pytest.raises(CommandError, match=message):
        select_devices(devices, text)
