"""`gpuledger ramp` against the model engine under a real daemon, and against a canned server."""

import contextlib
import json
import os
import pty
import signal
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpuledger.units import GIB
from tests.harness import GPULEDGER, free_port

# The engine holds 8.5 GiB of 16, so 16 requests leave over 1 GiB, and 20 do not fit.
COSTLY = ("--sim-request-memory", "400MiB")
UP = ("sh", "-c", "echo up; sleep 600")


@pytest.fixture
def serve(make_host):
    def start(*flags, fraction=0.5):
        host = make_host(16 * GIB)
        host.serve()
        host.port = free_port()
        command = ["vllm", "serve", "chat", "--port", host.port, "--sim-load-seconds", "0"]
        command += ["--gpu-memory-utilization", fraction, "--sim-token-seconds", "0.005", *flags]
        path = {"PATH": host.node.environ()["PATH"]}
        host.engine = host.spawn(GPULEDGER, "run", "--", *command, env=path)
        host.lease("chat", state="running")
        return host

    return start


def ramp(host, *words, **options):
    result = host.cli("ramp", *words, "--yes", "--json", **options)
    found = json.loads(result.stdout)
    assert result.returncode == (0 if found["max_num_seqs"] else 1)
    return found


def column(found, name):
    return [step[name] for step in found["steps"]]


def test_it_finds_the_limit_without_the_out_of_memory_error_of_a_plain_ramp(serve):
    host = serve(*COSTLY)
    found = ramp(host, "chat")
    assert (found["stopped"], found["max_num_seqs"]) == ("memory", 16)
    assert column(found, "concurrency") == [1, 2, 4, 8, 16]
    assert column(found, "peak_bytes")[-1] == pytest.approx(14.75 * GIB, rel=0.01)
    assert column(found, "headroom_bytes")[-1] == pytest.approx(1.25 * GIB, rel=0.01)
    assert set(column(found, "preemptions")) == {0}
    assert "OutOfMemoryError" not in host.engine.output

    def send(_):
        body = json.dumps({"prompt": "a b c", "max_tokens": 400}).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError):
            opener.open(f"http://127.0.0.1:{host.port}/v1/completions", body).close()

    with ThreadPoolExecutor(32) as pool:  # the control: a plain ramp's next step
        list(pool.map(send, range(32)))
    host.engine.says("torch.OutOfMemoryError")


def test_it_leaves_alone_what_a_neighbour_has_claimed_but_not_used(serve):
    host = serve(*COSTLY)
    host.client.create("later", host.gpus, bytes=4 * GIB)
    later = host.lease("later", state="starting")
    assert "later is starting on its GPU" in ramp(host, "chat")["reason"]
    host.client.ready(later["id"])
    host.lease("later", state="running")
    assert ramp(host, "chat")["max_num_seqs"] == 6


def test_it_stops_at_the_first_preemption(serve):
    host = serve(fraction=0.125)  # 4,681 tokens of cache: two requests, but four prompts
    found = ramp(host, "chat", "--input-tokens", 1100, "--output-tokens", 200)
    assert (found["stopped"], found["max_num_seqs"]) == ("preemption", 2)
    assert column(found, "preemptions")[-1] >= 1
    assert 0.4 < column(found, "cache_use")[1] < 0.6


def test_requests_that_the_engine_queued_do_not_count(serve):
    found = ramp(serve("--max-num-seqs", 3), "chat")
    assert (found["stopped"], found["max_num_seqs"]) == ("queue", 3)


def test_ctrl_c_stops_it_with_the_result_so_far(serve):
    host = serve("--sim-request-memory", "0")
    job = host.spawn(GPULEDGER, "ramp", "chat", "--yes", fresh=True).says("pre-empted")
    job.send_signal(signal.SIGINT)
    assert job.wait() == 130
    assert "Stopped: it was interrupted" in job.output
    assert "Recommended: --max-num-seqs " in job.output


def test_it_will_not_guess_where_a_lease_listens(host):
    host.spawn(GPULEDGER, "run", "--name", "x", "--claim", "1GiB", "--ready-log", "up", "--", *UP)
    host.lease("x", state="running")
    result = host.cli("ramp", "x", "--yes")
    assert (result.returncode, "give its address" in result.stderr) == (78, True)


@pytest.fixture
def canned():
    """A server that gives every completion the reply in `server.reply`, and has no metrics."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            listed = {"data": [{"id": "chat"}]}
            self.answer(*((200, listed) if self.path == "/v1/models" else (404, {})))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.headers["Authorization"], body))
            self.answer(*server.reply)

        def answer(self, status, document):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.reply = [], (200, {"choices": []})
        server.words = (
            "--url",
            f"http://127.0.0.1:{server.server_port}/v1",
            "--max-concurrency",
            2,
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_what_it_could_not_see_is_null_and_is_said(make_host, canned):
    found = ramp(make_host(), *canned.words, "--input-tokens", 50, env={"GPULEDGER_API_KEY": "k"})
    for name in ("peak_bytes", "headroom_bytes", "cache_use", "preemptions", "tokens_per_second"):
        assert column(found, name) == [None, None]
    assert len(found["notes"]) == 3
    assert {key for key, _ in canned.seen} == {"Bearer k"}
    prompts = {body["prompt"] for _, body in canned.seen}
    assert [len(prompt.split()) for prompt in prompts] == [50] * 3


def test_it_stops_at_the_first_error_and_shows_the_engines_words_as_text(make_host, canned):
    canned.reply = 400, {"error": {"message": "too \x1b[2Jlong"}}
    result = make_host().cli("ramp", *canned.words, "--yes")
    assert (result.returncode, len(canned.seen)) == (1, 1)
    assert r"\x1b[2Jlong" in result.stdout
    assert "No step was safe." in result.stdout


@pytest.mark.parametrize(("typed", "status", "sent"), [(None, 2, 0), ("\n", 1, 0), ("y\n", 0, 3)])
def test_it_asks_before_it_sends_anything(make_host, canned, typed, status, sent):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, (typed or "").encode())
    result = make_host().cli(
        "ramp", *canned.words, **{"stdin": terminal} if typed else {"input": "y"}
    )
    for end in (keyboard, terminal):
        os.close(end)
    assert (result.returncode, len(canned.seen)) == (status, sent)
    assert "this puts load on" in result.stderr
