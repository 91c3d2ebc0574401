"""Keeps 14 days of history in a bounded file: deletes older days, and rolls up the busy hours.

A small file keeps everything. In a larger one, each hour has an allowance of bytes that shrinks
with its age. An hour within its allowance is left as it is. Otherwise its samples are thinned,
and its commonest entries are replaced by one summary. Entries are summarised only once they fill
their own budget, so a flood of samples never costs an entry.

The work is done in short transactions, so that the ledger's own writes can go between them. No
statement stays open between two steps: SQLite could not checkpoint, and its log would grow.
"""

import heapq
import sqlite3
import time
from array import array
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec

from gpuledger.daemon.store.database import pragma
from gpuledger.daemon.store.history import queries, recorder, thinning
from gpuledger.daemon.store.records.history import EntryRecord
from gpuledger.units import MIB

KEEP_DAYS = 14  # before today
ROLL_UP_FROM_BYTES = 64 * MIB
SUMMARISE_FROM_BYTES = 32 * MIB  # of entries
SAMPLES_BYTES = 96 * MIB
ENTRIES_BYTES = 32 * MIB

_HOUR_SECONDS = 3600
_DAY_SECONDS = 86400
# Each tier is (the age in hours at which it ends, its part of each budget). Its hours share that
# part equally. So an hour that is 5 hours old may use 0.25 / (24 - 2) of a budget.
_TIERS = ((2, 0.25), (24, 0.25), ((KEEP_DAYS + 1) * 24, 0.5))
_OPEN_HOURS = 2  # this hour and the last may have gained rows since the last pass
# What SQLite spends on a row and its indexes, beside the JSON.
_SAMPLE_OVERHEAD_BYTES = 150
_ENTRY_OVERHEAD_BYTES = 350
_ENTRY_COST = f"{queries.BODY_BYTES} + {_ENTRY_OVERHEAD_BYTES}"
_ROWS_PER_STEP = 500


