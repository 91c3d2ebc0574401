import contextlib
import shutil
import signal
import sqlite3
import subprocess
from pathlib import Path

import pytest

from gpuledger.core.ledger import Ledger
from gpuledger.core.rules import Rules
from gpuledger.daemon import views
from gpuledger.daemon.http.requests import HistoryQuery
from gpuledger.daemon.store.history import queries
from gpuledger.daemon.store.snapshot import Store
from gpuledger.units import GIB
from tests.daemon.holders import holder, running
from tests.harness import needs_namespaces, until

_KEPT = ("id", "name", "state", "turn", "claimed_bytes", "used_bytes", "verdict", "holder_pid")


def ledger_of(host):
    return [{key: x[key] for key in _KEPT} for x in host.client.status()["leases"]]


def findings(host):
    return [finding["code"] for finding in host.client.status()["findings"]]


def execute(host, script):
    with contextlib.closing(sqlite3.connect(host.state_dir / "ledger.db")) as db:
        db.executescript(script)


def test_a_daemon_killed_in_mid_turn_comes_back_with_the_same_leases_order_and_turn(host):
    running(host, "old", 4 * GIB, 3 * GIB)
    starter = holder(host).ask("starter", host.gpus, bytes=4 * GIB, key="k").take(GIB)
    for name in ("z", "y", "x"):
        holder(host).ask(name, host.gpus, bytes=GIB)
    host.lease("starter", used_bytes={host.gpus[0]: GIB})
    before, token = ledger_of(host), starter.lease["token"]
    host.daemon.destroy()
    host.serve()
    assert ledger_of(host) == before
    assert starter.ask("starter", host.gpus, bytes=4 * GIB, key="k").lease["token"] == token
    lease = starter.call("ready")
    assert (lease["verdict"], lease["disturbances"]) == ("unknown", [])
    host.lease("z", state="starting")


def test_what_happened_while_the_daemon_was_away_is_found_out(host):
    starter, dead, _ = (holder(host).ask(name, host.gpus, bytes=GIB) for name in "abc")
    host.daemon.destroy()
    dead.destroy()
    outsider = host.outsider("2GiB")
    host.serve()
    assert list(host.leases()) == ["a", "c"]
    assert [mover["pid"] for mover in starter.call("ready")["disturbances"]] == [outsider.pid]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_daemons_absence_is_charged_to_no_timeout(make_host, how):
    host = make_host()
    host.serve("--turn-timeout", "4s")
    host.client.create("a", host.gpus, bytes=GIB)
    host.daemon.send_signal(how)
    host.spawn("sleep", "4.2").wait()  # the absence itself
    if how == signal.SIGKILL:
        host.serve("--turn-timeout", "4s")
    host.daemon.send_signal(signal.SIGCONT)
    assert host.lease("a")["state"] == "starting"
    host.lease("a", state="running", reason_code="turn_overdue", verdict="unknown")


def test_a_stored_holder_whose_pid_was_reused_is_gone(host):
    for name in ("kept", "reused"):
        host.client.create(name, host.gpus, bytes=GIB)
    host.daemon.destroy()
    execute(
        host,
        "UPDATE leases SET body = json_set(body, '$.request.holder[1]', 1)"
        " WHERE json_extract(body, '$.request.name') = 'reused'",
    )
    host.serve()
    assert list(host.leases()) == ["kept"]


def test_after_a_reboot_leases_are_void_and_history_and_usual_sizes_stay(host):
    def start():
        lease = host.client.create("a", host.gpus, bytes=GIB, config_key="k")
        return host.client.ready(lease["id"], kv_cache_bytes=GIB // 2)

    until(lambda: start()["verdict"] == "clean")
    host.daemon.destroy()
    execute(host, "UPDATE meta SET value = 'an earlier boot' WHERE key = 'boot_id'")
    host.serve()
    assert host.leases() == {}
    assert host.client.history()["entries"][0]["lease"] == "a"
    assert start()["usual_kv_cache_bytes"] == GIB // 2


@pytest.mark.parametrize("damage", ["bytes", "table"])
def test_a_damaged_store_is_set_aside_whole(host, damage):
    host.client.create("a", host.gpus, bytes=GIB)
    host.daemon.terminate()
    host.daemon.wait()
    path = host.state_dir / "ledger.db"
    if damage == "bytes":
        path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 20000)
    else:
        execute(host, "DROP TABLE leases")
    damaged = path.read_bytes()
    host.serve()
    assert Path(host.logged("store_damaged")[0]["kept_as"]).read_bytes() == damaged
    assert host.client.create("b", host.gpus, bytes=GIB)["state"] == "starting"
    assert findings(host) == []


