"""The model engine's front end. It steps the workers through start-up, then serves HTTP."""

import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from gpuledger.gpus.selection import ORDER, devices_of, visible_devices
from gpuledger.sim.executor import STOP_SIGNALS, Executor, WorkerFailed
from gpuledger.sim.log import log
from gpuledger.sim.node import SimulatedNode
from gpuledger.sim.options import EngineOptions, parse_options
from gpuledger.sim.server import EngineServer
from gpuledger.sim.worker import TOKEN_BYTES, OpenDevice, Worker, WorkerDevice
from gpuledger.units import CONTEXT_BYTES

_log = partial(log, "APIServer")


def open_simulated(rank: int, options: EngineOptions) -> WorkerDevice:
    node = SimulatedNode.from_environ()
    # Simulated cards are numbered by their index, whatever their sizes.
    visible = visible_devices(list(devices_of(node.gpus())), {**os.environ, ORDER: "PCI_BUS_ID"})
    if len(visible) < options.tensor_parallel_size:
        raise ValueError(
            f"{options.tensor_parallel_size} GPU(s) needed and {len(visible)} visible:"
            " check --tensor-parallel-size and CUDA_VISIBLE_DEVICES"
        )
    context = node.open(visible[rank].uuid, lag_seconds=options.sim_lag_seconds)
    context.allocate(CONTEXT_BYTES)
    return context


def main(argv: Sequence[str], open_device: OpenDevice = open_simulated) -> int:
    """Run `vllm serve ...`. Exits with 0 on SIGTERM or SIGINT, and 1 on a failure."""
    options = parse_options(argv)
    _on_stop_signals(_shut_down)
    _log("This is gpuledger's model engine, not vLLM: it sizes a cache and runs no model")
    if options.ignored_flags:
        _log(f"Not modelled, so ignored: {' '.join(options.ignored_flags)}", "WARNING")
    executor = Executor()
    failure = "RuntimeError: Engine core initialization failed. See root cause above."
    try:
        for rank in range(options.tensor_parallel_size):
            executor.start(Worker(rank, options, open_device))
        # As in vLLM, the port is bound before start-up, and listens only after it.
        server = EngineServer(options, executor)
        server.start(_start_up(options, executor) // TOKEN_BYTES)
        failure = "EngineCore encountered a fatal error."
        executor.watch(None)
    except WorkerFailed:
        _log(failure, "ERROR")
    except OSError as error:
        _log(f"OSError: {error} (--host {options.host} --port {options.port})", "ERROR")
    finally:
        _on_stop_signals(signal.SIG_IGN)
        executor.stop()
    return 1


def _start_up(options: EngineOptions, executor: Executor) -> int:
    """Return the size of the cache."""
    executor.call("snapshot")
    _wait_at(options.sim_gate, "Snapshot taken", executor)
    executor.call("load")
    _wait_at(options.sim_profile_gate, "Weights loaded", executor)
    cache_bytes: int = min(executor.call("profile"))
    executor.call("allocate_cache", cache_bytes)
    executor.call("announce")
    return cache_bytes


def _wait_at(gate: Path | None, done: str, executor: Executor) -> None:
    if gate is not None:
        _log(f"{done}; waiting at the gate for {gate}")
        while not gate.exists():
            executor.watch(0.01)


def _shut_down(*_: object) -> NoReturn:
    _on_stop_signals(signal.SIG_IGN)
    _log("Shutting down")
    raise SystemExit(0)


def _on_stop_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)
