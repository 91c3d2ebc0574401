"""Reads and writes the store's file. Any call can block, so all run on the store's worker."""

import contextlib
import os
import secrets
import sqlite3
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec
import structlog

from gpuledger.core.baselines import StartBaseline
from gpuledger.core.lease import LeaseEntry
from gpuledger.core.memory.accounts import MemoryAccounts
from gpuledger.core.reservation import ReservationEntry
from gpuledger.daemon import listeners
from gpuledger.daemon.store import database
from gpuledger.daemon.store.history.recorder import Records
from gpuledger.daemon.store.history.retention import Retention
from gpuledger.daemon.store.records import BooksRecord, LeaseRecord, ReservationRecord, UsualRecord

_KEY_COLUMNS = {"leases": "id", "books": "gpu", "usual": "config_key", "reservations": "id"}
_TIDY_SLICE_SECONDS = 0.01
_T = TypeVar("_T", covariant=True)

log = structlog.get_logger()


@dataclass
class Saved:
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32))
    clock: float = 0
    saved_at: float | None = None
    books: list[MemoryAccounts] = field(default_factory=list)
    leases: list[LeaseEntry] = field(default_factory=list)
    usual: dict[str, StartBaseline] = field(default_factory=dict)
    reservations: list[ReservationEntry] = field(default_factory=list)  # as their records load

    def reservations_at(self, now: float) -> Iterator[ReservationEntry]:
        for entry in self.reservations:
            left = entry.expires_at
            yield replace(entry, expires_at=None if left is None else now + left)


@dataclass(frozen=True)
class Batch:
    """One transaction. It is already encoded, so the ledger may change while it is written."""

    whole: bool  # it replaces all that the file holds of the ledger
    leases: Mapping[str, str | None]  # None deletes the row
    books: Mapping[str, str | None]
    usual: Mapping[str, str | None]
    reservations: Mapping[str, str | None]
    meta: Mapping[str, object]
    records: Records


class FileDeleted(Exception):
    """The file has gone, so the next batch must be a whole one."""


