import contextlib
import os
import signal
import sys
import tempfile

import pytest

from gpuledger.sim import REPORT_CAPACITY_BYTES
from tests import standin
from tests.harness import Host


def pytest_configure():
    # Some images set this, and every process under test would then compile all that it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # Under `nohup` or `&` these are ignored, and the processes under test would inherit that.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    """Start the longest tests first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: not item.get_closest_marker("longest"))


@pytest.fixture(scope="session")
def standin_library(tmp_path_factory):
    return standin.build(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def make_host(standin_library):
    """Makes hosts with cards of the given capacities, and no daemon yet."""
    with contextlib.ExitStack() as stack:

        def make(*capacities):
            # Not tmp_path: a socket's path must be short, and other users must reach it.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gl-"))
            host = Host(folder, standin_library, capacities or [REPORT_CAPACITY_BYTES], fork=True)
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
