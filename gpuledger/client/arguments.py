"""The arguments of `gpuledger.lease`, checked before anything is asked of the daemon."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuledger.api.codes import MAX_LABELS, MAX_PRIORITY
from gpuledger.gpus.selection import is_uuid
from gpuledger.sizing import Sizing
from gpuledger.units import MAX_BYTES, MAX_SECONDS, MIB, Size, parse_duration, parse_size

SizeLike = str | int | float
GpusLike = str | int | Iterable[str | int]
TimeLike = str | float


class Terms(NamedTuple):
    name: str
    sizing: Sizing
    gpus: tuple[int | str, ...]
    wait_seconds: float
    socket: str | None
    connect_seconds: float
    require_daemon: bool
    priority: int = 0
    labels: Mapping[str, str] = {}
    gpu_count: int | None = None  # how many the daemon chooses
    placement: str = "spread"


def read_size(argument: str, given: SizeLike, *, rest: bool = False, zero: bool = False) -> Size:
    """A string as on the command line, an int of bytes, or a float as a fraction."""
    if isinstance(given, bool) or not isinstance(given, str | int | float):
        raise TypeError(f'{argument} takes a size such as "12GiB", not {given!r}')
    if isinstance(given, int) and not 0 <= given <= MAX_BYTES:
        raise ValueError(
            f"{argument}={given} is no GPU's size: give bytes, or a string with a unit"
        )
    try:
        if isinstance(given, int):
            size = Size(bytes=given)
        else:
            size = parse_size(given if isinstance(given, str) else f"{given:.12f}".rstrip("0"))
    except ValueError as error:
        raise ValueError(f"{argument}: {error}") from None
    if size == Size() and not rest:
        raise ValueError(f'{argument} cannot be "rest" here: write "12GiB", "0.35" or "35%"')
    if size.bytes is not None and size.bytes < MIB and not (zero and size.bytes == 0):
        raise ValueError(f'{argument}={given!r} is under 1 MiB: an int is bytes, so write "12GiB"')
    return size


def read_seconds(argument: str, given: TimeLike) -> float:
    if isinstance(given, str):
        try:
            return parse_duration(given)
        except ValueError as error:
            raise ValueError(f"{argument}: {error}") from None
    if not isinstance(given, int | float) or not 0 <= given <= MAX_SECONDS:
        raise ValueError(f'{argument}={given!r} is not a duration: give seconds, or "5m", to 7 d')
    return given


def read_priority(given: int) -> int:
    if not isinstance(given, int) or abs(given) > MAX_PRIORITY:
        raise ValueError(f"priority={given!r}: give an int from -{MAX_PRIORITY} to {MAX_PRIORITY}")
    return int(given)


def read_labels(given: Mapping[str, str]) -> dict[str, str]:
    texts = [*given, *given.values()]
    if len(given) > MAX_LABELS or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"labels takes up to {MAX_LABELS} pairs of strings")
    return dict(given)


def read_gpus(given: GpusLike) -> tuple[int | str, ...]:
    """CUDA ordinals as ints, and UUIDs as strings."""
    if isinstance(given, str):
        given = given.split(",")
    entries = [str(entry).strip() for entry in (given if isinstance(given, Iterable) else [given])]
    gpus: list[int | str] = []
    for entry in entries or [""]:
        if ordinal := re.fullmatch(r"(?:cuda:)?([0-9]{1,4})", entry):
            gpus.append(int(ordinal[1]))
        elif is_uuid(entry):
            gpus.append(entry)
        else:
            raise ValueError(f'gpus: {entry!r} is not a GPU: write 0, [0, 1] or "GPU-..."')
    return tuple(gpus)
