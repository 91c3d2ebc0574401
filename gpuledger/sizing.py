"""What the wrapper and the Python API must agree on when they ask for a lease."""


def least_claim_bytes(floor_bytes: int, most_bytes: int, headroom_bytes: int) -> int:
    """The `min_bytes` for a budget of at least `floor_bytes` and at most `most_bytes`.

    The daemon grants all that is available, and the budget leaves headroom out of that.
    """
    return max(floor_bytes, min(floor_bytes + headroom_bytes, most_bytes))
