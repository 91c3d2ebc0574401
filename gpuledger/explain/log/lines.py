"""Removes what log collectors and terminals add to a line: colours, escapes and prefixes."""

import re
from typing import NamedTuple

from gpuledger.text import uncoloured

_SPELLED_SPACE = re.compile(r"\\[nrt]|#01[125]|\^M")
_DOCKER_END = re.compile(
    r'","stream":"std\w{3}",(?:"attrs":\{[^}]{0,999}\},)?"time":"([^"]{20,40})"\}'
)
_ISO = r"\d{4}-\d\d-\d\d[T ]?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_SYSLOG = r"[A-Z][a-z]{2} {0,2}\d\d? ?\d\d:\d\d:\d\d(?:\.\d{1,6})?"
_NAME = r"[A-Za-z][\w.@-]{0,127}"
# Spaces are optional wherever a terminal may have wrapped the line at one.
_PREFIX = re.compile(
    r"[\s>\ufeff]{0,64}(?:"
    r'(?P<docker>\{"log": ?")'
    # A time before a quote is the wrapped end of a Docker JSON line.
    rf'|(?P<stamped>(?P<time>{_ISO}|{_SYSLOG})(?![\d.]{{0,10}}Z?")'
    rf"(?: ?std(?:out|err) ?[FP]| ?(?:(?P<host>[\w.-]{{1,64}}) )?(?P<unit>{_NAME})\[\d{{1,9}}\]:)?)"
    # A progress bar also has a word before a bar: "Completed | 1/4".
    rf"|(?P<compose>{_NAME})(?: {{1,64}}\||\|(?= ))(?! ?\d{{1,9}}(?:/|\s*$))"
    r"|\[pod/(?P<pod>[\w./-]{1,253})\]"
    r")"
)
_MOST_PREFIXES = 8
_LONGEST_PREFIX = 64


class Line(NamedTuple):
    """A line's own text, and the fields of its prefixes. A missing field is empty."""

    text: str
    outermost: str = ""  # the kind of its first prefix
    source: str = ""
    host: str = ""
    time: str = ""

    @property
    def may_end_in_a_prefix(self) -> bool:
        """Whether a terminal may have wrapped this line in the middle of its prefixes."""
        return bool(self.outermost) and len(self.text) < _LONGEST_PREFIX


def parse(raw: str) -> Line:
    """Split one line into its prefixes and its text."""
    text = uncoloured(raw).replace("\xa0", " ")
    outermost = source = host = time = ""
    if '","stream":"' in text and (end := _DOCKER_END.search(text)):
        text, time = text[: end.start()] + text[end.end() :], end[1]
    if "\\" in text or "#01" in text or "^M" in text:
        text = _SPELLED_SPACE.sub(" ", text).replace('\\"', '"').replace("\\u003e", ">")
    position = 0
    for _ in range(_MOST_PREFIXES):
        prefix = _PREFIX.match(text, position)
        if not prefix:
            break
        position = prefix.end()
        outermost = outermost or ("journal" if prefix["unit"] else prefix.lastgroup or "")
        source = prefix["compose"] or prefix["pod"] or prefix["unit"] or source
        host = prefix["host"] or host
        time = time or prefix["time"] or ""
    return Line(text[position:].lstrip("> \t"), outermost, source, host, time)
