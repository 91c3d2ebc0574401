"""Real daemons, wrappers and outsiders on simulated cards, for tests and benchmarks."""

import collections
import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gpuledger.client import Client, DaemonUnavailable
from gpuledger.linux.proc import in_host_pid_namespace
from gpuledger.sim import REPORT_CAPACITY_BYTES, SimulatedNode
from tests import fake_nvml, forked
from tests.forked import GPULEDGER, ForkedCommand

UNSHARE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]


def _can_unshare():
    try:
        return subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


needs_namespaces = pytest.mark.skipif(not _can_unshare(), reason="needs `unshare --pid` (root)")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def until(condition, seconds=60, pause_seconds=0.01):
    """Poll until the condition returns something true, and return that.

    The pause grows to a twentieth of the time waited, so that a long wait costs little CPU.
    """
    began = time.monotonic()
    while not (result := condition()):
        waited_seconds = time.monotonic() - began
        assert waited_seconds < seconds, f"still false after {seconds} s"
        time.sleep(max(pause_seconds, min(waited_seconds / 20, 0.1)))
    return result


_reserved_ports = collections.deque()


def free_port():
    """A port that is reserved for the caller, whose server must set SO_REUSEADDR.

    A socket stays bound to it and does not listen. The kernel then gives the port to no other test
    and to no outgoing connection. The latest 256 reservations are kept.
    """
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("127.0.0.1", 0))
    _reserved_ports.append(sock)
    if len(_reserved_ports) > 256:
        _reserved_ports.popleft().close()
    return sock.getsockname()[1]


