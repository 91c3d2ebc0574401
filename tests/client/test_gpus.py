import pytest

import gpuledger
from gpuledger.client.gpus import choose
from gpuledger.units import GIB

A, B, C = (f"GPU-{letter * 8}-0000-0000-0000-000000000000" for letter in "abc")
VISIBLE = "CUDA_VISIBLE_DEVICES"


@pytest.fixture
def pick(tmp_path):
    """Chooses among the daemon's cards, in a container that was given some of the driver's."""

    def pick(daemon, given, wanted, environ=None, names=("H100",) * 3):
        (tmp_path / "dev").mkdir(exist_ok=True)
        for minor, uuid in enumerate((A, B, C)):
            folder = tmp_path / f"proc/driver/nvidia/gpus/0000:0{minor}:00.0"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "information").write_text(f"GPU UUID: \t {uuid}\nDevice Minor: \t {minor}\n")
            if uuid in given:
                (tmp_path / f"dev/nvidia{minor}").touch()
        gpus = [
            {"uuid": uuid, "index": index, "name": names[index], "capacity_bytes": GIB}
            | {"free_bytes": GIB, "unified": False}
            for index, uuid in enumerate(daemon)
        ]
        status = {"gpus": gpus, "daemon": {"simulated": None}}
        return choose(wanted, status, environ or {}, str(tmp_path))

    return pick


@pytest.mark.parametrize(
    ("daemon", "given", "wanted", "environ", "chosen"),
    [
        ([A], [], [], {}, [A]),
        ([B], [B], [0], {}, [B]),
        ([A, B], [B], ["GPU-bb"], {}, [B]),
        ([A, B], [B], [0], {VISIBLE: B}, [B]),
        ([A, B], [A, B], [1], {}, [B]),
        ([A, B, C], [A, B, C], [0], {VISIBLE: "2,0"}, [C]),
        ([A, B, C], [A, B, C], [], {VISIBLE: "2,0"}, [C, A]),
    ],
)
def test_a_card_is_chosen_where_that_is_certain(pick, daemon, given, wanted, environ, chosen):
    assert pick(daemon, given, wanted, environ) == chosen


@pytest.mark.parametrize(
    ("daemon", "given", "wanted", "environ", "words"),
    [
        ([A, B], [B], [0], {}, "pass their UUIDs"),
        ([A, B], [], [], {VISIBLE: "0"}, "pass their UUIDs"),
        ([A], [B], [], {}, "pass their UUIDs"),
        ([A], [A, B], [0], {}, "pass their UUIDs"),
        ([A, B], [A, B], [], {}, "say which"),
        ([A, B], [A, B], [2], {}, "no cuda:2"),
        ([A], [A], [], {VISIBLE: ""}, "no cuda:0"),
        ([A, B], [], ["GPU-"], {}, "fits several"),
        ([A, B], [], [], {VISIBLE: f"{A},{C}"}, "is none"),
    ],
)
def test_a_card_is_never_guessed(pick, daemon, given, wanted, environ, words):
    with pytest.raises(ValueError, match=words):
        pick(daemon, given, wanted, environ)


def test_cards_of_different_kinds_have_no_known_order_unless_it_is_set(pick):
    with pytest.raises(ValueError, match=r"different cards.*pass their UUIDs"):
        pick([A, B], [A, B], [0], names=["L4", "H100"])
    assert pick([A, B], [A, B], [0], {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ["L4", "H100"]) == [A]


def test_a_lease_claims_on_each_of_its_gpus(cold, make_host):
    host = make_host(32 * GIB, 32 * GIB, 32 * GIB)
    host.serve()
    gpus = [host.gpus[2], host.gpus[0]]
    with gpuledger.lease("chat", memory="2GiB", gpus=gpus, socket=host.socket):
        assert host.leases()["chat"]["claimed_bytes"] == dict.fromkeys(gpus, 2 * GIB)
