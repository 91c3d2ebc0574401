"""The store's rows: what survives a round trip, a row that cannot be read, and migrations."""

import contextlib
import dataclasses
import sqlite3
from pathlib import Path

import msgspec
import pytest

from gpuledger.core.lease import QueueEntry, Want
from gpuledger.core.ledger import Ledger
from gpuledger.core.memory.accounts import Holding
from gpuledger.core.memory.audit import Watch
from gpuledger.core.rules import Rules
from gpuledger.daemon.http.requests import HistoryQuery
from gpuledger.daemon.store import database
from gpuledger.daemon.store.history import queries
from gpuledger.daemon.store.records import BooksRecord, LeaseRecord, UsualRecord
from gpuledger.daemon.store.snapshot import Store
from gpuledger.units import GIB
from tests.core.rig import Rig
from tests.daemon.holders import holder, running

NOT_STORED = {
    (Watch, "tracker"),
    (Watch, "host_start_bytes"),
    (Watch, "guessed_bytes"),
    (Holding, "guessed_bytes"),
    (QueueEntry, "unleased_since"),  # a restart forgets the starts that have no lease
    (QueueEntry, "ignores_unleased"),
}
# An empty field gets a value too, except in a Want, whose empty fields decide the claim's basis.
OPTIONAL = {int | None: int, float | None: float, str | None: str}


def through(record, value):
    return msgspec.json.decode(msgspec.json.encode(record.of(value)), type=record).load()


