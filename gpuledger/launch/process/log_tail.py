"""The part of the command's output that is kept to explain a failure, in bounded memory."""

import threading
from collections.abc import Iterator

_PART_BYTES = 256 << 10


class LogTail:
    """Keeps the first and last lines of the start-up, and the last lines after it."""

    def __init__(self) -> None:
        self._parts = [bytearray()]
        self._started = False
        self._lock = threading.Lock()

    def add(self, lines: bytes, *, started: bool) -> None:
        with self._lock:
            head_is_full = len(self._parts) == 1 and len(self._parts[0]) >= _PART_BYTES
            if head_is_full or (started and not self._started):
                self._parts.append(bytearray())
            self._started |= started
            part = self._parts[-1]
            part += lines
            if len(self._parts) > 1 and len(part) > 2 * _PART_BYTES:
                del part[: part.find(b"\n", _PART_BYTES) + 1 or _PART_BYTES]

    def lines(self) -> Iterator[str]:
        with self._lock:
            kept = b"".join(self._parts)
        return split(kept)


def split(lines: bytes) -> Iterator[str]:
    """Each line as text. A progress bar's carriage return ends a line too."""
    return (line.decode(errors="replace") for line in lines.splitlines())
