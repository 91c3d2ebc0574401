import pytest

from gpuledger.client.ticket import size_covering
from gpuledger.units import GIB

CAPACITIES = {"small": 24 * GIB, "large": 48 * GIB}


@pytest.mark.parametrize(
    ("claims", "covered"),
    [
        ((6, 6), (6, 6)),
        ((6, 12), (6, 12)),
        ((24, 48), (24, 48)),
        ((5, 6), (6, 6)),
        ((8, 2), (8, 8)),
    ],
)
def test_one_size_covers_every_claim_with_the_least_to_spare(claims, covered):
    size = size_covering({"small": claims[0] * GIB, "large": claims[1] * GIB}, CAPACITIES)
    for capacity_bytes, expected in zip(CAPACITIES.values(), covered, strict=True):
        claim_bytes = size["bytes"] or int(size["fraction"] * capacity_bytes)
        assert 0 <= claim_bytes - expected * GIB <= 1


def test_a_claim_of_nothing_is_asked_for_as_one_byte():
    assert size_covering({"small": 0}, CAPACITIES) == {"bytes": 1, "fraction": None}
