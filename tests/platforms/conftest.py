import os

import pytest

from tests.platforms import docker
from tests.platforms.node import Disk, Node
from tests.platforms.processes import PATIENCE_SECONDS
from tests.platforms.supplies import LOGS

_REPORTS = pytest.StashKey[dict]()


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(4 * PATIENCE_SECONDS))


def pytest_terminal_summary(terminalreporter, config):
    for title, lines in config.stash.get(_REPORTS, {}).items():
        terminalreporter.section(f"{title}, on a simulated card", "-")
        terminalreporter.line("\n".join(lines))
    terminalreporter.line(f"\nThe nodes' logs are in {LOGS}")


@pytest.fixture(scope="session", autouse=True)
def _isolated():
    if not os.environ.get("GPULEDGER_PLATFORMS_ISOLATED"):
        pytest.exit("these tests need namespaces of their own: run `make test-platforms`", 1)
    os.umask(0o022)


@pytest.fixture
def report(request):
    """Lines to print at the end of the run, under the test's name."""
    return request.config.stash.setdefault(_REPORTS, {}).setdefault(request.node.name, [])


@pytest.fixture(scope="session")
def docker_node():
    with Node(Disk("docker")) as node:
        docker.install(node)
        yield node
