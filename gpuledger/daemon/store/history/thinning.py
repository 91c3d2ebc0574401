"""Thins one GPU's memory samples without hiding a peak or a gap. Queries and roll-ups share it.

A sample holds until the next one. Time is cut into buckets, and a bucket keeps its fullest reading,
its emptiest, and its last sample. Between two of those, it keeps the start of the first gap and the
end of the last. The very first sample is always kept. With `-` for a gap:

    before   4 5 - 4 - 5 4 9 6 2 3 4
    after    4   -     5   9   2   4

Thinning can widen a gap within its bucket. It never shows a figure for a time that was not read.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice, pairwise
from operator import itemgetter

# A sample's time, its used bytes (None for a gap), its row's id, and its cost in bytes.
Point = tuple[float, int | None, int, int]

# Widths double from here. So buckets nest, and those of up to an hour end with each hour.
_NARROWEST_SECONDS = 3600 / 1024
_BATCH = 4096


def thin(points: Iterable[Point], most_points: int, most_bytes: int) -> list[Point]:
    """Thin points, which come in time order, until they fit both limits or fill one bucket.

    Memory use depends on the limits, and not on the number of points.
    """
    kept: list[Point] = []
    width, remaining = _NARROWEST_SECONDS, iter(points)

    def fits() -> bool:
        return len(kept) <= most_points and sum(map(itemgetter(3), kept)) <= most_bytes

    while batch := list(islice(remaining, _BATCH)):
        kept += batch
        while not fits():
            kept = list(_thin_buckets(kept, width))
            if fits() or kept[0][0] // width == kept[-1][0] // width:
                break
            width *= 2
    return kept


def _thin_buckets(points: list[Point], width: float) -> Iterator[Point]:
    in_gap = True  # whatever came before the first point may have been one
    for _, group in groupby(points, lambda point: point[0] // width):
        bucket = list(group)
        yield from (bucket[index] for index in _indices_to_keep(bucket, in_gap))
        in_gap = bucket[-1][1] is None


def _indices_to_keep(bucket: list[Point], in_gap: bool) -> list[int]:
    readings = {index: point[1] for index, point in enumerate(bucket) if point[1] is not None}
    keep = {0, len(bucket) - 1} if in_gap else {len(bucket) - 1}
    if readings:
        keep |= {max(readings, key=readings.__getitem__), min(readings, key=readings.__getitem__)}
    if len(readings) < len(bucket):
        for start, end in pairwise(sorted({0} | keep)):
            if gaps := [index for index in range(start, end + 1) if index not in readings]:
                keep |= {gaps[0], min(gaps[-1] + 1, end)}
    return sorted(keep)
