"""Saves the ledger before its changes are acknowledged, and loads it after a restart.

A disk that fails or hangs never stops the ledger. Changes are encoded on the event loop and written
on a worker thread, which the loop waits for with a short timeout. After an error or a timeout,
`problem` says why, and the loop stops waiting. The store then retries in the background every few
seconds, writing the whole ledger, until a write finishes within the timeout.
"""

import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from gpuledger.core.baselines import MAX_CONFIGS, StartBaseline
from gpuledger.core.effects import Amended, Effect, Forgotten, Learned, Moved, Reserved
from gpuledger.core.lease import LeaseEntry
from gpuledger.core.ledger import Ledger
from gpuledger.core.reservation import Origin, ReservationEntry
from gpuledger.daemon.listeners import SetupFailed
from gpuledger.daemon.store.database import NewerStore, has_long_log
from gpuledger.daemon.store.file import Batch, FileDeleted, Saved, StoreFile
from gpuledger.daemon.store.history.recorder import Recorder, Records
from gpuledger.daemon.store.records import BooksRecord, LeaseRecord, ReservationRecord, UsualRecord
from gpuledger.daemon.worker import BlockingWorker
from gpuledger.units import format_duration

WRITE_TIMEOUT_SECONDS = 1
LOAD_TIMEOUT_SECONDS = 5  # with no progress; a wrapper waits 10 s for its daemon

_CHECKPOINT_SECONDS = 1
_EMPTY_LOG_SECONDS = 0.5
_RETRY_SECONDS = 2
_TIDY_SECONDS = 60
_TIDY_PAUSE_SECONDS = 0.2  # between the slices of one pass

_T = TypeVar("_T")
_Loading = Future[tuple[Saved, Exception | None]]
_STORED = (Moved, Amended, Forgotten, Learned, Reserved)
_FAILURES = (OSError, sqlite3.Error, NewerStore, SetupFailed)


