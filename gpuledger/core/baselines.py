"""Remembers what clean starts of each configuration were like."""

from dataclasses import dataclass, replace
from statistics import median_low

from gpuledger.api.documents import StartFigures

MAX_CONFIGS = 1024
_STARTS_KEPT = 5
_FIGURES_KEPT = 8


@dataclass(frozen=True)
class StartBaseline:
    """The last few clean starts, oldest first."""

    seconds: tuple[float, ...] = ()
    kv_cache_bytes: tuple[int, ...] = ()
    figures: tuple[StartFigures, ...] = ()  # for the planner, whose keys leave the size out

    def with_figures(self, figures: StartFigures) -> "StartBaseline":
        others = (earlier for earlier in self.figures if earlier != figures)
        return replace(self, figures=(*others, figures)[-_FIGURES_KEPT:])

    def after(self, seconds: float | None, kv_cache_bytes: int | None) -> "StartBaseline":
        """Return the baseline with one more start. A figure that is None is left out."""
        return StartBaseline(
            self.seconds if seconds is None else (*self.seconds, seconds)[-_STARTS_KEPT:],
            self.kv_cache_bytes
            if kv_cache_bytes is None
            else (*self.kv_cache_bytes, kv_cache_bytes)[-_STARTS_KEPT:],
            self.figures,
        )

    def medians(self) -> tuple[float | None, int | None]:
        return (
            median_low(self.seconds) if self.seconds else None,
            median_low(self.kv_cache_bytes) if self.kv_cache_bytes else None,
        )
