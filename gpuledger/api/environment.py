"""What the environment tells a client: to stand aside, or that a wrapper holds its lease."""

import contextlib
import os
from typing import NamedTuple

KEEPER_NAME = b"gpuledger-keep"
ON_WORDS = ("1", "true", "yes", "on")  # the values that turn a switch's variable on


class OuterWrapper(NamedTuple):
    """What `gpuledger run` exported. It has no lease if it found no daemon."""

    lease_id: str | None
    token: str | None
    gpus: tuple[str, ...]
    bytes: int | None
    fraction: float | None


def is_disabled() -> bool:
    return os.environ.get("GPULEDGER_DISABLE", "").lower() in ON_WORDS


def wrapper() -> OuterWrapper | None:
    """The wrapper around this process, if there is one."""
    if not (_exported("LEASE") or _exported("UNLEASED")):
        return None
    gpus = tuple(filter(None, (_exported("GPUS") or "").split(",")))
    size_bytes = _figure("BYTES")
    return OuterWrapper(
        _exported("LEASE"),
        _exported("TOKEN"),
        gpus,
        None if size_bytes is None else int(size_bytes),
        _figure("FRACTION"),
    )


def is_supervised() -> bool:
    """Whether a wrapper is still above this process, whose variables may only have been copied.

    A wrapper that the daemon has forgotten registers again, so the lease that it exported may be
    gone while it holds the turn under another.
    """
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            with open(f"/proc/{pid}/stat", "rb") as file:
                name, _, rest = file.read().partition(b"(")[2].rpartition(b")")
            if name == KEEPER_NAME:
                return True
            pid = int(rest.split()[1])
    return False


def _exported(name: str) -> str | None:
    return os.environ.get(f"GPULEDGER_{name}", "").strip() or None


def _figure(name: str) -> float | None:
    try:
        figure = float(_exported(name) or "")
    except ValueError:
        return None
    return figure if 0 <= figure < float("inf") else None
