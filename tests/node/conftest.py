"""Fixtures for the node's tests: the stand-in library, and real processes to look at."""

import subprocess

import pytest

from gpuledger.sim import SimulatedNode
from gpuledger.units import GIB
from tests import standin


@pytest.fixture
def node(tmp_path, standin_library, monkeypatch):
    """Two ideal cards of 32 GiB, which this process's children see through NVML."""
    node = SimulatedNode.create(tmp_path / "node", [32 * GIB] * 2)
    standin.set_profile(node, standin.IDEAL)
    for name, value in standin.environ(standin_library, node).items():
        monkeypatch.setenv(name, value)
    return node


@pytest.fixture
def spawn():
    """Starts a process, returns it once it has printed a line, and kills it after the test."""
    started = []

    def start(*argv):
        process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        started.append(process)
        process.line = process.stdout.readline()
        assert process.line
        return process

    yield start
    for process in started:
        with process:
            process.kill()
