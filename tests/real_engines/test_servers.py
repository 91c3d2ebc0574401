"""The real llama-server and Ollama, as CPU builds, under the wrapper on a simulated card.

They are looked for in `servers/bin` of this environment, and then on PATH.
"""

import os
import shutil
import sys
import urllib.request

import pytest

from tests.harness import free_port

PATH = f"{sys.prefix}/servers/bin{os.pathsep}{os.environ['PATH']}"
CLEAN = "ready after .*othing else moved"

pytestmark = pytest.mark.skipif(
    not all(shutil.which(name, path=PATH) for name in ("llama-server", "ollama")),
    reason="needs llama.cpp and Ollama, which conda-forge has",
)


@pytest.fixture
def run(bench):
    bench.serve()
    (bench.folder / "models").mkdir()
    variables = {"PATH": PATH, "HOME": str(bench.folder), "OLLAMA_NO_CLOUD": "1"}

    def start(*words, **environ):
        return bench.run("--claim", "4GiB", *words, env=variables | environ, cwd=bench.folder)

    return start


def answers(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}") as reply:
        return reply.status == 200


@pytest.mark.parametrize("port_word", ["{port}", "$PORT"], ids=["spelled out", "in a script"])
def test_llama_server_is_ready_by_its_health_check(run, port_word):
    port = free_port()
    script = f"llama-server --models-dir models --port {port_word.format(port=port)}"
    job = run("--", "sh", "-c", script, PORT=str(port))
    job.sees("ready after")
    assert answers(port, "/health")
    assert "has not come" not in job.err
    job.stop()


def test_llama_server_is_ready_on_a_port_that_its_command_does_not_show(bench, run):
    port, site = free_port(), bench.folder / "llama-server"
    site.write_text(f'#!/bin/sh\nexec llama-server "$@" --port {port}\n')
    site.chmod(0o755)
    job = run("--ready-plateau", "2s", "--", site, "--models-dir", "models", "--port", free_port())
    job.sees(rf"its own sign has not come, .* listens on port {port}\n.*{CLEAN}")
    assert answers(port, "/health")
    assert bench.lease("llama-server")["state"] == "running"
    assert job.stop() == 0


def test_ollama_is_ready_by_its_own_check(bench, run):
    port = free_port()
    job = run("--", "ollama", "serve", OLLAMA_HOST=f"127.0.0.1:{port}")
    job.sees(CLEAN)
    assert answers(port, "/api/version")
    assert "has not come" not in job.err
    assert bench.lease("ollama")["state"] == "running"
    assert job.stop() == 0
