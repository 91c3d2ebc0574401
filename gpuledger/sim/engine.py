"""The model engine's front end. It steps the workers through start-up, then serves HTTP."""

import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import NoReturn

from gpuledger.gpus.selection import ORDER, devices_of, visible_devices
from gpuledger.sim.executor import STOP_SIGNALS, Executor, WorkerFailed
from gpuledger.sim.log import log
from gpuledger.sim.node import SimulatedNode
from gpuledger.sim.options import EngineOptions, parse_options
from gpuledger.sim.worker import OpenDevice, Worker, WorkerDevice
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
        server = _Server(options, executor)
        _start_up(options, executor)
        server.start()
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


def _start_up(options: EngineOptions, executor: Executor) -> None:
    executor.call("snapshot")
    _wait_at(options.sim_gate, "Snapshot taken", executor)
    executor.call("load")
    _wait_at(options.sim_profile_gate, "Weights loaded", executor)
    executor.call("allocate_cache", min(executor.call("profile")))
    executor.call("announce")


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


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, options: EngineOptions, executor: Executor) -> None:
        self.address_family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        super().__init__((options.host, options.port), _Handler, bind_and_activate=False)
        self.server_bind()
        self.asleep = False
        self._executor = executor
        self._changing = threading.Lock()

    def start(self) -> None:
        self.server_activate()
        threading.Thread(target=self.serve_forever, daemon=True).start()
        host, port = self.socket.getsockname()[:2]
        _log(f"Starting vLLM server on http://{f'[{host}]' if ':' in host else host}:{port}")

    def set_asleep(self, asleep: bool) -> None:
        with self._changing:
            if asleep == self.asleep:
                return
            began = time.monotonic()
            self._executor.call("sleep" if asleep else "wake_up")
            self.asleep = asleep
            change = "fall asleep" if asleep else "wake up tags {'weights', 'kv_cache'}"
            _log(f"It took {time.monotonic() - began:.6f} seconds to {change}.")


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def handle(self) -> None:
        # A readiness probe may hang up without reading its answer.
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/health":
                self._reply(200)
            case "/is_sleeping":
                self._reply(200, json.dumps({"is_sleeping": self.server.asleep}))
            case _:
                self._reply(404)

    def do_POST(self) -> None:
        path = self.path.partition("?")[0]
        if path not in ("/sleep", "/wake_up"):
            self._reply(404)
            return
        try:
            self.server.set_asleep(path == "/sleep")
        except WorkerFailed:
            self._reply(500)
        else:
            self._reply(200)

    def _reply(self, status: int, body: str = "") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: object) -> None:
        """Keep requests out of the log."""
