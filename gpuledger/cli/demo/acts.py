"""The demo's three acts. Each starts real processes, and reads its figures from their logs."""

import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from gpuledger.api.codes import FindingCode
from gpuledger.api.documents import GpuState
from gpuledger.cli.demo.stage import DemoError, DemoStage
from gpuledger.client import Client
from gpuledger.engines.messages.vllm import CACHE_OFFERED
from gpuledger.launch.process import tree
from gpuledger.linux import proc
from gpuledger.sim.models import MODELS

_GPULEDGER = (sys.executable, "-m", "gpuledger")
_TIMEOUT_SECONDS = 120
_SERVING = "Starting vLLM server on"


@dataclass(frozen=True)
class EngineResult:
    """What one engine logged. The log gives the cache to a hundredth of a GiB."""

    kv_cache_bytes: int | None
    serving: bool
    error: str | None
    messages: list[str]  # the lines that the wrapper printed
    watched: bool = False  # it had no lease, and a daemon could see its processes
    finding: str | None = None  # that daemon's `start_raced`
    estimated_loss_bytes: int | None = None  # of KV cache, in that finding


Act = dict[str, EngineResult]


def alone(stage: DemoStage) -> Act:
    """Start each engine on its own."""
    act = {}
    for name in MODELS:
        with _children(stage) as start:
            engine = start(name, *stage.command(name))
            engine.expect(_SERVING)
            act[name] = engine.outcome()
    return act


def at_once(stage: DemoStage) -> Act:
    """Start both engines together, so that they race, under a daemon that only watches.

    Gate files fix the order of their steps, so that the result does not depend on the machine's
    load. Each takes its snapshot, both load, and then each profiles, `asr` first. A real engine's
    steps take many seconds, so each step here lasts until the daemon has read the card.
    """
    load_gate = stage.folder / "load.gate"
    gates = {name: stage.folder / f"{name}.gate" for name in MODELS}
    with ExitStack() as ports, _children(stage) as start:
        client, engines = _serve(stage, start, "watching"), {}
        for name, gate in gates.items():
            flags = f"--sim-gate={load_gate}", f"--sim-profile-gate={gate}"
            engines[name] = start(name, *stage.command(name, _hold_port(ports)), *flags)
            engines[name].wait_for("Snapshot taken")
            _wait_until_seen(name, stage, client)
        load_gate.touch()
        for engine in engines.values():
            engine.wait_for("Weights loaded")
        for name, engine in engines.items():
            _wait_for_reading(stage, client)
            gates[name].touch()
            engine.wait_for(_SERVING)
        _poll(lambda: not any(t["starting"] for t in _gpu(stage, client)["tenants"]), 10)
        return {name: _with_finding(engine, stage, client) for name, engine in engines.items()}


def with_gpuledger(stage: DemoStage) -> Act:
    """Start both engines together under `gpuledger run`, with no gates."""
    with _children(stage) as start:
        client = _serve(stage, start, "leasing")
        run = [*_GPULEDGER, "run", "--socket", client.socket, "--require-daemon"]
        engines = {
            name: start(name, *run, "--name", name, "--", *stage.command(name)) for name in MODELS
        }
        for engine in engines.values():
            engine.wait_for(_SERVING)
            engine.wait_for("gpuledger: ready")
        return {name: engine.outcome() for name, engine in engines.items()}


def _serve(stage: DemoStage, start: Callable[..., "_Child"], state: str) -> Client:
    """Start a private daemon, with an empty store in the folder `state`."""
    path = str(stage.folder / "socket")
    serve = ["serve", "--socket", path, "--state-dir", str(stage.folder / state)]
    if stage.simulated:
        serve += ["--simulate", "--sim-dir", str(stage.folder)]
    start("the daemon", *_GPULEDGER, *serve, "--listen", "off").expect('"event": "serving"')
    return Client(path)


