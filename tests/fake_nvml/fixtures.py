"""What tests of a daemon on cards with a profile share."""

import contextlib

import pytest

from tests import fake_nvml
from tests.harness import until


@pytest.fixture
def play(nvml_library):
    """Gives a host's cards a profile, before its daemon starts. Returns the residents' PIDs."""
    with contextlib.ExitStack() as stack:

        def start(host, profile):
            if profile.unified:
                host.environ |= fake_nvml.meminfo_environ(nvml_library)
            return stack.enter_context(fake_nvml.playing(host.node, profile))

        yield start


def watched(host):
    """Wait until the daemon has had many looks at GPU 0 as it is now."""
    before = fake_nvml.usage(host.node, 0)
    until(lambda: (fake_nvml.usage(host.node, 0) - before).totals >= 15)
