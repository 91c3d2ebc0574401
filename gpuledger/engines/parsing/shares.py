"""Writes a number of bytes as a fraction that never comes to more."""

_FINE_DECIMALS = 5  # a step is under 1 MiB on an 80 GiB card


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