def _hold_port(stack: ExitStack) -> int:
    """Keep a free port for an engine. The daemon sees a start end when that port is listened on."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return int(holder.getsockname()[1])


def _gpu(stage: DemoStage, client: Client) -> GpuState:
    return next(gpu for gpu in client.status()["gpus"] if gpu["uuid"] == stage.gpu.uuid)


def _wait_until_seen(name: str, stage: DemoStage, client: Client) -> None:
    """Wait until the daemon has noticed that an engine is starting, if it can see processes."""

    def is_seen() -> bool:
        gpu = _gpu(stage, client)
        starting = [tenant["name"] for tenant in gpu["tenants"] if tenant["starting"]]
        return name in starting or not gpu["per_process"]

    _poll(is_seen, 10)


def _wait_for_reading(stage: DemoStage, client: Client) -> None:
    """Wait until the daemon's figures are newer than this call."""

    def is_fresh(began: float) -> bool:
        waited_seconds = time.monotonic() - began
        age_seconds = _gpu(stage, client)["age_seconds"]
        return age_seconds is not None and age_seconds < waited_seconds

    for _ in range(2):  # the first reading to arrive may have been taken before this call
        _poll(partial(is_fresh, time.monotonic()), 10)


def _with_finding(engine: "_Child", stage: DemoStage, client: Client) -> EngineResult:
    """Return an engine's outcome, with what the daemon saw of its start."""
    outcome, gpu = engine.outcome(), _gpu(stage, client)
    pids = [pid for t in gpu["tenants"] if t["name"] == engine.name for pid in t["pids"]]
    outcome = replace(outcome, watched=gpu["per_process"])
    for finding in client.status()["findings"]:
        if finding["code"] == FindingCode.START_RACED and finding["pid"] in pids:
            return replace(
                outcome, finding=finding["message"], estimated_loss_bytes=finding["bytes"]
            )
    return outcome


class _Child:
    """A process whose output goes to a file."""

    def __init__(self, stage: DemoStage, name: str, command: tuple[str, ...]) -> None:
        self.name = name
        self._log = stage.folder / f"{name}.log"
        with self._log.open("wb") as log:
            # A new session keeps Ctrl-C from the child, so the demo can stop children in order.
            self._process = subprocess.Popen(
                command,
                env=stage.environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_for(self, text: str) -> None:
        """Return once the process has printed the text, or has exited."""
        if not _poll(lambda: text in self._output() or not self._alive(), _TIMEOUT_SECONDS):
            raise DemoError(f"{self.name} is stuck after {_TIMEOUT_SECONDS} s: {self._failure()}")

    def expect(self, text: str) -> None:
        """Wait for the text, and raise DemoError if the process exits."""
        self.wait_for(text)
        if not self._alive():
            raise DemoError(f"{self.name} did not start: {self._failure()}")

    def outcome(self) -> EngineResult:
        output = self._output()
        sizes = list(filter(None, map(CACHE_OFFERED.find, output.splitlines())))
        return EngineResult(
            kv_cache_bytes=round(sizes[-1]["kv_cache_bytes"]) if sizes else None,
            serving=self._alive(),
            error=None if self._alive() else self._failure(),
            messages=re.findall(r"^gpuledger: (.*)", output, re.MULTILINE),
        )

    def stop(self) -> None:
        self._process.terminate()
        _poll(lambda: not self._alive(), 10)

    def _alive(self) -> bool:
        return self._process.poll() is None

    def _output(self) -> str:
        return self._log.read_text(errors="replace")

    def _failure(self) -> str:
        """Return the first error in the log, which is the cause, or else the last line."""
        output = self._output().strip()
        error = re.search(r" ERROR .*?\] (.*)", output)
        return error[1] if error else output.rpartition("\n")[2] or "it said nothing"


@contextmanager
def _children(stage: DemoStage) -> Iterator[Callable[..., _Child]]:
    """Yield `start(name, *command)`. On exit, stop every child and wait for its memory to go."""
    before_bytes, began_ticks = stage.used_bytes(), proc.now_ticks()
    children: list[_Child] = []

    def start(name: str, *command: str) -> _Child:
        children.append(_Child(stage, name, command))
        return children[-1]

    try:
        yield start
    finally:
        # Ctrl-C during Popen can leave a child that is not in `children`.
        started = proc.descendants(since_ticks=began_ticks)
        try:
            for child in reversed(children):
                child.stop()
        finally:
            tree.stop(lambda: [p for p in started if proc.identify(p.id.pid) == p.id], 0)
    # On a real card memory outlives its process, and would be credited to the next engine.
    _poll(lambda: stage.used_bytes() <= before_bytes + stage.tolerance_bytes, 10)


def _poll(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
