"""Starts a Python program by forking a server that has already imported its modules.

Imports are most of a short process's CPU time, and the tests start thousands of processes. A fork
is a process of its own that runs the real program, with its own session, environment and streams.
`tests.preload` is the server.

A fork differs from a new interpreter in its parent, its command line and environment in /proc, and
the modules that it starts with. A test of those, or of signals, asks for new interpreters with the
markers `fresh_clients` and `fresh_daemons`, or with `fresh=True`.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from multiprocessing import Pipe, reduction
from pathlib import Path

GPULEDGER = str(Path(sysconfig.get_path("scripts"), "gpuledger"))
# The commands that import the daemon. They have a server of their own, since it is slower to fork.
COMMANDS = ("serve", "doctor", "history", "top")

_ROOT = Path(__file__).parents[1]
_POLL_SECONDS = 0.01
# Python and the dynamic loader read these as a process starts, which is too early for a fork.
_PYTHON_VARIABLES = ("PYTHON", "LANG", "LC_", "TZ")
_LOADER_VARIABLES = ("LD_",)


def can_fork(env):
    """Whether this environment gives Python the same start-up settings as the tests' own."""
    return _variables(env, _PYTHON_VARIABLES) == _variables(os.environ, _PYTHON_VARIABLES)


def is_client(argv):
    """Whether it is a light command, an outsider, or a Python program given with `-c`."""
    match list(map(str, argv)):
        case [program, command, *_] if program == GPULEDGER:
            return command not in COMMANDS
        case [program, "-c", *_] | [program, "-m", "gpuledger.sim", *_]:
            return program == sys.executable
    return False


def _variables(env, prefixes):
    names = env.keys() - {"PYTHONUNBUFFERED"}  # a fork opens its streams anew
    return frozenset((name, env[name]) for name in names if name.startswith(prefixes))


@functools.cache
class _Server:
    """The fork server for a role and a set of start-up variables. It ends with this process."""

    def __init__(self, role, variables):
        self._lock = threading.Lock()
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.preload", role],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd=_ROOT,
                env=dict(variables),
                start_new_session=True,  # it must outlast Ctrl-C, for the tests to clean up
            )

    def call(self, *request, descriptors=()):
        with self._lock:
            self._connection.send(request)
            for descriptor in descriptors:
                reduction.send_handle(self._connection, descriptor, self._process.pid)
            return self._connection.recv()


class ForkedProcess:
    """A program in a session of its own, with the part of Popen that tests use.

    `stdin` is PIPE or DEVNULL, and the other streams are files. `rules` replaces defaults of the
    daemon's Rules.
    """

    stdin = stdout = stderr = returncode = None

    def __init__(self, argv, *, env, stdin, stdout, stderr, rules=None):
        self.args = list(map(str, argv))
        env = {name: os.fspath(value) for name, value in env.items()}
        role = "clients" if is_client(argv) else "daemons"
        self._server = _Server(role, _variables(env, _PYTHON_VARIABLES + _LOADER_VARIABLES))
        if stdin == subprocess.PIPE:
            source, sink = os.pipe()
            self.stdin = open(sink, "wb")  # noqa: SIM115
        else:
            source = os.open(os.devnull, os.O_RDWR)
        request = "start", self.args, env, os.getcwd(), rules
        streams = source, stdout.fileno(), stderr.fileno()
        try:
            self.pid = self._server.call(*request, descriptors=streams)
        finally:
            os.close(source)

    def poll(self):
        if self.returncode is None and self._has_exited():
            self.returncode = self._server.call("reap", self.pid)
        return self.returncode

    def _has_exited(self):
        """A fork stays a zombie until it is reaped. This is cheaper than asking the server."""
        with open(f"/proc/{self.pid}/stat", "rb", buffering=0) as file:
            return file.read().rpartition(b") ")[2].startswith(b"Z")

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began >= timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(_POLL_SECONDS)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkedCommand(ForkedProcess):
    """`gpuledger ARGS`. Its stderr goes to `errors`, or else to `log`."""

    def __init__(self, args, log, env, errors=None, rules=None):
        self.log = log
        with open(log, "ab") as stdout, open(errors or log, "ab") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            super().__init__([GPULEDGER, *args], env=env, rules=rules, **streams)
