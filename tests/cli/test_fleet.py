"""`status` and `top` on several nodes: real daemons, and servers on loopback that misbehave."""

import contextlib
import copy
import io
import json
import os
import pty
import re
import socketserver
import threading

import pytest
from rich.console import Console

from gpuledger.cli.fleet import Fleet, NodeReply, addresses, replies
from gpuledger.cli.views import ledger, overview
from gpuledger.cli.views.filters import StatusFilter
from gpuledger.cli.views.screen import fleet_screen
from gpuledger.units import GIB, Size
from tests.daemon.holders import holder, running
from tests.harness import GPULEDGER, free_port, until

HOSTILE = "\x1b[2J[red]x[/b]\n\u202e"
OK = b"HTTP/1.1 200 OK\r\n\r\n"


@pytest.fixture
def serving():
    """Starts a server that sends the pieces from `reply()`, and returns its URL."""
    with contextlib.ExitStack() as stack:

        def start(reply):
            class Handler(socketserver.BaseRequestHandler):
                def handle(self):
                    self.request.recv(65536)
                    with contextlib.suppress(OSError):
                        for piece in reply():
                            self.request.sendall(piece)

            server = stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler))
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_address[1]}"

        yield start


@pytest.fixture
def document(host):
    """A real status, with a disturbed lease, a tenant with no lease, a reservation and a waiter."""
    engine = holder(host).ask("chat", host.gpus, bytes=8 * GIB, labels={"team": "a"})
    host.outsider("2GiB")
    engine.take(7 * GIB).call("ready", kv_cache_bytes=3 * GIB)
    holder(host).ask("waiter", host.gpus, bytes=30 * GIB, wait_seconds=600)
    host.client.reserve("spare", host.gpus, bytes=GIB, selectors=["unit:a"], seconds=600)
    return host.client.status()


def endless(head, piece, pause_seconds=0):
    yield head
    while not threading.Event().wait(pause_seconds):
        yield piece


def test_two_daemons_are_shown_together_with_where_there_is_room(make_host):
    small, large = make_host(24 * GIB), make_host(80 * GIB, 32 * GIB)
    small.serve(env={"NODE_NAME": "small"})
    large.serve(env={"NODE_NAME": "large"})
    running(small, "chat", 8 * GIB, 7 * GIB)
    left = small.gpu()["available_bytes"] / GIB
    file = small.folder / "nodes"
    file.write_text(f"{large.url}\n127.0.0.1:{(down := free_port())}\n{small.url}\n")
    flags = "--url", small.url, "--url-file", file, "--timeout", "60s"

    for command in ("status", "top"):
        result = small.cli(command, *flags)
        assert (result.returncode, result.stderr) == (0, "")
        assert f"2 of 3 nodes answered. 3 GPUs, {112 + left:.2f} GiB available" in result.stdout
        assert f"NO ANSWER  127.0.0.1:{down}: connection refused" in result.stdout
        assert re.search(rf"^small +GPU 0 +{left:.2f} +24.00  chat 7.00$", result.stdout, re.M)
    found = re.findall(
        r"^(\w+) +GPU (\d) .*  (tight)?", small.cli("status", *flags, "--fits=31GiB").stdout, re.M
    )
    assert found == [("large", "0", ""), ("large", "1", "tight")]
    result = small.cli("status", *flags, "--fits=81GiB")
    assert result.returncode == 75
    assert "no GPU. The most that is available is 80.00 GiB" in " ".join(result.stdout.split())
    nodes = json.loads(small.cli("status", "chat", *flags, "--json").stdout)["nodes"]
    assert [node["status"] and len(node["status"]["gpus"]) for node in nodes] == [1, 0, None]
    assert small.cli("status", "--url", f"127.0.0.1:{down}").returncode == 69
    assert small.cli("status", "--fits", "15GiB").returncode == 0


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (lambda: endless(OK, b" " * 65536), "over 4 MiB"),
        (
            lambda: endless(OK[:-2] + b"Transfer-Encoding: chunked\r\n\r\n-1\r\n", b" " * 65536),
            "over 4",
        ),
        (lambda: [OK, b"[" * 100_000], "not a gpuledger status"),
        (lambda: [OK, b"[", b"0," * 300_000, b"0]"], "over 200,000 values"),
        (lambda: [OK, b"<html>"], "not a gpuledger status"),
        (lambda: [OK, b'{"gpus": []}'], "not a gpuledger status"),
        (lambda: [b"HTTP/1.1 302 \x1b[2J\r\nLocation: /elsewhere\r\n\r\n"], "HTTP 302$"),
        (lambda: [b"SSH-2.0-\x1b[2J\r\n"], "not HTTP$"),
    ],
)
def test_a_reply_that_is_no_status_is_reported_as_such(serving, reply, words):
    [found] = Fleet([serving(reply)], 60).read()
    assert found.status is None
    assert re.search(words, found.error)


