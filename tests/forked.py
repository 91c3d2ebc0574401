"""Starts a command by forking a process that has already imported it.

The daemon's imports and its launcher take a second of CPU, and the tests start hundreds of daemons.
A fork is a process of its own that runs the real `main`, with its own environment and NVML child.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys

from gpuledger.cli import main

# The commands with costly imports. The others always get a new interpreter.
COMMANDS = ("serve", "doctor", "history", "top")

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


class ForkedCommand:
    """`gpuledger ARGS` in a session of its own, with the part of Popen that tests use.

    Its stderr goes to `errors`, or else to `log`. `rules` replaces defaults of the daemon's Rules.
    """

    stdin = None

    def __init__(self, args, log, env, errors=None, rules=None):
        self.args, self.log = list(map(str, args)), log
        log.touch()
        setting = self.args, log, errors or log, env, rules or {}
        self._process = _context.Process(target=_run, args=setting)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(args, log, errors, env, rules):
    os.setsid()
    for descriptor, path in ((1, log), (2, errors)):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(env)
    serve = importlib.import_module("gpuledger.cli.serve")
    serve.Rules = functools.partial(serve.Rules, **rules)
    sys.exit(main(args))
