"""Reads the variables that disable a client, or tell it of a wrapper that holds its lease."""

import os
from typing import NamedTuple

from gpuledger.linux import proc

KEEPER_NAME = b"gpuledger-keep"
ON_WORDS = ("1", "true", "yes", "on")  # the values that turn a switch's variable on


class OuterWrapper(NamedTuple):
    """What `gpuledger run` exported. It has no lease if it found no daemon."""

    lease_id: str | None
    token: str | None
    gpus: tuple[str, ...]
    bytes: int | None
    fraction: float | None
    is_ancestor: bool  # False if the variables were only copied from a wrapper's command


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
        any(process.name == KEEPER_NAME.decode() for process in proc.own_ancestors()),
    )


def _exported(name: str) -> str | None:
    return os.environ.get(f"GPULEDGER_{name}", "").strip() or None


def _figure(name: str) -> float | None:
    try:
        figure = float(_exported(name) or "")
    except ValueError:
        return None
    return figure if 0 <= figure < float("inf") else None
