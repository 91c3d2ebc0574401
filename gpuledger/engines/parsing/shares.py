"""Writes a number of bytes as a fraction that never comes to more."""

from collections.abc import Sequence

from gpuledger.engines.interface import Engine, Setting
from gpuledger.gpus.model import GpuMemory

_FINE_DECIMALS = 5  # a step is under 1 MiB on an 80 GiB card


class SizedByFraction(Engine):
    """An engine that one flag holds to a budget, as a fraction of something."""

    flag: str

    def ratio(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> tuple[int, int]:
        """The bytes that the flag should stand for, and the bytes that it is a fraction of."""
        raise NotImplementedError

    def setting(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> Setting | None:
        fraction = round_down(*self.ratio(budget_bytes, rooms))
        return Setting((self.flag, fraction)) if fraction else None

    def suggest(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> str | None:
        ratio = self.ratio(budget_bytes, rooms)
        fraction = round_down(*ratio, decimals=2) or round_down(*ratio, decimals=3)
        return f"{self.flag} {fraction}" if fraction else None


def round_down(part_bytes: int, whole_bytes: int, decimals: int = _FINE_DECIMALS) -> str | None:
    """The largest fraction with so many decimals that fits, or None if that is zero."""
    if whole_bytes <= 0:
        return None
    scale = 10**decimals
    # A part that was itself made from 0.35 has lost a fraction of a byte, and is still 0.35.
    steps = min(scale, (part_bytes + 1) * scale // whole_bytes)
    if int(whole_bytes * (steps / scale)) > part_bytes:
        steps -= 1
    return spell(steps / scale) if steps > 0 else None


def spell(fraction: float) -> str:
    """`0.20`, `0.375`."""
    return f"{fraction:.9f}".rstrip("0").ljust(4, "0")
