"""Turns the ledger's effects and readings into history: entries, and samples of memory."""

import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

import msgspec

from gpuledger.core.effects import Effect, Found, Measured
from gpuledger.core.exits import LOOP_SECONDS
from gpuledger.core.ledger import Ledger
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.memory.usage import Usage
from gpuledger.daemon import tenants
from gpuledger.daemon.store.history import entries, queries
from gpuledger.daemon.store.records.history import EntryRecord, UseRecord
from gpuledger.units import STILL_BYTES

MAX_PENDING = 4096  # entries, and as many samples

_SAMPLE_SECONDS = 2
_STILL_SAMPLE_SECONDS = 300

_CLOSE = "UPDATE entries SET ended_at = max(?, first_at), open_key = NULL"

_SampleRow = tuple[str, float, int | None, str]  # the GPU, the time, used bytes, tenants as JSON


class Records:
    """History that has yet to be written. If there is too much, the oldest is dropped."""

    def __init__(self) -> None:
        self.resumed_from: float | None = None  # the time of the previous daemon's last write
        self.entries: deque[Callable[[sqlite3.Connection], object]] = deque(maxlen=MAX_PENDING)
        self.samples: deque[_SampleRow] = deque()
        self.dropped_from: dict[str, float] = {}  # by GPU; written as gaps

    def add_sample(self, row: _SampleRow) -> None:
        self.samples.append(row)
        if len(self.samples) > MAX_PENDING:
            gpu, at, _, _ = self.samples.popleft()
            self.dropped_from.setdefault(gpu, at)

    def write(self, db: sqlite3.Connection) -> None:
        if self.resumed_from is not None:
            _mark_downtime(db, self.resumed_from)
        for operation in self.entries:
            operation(db)
        _add_samples(db, [_gap(gpu, at) for gpu, at in self.dropped_from.items()])
        _add_samples(db, self.samples)


class Recorder:
    """Collects records for the store's next transaction, and takes them back if that fails."""

    def __init__(self) -> None:
        self._pending = Records()
        self._sampled: dict[str, tuple[float, list[UseRecord] | None]] = {}
        self._sampled_at = float("-inf")
        self._cached: dict[str, tuple[Usage, list[UseRecord]]] = {}

    @property
    def has_pending(self) -> bool:
        return bool(self._pending.entries or self._pending.samples)

    def resume(self, saved_at: float | None) -> None:
        """Record a gap from `saved_at`, the time of the previous daemon's last write."""
        self._pending.resumed_from = saved_at

    def take(self) -> Records:
        taken, self._pending = self._pending, Records()
        return taken

    def put_back(self, records: Records) -> None:
        """Keep records that could not be written, ahead of those collected since."""
        newer, self._pending = self._pending, records
        records.entries.extend(newer.entries)
        for row in newer.samples:
            records.add_sample(row)
        records.dropped_from = newer.dropped_from | records.dropped_from

    def record(self, ledger: Ledger, effects: Iterable[Effect], now: float) -> None:
        at, pending = time.time(), self._pending.entries
        for effect in effects:
            if isinstance(effect, Measured):
                lease = effect.lease
                series = _series("turn", lease.name, None, lease.gpus)
                pending.append(partial(_set_kv_cache, series=series, kv=lease.kv_cache_bytes))
            elif isinstance(effect, Found):
                key = repr((effect.finding.code.value, *effect.finding.key[1:]))
                finding = entries.of_finding(effect, at)
                pending.append(partial(_open_or_close_finding, entry=finding, open_key=key))
            elif entry := entries.of(effect, at):
                pending.append(partial(_add, entry=entry))
                if entry.kind in ("turn", "start"):
                    self._sampled_at = float("-inf")  # sample now, so the rise shows in the turn
        if now - self._sampled_at >= _SAMPLE_SECONDS:
            self._sampled_at = now
            self._sample(ledger, at, now)

    def _uses(self, card: TrackedGpu) -> list[UseRecord]:
        cached = self._cached.get(card.gpu.uuid)
        if not cached or cached[0] is not card.usage:
            cached = self._cached[card.gpu.uuid] = card.usage, tenants.sample(card)
        return cached[1]

    def _sample(self, ledger: Ledger, at: float, now: float) -> None:
        for uuid in self._sampled.keys() - ledger.cards.keys():  # a removed GPU gets a gap
            del self._sampled[uuid]
            self._cached.pop(uuid, None)
            self._pending.add_sample(_gap(uuid, at))
        for uuid, card in ledger.cards.items():
            uses = None if card.stale(now) else self._uses(card)
            then, before = self._sampled.get(uuid, (float("-inf"), None))
            if now - then >= _STILL_SAMPLE_SECONDS or _differ(before, uses):
                self._sampled[uuid] = now, uses
                used = None if uses is None else card.usage.used_bytes
                row = uuid, at, used, msgspec.json.encode(uses or []).decode()
                self._pending.add_sample(row)


