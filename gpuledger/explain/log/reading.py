"""Reads a log file of any size, and passes on only the blocks that can matter."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

import charset_normalizer

from gpuledger.engines.messages import Role
from gpuledger.explain.log.phrases import BY_PHRASE
from gpuledger.explain.transcript import Transcript

BLOCK_BYTES = 1 << 16
_PIECE_BYTES = 1 << 12  # a pipe often fills less of a larger one, which fragments the heap

# These matter only near another message, or at the end of the log.
_MINOR = (Role.TRAFFIC, Role.PLACE, Role.SIGN, Role.EXCEPTION, Role.STOPPING)
_PHRASES = [
    phrase.encode()
    for phrase, meanings in BY_PHRASE.items()
    if any(message.role not in _MINOR for message, _ in meanings)
]
_LONGEST = max(map(len, _PHRASES))
# Most phrases contain one of these stems, so a search for a stem rules out many phrases at once.
_STEMS = b"emory oad nit odel tart msg= lloc ail lama rror could _OF_ launcher fit_ args".split()
_BY_STEM = {
    stem: [phrase for phrase in _PHRASES if stem in phrase]
    for stem in {next((stem for stem in _STEMS if stem in phrase), phrase) for phrase in _PHRASES}
}
# A log that was truncated under its writer, as by logrotate's copytruncate, has a hole of zeros.
_BLANKS = "\0 \t\r\n>\xa0".encode()
# All phrases are ASCII, so a log in an 8-bit code page can be read as UTF-8.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_UNPACKERS = {
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"\xfd7zXZ": "xzcat",
    b"BZh9": "bzcat",
    b"PK\3\4": "unzip -p",
    b"\x1f\x8b": "zcat",
    b"LPKSHHRH": "journalctl --file",
}


class NotText(Exception):
    """The input is not a log. The message completes a sentence that begins with its name."""


class CutShort(Exception):
    """The input is truncated or damaged. Everything before the damage has been read."""


def read_log(stream: io.BufferedReader, transcript: Transcript) -> None:
    """Feed each block that holds a known phrase, the blocks next to it, and the last blocks."""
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


def _blocks(stream: io.BufferedReader, damage: list[Exception]) -> Iterator[bytes]:
    """Yield the stream in blocks, unzipped if need be. A gzip error goes into `damage`."""
    source = gzip.GzipFile(fileobj=stream) if stream.peek().startswith(b"\x1f\x8b") else stream
    block = b""
    try:
        # Unlike `read`, `read1` does not discard what it had read before an error.
        while piece := source.read1(min(_PIECE_BYTES, BLOCK_BYTES - len(block))):
            block += piece
            if len(block) == BLOCK_BYTES:
                yield block
                block = b""
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        damage.append(error)
    yield block


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Recode the blocks, from the encoding of the first one. Raises NotText."""
    head = next(blocks)
    for magic, tool in _UNPACKERS.items():
        if head.startswith(magic):
            raise NotText(f"is not plain text: try `{tool} FILE | gpuledger explain`")
    found = charset_normalizer.from_bytes(head, cp_isolation=_ENCODINGS).best()
    encoding = found.encoding if found else "utf_8"
    return map(str.encode, codecs.iterdecode(chain([head], blocks), encoding, "replace"))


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
