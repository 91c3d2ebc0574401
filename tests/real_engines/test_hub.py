"""`gpuledger plan` for a model that is not downloaded, with the real Hub client."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.real_engines.test_planner import REAL, download


def plan(model, **variables):
    words = ["plan", "--card", "24GiB", "--json", "--", "vllm", "serve", model]
    environ = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-m", "gpuledger", *words]
    return subprocess.run(command, env=environ, capture_output=True, text=True, check=False)


def test_a_plan_from_the_hub_equals_the_downloaded_ones_and_downloads_no_weights(tmp_path):
    download(REAL[0])
    remote = plan(REAL[0], HF_HUB_CACHE=tmp_path)
    assert (remote.returncode, remote.stderr) == (0, "")
    assert json.loads(remote.stdout) == json.loads(plan(REAL[0], HF_HUB_OFFLINE=1).stdout)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (401, "GatedRepo", "gated on the Hub: accept its licence there, and set HF_TOKEN"),
        (404, "RepoNotFound", "the Hub has no such model"),
        (404, "EntryNotFound", "it lacks a config.json or safetensors files"),
    ],
)
def test_a_refusal_by_the_hub_gets_one_line(tmp_path, status, code, said):
    class Refusing(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        result = plan("example/model", HF_ENDPOINT=url, HF_HOME=tmp_path)
        server.shutdown()
    assert result.returncode == 78
    (line,) = result.stderr.splitlines()
    assert said in line
