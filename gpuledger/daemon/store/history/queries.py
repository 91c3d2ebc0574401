"""Answers history queries. The memory that a query takes does not grow with the store."""

import contextlib
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from gpuledger.api.documents import Entry, History, Sample, TenantUse
from gpuledger.daemon.http.requests import HistoryQuery
from gpuledger.daemon.store import database
from gpuledger.daemon.store.history import thinning
from gpuledger.daemon.store.records.history import EntryRecord, UseRecord
from gpuledger.units import MIB

SUMMARY = "summary"  # the kind of entry that stands for those that were rolled up
MAX_REPLY_ENTRIES_BYTES = 2 * MIB
MAX_REPLY_SAMPLES_BYTES = 3 * MIB

# SQL for the sizes of the JSON columns.
BODY_BYTES = "length(CAST(body AS BLOB))"
TENANTS_BYTES = "length(CAST(tenants AS BLOB))"
# SQL for a sample's used bytes. SQLite lets any column hold text, and that is read as a gap.
USED_BYTES = "CASE typeof(used_bytes) WHEN 'integer' THEN used_bytes END"

_UNREADABLE = (msgspec.DecodeError, UnicodeError)
_SAMPLE_FIELDS_BYTES = 64  # a sample's JSON, beside its tenants
_FUTURE_SECONDS = 60  # an entry further ahead was stamped by a clock that has since been set back


def read(
    path: Path, query: HistoryQuery, encode: Callable[..., Any] = lambda item, _kind: item
) -> History:
    """Answer a query. It opens its own connection, so it may run on any thread.

    Each entry and sample is replaced by `encode(item, its type)` as soon as it is read. As JSON, a
    long reply takes far less memory than it does as dicts.
    """
    now = time.time()
    until = now if query.until is None else query.until
    with contextlib.closing(database.connect_to_read(path)) as db:
        db.execute("BEGIN")  # one snapshot, or a roll-up could delete a row that has been chosen
        ids, truncated = _choose_entries(db, query, now)
        entries = [encode(entry, Entry) for row_id in ids if (entry := _entry(db, row_id))]
        memory = {}
        gpus = ([query.gpu] if query.gpu else sampled_gpus(db)) if query.points else []
        for gpu in gpus:
            most_bytes = MAX_REPLY_SAMPLES_BYTES // len(gpus)
            points = _choose_samples(db, gpu, query.since, until, query.points, most_bytes)
            memory[gpu] = [encode(_sample(db, row_id), Sample) for _, _, row_id, _ in points]
    return History(now=now, entries=entries, truncated=truncated, memory=memory)


def decode_entry(body: str) -> EntryRecord | None:
    """Decode an entry's body, or return None if it cannot be read."""
    try:
        return msgspec.json.decode(body, type=EntryRecord)
    except _UNREADABLE:
        return None


def sampled_gpus(db: sqlite3.Connection) -> list[str]:
    """List the GPUs that have samples. SELECT DISTINCT would scan the whole index for this."""
    gpus, gpu = [], ""
    while gpu := db.execute("SELECT min(gpu) FROM samples WHERE gpu > ?", (gpu,)).fetchone()[0]:
        gpus.append(gpu)
    return gpus


def _choose_entries(
    db: sqlite3.Connection, query: HistoryQuery, now: float
) -> tuple[list[int], bool]:
    """Return the ids of the newest matching entries that fit a reply, and whether more match."""
    rows = db.execute(
        f"SELECT id, {BODY_BYTES} FROM entries"
        " WHERE (:until IS NULL OR first_at <= :until)"
        " AND (ended_at IS NULL OR ended_at >= :since)"
        " AND (:kind IS NULL OR kind = :kind)"
        " AND (:lease IS NULL OR lease = :lease OR kind = :summary)"
        " AND (:gpu IS NULL OR gpus = ',,' OR instr(gpus, ',' || :gpu || ','))"
        " ORDER BY ended_at > :future, coalesce(ended_at, 1e99) DESC, id DESC LIMIT :limit + 1",
        msgspec.structs.asdict(query) | {"future": now + _FUTURE_SECONDS, "summary": SUMMARY},
    ).fetchall()
    ids, total_bytes = [], 0
    for row_id, size_bytes in rows[: query.limit]:
        if (total_bytes := total_bytes + size_bytes) > MAX_REPLY_ENTRIES_BYTES:
            break
        ids.append(row_id)
    return ids, len(ids) < len(rows)


def _choose_samples(
    db: sqlite3.Connection, gpu: str, since: float, until: float, most_points: int, most_bytes: int
) -> list[thinning.Point]:
    """Return the sample that was current at `since`, and the later ones thinned to fit."""
    select = f"SELECT at, {USED_BYTES}, id, 0 FROM samples WHERE gpu = ?"
    before = f"{select} AND at <= ? ORDER BY at DESC, id DESC LIMIT 1"
    in_force: list[thinning.Point] = db.execute(before, (gpu, since)).fetchall()
    within = db.execute(f"{select} AND at > ? AND at <= ? ORDER BY at, id", (gpu, since, until))
    # A size costs a read of the whole row, so it is looked up only for the samples that remain.
    few = thinning.thin(within, most_points, most_bytes)
    size = f"SELECT {TENANTS_BYTES} + {_SAMPLE_FIELDS_BYTES} FROM samples WHERE id = ?"
    sized = [(at, used, n, db.execute(size, (n,)).fetchone()[0]) for at, used, n, _ in few]
    return in_force + thinning.thin(sized, most_points, most_bytes)


def _entry(db: sqlite3.Connection, row_id: int) -> Entry | None:
    """Read an entry, or return None if its row cannot be read."""
    select = "SELECT body, first_at, ended_at, count FROM entries WHERE id = ?"
    body, first_at, ended_at, count = db.execute(select, (row_id,)).fetchone()
    columns = {"first_at": first_at, "ended_at": ended_at, "count": count}
    try:
        record = msgspec.json.decode(body, type=EntryRecord)
        return msgspec.convert(msgspec.to_builtins(record) | columns, Entry)
    except _UNREADABLE:
        return None


def _sample(db: sqlite3.Connection, row_id: int) -> Sample:
    """Read a sample. An unreadable row becomes a gap, so that no older sample covers it."""
    select = f"SELECT at, {USED_BYTES}, tenants FROM samples WHERE id = ?"
    at, used_bytes, body = db.execute(select, (row_id,)).fetchone()
    try:
        records = msgspec.json.decode(body, type=list[UseRecord])
    except _UNREADABLE:
        records, used_bytes = [], None
    tenants = msgspec.convert(msgspec.to_builtins(records), list[TenantUse])
    return Sample(at=at, used_bytes=used_bytes, tenants=[] if used_bytes is None else tenants)