@pytest.mark.parametrize("head", [OK, b"HTTP/1.1 200 OK\r\nX: "])
def test_a_node_that_sends_slowly_for_ever_is_cut_off_at_the_timeout(serving, head):
    fleet = Fleet([serving(lambda: endless(head, b" ", 0.01))], 0.5)
    before = set(threading.enumerate())
    [found] = fleet.read()
    assert found.error == "timed out after 0.5 s"
    until(lambda: set(threading.enumerate()) <= before)


def test_top_goes_on_while_a_node_hangs(host, serving):
    hung = serving(lambda: endless(b"", b"", 3600))
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "100", "LINES": "24"}
    flags = "--url", hung, "--url", host.url, "--timeout", "1h", "--interval", "0.1"
    host.spawn(GPULEDGER, "top", *flags, stdout=theirs, env=env)
    os.close(theirs)
    running(host, "newcomer", 4 * GIB, 3 * GIB)
    seen = b""
    while not re.search(rb"(?s)1 of 2 nodes answered.*newcomer 3\.00", seen):
        seen = seen[-4096:] + os.read(ours, 65536)
    os.close(ours)


def hostile(value, key=None):
    """Replace every text that does not choose what is shown."""
    if isinstance(value, dict):
        return {name: hostile(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [hostile(item, key) for item in value]
    is_kept = key in ("uuid", "gpu", "gpus", "kind") or value == "queued"
    return HOSTILE if isinstance(value, str) and not is_kept else value


def test_every_text_from_another_node_stays_text(host, document, serving):
    body = json.dumps(hostile(document)).encode()
    urls = [f"--url={serving(lambda: [OK, body])}" for _ in range(2)]
    for command in ("status", "top"):
        for flags in (urls, urls[:1], [*urls, "--fits=1GiB"], [urls[0], HOSTILE]):
            result = host.cli(command, *flags, "--timeout=60s", env={"COLUMNS": "200"})
            assert (result.returncode, result.stderr) == (0, "")
            assert result.stdout.replace("\n", "").isprintable()
            assert r"\x1b[2J[red]x[/b]\n\u202e" in result.stdout


def damaged(value):
    """Yield the value with each of its parts in turn left out, or replaced."""
    yield from (None, 0, -1, 10**400, float("nan"), "x" * 100_000, [], {})
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        changed = copy.copy(value)
        del changed[key]
        yield changed
        for part in damaged(value[key]):
            changed = copy.copy(value)
            changed[key] = part
            yield changed


@pytest.mark.parametrize("has_tenants", [True, False])
def test_a_damaged_status_is_refused_or_shown_and_never_breaks_a_report(document, has_tenants):
    if not has_tenants:
        del document["gpus"][0]["tenants"]
    console, outcomes = Console(file=io.StringIO()), set()
    for each in damaged(document):
        try:
            reply = NodeReply("node", replies.parse(json.dumps(each).encode()))
        except ValueError:
            outcomes.add("refused")
            continue
        outcomes.add("shown")
        for wanted in (StatusFilter("chat", "0"), StatusFilter(fits=Size(GIB)), StatusFilter()):
            lines = [*ledger.lines(reply.status, wanted), *overview.lines([reply], wanted)]
            assert sum(map(len, lines)) < 30_000
        fleet_screen([reply], StatusFilter(), console)
    assert outcomes == {"refused", "shown"}


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("gpu-1", "http://gpu-1:10127"),
        ("GPU-1:80/", "http://gpu-1:80"),
        ("[::1]", "http://[::1]:10127"),
        ("https://proxy/pods/a:10127/v1/status", "https://proxy/pods/a:10127"),
        ("http://gpu-1:10127/metrics", "http://gpu-1:10127"),
    ],
)
def test_an_address_becomes_a_url(text, url):
    assert addresses.parse_url(text) == url


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_of_addresses_is_read_as_people_save_it(tmp_path, encoding):
    text = "gpu-1  # in Zürich\r\n\r\n# gpu-2\r\n\tgpu-3:80\xa0"
    (tmp_path / "nodes").write_bytes(text.encode(encoding))
    assert addresses.read_urls(str(tmp_path / "nodes")) == ["http://gpu-1:10127", "http://gpu-3:80"]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--url", "ftp://gpu-1"], "is not an address"),
        (["--url", "gpu-1:99999"], "is not an address"),
        (["--url", "[fd00::1::2]"], "is not an address"),
        (["--url", "[127.0.0.1]:1"], "is not an address"),
        (["--url", "https://me:hunter2@gpu-1"], "a user or a password"),
        (["--url-file", __file__], "line 1: "),
        (["--url-file", os.devnull], "has no address"),
        (["--url", "127.0.0.1:1", "--socket", "x"], "take the place of --socket"),
        ([f"--url=127.0.0.1:1/{n}" for n in range(501)], "500 at most"),
        (["--fits", "rest"], "write 30GiB"),
    ],
)
def test_a_mistake_gets_one_line(make_host, args, words):
    result = make_host().cli("status", *args)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr
    assert "hunter2" not in result.stderr