class Retention:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._thinned: dict[int, float] = {}  # the share to which each hour was last thinned

    def steps(self) -> Iterator[None]:
        """Make one pass over the history. It yields between transactions."""
        now = time.time()
        yield from self._delete_old_days(int(now // _DAY_SECONDS))
        if self._used_bytes() < ROLL_UP_FROM_BYTES:
            return
        this_hour, hours = int(now // _HOUR_SECONDS), self._hours()
        self._thinned = {hour: self._thinned.get(hour, 1) for hour in hours}
        summarise = (yield from self._entries_bytes()) >= SUMMARISE_FROM_BYTES
        for hour in hours:
            share = _share(this_hour - hour)
            span = hour * _HOUR_SECONDS, (hour + 1) * _HOUR_SECONDS
            if share < self._thinned[hour] or 0 <= this_hour - hour < _OPEN_HOURS:
                yield from self._thin_samples(span, int(share * SAMPLES_BYTES))
                self._thinned[hour] = share
            if summarise:
                yield from self._summarise_entries(span, int(share * ENTRIES_BYTES))
            yield

    def _delete_old_days(self, today: int) -> Iterator[None]:
        """Delete what is older than the last KEEP_DAYS days on which a daemon ran.

        Counting only those days means that a jump of the clock deletes one day at most.
        """
        db = self._db
        row = db.execute("SELECT value FROM meta WHERE key = 'days'").fetchone()
        days: list[int] = msgspec.json.decode(row[0]) if row else []
        if today not in days[-1:]:
            days = [*[day for day in days if day != today][-KEEP_DAYS:], today]
            with db:
                text = msgspec.json.encode(days).decode()
                db.execute("REPLACE INTO meta VALUES ('days', ?)", (text,))
        if len(days) <= KEEP_DAYS:
            return
        kept = min(days) * _DAY_SECONDS, (max(days) + 1) * _DAY_SECONDS
        old = "SELECT id FROM entries WHERE ended_at < ? OR ended_at > ?"
        yield from self._delete("entries", db.execute(old, kept))
        for gpu in queries.sampled_gpus(db):
            select = "SELECT id FROM samples WHERE gpu = ?"
            old = f"{select} AND at < ? UNION ALL {select} AND at > ?"
            rows = db.execute(old, (gpu, kept[0], gpu, kept[1]))
            yield from self._delete("samples", rows)

    def _used_bytes(self) -> int:
        pages = pragma(self._db, "page_count") - pragma(self._db, "freelist_count")
        return pages * pragma(self._db, "page_size")

    def _entries_bytes(self) -> Generator[None, None, int]:
        total_bytes = 0
        for (cost_bytes,) in self._entries(_ENTRY_COST, "FROM entries"):
            total_bytes += cost_bytes
            yield
        return total_bytes

    def _hours(self) -> list[int]:
        """List the hours that have history, oldest first, with one index lookup for each."""
        hours = set()
        lookups = [("SELECT min(ended_at) FROM entries WHERE ended_at BETWEEN :at AND 1e99", "")]
        first_sample = "SELECT min(at) FROM samples WHERE gpu = :gpu AND at BETWEEN :at AND 1e99"
        lookups += [(first_sample, gpu) for gpu in queries.sampled_gpus(self._db)]
        for lookup, gpu in lookups:
            asked = {"gpu": gpu, "at": float("-inf")}
            while (at := self._db.execute(lookup, asked).fetchone()[0]) is not None:
                hours.add(hour := int(at // _HOUR_SECONDS))
                asked["at"] = (hour + 1) * _HOUR_SECONDS
        return sorted(hours)

    def _thin_samples(self, span: tuple[int, int], allowance_bytes: int) -> Iterator[None]:
        """Thin an hour's samples. GPUs get equal allowances, and what one leaves goes to others."""
        db, where = self._db, "FROM samples WHERE gpu = ? AND at >= ? AND at < ?"
        cost = f"{queries.TENANTS_BYTES} + {_SAMPLE_OVERHEAD_BYTES}"
        sizes = []
        for gpu in queries.sampled_gpus(db):
            if size_bytes := db.execute(f"SELECT sum({cost}) {where}", (gpu, *span)).fetchone()[0]:
                sizes.append((size_bytes, gpu))
                yield
        for done, (size_bytes, gpu) in enumerate(sorted(sizes)):
            most_bytes = max(allowance_bytes, 0) // (len(sizes) - done)
            if size_bytes > most_bytes:
                select = f"SELECT at, {queries.USED_BYTES}, id, {cost} {where} ORDER BY at, id"
                points = db.execute(select, (gpu, *span))
                kept = thinning.thin(points, most_bytes // _SAMPLE_OVERHEAD_BYTES, most_bytes)
                costs = {row_id: cost_bytes for _, _, row_id, cost_bytes in kept}
                size_bytes = sum(costs.values())
                # Oldest first, so that a half-done deletion never stretches a reading over a gap.
                rows = db.execute(f"SELECT id {where} ORDER BY at, id", (gpu, *span))
                yield from self._delete("samples", (row for row in rows if row[0] not in costs))
            allowance_bytes -= size_bytes

    def _summarise_entries(self, span: tuple[int, int], allowance_bytes: int) -> Iterator[None]:
        """Keep the rarest entries that fit, and count the others in the hour's summary.

        Entries are kept round-robin by category, newest first, so that a flood of one category
        cannot push out another. If a lease has an entry of a category kept, its earlier ones
        in that category are the first to be dropped.
        """
        where = f"FROM entries WHERE ended_at >= ? AND ended_at < ? AND kind != '{queries.SUMMARY}'"
        (size_bytes,) = self._db.execute(f"SELECT total({_ENTRY_COST}) {where}", span).fetchone()
        if size_bytes <= allowance_bytes:
            return
        categories: Counter[str] = Counter()
        seen: set[int] = set()  # each lease and category that has an entry kept
        kept: list[tuple[int, int, int, int | None]] = []  # a heap, with the next to drop on top
        dropped, kept_bytes = array("q"), 0
        rows = self._entries(f"id, series, body, {_ENTRY_COST}", where, span)
        for row_id, series, body, cost_bytes in rows:
            yield
            category = _category(queries.decode_entry(body))
            categories[category] += 1
            is_repeat = (key := hash((series, category))) in seen
            seen.add(key)
            rank = categories[category] + (is_repeat << 32)
            heapq.heappush(kept, (-rank, row_id, cost_bytes, None if is_repeat else key))
            kept_bytes += cost_bytes
            while kept_bytes > allowance_bytes:
                _, dropped_id, dropped_bytes, dropped_key = heapq.heappop(kept)
                seen.discard(dropped_key)
                dropped.append(dropped_id)
                kept_bytes -= dropped_bytes
        for ids in _batches(dropped):
            with self._db:
                _fold(self._db, span, ids)
            yield

    def _entries(self, columns: str, where: str, span: tuple[int, ...] = ()) -> Iterator[Any]:
        """Read entries newest first, and one at a time, as a body may be large."""
        rows = self._db.execute(f"SELECT id {where} ORDER BY ended_at DESC, id DESC", span)
        select = f"SELECT {columns} FROM entries WHERE id = ?"
        for row_id in chain.from_iterable(_batches(row_id for (row_id,) in rows)):
            yield from self._db.execute(select, (row_id,)).fetchall()

    def _delete(self, table: str, rows: Iterable[tuple[int]]) -> Iterator[None]:
        for ids in _batches(row_id for (row_id,) in rows):
            with self._db:
                self._db.executemany(f"DELETE FROM {table} WHERE id = ?", zip(ids))
            yield


def _batches(ids: Iterable[int]) -> Iterator[list[int]]:
    """Read all the ids at once, which ends their statement, and yield a step's worth at a time."""
    packed = array("q", ids)  # a list would take four times the memory
    for start in range(0, len(packed), _ROWS_PER_STEP):
        yield packed[start : start + _ROWS_PER_STEP].tolist()


def _share(age_hours: int) -> float:
    """Return the part of a budget that one hour of this age may use."""
    start = 0
    for end, part in _TIERS:
        share, start = part / (end - start), end
        if age_hours < end:
            break
    return share


def _category(entry: EntryRecord | None) -> str:
    """Return an entry's category in a summary, such as `turn (failed, disturbed)`."""
    if entry is None:
        return "entry that could not be read"
    details = filter(None, (entry.outcome, entry.verdict, entry.code, entry.severity))
    return f"{entry.kind} ({', '.join(details)})"


def _fold(db: sqlite3.Connection, span: tuple[int, int], ids: list[int]) -> None:
    """Delete these entries, and count them in their hour's summary.

    The summary's `signature` column holds its counts, as JSON.
    """
    series = f"{queries.SUMMARY} {span[0]}"
    rows = db.execute(
        "SELECT id, signature, body, first_at, ended_at, count FROM entries WHERE series = ?"
        f" OR (id IN ({', '.join('?' * len(ids))}) AND ended_at < ?)",  # a repeat moves its entry
        (series, *ids, span[1]),
    )
    folded: list[tuple[int, float, float]] = []
    counts: Counter[str] = Counter()
    gpus: set[str] = set()
    node_wide = False
    for row_id, signature, body, first_at, ended_at, count in rows:
        folded.append((row_id, first_at, ended_at))
        entry = queries.decode_entry(body)
        is_summary = entry is not None and entry.kind == queries.SUMMARY
        counts.update(msgspec.json.decode(signature) if is_summary else {_category(entry): count})
        gpus.update(entry.gpus if entry else ())
        node_wide |= not (entry and entry.gpus)
    if not folded:
        return
    first_at, ended_at = min(row[1] for row in folded), max(row[2] for row in folded)
    message = "rolled up to save space: " + ", ".join(
        f"{count} x {category}" for category, count in counts.most_common()
    )
    uuids = () if node_wide else tuple(sorted(gpus))
    summary = EntryRecord(queries.SUMMARY, first_at, ended_at, first_at, 1, None, uuids, message)
    db.executemany("DELETE FROM entries WHERE id = ?", [row[:1] for row in folded])
    recorder.insert_entry(db, summary, series, msgspec.json.encode(counts).decode(), None)
