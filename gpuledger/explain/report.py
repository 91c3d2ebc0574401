"""The parts of an explanation, and their layout on a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuledger.text import hang, plain
from gpuledger.units import GIB, format_size

Row = tuple[str, float]


def gib(size_bytes: float) -> str:
    """Format a size with two decimals, as the engines do, so that it can be found in the log."""
    if 0 < abs(size_bytes) < GIB / 10:
        return format_size(size_bytes)
    return f"{size_bytes / GIB:.2f} GiB"


@dataclass(frozen=True)
class Diagnosis:
    """Why a start failed. Empty sentences in `cause` and `advice` are left out of the report."""

    memory: str  # which memory was short
    observed: bool  # the cause is established, and not only likely
    cause: Sequence[str]
    advice: Sequence[str]  # cheapest first
    rows: Sequence[Row] = ()


@dataclass(frozen=True)
class FailureReport:
    """One distinct failure in a log."""

    kind: str
    source: str
    count: int
    figures: dict[str, object]
    diagnosis: Diagnosis

    @property
    def confidence(self) -> str:
        return "observed" if self.diagnosis.observed else "likely"

    def json_fields(self) -> dict[str, object]:
        return {
            "kind": self.kind,
            "confidence": self.confidence,
            "cause": " ".join(filter(None, self.diagnosis.cause)),
            "figures": self.figures,
            "advice": list(filter(None, self.diagnosis.advice)),
            "count": self.count,
            "memory": self.diagnosis.memory,
            "source": self.source or None,
        }

    def lines(self, width: int) -> list[str]:
        times = f", {self.count:,} times" if self.count > 1 else ""
        lines = wrap(f"{self.source or 'The engine'} failed{times}: {self.kind}", width)
        lines += wrap(f"Memory at fault ({self.confidence}): {self.diagnosis.memory}", width)
        lines += wrap(" ".join(filter(None, self.diagnosis.cause)), width, "  ")
        return [*lines, *table(self.diagnosis.rows), *steps(self.diagnosis.advice, width)]


def steps(advice: Sequence[str], width: int) -> list[str]:
    numbered = enumerate(filter(None, advice), 1)
    lines = [line for number, step in numbered for line in wrap(step, width, f"  {number}. ")]
    return ["What to do, cheapest first:", *lines] if lines else []


def wrap(text: str, width: int, lead: str = "") -> list[str]:
    """Wrap text, without splitting a flag at a hyphen or a size from its unit."""
    glued = plain(text).replace(" GiB", "\0GiB").replace(" MiB", "\0MiB")
    return [line.replace("\0", " ") for line in hang(lead, glued, width)]


def table(rows: Sequence[Row]) -> list[str]:
    return [f"  {size_bytes / GIB:9.2f} GiB  {label}" for label, size_bytes in rows]
