"""Parses and formats sizes and durations. Any package may import this."""

import math
import re
from typing import NamedTuple

MIB = 1 << 20
GIB = 1 << 30

# The CUDA context and a safety margin are outside an engine's budget. Suggestions allow for both.
CONTEXT_BYTES = GIB // 2
MARGIN_BYTES = GIB
HEADROOM_BYTES = CONTEXT_BYTES + MARGIN_BYTES
# On unified memory an engine's host memory comes from the same pool. vLLM takes 2.7 GiB.
HOST_BYTES = 3 * GIB

STILL_BYTES = 64 * MIB  # a change up to this size does not count as movement

MAX_BYTES = 1 << 50
MAX_SECONDS = 7 * 86400
MOST_REQUESTS = 100_000  # that a plan is made for

_QUANTITY = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*([A-Za-z%]*)\s*")
_BYTE_UNITS = {"b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("ib", 1024), ("i", 1024), ("b", 1000))
}
_TIME_UNITS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


class Size(NamedTuple):
    """A size on each GPU: bytes, or a fraction of capacity. With neither, it means the rest."""

    bytes: int | None = None
    fraction: float | None = None

    def on(self, capacity_bytes: int) -> int | None:
        """Return the bytes on a card of this capacity, or None for the rest."""
        if self.fraction is not None:
            return int(capacity_bytes * self.fraction)
        return self.bytes


def headroom_bytes(*, unified: bool) -> int:
    """Return the bytes that an engine needs on a GPU beyond its budget."""
    return HEADROOM_BYTES + (HOST_BYTES if unified else 0)


def parse_size(text: str) -> Size:
    """Read `12GiB`, `0.35`, `35%` or `rest`. The ValueError says how to fix anything else."""
    if text.strip().lower() == "rest":
        return Size()
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a size: write 12GiB, 0.35, 35% or rest")
    digits, unit = match[1], match[2].lower()
    if unit in ("", "%"):
        fraction = float(digits + "e-2") if unit else float(digits)
        if not 0 < fraction <= 1:
            raise ValueError(
                f"{text!r} is not a share of a card: write a fraction above 0 and up to 1"
                " (0.35, 35%), or give a unit (12GiB)"
            )
        return Size(fraction=fraction)
    if unit in ("k", "m", "g", "t"):
        # vLLM reads 10G as binary and 10g as decimal; Kubernetes reads 10G as decimal.
        stem = digits + unit.upper()
        raise ValueError(f"{text!r} could be binary or decimal: write {stem}iB or {stem}B")
    if unit not in _BYTE_UNITS:
        raise ValueError(f"{text!r} has an unknown unit: use MiB, GiB, MB or GB")
    size_bytes = round(float(digits) * _BYTE_UNITS[unit])
    if not 0 <= size_bytes <= MAX_BYTES:
        raise ValueError(f"{text!r} is larger than any GPU: check the unit")
    return Size(bytes=size_bytes)


def parse_duration(text: str, most_seconds: float = MAX_SECONDS) -> float:
    """Read `10s`, `5m`, `1.5h` or bare seconds. The ValueError says how to fix anything else."""
    match = _QUANTITY.fullmatch(text)
    if not match or match[2].lower() not in _TIME_UNITS:
        raise ValueError(f"{text!r} is not a duration: write 10s, 5m or 1h")
    seconds = float(match[1]) * _TIME_UNITS[match[2].lower()]
    if seconds > most_seconds:
        raise ValueError(f"{text!r} is too long: the most is {format_duration(most_seconds)}")
    return seconds


def format_size(size_bytes: float, decimals: int = 1) -> str:
    """Format as `6.3 GiB`, or as whole MiB below one GiB."""
    if 0 < abs(size_bytes) < GIB - MIB / 2:
        return f"{math.copysign(max(1, abs(size_bytes) / MIB), size_bytes):.0f} MiB"
    return f"{size_bytes / GIB:.{decimals}f} GiB"


def format_duration(seconds: float) -> str:
    """Format as `0.4 s`, `41 s`, `13 min`, `2.5 h` or `7 d`."""
    if seconds < 120:
        return f"{round(seconds, 1 if seconds < 10 else 0):g} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    if seconds < 2 * 86400:
        return f"{round(seconds / 3600, 1):g} h"
    return f"{round(seconds / 86400, 1):g} d"
