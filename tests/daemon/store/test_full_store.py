"""A real daemon on a store that is full of history."""

import contextlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpuledger.daemon.store import database
from gpuledger.units import GIB, MIB
from tests.daemon.store import stores
from tests.harness import until


def peak_rss_bytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def test_queries_take_little_memory_and_old_entries_are_rolled_up_in_the_background(make_host):
    host, now = make_host(80 * GIB), int(time.time())
    flood_at = (now // 3600 - 30) * 3600
    with stores.format_1(host.state_dir / "ledger.db") as db:
        stores.add_samples(db, host.gpus, range(now - 100_000, now, 2), tenants=16)
        for n in range(300):
            stores.add_turn(db, host.gpus[0], flood_at + n, f"job-{n}", message="x" * 120_000)
    host.serve(fresh=True)
    before = peak_rss_bytes(host.daemon.pid)
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(host.request, ["GET"] * 3, ["/v1/history?points=600&limit=1"] * 3))
    assert peak_rss_bytes(host.daemon.pid) - before < 25 * MIB
    for _, _, body in replies:
        samples = json.loads(body)["memory"][host.gpus[0]]
        assert 300 <= len(samples) <= 600
        assert len(samples[0]["tenants"]) == 16

    until(lambda: host.client.history(lease="nobody")["entries"])
    question = "history", "--since", "3d", "--kind", "turn", "--lease", "job-0"
    assert "rolled up to save space" in " ".join(host.cli(*question).stdout.split())
    answer = json.loads(host.cli(*question, "--json").stdout)
    assert [entry["kind"] for entry in answer["summaries"]] == ["summary"]
    assert {entry["kind"] for entry in answer["entries"]} <= {"turn"}


def test_queries_beyond_the_limit_are_turned_away_and_leases_are_not(make_host):
    host, now = make_host(80 * GIB), int(time.time())
    with stores.format_1(host.state_dir / "ledger.db") as db:
        stores.add_samples(db, host.gpus, range(now - 2000, now), tenants=16)
    host.serve()
    with contextlib.ExitStack() as stack:
        for _ in range(32):  # none of these reads its reply
            client = stack.enter_context(socket.socket(socket.AF_UNIX))
            client.connect(host.socket)
            client.sendall(b"GET /v1/history?points=2000 HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert host.client.create("a", host.gpus, bytes=GIB)["state"] == "starting"
        status, _, body = host.request("GET", "/v1/history")
        assert (status, json.loads(body).get("code")) == (503, "overloaded")
    until(lambda: host.request("GET", "/v1/history")[0] == 200)


def test_a_log_that_grew_during_one_query_is_emptied_before_the_next(make_host):
    host = make_host(80 * GIB)
    host.serve()
    log = host.state_dir / "ledger.db-wal"
    with contextlib.closing(database.connect_to_read(host.state_dir / "ledger.db")) as query:
        query.execute("BEGIN")
        query.execute("SELECT count(*) FROM entries").fetchall()
        while log.stat().st_size < 9 * MIB:
            lease = host.client.create("a", host.gpus, bytes=GIB)
            host.client.release(lease["id"], lease["token"])
    assert log.stat().st_size >= 4 * MIB  # by itself, SQLite leaves this much
    assert host.client.history(lease="a")["entries"]
    until(lambda: log.stat().st_size < MIB)
