"""One kind of log line: how to recognise it, what it means, and how to read its figures.

Phrases and patterns are written as the engines print them. White space is removed from both the
pattern and the log before matching, so it does not matter where a terminal wrapped a line.

In a pattern, `<<name>>` matches a figure, whose form depends on the name's ending. Figures of the
same name in one pattern are added up, and so is a list of sizes, written `<<name...>>`.
Nothing is compiled until it is used, so that the wrapper starts quickly.
"""

import re
from enum import Enum, IntEnum, auto
from functools import cache, partial

from gpuledger.text import uncoloured
from gpuledger.units import GIB, MIB


class StartStage(IntEnum):
    """How far a start has come."""

    UNKNOWN = auto()
    CONFIGURED = auto()
    BEGUN = auto()
    LOADING = auto()
    PROFILING = auto()
    CACHING = auto()
    WARMING = auto()
    CAPTURING = auto()
    SERVING = auto()
    ASLEEP = auto()


class Role(Enum):
    """What a message says about its start."""

    OPENS = auto()  # printed once in each start
    EARLY = auto()  # printed early in each start, in no fixed order and perhaps repeatedly
    PROGRESS = auto()
    TRAFFIC = auto()  # printed repeatedly while serving, so only the latest matters
    PLACE = auto()  # shows at which stage a nearby error happened
    ERROR = auto()
    SUSPECT = auto()  # may be an allocation failure, depending on the rest of its line
    SIGN = auto()  # shows only which engine this is
    EXCEPTION = auto()  # any exception, which may be what an engine died of
    STOPPING = auto()  # the engine was told to stop, so what follows is no crash
    DIED = auto()  # the engine or one of its processes ended. The cause may follow.
    GAVE_UP = auto()  # a failed start's final message, which gives no cause


_UNITS = {"B": 1, "bytes": 1, "KiB": 1024, "MiB": MIB, "GiB": GIB, "GB": GIB}  # SGLang's GB is GiB
_DIGITS = r"-?\d{1,15}(?:\.\d{1,20}|,\d\d(?=MiB))?"
_UNIT = r"[KMG]iB|GB|bytes|B(?![a-z])"
_SHAPES = {
    "bytes": rf"{_DIGITS}(?:{_UNIT})?",
    "bytes...": rf"(?:{_DIGITS}(?:{_UNIT})){{1,64}}",
    "fraction": r"[01](?:\.\d{1,20})?",
    "concurrency": r"\d{1,9}\.\d{1,9}",
}
_COUNT = r"\d{1,12}(?:,\d{3}){0,3}"


class Message:
    """One kind of log line. Its patterns are searched from the phrase onwards."""

    def __init__(
        self,
        role: Role,
        stage: StartStage,
        phrases: str,  # any of these identifies it. They have `|` between them.
        *patterns: str,  # a named group, `(?P<name>...)`, reads a setting as text
        error: str = "",  # the kind of failure that it reports, or "oom" if the stage decides
        only_if: str = "",  # a pattern that must match from the phrase onwards
        only_after: str = "",  # a pattern that must match just before the phrase
        library: str = "",  # what printed it, if that has remedies of its own
        is_pool: bool = False,  # a rank prints it for each model or pool, so its sizes add up
        is_late: bool = False,  # it follows the error whose place it shows
        is_common: bool = False,  # other programs print it too, so it does not show the engine
    ) -> None:
        self.role, self.stage, self.error, self.library = role, stage, error, library
        self.phrases, self._patterns = phrases.split("|"), patterns
        self._only_if, self._only_after = only_if, only_after
        self.is_pool, self.is_late, self.is_common = is_pool, is_late, is_common

    def fits(self, head: str, text: str) -> bool:
        """Whether this is the message. `text` begins with its phrase, and `head` precedes that."""
        if self._only_if and not compiled(self._only_if).match(text):
            return False
        return not self._only_after or bool(compiled(f"(?:{self._only_after})$").search(head))

    def read(self, text: str) -> tuple[dict[str, float], dict[str, str]]:
        """Return the figures and the text settings. `text` begins with the phrase."""
        figures: dict[str, float] = {}
        words: dict[str, str] = {}
        for match in filter(None, (compiled(pattern).search(text) for pattern in self._patterns)):
            sums: dict[str, float] = {}
            for group, value in match.groupdict().items():
                name, is_figure, _ = group.partition("__")
                if value and is_figure:
                    sums[name] = sums.get(name, 0) + number(name, value)
                elif value:
                    words[name] = value
            figures |= sums
        return figures, words

    def find(self, line: str) -> dict[str, float] | None:
        """Return this message's figures if it is in a line as the engine printed it, else None."""
        for phrase in self.phrases:
            if phrase in line:
                head, _, rest = uncoloured(line).partition(phrase)
                if self.fits(squeezed(head), text := squeezed(phrase + rest)):
                    return self.read(text)[0]
        return None

    def is_in(self, line: str) -> bool:
        return self.find(line) is not None


def squeezed(text: str) -> str:
    return "".join(text.split())


def number(name: str, text: str) -> float:
    """Read the text that `<<name>>` matched."""
    if name.endswith(("fraction", "concurrency")):
        return float(text)
    if not name.endswith("bytes"):
        return int(text.replace(",", ""))
    size_bytes = 0
    for digits, unit in re.findall(rf"({_DIGITS})({_UNIT})?", text):
        value = float(digits.replace(",", "."))
        # With no unit it is the first half of "(22.06/23.56 GiB)", or old vLLM's raw bytes.
        size_bytes += round(value * _UNITS.get(unit, GIB if value < MIB else 1))
    return size_bytes


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    def group(slot: re.Match[str]) -> str:
        shape = _SHAPES.get(slot[1].rpartition("_")[2], _COUNT)
        return f"(?P<{slot[1].rstrip('.')}__{slot.start()}>{shape})"

    return re.compile(re.sub(r"<<([\w.]+)>>", group, squeezed(pattern)))


opens = partial(Message, Role.OPENS)
early = partial(Message, Role.EARLY)
progress = partial(Message, Role.PROGRESS)
traffic = partial(Message, Role.TRAFFIC, StartStage.SERVING)
place = partial(Message, Role.PLACE)
failure = partial(Message, Role.ERROR, StartStage.UNKNOWN)
oom = partial(Message, Role.ERROR, error="oom")
sign = partial(Message, Role.SIGN, StartStage.UNKNOWN)
stopping = partial(Message, Role.STOPPING, StartStage.UNKNOWN)
died = partial(Message, Role.DIED)
