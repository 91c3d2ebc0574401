"""A stop signal ends the wrapper as PID 1 even while it still loads its code."""

import re
import signal
import sys

import psutil
import pytest

from tests.harness import GPULEDGER, UNSHARE, needs_namespaces

pytestmark = [needs_namespaces, pytest.mark.fresh_clients]

# Holds the process at the first import that any command makes, until its stdin closes.
PAUSE = """
import os, sys

def pause(event, arguments):
    if event == "import" and arguments[0] == "argparse" and os.getpid() == 1:
        os.write(1, b"importing\\n")
        os.read(0, 1)

sys.addaudithook(pause)
"""
COMMAND = ["--connect-timeout=0s", "--", "echo", "the command ran"]


def signalled(host, number, *argv):
    """Return the status and output of a PID 1 that gets the signal while it imports."""
    (host.folder / "sitecustomize.py").write_text(PAUSE)
    container = host.spawn(*UNSHARE, *argv, env={"PYTHONPATH": str(host.folder)}).says("importing")
    (first,) = psutil.Process(container.pid).children()
    first.send_signal(number)
    container.stdin.close()
    return container.wait(), container.output


@pytest.mark.parametrize(
    ("number", "arguments"),
    [
        *((n, ["run"]) for n in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)),
        (signal.SIGTERM, ["turn", "chat"]),
    ],
)
def test_the_installed_command_starts_nothing(make_host, number, arguments):
    result = signalled(make_host(), number, GPULEDGER, *arguments, *COMMAND)
    assert result == (128 + number, "importing\n")


def test_the_launcher_starts_nothing_and_takes_no_turn(host):
    launcher = host.folder / "run" / "gpuledger.pyz"
    result = signalled(host, signal.SIGTERM, sys.executable, launcher, "run", *COMMAND)
    assert result == (128 + signal.SIGTERM, "importing\n")
    assert host.client.history()["entries"] == []


def test_an_ignored_signal_stays_ignored_and_the_command_inherits_no_handler(make_host):
    command = ["--connect-timeout=0s", "--", "grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]
    argv = ["env", "--default-signal", "--ignore-signal=HUP", GPULEDGER, "run", *command]
    status, output = signalled(make_host(), signal.SIGHUP, *argv)
    assert status == 0
    # The low 31 bits: glibc keeps signals 32 and 33 for itself, and `make` leaves them ignored.
    masks = [int(mask, 16) % 2**31 for mask in re.findall(r"^Sig\w+:\t(\w+)", output, re.M)]
    assert masks == [0, 1 << signal.SIGHUP - 1]