def scrambled(value, numbers):
    """A copy in which every plain field has a value of its own, so no default can pass for it."""
    if dataclasses.is_dataclass(value):
        names = [f.name for f in dataclasses.fields(value)]
        kept = [name for name in names if (type(value), name) not in NOT_STORED]
        changed = {name: scrambled(getattr(value, name), numbers) for name in kept}
        for field in dataclasses.fields(value):
            if changed.get(field.name, 0) is None and not isinstance(value, Want):
                changed[field.name] = OPTIONAL.get(field.type, lambda _: None)(next(numbers))
        if isinstance(value, Watch):
            peak_bytes = changed["hidden"].peak_bytes
            changed["tracker"] = type(value.tracker)(peak_bytes=peak_bytes)
        return dataclasses.replace(value, **changed)
    if isinstance(value, dict):
        return {key: scrambled(item, numbers) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(scrambled(item, numbers) for item in value)
    if type(value) is bool:
        return not value
    return next(numbers) if type(value) in (int, float) else value


def test_every_field_of_the_cores_values_comes_back():
    rig = Rig(gpus=2)
    rig.running("usual", 1, used=1, gpus="1", config_key="k", labels={"a": "b"})
    disturbed = rig.ask("disturbed", 10, key="key", config_key="k")
    rig.ledger.join(disturbed, rig.worker(disturbed, 2).id)
    rig.outsider(2)
    rig.ready(disturbed, kv_cache_bytes=GIB)
    rig.ask("refused", 31)
    rig.ledger.release(disturbed, "it", rig.now, freed=True)
    rig.ask("starting", 1, "1")
    ledger, numbers = rig.ledger, iter(range(1000, 10**6))
    values = [
        *((LeaseRecord, lease) for lease in (ledger.leases | ledger.finished).values()),
        *((BooksRecord, card.accounts) for card in ledger.cards.values()),
        *((UsualRecord, usual) for usual in ledger.usual.values()),
    ]
    assert len(values) == 7
    for record, value in values:
        once = scrambled(value, numbers)
        for version in (once, scrambled(once, numbers)):  # each switch is tried both ways
            assert through(record, version) == version


def stop_and_edit(host, statement):
    host.daemon.terminate()
    host.daemon.wait()
    with contextlib.closing(sqlite3.connect(host.state_dir / "ledger.db")) as db, db:
        assert db.execute(statement).rowcount == 1


@pytest.mark.parametrize(
    "body",
    [
        "replace(body, '\"running\"', '\"dozing\"')",
        "'{'",
        "CAST(x'ff' AS TEXT)",
        "json_set(body, '$.turn', NULL)",
        "json_set(body, '$.claims', json('{\"other\": 1}'))",
    ],
)
def test_a_lease_that_cannot_be_read_costs_that_lease_only(host, body):
    lost, _ = (running(host, name, 4 * GIB, GIB) for name in ("lost", "kept"))
    stop_and_edit(host, f"UPDATE leases SET body = {body} WHERE id = '{lost.lease['id']}'")
    host.serve()
    assert list(host.leases()) == ["kept"]
    assert {entry["lease"] for entry in host.client.history()["entries"]} == {"lost", "kept"}
    (logged,) = host.logged("store_row_unreadable")
    assert (logged["table"], logged["key"]) == ("leases", lost.lease["id"])
    assert not host.logged("store_damaged")


@pytest.mark.parametrize("key", ["secret", "clock"])
def test_without_the_secret_or_the_clock_leases_are_void_and_history_is_kept(host, key):
    running(host, "before", 4 * GIB, GIB)
    stop_and_edit(host, f"DELETE FROM meta WHERE key = '{key}'")
    host.serve()
    assert (host.leases(), host.client.history()["entries"][0]["lease"]) == ({}, "before")


def test_a_lost_lease_leaves_no_estimate_behind():
    rig = Rig(lists=False)
    _, (kept, _) = rig.running("lost", 10, used=10), rig.running("kept", 10, used=10)
    ledger = Ledger(Rules())
    ledger.restore([rig.ledger.cards["0"].accounts], [kept], {}, rig.now)
    assert ledger.cards["0"].accounts.estimates == {kept.id: 10 * GIB}


def test_a_gpus_row_that_cannot_be_read_costs_none_of_its_leases(host):
    running(host, "running", 4 * GIB, GIB)
    starter = holder(host).ask("starting", host.gpus, bytes=GIB).granted()
    holder(host).ask("queued", host.gpus, bytes=GIB)
    stop_and_edit(host, "UPDATE books SET body = '{'")
    host.serve()
    leases = host.leases()
    assert all(lease["state"] == name for name, lease in leases.items())
    assert (len(leases), leases["running"]["used_bytes"]) == (3, {host.gpus[0]: GIB})
    assert starter.call("ready")["verdict"] == "unknown"
    host.lease("queued", state="starting")


@pytest.fixture
def format_1(tmp_path):
    path = tmp_path / "ledger.db"
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(Path(__file__).with_name("format_1.sql").read_text())
    return path


@pytest.mark.parametrize(
    ("entry_damage", "sample_damage"),
    [
        ("body = CAST(x'ff' AS TEXT)", "tenants = '{'"),
        ("body = x'7b226b696e64223a22ff227d'", "tenants = x'5b7b226b696e64223a22ff227d5d'"),
        ("count = 'many'", "used_bytes = 'much'"),
    ],
    ids=["not JSON", "not UTF-8", "not a number"],
)
def test_a_history_row_that_cannot_be_read_costs_that_row_only(
    format_1, entry_damage, sample_damage
):
    query = HistoryQuery(points=100, until=1e10)
    before = queries.read(format_1, query)
    with contextlib.closing(sqlite3.connect(format_1)) as db, db:
        db.execute(f"UPDATE entries SET {entry_damage} WHERE kind = 'refusal'")
        db.execute(f"UPDATE samples SET {sample_damage} WHERE id = (SELECT max(id) FROM samples)")
    after = queries.read(format_1, query)
    assert after["entries"] == [entry for entry in before["entries"] if entry["kind"] != "refusal"]
    changed = [
        (sample["used_bytes"], sample["tenants"])
        for gpu, samples in after["memory"].items()
        for sample in samples
        if sample not in before["memory"][gpu]
    ]
    assert changed == [(None, [])]


def load(path):
    with contextlib.closing(Store(path, "boot")) as store:
        return store.load(), store.problem


def rename_lease(db):
    db.execute("""UPDATE leases SET body = replace(body, '"name":"queued"', '"name":"new"')""")


def test_a_migration_runs_once_and_the_older_release_then_refuses_the_store(format_1, monkeypatch):
    calls = []
    monkeypatch.setattr(database, "MIGRATIONS", [rename_lease, calls.append])
    for _ in range(2):
        assert "new" in {lease.name for lease in load(format_1)[0].leases}
    assert len(calls) == 1
    monkeypatch.undo()
    with pytest.raises(database.NewerStore, match="has format 3"):
        load(format_1)


@pytest.mark.parametrize("statement", ["SELECT nothing FROM leases", "CREATE TABLE t (x)", None])
def test_a_migration_that_fails_leaves_the_store_as_it_was(format_1, monkeypatch, statement):
    def fail(db):
        rename_lease(db)
        db.execute(statement)

    monkeypatch.setattr(database, "MIGRATIONS", [fail])
    assert "migration to format 2 failed" in load(format_1)[1]
    monkeypatch.undo()
    assert "queued" in {lease.name for lease in load(format_1)[0].leases}
