"""The model engine's HTTP server: health, sleep, metrics and completions."""

import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from gpuledger.sim.executor import Executor, WorkerFailed
from gpuledger.sim.log import log
from gpuledger.sim.options import EngineOptions
from gpuledger.sim.traffic import Traffic

_MOST_BODY_BYTES = 16 << 20


class EngineServer(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, options: EngineOptions, executor: Executor) -> None:
        self.address_family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        super().__init__((options.host, options.port), _Handler, bind_and_activate=False)
        self.server_bind()
        self.options, self.asleep = options, False
        self._executor = executor
        self._changing = threading.Lock()

    def start(self, cache_tokens: int) -> None:
        self.traffic = Traffic(self.options, cache_tokens, self._make_room)
        self.server_activate()
        threading.Thread(target=self.serve_forever, daemon=True).start()
        host, port = self.socket.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        log("APIServer", f"Starting vLLM server on {url}")

    def set_asleep(self, asleep: bool) -> None:
        with self._changing:
            if asleep == self.asleep:
                return
            began = time.monotonic()
            self._executor.call("sleep" if asleep else "wake_up")
            self.asleep = asleep
            change = "fall asleep" if asleep else "wake up tags {'weights', 'kv_cache'}"
            log("APIServer", f"It took {time.monotonic() - began:.6f} seconds to {change}.")

    def _make_room(self, requests: int) -> None:
        with self._changing:
            if not self.asleep:
                self._executor.call("serve", requests)


class _Handler(BaseHTTPRequestHandler):
    server: EngineServer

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
            case "/metrics":
                self._reply(200, self.server.traffic.metrics())
            case "/v1/models":
                self._reply(200, json.dumps({"data": [{"id": self.server.options.name}]}))
            case _:
                self._reply(404)

    def do_POST(self) -> None:
        try:
            match self.path.partition("?")[0]:
                case "/sleep" | "/wake_up" as path:
                    self.server.set_asleep(path == "/sleep")
                    self._reply(200)
                case "/v1/completions":
                    self._complete()
                case _:
                    self._reply(404)
        except WorkerFailed:
            self._refuse(500, "EngineCore encountered an issue")

    def _complete(self) -> None:
        """Each word of the prompt counts as a token."""
        try:
            length = min(abs(int(self.headers["Content-Length"])), _MOST_BODY_BYTES)
            body = json.loads(self.rfile.read(length))
            prompt, output = len(body["prompt"].split()), max(1, int(body.get("max_tokens", 16)))
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
            return self._refuse(400, "send JSON with a prompt, as text, and max_tokens")
        if prompt + output > (most := self.server.traffic.cache_tokens):
            return self._refuse(400, f"This model's maximum context length is {most} tokens")
        if self.server.asleep:
            return self._refuse(503, "the engine is asleep")
        self.server.traffic.complete(prompt, output)
        choice = {"index": 0, "text": " word" * output, "finish_reason": "length"}
        usage = {"prompt_tokens": prompt, "completion_tokens": output}
        return self._reply(200, json.dumps({"choices": [choice], "usage": usage}))

    def _refuse(self, status: int, message: str) -> None:
        self._reply(status, json.dumps({"error": {"message": message, "code": status}}))

    def _reply(self, status: int, body: str = "") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: object) -> None:
        """Keep requests out of the log."""
