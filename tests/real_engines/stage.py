"""A real daemon and wrapper around an engine's real sizing code, on a simulated 80 GiB card."""

import contextlib
import json
import shlex
import sys
import tempfile
from pathlib import Path

from gpuledger.daemon.bundle import NAME
from gpuledger.units import GIB
from tests import fake_nvml
from tests.harness import Child, free_port, until
from tests.launch.driving import Bench

ROOT = str(Path(__file__).parents[2])
ZYGOTE = str(Path(__file__).with_name("zygote.py"))
COMMANDS = {
    "vllm": ("serve", "m", "--gpu-memory-utilization", "0.4"),
    "sglang": ("serve", "--model-path", "m", "--mem-fraction-static", "0.4"),
}
# Holds a new size every 20 ms, going back to earlier ones as often as not.
RESTLESS = """
import itertools, time
from gpuledger.sim import SimulatedNode
context = SimulatedNode.from_environ().open(0)
context.allocate(1 << 30)
print("moving", flush=True)
for gib in itertools.cycle([3, -2, 2, -2, 5, -6]):
    (context.allocate if gib > 0 else context.free)(abs(gib) << 30)
    time.sleep(0.02)
"""


def import_path(release):
    return ":".join(filter(None, [release.environ.get("PYTHONPATH"), ROOT]))


@contextlib.contextmanager
def zygote(release):
    """Gives the socket on which this release's starts are forked."""
    with tempfile.TemporaryDirectory(prefix="gl-") as folder:
        path = f"{folder}/zygote"
        argv = [sys.executable, ZYGOTE, "serve", f"tests.real_engines.real_{release.package}", path]
        environ = release.environ | {"PYTHONPATH": import_path(release)}
        process = Child(argv, Path(folder, "log"), env=environ)
        try:
            until(lambda: process.poll() is not None or "listening" in process.output, 500)
            process.says("listening")
            yield path
        finally:
            process.destroy()


@contextlib.contextmanager
def staged(library, release, zygote_path):
    with (
        tempfile.TemporaryDirectory(prefix="gl-") as folder,
        contextlib.closing(Stage(folder, library, release, zygote_path)) as stage,
    ):
        yield stage


class Stage(Bench):
    def __init__(self, folder, library, release, zygote_path):
        super().__init__(folder, library)
        self.release, self._zygote_path = release, zygote_path
        # The engine's view of the card has no unlisted memory, and corrections are checked exactly.
        fake_nvml.set_profile(self.cards(80 * GIB).node, fake_nvml.IDEAL)
        self.serve()

    def start(self, *flags, name="m", cold=False, prefix=(), env=None, **scene):
        """Start the engine through the published launcher."""
        package, env = self.release.package, dict(env or {})
        words = [sys.executable, "-S", "-I", ZYGOTE, "call", self._zygote_path]
        if cold:
            # Shown the stand-in for NVML, vLLM would reach for its CUDA kernels.
            words = ["env", "-u", "LD_LIBRARY_PATH", sys.executable, ZYGOTE, "cold"]
            words.append(f"tests.real_engines.real_{package}")
            env["PYTHONPATH"] = import_path(self.release)
        program = Path(tempfile.mkdtemp(dir=self.folder), package)
        program.write_text(f"#!/bin/sh\nexec {shlex.join(words)}\n")
        program.chmod(0o755)
        env["SCENE"] = json.dumps(scene | {"gate": str(self.gate(name))})
        launcher = sys.executable, "-S", "-I", self.run_folder / NAME
        command = program, *COMMANDS[package], "--port", free_port()
        flags = "--name", name, "--retries", "0", *flags
        return self.job(*prefix, *launcher, "run", *flags, "--", *command, env=env)

    def disturb(self, change_gib, *flags, during="load", **options):
        """A start during which a neighbour takes so much, or frees it."""
        neighbour = self.outsider(f"{max(0, -change_gib)}GiB")
        job = self.start(*flags, during=during, **options)
        until(lambda: job.poll() is not None or "at the gate" in job.out, 500)
        job.sees("at the gate")
        neighbour.hold(f"{max(0, change_gib)}GiB")
        self.open("m")
        return job

    def restless_neighbour(self):
        return self.spawn(sys.executable, "-c", RESTLESS).says("moving")

    def verdict(self, name="m"):
        return self.lease(name, state="running")["verdict"]


def cache_gib(job):
    """The cache that it sized, or the name of the error that it died of first."""
    sizing_error = r"^(\w+): (?:Error in memory profiling|Loaded weights leave no GPU memory)"
    found = job.sees(rf"cache_bytes=(-?[0-9]+);|{sizing_error}")
    return round(int(found[1]) / GIB, 2) if found[1] else found[2]
