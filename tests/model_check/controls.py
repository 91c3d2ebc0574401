"""Breaks one function of the core, and requires that the simulation notices."""

import pytest

from tests.model_check import chaos
from tests.model_check.invariants import Broken


def returns(value):
    return lambda *_, **__: value


def require_caught(monkeypatch, owner, name, stand_in, invariant, first_seed):
    """`stand_in` is given the real function first."""
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: stand_in(real, *args, **kwargs))
    for seed in range(first_seed, first_seed + 200):
        try:
            chaos.run(seed)
        except Broken as broken:
            failure = broken
            if failure.invariant == invariant:
                break
    else:
        pytest.fail(f"no seed broke {invariant!r}")
    assert str(failure).endswith(f"replay: python -m tests.model_check --seed {seed}")
