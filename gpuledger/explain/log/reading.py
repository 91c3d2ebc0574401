"""Reads a log of any size and encoding, and passes on only the parts that can matter."""

import codecs
import gzip
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, cast

from gpuledger.explain.log.messages import BY_PHRASE, Role
from gpuledger.explain.transcript import Transcript

BLOCK_BYTES = 1 << 16

# Traffic and traceback lines only matter near one of these, or at the end of the log.
_PHRASES = [
    phrase.encode()
    for phrase, message in BY_PHRASE.items()
    if message.role not in (Role.TRAFFIC, Role.PLACE)
]
_LONGEST = max(map(len, _PHRASES))
# Most phrases hold one of these, so one search of a block rules out many.
_STEMS = (b"emory", b"oad", b"nit", b"odel", b"tarting")
_BY_STEM = {
    stem: [phrase for phrase in _PHRASES if stem in phrase]
    for stem in {next((stem for stem in _STEMS if stem in phrase), phrase) for phrase in _PHRASES}
}
_BLANKS = " \t\r\n>\xa0".encode()
_CONTROLS = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_PACKED = {
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"\xfd7zXZ\0": "xzcat",
    b"BZh9": "bzcat",
    b"PK\3\4": "unzip -p",
    b"\x1f\x8b": "zcat",
    b"LPKSHHRH": "journalctl --file",
}


class NotText(Exception):
    """The input is not a log. The message completes a sentence that begins with its name."""


class CutShort(Exception):
    """The input broke off. All that came before has been read."""


def read_log(stream: IO[bytes], transcript: Transcript) -> None:
    """Feed each block that holds a known phrase, the blocks on either side, and the last ones."""
    skipped: list[bytes] = []
    seam, wanted = b"", 2
    damage: list[Exception] = []
    for block in _whole_lines(_as_utf8(_blocks(stream, damage))):
        squeezed = seam + block.translate(None, _BLANKS)
        seam = squeezed[-_LONGEST:]
        if _holds_a_phrase(squeezed):
            wanted = 2
        skipped.append(block)
        if wanted:
            wanted -= 1
            _feed(skipped, transcript)
        elif len(skipped) > 2:
            del skipped[0]
            transcript.skip()
    _feed(skipped, transcript)
    if damage:
        raise CutShort(f"is a damaged or unfinished gzip file ({damage[0]})")


def _holds_a_phrase(text: bytes) -> bool:
    return any(phrase in text for stem in _BY_STEM if stem in text for phrase in _BY_STEM[stem])


def _feed(blocks: list[bytes], transcript: Transcript) -> None:
    for block in blocks:
        transcript.feed(block.replace(b"\0", b"").decode(errors="replace"))
    blocks.clear()


class _Rewound:
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, stream: IO[bytes]) -> None:
        self._head, self._stream = head, stream

    def read(self, size: int) -> bytes:
        taken, self._head = self._head[:size], self._head[size:]
        return taken or self._stream.read(size)


def _blocks(stream: IO[bytes], damage: list[Exception]) -> Iterator[bytes]:
    head = stream.read(BLOCK_BYTES)
    if not head.startswith(b"\x1f\x8b"):
        yield head
        yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
        return
    unpacked = gzip.GzipFile(fileobj=cast(IO[bytes], _Rewound(head, stream)), mode="rb")
    block = b""
    try:
        # Unlike `read`, `read1` loses nothing that came before a break.
        while piece := unpacked.read1(BLOCK_BYTES):
            block += piece
            if len(block) >= BLOCK_BYTES:
                yield block
                block = b""
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        damage.append(error)
    yield block


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    # A log that was truncated under its writer (logrotate's copytruncate) begins with zeros.
    head = next(blocks)
    while head and not head.strip(b"\0"):
        head = next(blocks, b"")
        if not head:
            raise NotText("holds only zero bytes: give the engine's output, as text")
    for magic, tool in _PACKED.items():
        if head.startswith(magic):
            raise NotText(f"is not plain text: try `{tool} FILE | gpuledger explain`")
    blocks = chain([head], blocks)
    if encoding := _wide_encoding(head):
        blocks = (text.encode() for text in codecs.iterdecode(blocks, encoding, "replace"))
    head = next(blocks, b"")
    sample = head.strip(b"\0")
    controls = len(sample) - len(sample.translate(None, _CONTROLS))
    if controls > len(sample) / 20 or sample.count(0) > len(sample) / 2:
        raise NotText("is binary data, not a log: give the engine's output, as text")
    yield head
    yield from blocks


def _wide_encoding(head: bytes) -> str | None:
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) * 0.4 and min(even, odd) < len(head) * 0.02:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """End each block at a line's end, unless the line is longer than a block."""
    rest = b""
    for block in blocks:
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r") + 1
        if end or len(rest) + len(block) >= BLOCK_BYTES:
            end = end or len(block)
            yield rest + block[:end]
            rest = b""
        rest += block[end:]
    yield rest