@pytest.mark.parametrize("harm", ["damaged", "deleted"])
def test_a_store_that_is_harmed_under_a_running_daemon_is_written_afresh(host, harm):
    host.client.create("a", host.gpus, bytes=GIB)
    if harm == "deleted":
        shutil.rmtree(host.state_dir)
    else:
        junk = "UPDATE sqlite_master SET sql = 'junk'; PRAGMA schema_version = 999"
        execute(host, f"PRAGMA writable_schema = 1; {junk}")
    host.client.create("b", host.gpus, bytes=GIB)
    if harm == "damaged":
        until(lambda: host.logged("store_damaged") and not findings(host))
    before = ledger_of(host)
    host.daemon.destroy()
    host.serve()
    assert ledger_of(host) == before


def test_a_store_from_a_newer_release_is_refused_and_left_alone(host):
    host.daemon.destroy()
    execute(host, "PRAGMA user_version = 99")
    before = (host.state_dir / "ledger.db").read_bytes()
    result = host.cli("serve", "--state-dir", host.state_dir, "--listen", "off")
    assert result.returncode == 78
    assert "has format 99, from a newer gpuledger" in result.stderr
    assert (host.state_dir / "ledger.db").read_bytes() == before


@pytest.fixture
def small_disk(make_host):
    host = make_host()
    host.state_dir.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", host.state_dir], check=True)
    yield host
    host.close()
    subprocess.run(["umount", "--lazy", host.state_dir], check=True)


@needs_namespaces
def test_a_full_disk_stops_nothing_and_all_is_saved_once_there_is_room(small_disk):
    host, filler = small_disk, small_disk.state_dir / "filler"
    host.serve()
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(5 << 20))
    first, _ = (host.client.create(name, host.gpus, bytes=GIB) for name in "ab")
    host.client.ready(first["id"])
    host.lease("b", state="starting")
    until(lambda: findings(host) == ["store_failing"])
    filler.unlink()
    until(lambda: findings(host) == [])
    before = ledger_of(host)
    host.daemon.destroy()
    host.serve()
    assert ledger_of(host) == before
    assert host.client.history(kind="turn")["entries"][0]["lease"] == "a"


@needs_namespaces
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_on_a_read_only_disk_the_ledger_is_loaded_and_goes_on_in_memory(small_disk, how):
    host = small_disk
    host.serve()
    first = host.client.create("a", host.gpus, bytes=GIB)
    host.daemon.send_signal(how)
    host.daemon.wait()
    subprocess.run(["mount", "-o", "remount,ro", host.state_dir], check=True)
    host.serve()
    host.client.create("b", host.gpus, bytes=GIB)
    host.client.ready(first["id"], first["token"])
    host.lease("b", state="starting")
    assert findings(host) == ["store_failing"]


def test_a_store_of_format_1_opens_whole(tmp_path):
    path = tmp_path / "ledger.db"
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(Path(__file__).with_name("format_1.sql").read_text())
    store = Store(path, "boot")
    saved = store.load()
    store.close()
    ledger = Ledger(Rules())
    ledger.restore(saved.books, saved.leases, saved.usual, saved.clock)
    leases = {x.name: views.lease(ledger, x, saved.clock) for x in saved.leases}
    assert {name: lease["state"] for name, lease in leases.items()} == {
        "disturbed": "running",
        "refused": "refused",
        "draining": "draining",
        "starting": "starting",
        "queued": "queued",
    }
    assert leases["disturbed"]["disturbances"][0]["bytes"] == 2 * GIB
    assert leases["refused"]["refusal"]["needed_bytes"] == 31 * GIB
    assert [holding.held_bytes for holding in saved.books[1].holdings.values()] == [GIB]
    assert saved.usual["k"].kv_cache_bytes == (GIB,)
    past = queries.read(path, HistoryQuery(points=100, until=1e10))
    assert {entry["kind"] for entry in past["entries"]} == {"turn", "refusal", "finding"}
    assert any(sample["tenants"] for samples in past["memory"].values() for sample in samples)
