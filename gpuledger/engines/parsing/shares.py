"""Writes a number of bytes as a fraction, always rounding down."""

_FINE_DECIMALS = 5  # a step is under 1 MiB on an 80 GiB card


def round_down(part_bytes: int, whole_bytes: int, decimals: int = _FINE_DECIMALS) -> str | None:
    """Return the largest fraction with this many decimals that fits, or None if that is 0."""
    if whole_bytes <= 0:
        return None
    scale = 10**decimals
    # A part that was computed as 0.35 of the whole lost a fraction of a byte. The +1 restores 0.35.
    steps = min(scale, (part_bytes + 1) * scale // whole_bytes)
    if int(whole_bytes * (steps / scale)) > part_bytes:
        steps -= 1
    return spell(steps / scale) if steps > 0 else None


def spell(fraction: float) -> str:
    """Format a fraction with at least two decimals: `0.20`, `0.375`."""
    return f"{fraction:.9f}".rstrip("0").ljust(4, "0")
