"""Input at each limit of the API is taken, and input past it is refused with its cause."""

import contextlib
import gzip
import json
import socket

import pytest

from gpuledger.client import ApiError
from gpuledger.units import GIB, MAX_BYTES, MAX_SECONDS
from tests.daemon.holders import holder
from tests.harness import until


def answer(host, *request):
    status, _, reply = host.request(*request)
    return status, json.loads(reply).get("detail", "")


def exchange(host, sent):
    """The first of the reply to bytes that need not be a whole request."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(host.socket)
        sock.sendall(sent)
        return sock.recv(65536)


def test_each_field_of_a_request_is_taken_at_its_limit_and_named_past_it(host):
    fields = [
        ("name", 128, lambda n: "n" * n),
        ("gpus", 64, lambda n: [f"GPU-{i}" for i in range(n)]),
        ("gpus", 128, lambda n: ["g" * n]),
        ("bytes", MAX_BYTES, int),
        ("min_bytes", MAX_BYTES, int),
        ("fraction", 1, int),
        ("free_fraction", 1, int),
        ("wait_seconds", MAX_SECONDS, int),
        ("holder_pid", 2**22, int),
        ("config_key", 256, lambda n: "k" * n),
        ("labels", 16, lambda n: {str(i): "" for i in range(n)}),
        ("labels", 256, lambda n: {"k" * n: ""}),
        ("labels", 256, lambda n: {"k": "v" * n}),
    ]
    for field, limit, make in fields:
        at, past = (
            answer(host, "POST", "/v1/leases", {"name": "a", "gpus": host.gpus, field: make(n)})
            for n in (limit, limit + 1)
        )
        assert at[0] in (201, 409, 422), (field, at)
        assert past[0] == 400
        assert field in past[1]
        assert str(limit) in past[1]


def test_each_parameter_and_header_is_taken_at_its_limit_and_named_past_it(host):
    lease = f"/v1/leases/{host.client.create('a', host.gpus, bytes=GIB)['id']}"
    queries = (lease, "wait", 300), ("/v1/history", "limit", 1000), ("/v1/history", "points", 2000)
    for path, name, limit in queries:
        assert answer(host, "GET", f"{path}?{name}={limit}")[0] == 200
        status, detail = answer(host, "GET", f"{path}?{name}={limit + 1}")
        assert (status, name in detail, str(limit) in detail) == (400, True, True)
    host.client.create("b", host.gpus, key="k" * 256)
    with pytest.raises(ApiError, match="Idempotency-Key is up to 256"):
        host.client.create("b", host.gpus, key="k" * 257)


def test_what_is_too_large_is_refused_before_it_has_all_been_sent(host):
    post = b"POST /v1/leases HTTP/1.1\r\nHost: localhost\r\n"
    assert b"at most 65536" in exchange(host, post + b"Content-Length: 9999999999\r\n\r\n")
    for endless in (b"GET /" + b"x" * 20_000, post + b"Cookie: " + b"x" * 20_000):
        reply = exchange(host, endless)
        assert (reply.split()[1], b"8190" in reply) == (b"400", True)


def test_a_body_is_measured_unpacked(host):
    body = json.dumps({"name": "a", "gpus": host.gpus}).encode()
    for size, status in ((65536, 201), (65537, 413), (50 << 20, 413)):
        packed = gzip.compress(body.ljust(size))
        assert answer(host, "POST", "/v1/leases", packed, {"Content-Encoding": "gzip"})[0] == status


def test_the_65th_event_stream_is_refused_until_one_closes(host):
    request = b"GET /v1/events HTTP/1.0\r\n\r\n"
    with contextlib.ExitStack() as stack:
        for _ in range(64):
            sock = stack.enter_context(socket.socket(socket.AF_UNIX))
            sock.connect(host.socket)
            sock.sendall(request)
            assert sock.recv(4096).split()[1] == b"200"
        assert answer(host, "GET", "/v1/events") == (429, "64 event streams are open: close one")
        sock.close()
        until(lambda: exchange(host, request).split()[1] == b"200")


def test_the_257th_process_to_join_a_lease_is_refused(host):
    member = holder(host).ask("a", host.gpus, bytes=GIB)
    join = f"client.join({member.lease['id']!r}, {member.lease['token']!r})"
    from_a_child = f"os.wait()[1] if os.fork() else os._exit(not {join})"
    joiner = holder(host)
    assert joiner.eval(f"[{from_a_child} for _ in range(256)]") == [0] * 256
    assert joiner.eval(join)["error"] == "too_many_members"


def test_a_nodes_leases_are_capped_whatever_a_user_is_allowed(make_host):
    host = make_host()
    host.serve(rules={"max_leases": 3})
    for _ in range(3):
        host.client.create("a", host.gpus, bytes=GIB)
    with pytest.raises(ApiError, match="the node has 3 leases: release some"):
        host.client.create("a", host.gpus, bytes=GIB)
