import contextlib
import gc
import os
import signal
import subprocess
import sys
import tempfile
import zlib

import pytest

from gpuledger.sim import REPORT_CAPACITY_BYTES
from tests import fake_nvml
from tests.harness import Host
from tests.launch.driving import Bench

_MARKERS = (
    "fresh_clients: wrappers, outsiders and light commands get new interpreters, not forks",
    "fresh_daemons: daemons and their NVML children get new interpreters, not forks",
)


def pytest_configure(config):
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    # Some images set this, and every process under test would then compile all that it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # Under `nohup` or `&` these are ignored, and the processes under test would inherit that.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    """Order and group the tests of a parallel run.

    Tests that share a module's fixture go to one worker, which builds it once. The longest tests
    start first, so that no worker is left with one at the end. The rest are mixed in a fixed order,
    so that tests which wait run beside tests which compute.
    """
    if not hasattr(config, "workerinput"):
        return
    order = {}
    for item in items:
        unit = item.nodeid
        if any(found[-1].scope == "module" for found in _fixtures(item)):
            unit = item.nodeid.partition("::")[0]
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
        order[item] = not item.get_closest_marker("longest"), zlib.crc32(unit.encode())
    items.sort(key=order.get)


def _fixtures(item):
    return item._fixtureinfo.name2fixturedefs.values()


def pytest_collection_finish():
    gc.freeze()  # later collections skip the imported modules and the collected tests


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return fake_nvml.build(tmp_path_factory.mktemp("fake_nvml"))


def _apply_markers(host, request):
    host.fork_clients = not request.node.get_closest_marker("fresh_clients")
    host.fork_daemons = not request.node.get_closest_marker("fresh_daemons")


@pytest.fixture
def make_host(nvml_library, request):
    """Makes hosts with cards of the given capacities, and no daemon yet."""
    with contextlib.ExitStack() as stack:

        def make(*capacities):
            # Not tmp_path: a socket's path must be short, and other users must reach it.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gl-"))
            host = Host(folder, nvml_library, capacities or [REPORT_CAPACITY_BYTES], fork=True)
            _apply_markers(host, request)
            host.folder.chmod(0o755)
            stack.callback(host.close)
            return host

        yield make


@pytest.fixture
def host(make_host):
    """One simulated card and a running daemon."""
    host = make_host()
    host.serve()
    return host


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


@pytest.fixture
def bench(nvml_library, request):
    with (
        tempfile.TemporaryDirectory(prefix="gl-") as folder,
        contextlib.closing(Bench(folder, nvml_library)) as bench,
    ):
        _apply_markers(bench, request)
        yield bench
