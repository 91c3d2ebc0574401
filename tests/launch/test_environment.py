"""An environment that the bare command accepts does not stop the wrapped command."""

import os
import sys

import pytest

from tests.harness import GPULEDGER

pytestmark = pytest.mark.fresh_clients


@pytest.mark.parametrize("bypass", [[], ["GPULEDGER_DISABLE=1"]], ids=["wrapped", "bypassed"])
@pytest.mark.parametrize("entry", ["=x", "=", "==x"])
def test_a_variable_with_no_name_does_not_stop_the_command(make_host, entry, bypass):
    wrapper = "env", entry, "KEPT=yes", *bypass, GPULEDGER, "run", "--connect-timeout=0s"
    child = make_host().spawn(*wrapper, "--", "printenv", "KEPT")
    assert child.wait() == 0, child.output
    assert "yes" in child.output.splitlines()


def test_the_commands_own_env_prefix_may_set_a_variable_with_no_name(make_host):
    child = make_host().spawn(GPULEDGER, "run", "--connect-timeout=0s", "--", "env", "=x", "env")
    assert child.wait() == 0, child.output
    assert "=x" in child.output.splitlines()


def test_names_and_values_that_are_not_utf8_reach_the_command_unchanged(make_host):
    wrapper = "env", os.fsdecode(b"caf\xe9=\xff"), GPULEDGER, "run", "--connect-timeout=0s"
    check = r"import os; assert os.environb[b'caf\xe9'] == b'\xff'"
    child = make_host().spawn(*wrapper, "--", sys.executable, "-c", check)
    assert child.wait() == 0, child.output