class Store:
    def __init__(self, path: Path, boot_id: str) -> None:
        self.path = path
        self.problem: str | None = None
        self.recorder = Recorder()
        self._boot_id = boot_id
        self._secret = b""
        self._file, self._worker = StoreFile(path, boot_id), BlockingWorker("store")
        self._loading: _Loading | None = None
        self._writing: tuple[Future[float], Records] | None = None
        self._tidying: Future[bool] | None = None
        self._in_sync = False  # whether the file holds all but the latest changes
        self._revisions: dict[str, int] = {}
        self._tried_at = self._tidied_at = float("-inf")

    def load(self) -> Saved:
        """Load the store, or nothing if the disk hangs. Raises NewerStore or SetupFailed."""
        loading = self._worker.submit(self._file.load)
        if self._worker.wait(loading, LOAD_TIMEOUT_SECONDS, while_working=True):
            saved, error = loading.result()
            self.problem = self._why(error) if error else None
        else:
            saved, self._loading = Saved(), loading
            self.problem = self._timed_out(LOAD_TIMEOUT_SECONDS)
        self._secret = saved.secret
        self.recorder.resume(saved.saved_at)
        return saved

    def save(self, ledger: Ledger, effects: Sequence[Effect], now: float) -> None:
        """Write what the effects changed. Changes from readings alone are written once a second."""
        if self.problem:
            self._recover(ledger, now)
        if self.problem:
            return
        changed = any(isinstance(e, _STORED) for e in effects)
        urgent = changed or self.recorder.has_pending or not self._in_sync
        if urgent or (now - self._tried_at >= _CHECKPOINT_SECONDS and self._is_behind(ledger)):
            self._write_and_wait(ledger, effects, now)
            if not (self._in_sync or self.problem):  # the file had been deleted
                self._write_and_wait(ledger, [], now)
        self._tidy(now)

    def keep_lock(self) -> None:
        """Take `ledger.lock` again, in the background, if its file was deleted or replaced.

        If another daemon took the lock first, the next write fails and `problem` says so.
        """
        if not self._worker.backlog:
            self._worker.submit(self._file.hold_lock)

    def shorten_log(self) -> None:
        """Empty a long write-ahead log. The history's thread calls this between two queries.

        SQLite's own checkpoints cannot finish while a query reads, so queries with no gap between
        them would make the log grow without end.
        """
        if not self.problem and has_long_log(self.path):
            self._worker.wait(self._worker.submit(self._file.empty_log), _EMPTY_LOG_SECONDS)

    def save_last(self, ledger: Ledger, now: float) -> None:
        """Write once more at a clean stop, so that the history's gap begins only now."""
        if not self.problem:
            self._write_and_wait(ledger, [], now)

    def close(self) -> None:
        """Close the file, unless the disk hangs. SQLite needs no clean close."""
        closing = self._worker.submit(self._file.close)
        self._worker.wait(closing, WRITE_TIMEOUT_SECONDS, while_working=True)
        self._worker.stop()

    def _write_and_wait(self, ledger: Ledger, effects: Sequence[Effect], now: float) -> None:
        writing = self._begin_write(ledger, effects, now)
        if self._worker.wait(writing, WRITE_TIMEOUT_SECONDS):
            self._in_sync = self._end_write() is not None
        else:
            self.problem, self._in_sync = self._timed_out(WRITE_TIMEOUT_SECONDS), False

    def _recover(self, ledger: Ledger, now: float) -> None:
        """Take the next step back to a working store. Never waits."""
        if self._loading:
            if not self._loading.done():
                return
            self._finish_late_load(self._loading, ledger, now)
        if self._writing:
            if not self._writing[0].done():
                return
            seconds = self._end_write()
            if seconds is not None and seconds < WRITE_TIMEOUT_SECONDS:
                self.problem = None
                return
        if now - self._tried_at >= _RETRY_SECONDS:
            self._begin_write(ledger, [], now)

    def _finish_late_load(self, loading: _Loading, ledger: Ledger, now: float) -> None:
        """Keep the baselines and reservations. The leases are void: others have been granted."""
        self._loading = None
        try:
            saved, _ = loading.result()
        except _FAILURES as error:
            self.problem = self._why(error)
            return
        older = [item for item in saved.usual.items() if item[0] not in ledger.usual]
        ledger.usual = dict([*older, *ledger.usual.items()][-MAX_CONFIGS:])
        names = {entry.name for entry in ledger.reservations.values()}
        for entry in saved.reservations_at(now):
            if entry.origin is Origin.OPERATOR and not entry.root and entry.name not in names:
                ledger.add_reservation(entry)
        self.recorder.resume(saved.saved_at)

    def _begin_write(self, ledger: Ledger, effects: Sequence[Effect], now: float) -> Future[float]:
        batch = self._encode(ledger, effects, now)
        future = self._worker.submit(partial(self._file.write, batch))
        self._writing, self._tried_at = (future, batch.records), now
        return future

    def _end_write(self) -> float | None:
        """Collect a finished write. Return the seconds that it took, or None if it failed."""
        assert self._writing
        (future, records), self._writing = self._writing, None
        try:
            return future.result()
        except FileDeleted:
            pass
        except _FAILURES as error:
            self.problem = self._why(error)
        self.recorder.put_back(records)
        return None

    def _tidy(self, now: float) -> None:
        """Submit a slice of history upkeep if one is due. Call it after a write, not before."""
        if self.problem or (self._tidying and not self._tidying.done()):
            return
        unfinished = self._tidying and self._tidying.result()
        if now - self._tidied_at >= (_TIDY_PAUSE_SECONDS if unfinished else _TIDY_SECONDS):
            self._tidying, self._tidied_at = self._worker.submit(self._file.tidy), now

    def _is_behind(self, ledger: Ledger) -> bool:
        """Whether a checkpoint is needed: a timer is running, or a lease's GPU has changed."""
        return bool(ledger.queue) or any(
            card.usage.starters
            or card.usage.drainers
            or (card.leases and card.revision != self._revisions.get(uuid))
            for uuid, card in ledger.cards.items()
        )

    def _encode(self, ledger: Ledger, effects: Sequence[Effect], now: float) -> Batch:
        """Encode the rows that have changed, or every row if the file is out of sync."""
        leases: dict[str, LeaseEntry | None] = {}
        usual: dict[str, StartBaseline | None] = {}
        reservations: dict[str, ReservationEntry | None] = {}
        for effect in effects:
            match effect:
                case Moved(lease=lease) | Amended(lease=lease):
                    leases[lease.id] = lease
                case Forgotten(lease_id=lease_id):
                    leases[lease_id] = None
                case Learned(config_key=config_key):
                    usual[config_key] = effect.usual
                case Reserved(entry=entry, ended_because=why):
                    reservations[entry.id] = None if why else entry
        if not self._in_sync:
            leases, usual = {**ledger.leases, **ledger.finished}, {**ledger.usual}
            reservations, self._revisions = {**ledger.reservations}, {}
        stored = {k: x for k, x in reservations.items() if not (x and x.origin is Origin.CONFIG)}
        changed = [c for uuid, c in ledger.cards.items() if c.revision != self._revisions.get(uuid)]
        # A turn's watch must be stored together with the accounts that it was read from.
        starters = {lease.id: lease for card in changed for lease in card.usage.starters}
        retired = dict.fromkeys(self._revisions.keys() - ledger.cards.keys())
        self._revisions = {uuid: card.revision for uuid, card in ledger.cards.items()}
        meta = {"boot_id": self._boot_id, "secret": self._secret, "clock": now}
        return Batch(
            whole=not self._in_sync,
            leases=_as_json({**leases, **starters}, LeaseRecord.of),
            books=_as_json({c.gpu.uuid: c.accounts for c in changed} | retired, BooksRecord.of),
            usual=_as_json(usual, UsualRecord.of),
            reservations=_as_json(stored, partial(ReservationRecord.of, now=now)),
            meta=meta | {"saved_at": time.time()},
            records=self.recorder.take(),
        )

    def _why(self, error: Exception) -> str:
        return f"{self.path}: {getattr(error, 'strerror', None) or error}"

    def _timed_out(self, seconds: float) -> str:
        return f"{self.path}: the disk gave no answer in {format_duration(seconds)}"


def _as_json(
    rows: Mapping[str, _T | None], record: Callable[[_T], msgspec.Struct]
) -> dict[str, str | None]:
    return {
        key: None if value is None else msgspec.json.encode(record(value)).decode()
        for key, value in rows.items()
    }
