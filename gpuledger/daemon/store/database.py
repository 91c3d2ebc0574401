"""The SQLite file: its schema and version, and what to do with one that cannot be used."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gpuledger.units import MIB

# The first migration takes a store from format 1 to format 2, and so on. Each runs in its own
# transaction. A new store is created in format 1 and then migrated, like any other.
MIGRATIONS: list[Callable[[sqlite3.Connection], None]] = []
_APPLICATION_ID = 0x47504C47  # "GPLG"
_LONG_LOG_BYTES = 8 * MIB

_SCHEMA = f"""
BEGIN;
CREATE TABLE store.meta (key TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID;
CREATE TABLE store.leases (id TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE store.books (gpu TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE store.usual (config_key TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE store.entries (
    id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    lease TEXT,
    gpus TEXT NOT NULL,       -- UUIDs, each between commas
    series TEXT NOT NULL,     -- what it is about
    signature TEXT NOT NULL,  -- the next of its series with the same signature is a repeat
    open_key TEXT,            -- a finding's identity while it is open
    first_at REAL NOT NULL,
    ended_at REAL,
    count INTEGER NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX store.entries_by_series ON entries (series);
CREATE INDEX store.entries_by_end ON entries (ended_at);
CREATE INDEX store.entries_open ON entries (open_key) WHERE open_key IS NOT NULL;
CREATE TABLE store.samples (
    id INTEGER PRIMARY KEY,
    gpu TEXT NOT NULL,
    at REAL NOT NULL,
    used_bytes INTEGER,
    tenants TEXT NOT NULL
);
-- With used_bytes, so that thinning reads no row. A store that 0.1.0 made has only (gpu, at).
CREATE INDEX store.samples_by_time ON samples (gpu, at, id, used_bytes);
PRAGMA store.application_id = {_APPLICATION_ID};
PRAGMA store.user_version = 1;
COMMIT;
"""


# An older release ignores this table, so it needs no new format, and a rollback keeps the store.
_RESERVATIONS = (
    "CREATE TABLE IF NOT EXISTS store.reservations (id TEXT PRIMARY KEY, body TEXT NOT NULL)"
)


class NewerStore(Exception):
    """The file was written by a later release. It is left as it is."""


class _Database(sqlite3.Connection):
    """An empty database in memory, to which the file is attached as `store`.

    Python 3.10 holds the GIL while it closes a connection, so a hung disk would stop every thread.
    It releases the GIL for DETACH, which closes the file just as well.
    """

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self.rollback()
            self.execute("DETACH store")
        super().close()


def connect(path: Path) -> sqlite3.Connection:
    """Open the file for writing, and create it if it is missing.

    Raises OSError or OperationalError if the disk is at fault. Any other DatabaseError means that
    the file is damaged.
    """
    if not path.exists():
        path.touch(0o600)  # it holds the secret that tokens come from
    db = _attach(path, "mode=rw", timeout_seconds=0.05)
    try:
        empty = check(db, path)
        # A commit survives the daemon's death with no fsync. Only a power cut can undo one,
        # and a reboot voids the leases anyway.
        db.execute("PRAGMA store.journal_mode = WAL")
        db.execute("PRAGMA store.synchronous = NORMAL")
        db.execute("PRAGMA store.journal_size_limit = 4194304")
        if empty:
            db.executescript(_SCHEMA)
        _migrate(db)
        db.execute(_RESERVATIONS)
    except BaseException:
        db.close()
        raise
    return db


def connect_to_read(path: Path) -> sqlite3.Connection:
    # On a read-only disk, a WAL database with no -wal file opens only as immutable.
    return _attach(path, "mode=ro" if _log(path).exists() else "immutable=1", timeout_seconds=2)


def has_long_log(path: Path) -> bool:
    try:
        return _log(path).stat().st_size > _LONG_LOG_BYTES
    except OSError:
        return False


def check(db: sqlite3.Connection, path: Path) -> bool:
    """Raise unless this release can use the file, and return whether it is empty."""
    owner, version = pragma(db, "application_id"), pragma(db, "user_version")
    if owner == _APPLICATION_ID and version > _newest_format():
        raise NewerStore(
            f"{path} has format {version}, from a newer gpuledger, and this one reads up to"
            f" {_newest_format()}: upgrade again, or give this one another --state-dir"
        )
    if not db.execute("SELECT 1 FROM store.sqlite_master").fetchone():
        return True
    if owner != _APPLICATION_ID:
        raise sqlite3.DatabaseError("it is not a gpuledger store")
    if (result := db.execute("PRAGMA store.quick_check(1)").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(result)
    return False


def has_table(db: sqlite3.Connection, name: str) -> bool:
    return bool(db.execute("SELECT 1 FROM store.sqlite_master WHERE name = ?", (name,)).fetchone())


def pragma(db: sqlite3.Connection, name: str) -> int:
    """Read one of the file's numeric settings."""
    return int(db.execute(f"PRAGMA store.{name}").fetchone()[0])


def set_aside(path: Path) -> Path:
    """Move a damaged file and its log out of the way, under a name that is not yet taken."""
    kept = path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%dT%H%M%S')}-{os.getpid()}")
    for suffix in ("-wal", "-shm", ""):
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{path}{suffix}", f"{kept}{suffix}")
    return kept


def _attach(path: Path, options: str, timeout_seconds: float) -> sqlite3.Connection:
    db = sqlite3.connect(":memory:", timeout=timeout_seconds, factory=_Database, uri=True)
    db.text_factory = partial(str, encoding="utf-8", errors="replace")  # bad text costs one row
    try:
        db.execute("PRAGMA temp_store = MEMORY")  # a container may have no folder to sort in
        db.execute("ATTACH ? AS store", (f"{path.absolute().as_uri()}?{options}",))
        db.execute("PRAGMA store.cache_size = -512")
    except BaseException:
        db.close()
        raise
    return db


def _newest_format() -> int:
    return 1 + len(MIGRATIONS)


def _migrate(db: sqlite3.Connection) -> None:
    version = pragma(db, "user_version")
    for number, migration in enumerate(MIGRATIONS[version - 1 :], version + 1):
        try:
            with db:
                db.execute("BEGIN")
                migration(db)
                if db.execute("SELECT 1 FROM main.sqlite_master").fetchone():
                    raise ValueError("it made something outside the schema `store`")
                db.execute(f"PRAGMA store.user_version = {number}")
        except Exception as error:  # an OSError, so that the file is not taken for a damaged one
            raise OSError(f"the migration to format {number} failed: {error}") from error


def _log(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")
