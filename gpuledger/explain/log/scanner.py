"""Finds the known messages in a stream of text, in bounded memory."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from gpuledger.explain.log import lines
from gpuledger.explain.log.messages import BREAKDOWN, BY_PHRASE, Message, Role
from gpuledger.explain.log.stamps import Stamp, read_stamp

_PHRASE = re.compile("|".join(map(re.escape, sorted(BY_PHRASE, key=len, reverse=True))))
_PROCESS_TAG = re.compile(r".*(?:\((\w{1,40}pid=\d{1,9})\)|:\d\d((?:[DTPE]P\d{1,4}){1,4})\])")
_ENGINE_STAMP = re.compile(
    r".*(?:(?:INFO|ERROR|WARNING|DEBUG)(\d\d-\d{4}:\d\d:\d\d)|\[(\d{4}-\d\d-\d{4}:\d\d:\d\d))"
)
# A traceback quotes the `raise` statement with its message. That quotation is not a sighting.
_SOURCE_CODE = re.compile(r"""(?:raise[\w.]{1,60}\(|,\(|[\])])f?["']$""")
_HEAD_CHARS = 300
_MESSAGE_CHARS = 4096
_BUFFER_CHARS = 8 * _MESSAGE_CHARS
_LINE = re.compile(rf"[^\r\n]{{1,{_BUFFER_CHARS}}}")


@dataclass(frozen=True)
class Sighting:
    """One occurrence of a message in a log."""

    message: Message
    text: str
    raised: bool  # it is an exception's message
    source: str
    host: str
    process: str
    clock: Stamp | None  # the engine's own time stamp
    stamp: Stamp | None  # the log collector's time stamp, or else the engine's


class Scanner:
    """Joins consecutive lines of one source, without white space, and searches the result."""

    def __init__(self, on_sighting: Callable[[Sighting], None]) -> None:
        self._on_sighting = on_sighting
        self._held: tuple[str, lines.Line] | None = None
        self._source = ""
        self._buffer = ""
        self._searched = 0
        self._offsets: list[int] = []
        self._lines: list[lines.Line] = []

    def feed(self, text: str) -> None:
        for line in _LINE.finditer(text):
            self._unwrap(line[0])

    def flush(self) -> None:
        """Report everything fed so far. Later input is not joined to it."""
        self._release()
        self._search(keep=0)

    def _unwrap(self, raw: str) -> None:
        """Rejoin a line that a terminal wrapped in the middle of its prefixes."""
        line = lines.parse(raw)
        if self._held and line.outermost != self._held[1].outermost and not _is_ours(line):
            raw = self._held[0] + raw.lstrip("> ")
            line, self._held = lines.parse(raw), None
        self._release()
        if line.may_end_in_a_prefix and len(raw) < _MESSAGE_CHARS:
            self._held = raw, line
        else:
            self._append(line)

    def _release(self) -> None:
        if self._held:
            self._append(self._held[1])
            self._held = None

    def _append(self, line: lines.Line) -> None:
        squeezed = "".join(line.text.split())
        if not squeezed or _is_ours(line):
            return
        if line.source and line.source != self._source:
            self._search(keep=0)
            self._source = line.source
        if line.time:
            self._offsets.append(len(self._buffer))
            self._lines.append(line)
        self._buffer += squeezed
        if len(self._buffer) > _BUFFER_CHARS:
            self._search(keep=_MESSAGE_CHARS)

    def _search(self, keep: int) -> None:
        """Report the messages that begin before the last `keep` characters, and forget them."""
        limit = len(self._buffer) - keep
        match = _PHRASE.search(self._buffer, self._searched)
        while match and match.start() < limit:
            following = _PHRASE.search(self._buffer, match.end())
            self._report(match, following.start() if following else len(self._buffer))
            self._searched, match = match.end(), following
        dropped = limit - _HEAD_CHARS if keep else limit
        first = max(0, bisect_right(self._offsets, dropped) - 1) if keep else len(self._offsets)
        self._buffer = self._buffer[dropped:]
        self._searched = max(self._searched, limit) - dropped
        self._offsets = [offset - dropped for offset in self._offsets[first:]]
        self._lines = self._lines[first:]

    def _report(self, match: re.Match[str], end: int) -> None:
        start = match.start()
        head = self._buffer[max(0, start - _HEAD_CHARS) : start]
        if head.endswith(("'", '"')) and _SOURCE_CODE.search(head):
            return
        text = self._buffer[start : min(end, start + _MESSAGE_CHARS)]
        message = BY_PHRASE[match[0]]
        if message.error == "not_enough_free" and "onstartupisless" not in text[:99]:
            if BREAKDOWN.phrases[0] not in text[:99]:
                return
            message = BREAKDOWN
        tag = _PROCESS_TAG.match(head)
        process = (tag[1] or tag[2]) if tag else ""
        index = bisect_right(self._offsets, start)
        line = self._lines[index - 1] if index else lines.Line("")
        clock = stamp = None
        if message.role is not Role.TRAFFIC:
            own = _ENGINE_STAMP.match(head)
            clock = read_stamp(own[1] or own[2]) if own else None
            stamp = read_stamp(line.time) or clock
        raised = head.endswith("Error:")
        self._on_sighting(
            Sighting(message, text, raised, self._source, line.host, process, clock, stamp)
        )


def _is_ours(line: lines.Line) -> bool:
    return line.text.startswith("gpuledger:")
