"""Finds the known messages in a stream of text, in bounded memory."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from gpuledger.engines.messages import QUOTES_A_CLIENT, Message, Role
from gpuledger.engines.messages.message import squeezed
from gpuledger.explain.log import lines
from gpuledger.explain.log.phrases import BY_PHRASE
from gpuledger.explain.log.stamps import Stamp, read_stamp

# Grouped by first character, which is much faster. A phrase is tried before its own prefixes.
_PHRASE = re.compile(
    "|".join(
        f"{re.escape(first)}(?:{'|'.join(re.escape(phrase[1:]) for phrase in phrases)})"
        for first, phrases in groupby(sorted(BY_PHRASE, reverse=True), lambda phrase: phrase[0])
    )
)
# A message's text runs to the next phrase, except that these may be part of it.
_INSIDE_OTHERS = {
    phrase
    for phrase, meanings in BY_PHRASE.items()
    if meanings[0].message.role in (Role.SIGN, Role.SUSPECT, Role.EXCEPTION)
}
_QUOTED = (Role.SUSPECT, Role.EXCEPTION, Role.DIED)
_UNTIMED = (Role.TRAFFIC, Role.SIGN, Role.EXCEPTION)
_PROCESS_TAG = re.compile(
    r".*(?:\(([\w=]{1,40}pid=\d{1,9})\)|:\d\d(?:\.\d{1,6})?((?:[A-Z_]{0,6}P\d{1,4}){1,6})\])"
)
_ENGINE_STAMP = re.compile(
    r".*(?:(?:INFO|ERROR|WARNING|DEBUG)(\d\d-\d{4}:\d\d:\d\d)|\[(\d{4}-\d\d-\d{4}:\d\d:\d\d))"
)
# A traceback quotes the `raise` statement with its message. That quotation is not a sighting.
_SOURCE_CODE = re.compile(r"""(?:raise[\w.]{1,60}\(|,\(|[\])])f?["']$""")
_CLIENT = re.compile(QUOTES_A_CLIENT)
_HEAD_CHARS = 300
_QUOTE_CHARS = 160
_MESSAGE_CHARS = 4096
_BUFFER_CHARS = 8 * _MESSAGE_CHARS
_LINE = re.compile(rf"[^\r\n]{{1,{_BUFFER_CHARS}}}")


class Quote(NamedTuple):
    """A line as it was written, split where a phrase begins."""

    before: str = ""
    rest: str = ""

    def __str__(self) -> str:
        return " ".join((self.before + self.rest).split())


@dataclass(frozen=True)
class Sighting:
    """One occurrence of a message in a log."""

    message: Message
    engine: str  # the engine that prints this message, if only one does
    text: str
    quote: Quote  # empty, unless a report may have to quote this message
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
        text = squeezed(line.text)
        if not text or _is_ours(line):
            return
        if line.source and line.source != self._source:
            self._search(keep=0)
            self._source = line.source
        if not line.time and self._lines:  # a wrapped line's later parts have no prefixes
            line = line._replace(time=self._lines[-1].time, host=self._lines[-1].host)
        self._offsets.append(len(self._buffer))
        self._lines.append(line)
        self._buffer += text
        if len(self._buffer) > _BUFFER_CHARS:
            self._search(keep=_MESSAGE_CHARS)

    def _search(self, keep: int) -> None:
        """Report the messages that begin before the last `keep` characters, and forget them."""
        limit = len(self._buffer) - keep
        matches = list(_PHRASE.finditer(self._buffer, self._searched))
        ends = [match.start() for match in matches if match[0] not in _INSIDE_OTHERS]
        ends.append(len(self._buffer))
        for match in matches:
            if match.start() < limit:
                self._report(match, ends[bisect_right(ends, match.start())])
                self._searched = match.end()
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
        meaning = next((m for m in BY_PHRASE[match[0]] if m.message.fits(head, text)), None)
        index = bisect_right(self._offsets, start) - 1
        line = self._lines[index]
        if not meaning or _CLIENT.search(line.text, 0, _HEAD_CHARS):
            return
        role = meaning.message.role
        tag = _PROCESS_TAG.match(head)
        clock = stamp = None
        if role not in _UNTIMED:
            own = _ENGINE_STAMP.match(head)
            clock = read_stamp(own[1] or own[2]) if own else None
            stamp = read_stamp(line.time) or clock
        seen = Sighting(
            *meaning,
            text=text,
            quote=self._quote(index, match) if role in _QUOTED else Quote(),
            raised=head.endswith("Error:"),
            source=self._source,
            host=line.host,
            process=(tag[1] or tag[2]) if tag else "",
            clock=clock,
            stamp=stamp,
        )
        self._on_sighting(seen)

    def _quote(self, index: int, match: re.Match[str]) -> Quote:
        """Return the line around a phrase, with its white space."""
        last = bisect_right(self._offsets, match.end() - 1)
        text = " ".join(line.text for line in self._lines[index:last])
        spaced = re.compile(r"\s*".join(map(re.escape, match[0])))
        found = spaced.search(text, match.start() - self._offsets[index])
        at = found.start() if found else 0
        before, rest = text[max(0, at - _QUOTE_CHARS) : at], text[at : at + _QUOTE_CHARS]
        return Quote(
            "..." * (at > _QUOTE_CHARS) + before, rest + "..." * (at + len(rest) < len(text))
        )


def _is_ours(line: lines.Line) -> bool:
    return line.text.startswith("gpuledger:")
