"""The record of a reservation. It outlives a reboot, so its end is kept as a wall-clock time."""

from __future__ import annotations

import time

from gpuledger.core.reservation import ReservationEntry
from gpuledger.daemon.store.records.base import Identity, Record


class ReservationRecord(Record, frozen=True):
    id: str
    name: str
    by_gpu: dict[str, int]
    uid: int
    origin: str
    selectors: tuple[tuple[str, str], ...]
    root: Identity | None
    saved_at: float
    left_seconds: float | None

    @classmethod
    def of(cls, x: ReservationEntry, now: float) -> ReservationRecord:
        left = None if x.expires_at is None else x.expires_at - now
        return cls.copy(x, origin=x.origin.value, saved_at=time.time(), left_seconds=left)

    def load(self) -> ReservationEntry:
        """Load it with `expires_at` as the seconds that are left. The caller adds its clock."""
        gone = max(0, time.time() - self.saved_at)
        left = None if self.left_seconds is None else self.left_seconds - gone
        return self.into(ReservationEntry, expires_at=left)
