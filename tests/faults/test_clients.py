"""Clients and log readers that are slow, stalled or too many."""

import contextlib
import fcntl
import json
import os
import resource
import select
import socket
import time
import urllib.parse

import psutil
import pytest

from gpuledger.daemon.http.server import MAX_TCP_CONNECTIONS, MAX_UNIX_CONNECTIONS
from gpuledger.units import GIB, MIB
from tests import fake_nvml
from tests.harness import GPULEDGER, until

HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
LARGE_LABELS = {str(n): "x" * 256 for n in range(16)}


@pytest.fixture
def connect():
    """Opens connections to a socket's path or a URL, each having sent so much and no more."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with contextlib.ExitStack() as stack:

        def open_one(address, sent=b""):
            url = urllib.parse.urlsplit(address)
            sock = stack.enter_context(
                socket.socket(socket.AF_INET if url.port else socket.AF_UNIX)
            )
            sock.connect((url.hostname, url.port) if url.port else address)
            sock.settimeout(60)
            with contextlib.suppress(ConnectionError):
                sock.sendall(sent)
            return sock

        yield open_one
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def hung_up(sock):
    poller = select.poll()
    poller.register(sock, select.POLLRDHUP)
    return bool(poller.poll(0))


def start_and_release(host, **fields):
    lease = host.client.create("passing", host.gpus, bytes=MIB, **fields)
    assert host.client.get(lease["id"], wait_seconds=60)["state"] == "starting"
    host.client.release(lease["id"])


def with_descriptors(count):
    return "sh", "-c", f'ulimit -n {count}; exec "$@"', "sh"


@pytest.mark.longest
def test_clients_that_stall_hold_nobody_up_and_are_cut_off(host, connect):
    post = b"POST /v1/leases HTTP/1.1\r\nHost: localhost\r\n"
    body = json.dumps({"name": "half", "gpus": host.gpus}).encode()
    half_body = connect(host.socket, post + b"Content-Length: 999\r\n\r\n" + body)
    stalled = {
        "silent": connect(host.socket),
        "half a request": connect(host.socket, post),
        "unread replies": connect(host.socket, HEALTH.replace(b"healthz", b"v1/openapi.json") * 99),
        "unread events": connect(host.socket, HEALTH.replace(b"healthz", b"v1/events")),
    }
    for _ in range(40):
        start_and_release(host, labels=LARGE_LABELS)
    assert half_body.recv(4096).startswith(b"HTTP/1.1 408")
    with contextlib.suppress(AssertionError):
        until(lambda: all(map(hung_up, stalled.values())), 30)
    assert [name for name, sock in stalled.items() if not hung_up(sock)] == []
    assert "half" not in host.leases()
    assert host.logged("request_failed") == []


@pytest.mark.parametrize("sent", [b"", HEALTH], ids=["silent", "kept alive"])
def test_idle_connections_past_the_tcp_cap_do_not_shut_out_a_health_check(host, connect, sent):
    idle = [connect(host.url, sent) for _ in range(MAX_TCP_CONNECTIONS + 50)]
    assert connect(host.url, HEALTH).recv(4096).startswith(b"HTTP/1.1 200")
    until(lambda: sum(not hung_up(sock) for sock in idle) < MAX_TCP_CONNECTIONS)


def test_idle_connections_past_the_sockets_cap_shut_out_no_request_and_end_no_wait(host, connect):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < MAX_UNIX_CONNECTIONS + 1000:
        pytest.skip("needs a higher hard limit on open files")
    first, second = (host.client.create(name, host.gpus, bytes=GIB) for name in "ab")
    poll = connect(host.socket, f"GET /v1/leases/{second['id']}?wait=99 HTTP/1.0\r\n\r\n".encode())
    host.client.status()
    idle = [connect(host.socket, HEALTH) for _ in range(MAX_UNIX_CONNECTIONS + 50)]
    assert host.request("POST", f"/v1/leases/{first['id']}/ready")[0] == 200
    assert b'"state":"starting"' in poll.makefile("rb").read()
    until(lambda: sum(not hung_up(sock) for sock in idle) < MAX_UNIX_CONNECTIONS)


def test_with_few_descriptors_connections_leave_enough_for_leases_and_nvml(make_host, connect):
    host = make_host()
    host.serve(prefix=with_descriptors(128))
    for address in (host.socket, host.url):
        for _ in range(200):
            connect(address, HEALTH).recv(4096)
    (reader,) = psutil.Process(host.daemon.pid).children()
    inits = fake_nvml.inits(host.node)
    reader.kill()
    until(lambda: fake_nvml.inits(host.node) > inits, 30)
    start_and_release(host)
    assert host.client.history()["entries"]


def test_with_no_descriptor_left_it_says_so_loses_no_lease_and_recovers(make_host, connect):
    host = make_host()
    host.serve(fresh=True)  # a fork has modules that the daemon could not import now
    host.client.ready(host.client.create("kept", host.gpus, bytes=GIB)["id"])
    early, daemon = connect(host.socket, HEALTH), psutil.Process(host.daemon.pid)
    early.recv(4096)
    soft, hard = daemon.rlimit(resource.RLIMIT_NOFILE)
    daemon.rlimit(resource.RLIMIT_NOFILE, (3, hard))
    late = connect(host.socket, HEALTH)
    body = json.dumps({"name": "new", "gpus": host.gpus}).encode()
    early.sendall(b"POST /v1/leases HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    reply = early.makefile("rb").read()
    host.daemon.says("Too many open files")
    daemon.rlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert b'"code":"overloaded"' in reply
    assert late.recv(4096).startswith(b"HTTP/1.1 200")
    assert [(name, x["state"]) for name, x in host.leases().items()] == [("kept", "running")]
    lines = host.daemon.output.splitlines()
    assert all(line.startswith("{") for line in lines)
    assert len(lines) < 50


def test_a_log_that_nobody_reads_holds_up_neither_leases_nor_a_stop(make_host):
    host = make_host()
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb"):
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
        os.write(writer, bytes(4096))
        flags = "--state-dir", host.state_dir, "--listen", "off"
        daemon = host.spawn(GPULEDGER, "serve", *flags, stderr=writer)
        for _ in range(10):
            start_and_release(host)
        assert select.select([], [writer], [], 0)[1] == []
        daemon.terminate()
        assert daemon.wait() == 0


@pytest.mark.longest
@pytest.mark.timeout(900)
def test_a_thousand_waiters_are_served_in_the_order_of_their_arrival(host, connect):
    first = host.client.create("first", host.gpus, bytes=MIB)
    ids = [host.client.create(f"w{n}", host.gpus, bytes=MIB)["id"] for n in range(1000)]
    polled_at = time.monotonic()
    polls = [
        connect(host.socket, f"GET /v1/leases/{x}?wait=300 HTTP/1.0\r\n\r\n".encode()) for x in ids
    ]
    assert [lease["id"] for lease in host.client.status()["leases"]] == [first["id"], *ids]
    host.client.release(first["id"])
    for lease_id, poll in zip(ids, polls, strict=True):
        reply = json.loads(poll.makefile("rb").read().partition(b"\r\n\r\n")[2])
        if time.monotonic() - polled_at >= 300:  # on a busy machine, the poll may have run out
            reply = host.client.get(lease_id, wait_seconds=60)
        assert reply["state"] == "starting"
        host.client.release(lease_id)
    until(lambda: len(host.logged("starting")) == 1001)
    assert [entry["id"] for entry in host.logged("starting")] == [first["id"], *ids]
    assert len(host.logged("waiting")) <= 4 * len(ids)  # and not some for each one ahead