class Logged:
    """A process that leads its own session, and whose output goes to the file `log`."""

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def says(self, text, times=1):
        """Wait until it has printed the text."""
        until(lambda: self.poll() is not None or self.output.count(text) >= times)
        assert self.output.count(text) >= times, self.output
        return self

    def destroy(self):
        """Kill it and all that it started."""
        family = []
        if self.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(self.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.wait()
        if self.stdin:
            with contextlib.suppress(OSError):
                self.stdin.close()


class Child(Logged):
    """A Popen whose stdout and stderr go, together, to a file. With `fork` it is a fork."""

    def __init__(self, argv, log, *, fork=False, **options):
        self.log = log
        with open(log, "ab") as file:
            options = {"stdin": subprocess.PIPE, "stdout": file, "stderr": file} | options
            if fork:
                self._process = forked.ForkedProcess(argv, **options)
            else:
                argv = list(map(str, argv))
                self._process = subprocess.Popen(argv, start_new_session=True, **options)

    def __getattr__(self, name):
        return getattr(self._process, name)


class Forked(Logged, ForkedCommand):
    """A command from the fork server."""


class Outsider(Child):
    def hold(self, size):
        """Change to holding this size, as in `2GiB`."""
        before = self.output.count("holding")
        self.stdin.write(f"{size}\n".encode())
        self.stdin.flush()
        self.says("holding", before + 1)


class Host:
    """A folder with simulated cards, which processes started here see through real pynvml.

    With `fork`, processes come from a fork server where they can. `fork_daemons` covers `serve`
    and the commands that import the daemon. `fork_clients` covers the other commands, outsiders
    and `python -c`.
    """

    fork_clients = fork_daemons = False

    def __init__(self, folder, library, capacities=(REPORT_CAPACITY_BYTES,), *, fork=False):
        self.fork_clients = self.fork_daemons = fork
        self.folder = Path(folder)
        self.node = SimulatedNode.create(self.folder / "cards", list(capacities))
        self.gpus = [gpu.uuid for gpu in self.node.gpus()]
        self.socket = str(self.folder / "run" / "gpuledger.sock")
        self.state_dir = self.folder / "state"
        self.client = Client(self.socket, patience_seconds=30, timeout_seconds=30)
        inherited = ("GPULEDGER_", "CUDA_", "NOTIFY_SOCKET", "KUBERNETES_")
        self.environ = {
            name: value
            for name, value in fake_nvml.environ(library, self.node).items()
            if not name.startswith(inherited) or name == "GPULEDGER_SIM_DIR"
        } | {"GPULEDGER_SOCKET": self.socket}
        # A machine that is busy with other tests cannot watch a turn every 100 ms.
        self.environ["GPULEDGER_MAX_GAP"] = "3s"
        self.daemon = None
        self.url = None
        self._children = []

    def spawn(self, *argv, env=None, kind=Child, fresh=False, **options):
        """Start a process that `close` will end. `env` adds to the host's environment.

        With `fresh` or any of Popen's options it is never a fork. Pass `fresh` in a test of the
        process's own start, imports, memory, parent or command line.
        """
        log = self.folder / f"{len(self._children)}.log"
        if forked.is_client(argv) and self._can_fork(argv, env) and not (fresh or options):
            options = {"fork": True}
        child = kind(argv, log, env=self.environ | (env or {}), **options)
        self._children.append(child)
        return child

    def _can_fork(self, argv, env):
        allowed = self.fork_clients if forked.is_client(argv) else self.fork_daemons
        return allowed and forked.can_fork(self.environ | (env or {}))

    def cli(self, *args, env=None, prefix=(), **options):
        """Run a gpuledger command to its end."""
        if self._can_fork([GPULEDGER, *args], env) and not (prefix or options):
            errors = self.folder / f"{len(self._children)}.err"
            child = self.spawn(*args, env=env, kind=Forked, errors=errors)
            return subprocess.CompletedProcess(args, child.wait(), child.output, errors.read_text())
        argv, env = [*prefix, GPULEDGER, *map(str, args)], self.environ | (env or {})
        return subprocess.run(argv, env=env, capture_output=True, text=True, **options)

    def serve(self, *flags, prefix=(), env=None, fresh=False, rules=None):
        """Start a daemon, and wait until it answers.

        With `fresh` or `prefix` it is the installed command in a new interpreter. Pass
        `fresh` in a test of the daemon's own start, exit or memory. Only a forked daemon takes
        `rules`: fields of Rules that have no flag, such as `{"quiet_seconds": 5}`.
        """
        # The stand-in's PIDs are the caller's own, wherever these tests run.
        pids = [] if prefix or in_host_pid_namespace() else ["--pids", "trust"]
        common = ["--state-dir", self.state_dir, "--listen", "127.0.0.1:0", *pids]
        if self._can_fork([GPULEDGER, "serve"], env) and not (fresh or prefix):
            self.daemon = self.spawn("serve", *common, *flags, env=env, kind=Forked, rules=rules)
        else:
            assert not rules, "only a forked daemon takes rules"
            self.daemon = self.spawn(*prefix, GPULEDGER, "serve", *common, *flags, env=env)
        self.daemon.says('"event": "serving"')
        self.url = self.logged("serving")[0]["url"]
        return self.daemon

    def logged(self, event):
        """The latest daemon's log entries of one kind."""
        lines = self.daemon.output.splitlines(keepends=True)
        entries = [json.loads(line) for line in lines if line[0] == "{" and line[-1] == "\n"]
        return [entry for entry in entries if entry["event"] == event]

    def outsider(self, size, *flags, prefix=()):
        """A process with no lease that holds memory. Flags: `--gpu N`, `--lag SECONDS`."""
        argv = [*prefix, sys.executable, "-m", "gpuledger.sim", "hold", size, *flags]
        return self.spawn(*argv, kind=Outsider).says("holding")

    def leases(self):
        """The live leases by name; none while no daemon answers."""
        try:
            status = Client(self.socket, patience_seconds=0).status()
        except DaemonUnavailable:
            return {}
        return {lease["name"]: lease for lease in status["leases"]}

    def lease(self, name, **expected):
        """Wait for a lease of that name with those fields, as in `state="running"`."""

        def found():
            lease = self.leases().get(name)
            return lease if lease and expected.items() <= lease.items() else None

        return until(found, pause_seconds=0.05)  # each try costs the daemon a whole status

    def gpu(self, index=0):
        return self.client.status()["gpus"][index]

    def request(self, method, path, body=None, headers=None):
        """One raw request on the socket: its status, headers and body."""
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(self.socket)
            payload = json.dumps(body) if isinstance(body, dict | list) else body
            with contextlib.suppress(BrokenPipeError):
                connection.request(method, path, payload, headers or {})
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def close(self):
        for child in reversed(self._children):
            child.destroy()