def _open_or_close_finding(db: sqlite3.Connection, entry: EntryRecord, open_key: str) -> None:
    """Close the finding's open entry. Add a new entry if it has opened, or grown more severe."""
    db.execute(f"{_CLOSE} WHERE open_key = ?", (entry.started_at, open_key))
    if entry.ended_at is None:
        _add(db, entry, open_key)


def _set_kv_cache(db: sqlite3.Connection, series: str, kv: int | None) -> None:
    """Add a KV cache size that was reported late to the latest turn of its series."""
    latest = "SELECT id, body FROM entries WHERE series = ? ORDER BY id DESC LIMIT 1"
    row = db.execute(latest, (series,)).fetchone()
    if row and (entry := queries.decode_entry(row[1])):
        body = msgspec.json.encode(msgspec.structs.replace(entry, kv_cache_bytes=kv)).decode()
        db.execute("UPDATE entries SET body = ? WHERE id = ?", (body, row[0]))


def insert_entry(
    db: sqlite3.Connection, entry: EntryRecord, series: str, signature: str, open_key: str | None
) -> None:
    about = entry.kind, entry.lease, f",{','.join(entry.gpus)},", series, signature, open_key
    db.execute(
        "INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, 1, ?)",
        (*about, entry.started_at, entry.ended_at, msgspec.json.encode(entry).decode()),
    )


def _series(kind: str, lease: str | None, code: str | None, gpus: Iterable[str]) -> str:
    """Return the key that entries about the same subject share."""
    return f"{kind} {lease} {code} ,{','.join(gpus)},"


def _add(db: sqlite3.Connection, entry: EntryRecord, open_key: str | None = None) -> None:
    """Add an entry. If it repeats the latest of its series, count it in that row instead."""
    series = _series(entry.kind, entry.lease or entry.tenant, entry.code, entry.gpus)
    signature = entries.signature(entry)
    body = msgspec.json.encode(entry).decode()
    window = entry.started_at - LOOP_SECONDS, entry.ended_at or entry.started_at
    repeated = db.execute(
        "UPDATE entries SET count = count + 1, ended_at = ?, open_key = ?, body = ?"
        " WHERE id = (SELECT max(id) FROM entries WHERE series = ?)"
        " AND signature = ? AND ended_at BETWEEN ? AND ?",
        (entry.ended_at, open_key, body, series, signature, *window),
    )
    if not repeated.rowcount:
        insert_entry(db, entry, series, signature, open_key)


def _gap(gpu: str, at: float) -> _SampleRow:
    return gpu, at, None, "[]"


def _add_samples(db: sqlite3.Connection, rows: Iterable[_SampleRow]) -> None:
    db.executemany("INSERT INTO samples VALUES (NULL, ?, ?, ?, ?)", rows)


def _mark_downtime(db: sqlite3.Connection, at: float) -> None:
    """Close every open finding at `at`, and start a gap in each GPU's samples."""
    # The signature is cleared, so that a finding that reopens does not count as a repeat.
    db.execute(f"{_CLOSE}, signature = '' WHERE open_key NOT NULL", (at,))
    _add_samples(db, [_gap(gpu, at) for gpu in queries.sampled_gpus(db)])


def _differ(before: list[UseRecord] | None, after: list[UseRecord] | None) -> bool:
    """Return whether the tenants have changed enough for a new sample."""
    if before is after or before is None or after is None:
        return before is not after
    old, new = ({(t.kind, t.name, t.claimed_bytes): t.bytes for t in ts} for ts in (before, after))
    return any(
        abs(old.get(key, 0) - new.get(key, 0)) > STILL_BYTES // 4
        or (key[0] == "lease" and (key in old) != (key in new))
        for key in old.keys() | new.keys()
    )
