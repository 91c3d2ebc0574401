"""What the wrapper and the Python API must agree on when they ask for a lease."""

import re


def read_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9._:/@-]{1,128}", name):
        raise ValueError(f"{name!r} is not a name: use 1 to 128 letters, digits and . _ : / @ -")
    return name


def least_claim_bytes(floor_bytes: int, most_bytes: int, headroom_bytes: int) -> int:
    """The `min_bytes` for a budget of at least `floor_bytes` and at most `most_bytes`.

    The daemon grants all that is available, and the budget leaves headroom out of that.
    """
    return max(floor_bytes, min(floor_bytes + headroom_bytes, most_bytes))
