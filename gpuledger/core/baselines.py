"""Remembers what clean starts of each configuration were like."""

from dataclasses import dataclass
from statistics import median_low

MAX_CONFIGS = 1024
_STARTS_KEPT = 5


@dataclass(frozen=True)
class StartBaseline:
    """The last few clean starts, oldest first."""

    seconds: tuple[float, ...] = ()
    kv_cache_bytes: tuple[int, ...] = ()

    def after(self, seconds: float | None, kv_cache_bytes: int | None) -> "StartBaseline":
        """Return the baseline with one more start. A figure that is None is left out."""
        return StartBaseline(
            self.seconds if seconds is None else (*self.seconds, seconds)[-_STARTS_KEPT:],
            self.kv_cache_bytes
            if kv_cache_bytes is None
            else (*self.kv_cache_bytes, kv_cache_bytes)[-_STARTS_KEPT:],
        )

    def medians(self) -> tuple[float | None, int | None]:
        return (
            median_low(self.seconds) if self.seconds else None,
            median_low(self.kv_cache_bytes) if self.kv_cache_bytes else None,
        )
