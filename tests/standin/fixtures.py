"""What tests of a daemon on cards with a profile share."""

import contextlib

import pytest

from tests import standin
from tests.harness import until


@pytest.fixture
def play(standin_library):
    """Gives a host's cards a profile, before its daemon starts. Returns the residents' PIDs."""
    with contextlib.ExitStack() as stack:

        def start(host, profile):
            if profile.unified:
                host.environ |= standin.meminfo_environ(standin_library)
            return stack.enter_context(standin.playing(host.node, profile))

        yield start


def watched(host):
    """Wait until the daemon has had many looks at GPU 0 as it is now."""
    before = standin.usage(host.node, 0)
    until(lambda: (standin.usage(host.node, 0) - before).totals >= 15)
