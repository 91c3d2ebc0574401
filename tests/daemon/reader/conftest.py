"""The cards that the reader's tests read."""

import pytest

from gpuledger.sim import SimulatedNode
from gpuledger.units import GIB
from tests import fake_nvml


@pytest.fixture
def node(tmp_path, nvml_library, monkeypatch):
    """Two ideal cards of 32 GiB, which this process's children see through NVML."""
    node = SimulatedNode.create(tmp_path / "node", [32 * GIB] * 2)
    fake_nvml.set_profile(node, fake_nvml.IDEAL)
    for name, value in fake_nvml.environ(nvml_library, node).items():
        monkeypatch.setenv(name, value)
    return node
