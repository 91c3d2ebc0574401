"""A fork behaves as a new interpreter does, and the harness forks only when it may."""

import os
import sys

import psutil
import pytest

from tests import fake_nvml

PROGRAMS = {
    "arguments": "print(sys.argv, __name__, repr(sys.path[0]), os.getcwd())",
    "environment": "print(sorted(os.environ.items()), flush=True); os.system('env | sort')",
    "session": "print(os.getsid(0) == os.getpid(), sorted(os.listdir('/proc/self/fd')))",
    "handlers": "print([signal.getsignal(number) for number in range(1, 32)])",
    "status": "sys.exit(3)",
    "message": "sys.exit('a message')",
    "killed": "print('never flushed'); os.kill(os.getpid(), signal.SIGTERM)",
    "exit handler": "import atexit; atexit.register(print, 'last'); print('first')",
    "thread": "import threading; threading.Timer(0.1, print, ['waited for']).start()",
}


def is_fork(pid):
    return "tests.preload" in psutil.Process(pid).cmdline()


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_fork_gives_the_same_output_and_status_as_a_new_interpreter(bench, program):
    argv = sys.executable, "-c", f"import os, signal, sys; {PROGRAMS[program]}", "an argument"
    fork, fresh = (bench.job(*argv, fresh=fresh) for fresh in (False, True))
    assert (fork.wait(), fork.out, fork.err) == (fresh.wait(), fresh.out, fresh.err)


def test_an_uncaught_exception_is_printed_and_fails_the_fork(bench):
    job = bench.job(sys.executable, "-c", "raise KeyError('lost')")
    assert (job.wait(), job.err.splitlines()[-1]) == (1, "KeyError: 'lost'")


@pytest.mark.parametrize(
    ("options", "forks"),
    [
        ({}, True),
        ({"fresh": True}, False),
        ({"env": {"TZ": "XYZ-3"}}, False),
        ({"cwd": "/"}, False),
    ],
)
def test_a_client_is_a_fork_unless_its_start_must_differ(make_host, options, forks):
    child = make_host().spawn(sys.executable, "-c", "input('up')", **options).says("up")
    assert is_fork(child.pid) == forks


def test_a_daemon_and_its_first_nvml_child_are_forks(host):
    assert host.gpu()["uuid"] == host.gpus[0]
    (child,) = psutil.Process(host.daemon.pid).children()
    assert [is_fork(host.daemon.pid), is_fork(child.pid)] == [True, True]
    assert fake_nvml.inits(host.node) == 1


@pytest.mark.fresh_clients
@pytest.mark.fresh_daemons
def test_with_the_markers_every_process_is_a_child_of_the_test(host):
    for child in (host.daemon, host.outsider("1MiB")):
        assert psutil.Process(child.pid).ppid() == os.getpid()