class StoreFile:
    def __init__(self, path: Path, boot_id: str) -> None:
        self._path, self._boot_id = path, boot_id
        self._db: sqlite3.Connection | None = None
        self._lock = listeners.Lock(path.with_suffix(".lock"), path.parent, "--state-dir")
        self._retention: Retention | None = None
        self._tidying: Iterator[None] | None = None

    def load(self) -> tuple[Saved, Exception | None]:
        """Return what was saved, and any error that prevents writing. Raises like Store.load."""
        try:
            return self._load_or_set_aside(), None
        except (OSError, sqlite3.Error) as error:
            with contextlib.suppress(OSError, sqlite3.Error):
                db = database.connect_to_read(self._path)
                with contextlib.closing(db):
                    database.check(db, self._path)
                    return self._read(db), error
            return Saved(), error

    def write(self, batch: Batch) -> float:
        """Commit the batch, and return the seconds that its transaction took."""
        try:
            if self._db and not os.path.exists(self._path):  # SQLite would not notice the deletion
                self._disconnect()
                if not batch.whole:
                    raise FileDeleted
            self.hold_lock()
            db = self._db = self._db or self._reconnect()
            began = time.monotonic()
            with db:
                _put(db, "leases", batch.leases, batch.whole)
                _put(db, "books", batch.books, batch.whole)
                _put(db, "usual", batch.usual, batch.whole)
                _put(db, "reservations", batch.reservations, batch.whole)
                db.executemany("REPLACE INTO meta VALUES (?, ?)", batch.meta.items())
                batch.records.write(db)
        except Exception:
            self._disconnect()
            raise
        return time.monotonic() - began

    def tidy(self) -> bool:
        """Spend a few milliseconds on deleting and rolling up history. True if work is left."""
        if self._db is None:
            return False
        self._retention = self._retention or Retention(self._db)
        self._tidying = self._tidying or self._retention.steps()
        deadline = time.monotonic() + _TIDY_SLICE_SECONDS
        try:
            if any(time.monotonic() >= deadline for _ in self._tidying):
                return True
        except Exception as error:  # whatever a row holds, upkeep must not stop the ledger
            log.warning("history_not_rolled_up", why=repr(error))
        self._tidying = None
        return False

    def empty_log(self) -> None:
        """Checkpoint and truncate the write-ahead log. The next write reports a failing disk.

        Only the writer's connection may checkpoint. In SQLite before 3.51.3, a checkpoint that
        races another connection's commit can corrupt the file.
        """
        if self._db:
            with contextlib.suppress(sqlite3.Error):
                self._db.execute("PRAGMA store.wal_checkpoint(TRUNCATE)").fetchall()

    def hold_lock(self) -> None:
        """Take `ledger.lock` if it is not held. Raises SetupFailed if another daemon has it."""
        with contextlib.suppress(OSError):  # the database reports a folder that cannot be written
            self._lock.hold()

    def close(self) -> None:
        self._disconnect()
        self._lock.release()

    def _disconnect(self) -> None:
        db, self._db, self._retention, self._tidying = self._db, None, None, None
        if db:
            db.close()

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(0o755, parents=True, exist_ok=True)
        self.hold_lock()
        return database.connect(self._path)

    def _load_or_set_aside(self) -> Saved:
        try:
            self._db = self._connect()
            return self._read(self._db)
        except sqlite3.DatabaseError as error:
            self._db = self._start_afresh(error)
        return Saved()

    def _reconnect(self) -> sqlite3.Connection:
        try:
            return self._connect()
        except sqlite3.DatabaseError as error:
            return self._start_afresh(error)

    def _start_afresh(self, error: Exception) -> sqlite3.Connection:
        """Set a damaged file aside, and create a new one. A disk error is raised again."""
        self._disconnect()
        if isinstance(error, sqlite3.OperationalError) and "no such" not in str(error):
            raise error
        kept = database.set_aside(self._path)
        log.error("store_damaged", why=str(error), kept_as=str(kept))
        return self._connect()

    def _read(self, db: sqlite3.Connection) -> Saved:
        meta = dict(db.execute("SELECT key, value FROM meta"))
        usual = _load_rows(db, "usual", UsualRecord)
        saved = Saved(saved_at=meta.get("saved_at"), usual=usual)
        secret, clock = meta.get("secret"), meta.get("clock")
        is_whole = isinstance(secret, bytes) and isinstance(clock, int | float)
        is_same_boot = meta.get("boot_id") == self._boot_id
        if database.has_table(db, "reservations"):
            found = _load_rows(db, "reservations", ReservationRecord).values()
            saved.reservations = [entry for entry in found if is_same_boot or not entry.root]
        if is_whole and is_same_boot:
            saved.secret, saved.clock = meta["secret"], meta["clock"]
            saved.books = list(_load_rows(db, "books", BooksRecord).values())
            saved.leases = list(_load_rows(db, "leases", LeaseRecord).values())
        return saved


class _Record(Protocol[_T]):
    def load(self) -> _T: ...


def _load_rows(db: sqlite3.Connection, table: str, record: type[_Record[_T]]) -> dict[str, _T]:
    """Load a table's values by key. A row that cannot be read is logged whole, and left out."""
    values = {}
    select = f"SELECT {_KEY_COLUMNS[table]}, body FROM {table} ORDER BY rowid"
    for key, body in db.execute(select).fetchall():
        try:
            values[key] = msgspec.json.decode(body, type=record).load()
        except (msgspec.DecodeError, ValueError) as error:
            log.error("store_row_unreadable", table=table, key=key, why=str(error), body=body)
    return values


def _put(db: sqlite3.Connection, table: str, rows: Mapping[str, str | None], whole: bool) -> None:
    if whole:
        db.execute(f"DELETE FROM {table}")
    for key, body in rows.items():
        if body is None:
            db.execute(f"DELETE FROM {table} WHERE {_KEY_COLUMNS[table]} = ?", (key,))
        else:
            db.execute(f"REPLACE INTO {table} VALUES (?, ?)", (key, body))
