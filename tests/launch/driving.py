"""What the wrapper's tests add to the harness: stdout and stderr apart, and small commands."""

import contextlib
import re
import signal
import subprocess
import sys
import textwrap

import psutil

from gpuledger.sim import SimulatedNode
from gpuledger.units import GIB
from tests.harness import GPULEDGER, Child, Host, free_port, until

# Says that it has started, and then that it is ready once the file named exists.
GATED = """
print("started", os.getpid())
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
print("loaded")
time.sleep(600)
"""


def python(code, *args):
    """A quick Python command, with the usual modules imported."""
    prelude = "import os, signal, sys, time\n"
    return [sys.executable, "-S", "-c", prelude + textwrap.dedent(code), *map(str, args)]


def vllm(model, *flags):
    """The model engine's command, on a port of its own."""
    return ["vllm", "serve", model, "--port", free_port(), "--sim-load-seconds", "0", *flags]


def cache_gib(job):
    return float(job.sees(r"Available KV cache memory: (\S+) GiB")[1])


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


class Job(Child):
    """A process whose stderr has a file of its own."""

    def __init__(self, argv, log, **options):
        with open(log.with_suffix(".err"), "wb") as file:
            super().__init__(argv, log, **{"stdin": subprocess.DEVNULL, "stderr": file} | options)

    out = Child.output

    @property
    def err(self):
        return self.log.with_suffix(".err").read_text(errors="replace")

    def sees(self, pattern):
        """Wait for this in either stream, and return the match."""

        def search():
            return re.search(pattern, self.out + self.err, re.MULTILINE)

        with contextlib.suppress(AssertionError):
            until(lambda: self.poll() is not None or search())
        assert search(), f"{pattern!r} is not in:\n{self.out}{self.err}"
        return search()

    def stop(self):
        self.send_signal(signal.SIGTERM)
        return self.wait()

    def destroy(self):
        super().destroy()
        if self.stdout:
            self.stdout.close()


class Bench(Host):
    """A host with one 32 GiB card, unless `cards` says otherwise, and no daemon yet."""

    def __init__(self, folder, library):
        super().__init__(folder, library, [32 * GIB], fork=True)
        self.run_folder = self.folder / "run"
        self.environ.pop("PYTHONUNBUFFERED", None)
        self.environ["GPULEDGER_TERMINATION_LOG"] = str(self.folder / "termination-log")
        self.environ["TMPDIR"] = str(self.folder)  # for what a killed wrapper leaves behind

    def cards(self, *capacities_bytes):
        self.node = SimulatedNode.create(self.node.directory, capacities_bytes)
        self.gpus = [gpu.uuid for gpu in self.node.gpus()]
        return self

    def job(self, *argv, **options):
        return self.spawn(*argv, kind=Job, **options)

    def run(self, *args, prefix=(), **options):
        return self.job(*prefix, GPULEDGER, "run", *args, **options)

    def alone(self, *args, **options):
        """A wrapper that does not wait for a daemon."""
        return self.run("--connect-timeout", "0", *args, **options)

    def gated(self, name, *flags, **options):
        """A wrapped command that uses no memory, and is ready after `open(name)`."""
        command = python(GATED, self.gate(name))
        return self.run("--name", name, "--ready-log", "loaded", *flags, "--", *command, **options)

    def gate(self, name):
        return self.folder / f"{name}.gate"

    def open(self, *names):
        for name in names:
            self.gate(name).touch()

    def ledger(self):
        """The live leases, in the daemon's order."""
        return self.client.status()["leases"]
