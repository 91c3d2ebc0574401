"""Reads people's text files, and prepares text for a terminal. Any package may import this."""

import re
import textwrap
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import yaml

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]

# The escape character, and how `cat -v`, JSON, syslog, pagers and lossy copies spell it.
_ESCAPES = "\x1b \u241b \ufffd " + r"^[ \u001b \u001B \\u001b \x1b \033 \e #033 ESC"
# One flat list of alternatives lets the regex engine skip ahead to their first characters. The
# last alternative is a colour code that has lost its escape character.
_COLOUR = re.compile(
    "".join(rf"{re.escape(escape)}\[[0-9;?]{{0,24}}[A-Za-z]|" for escape in _ESCAPES.split())
    + r"\[[0-9]{1,2}(?:;[0-9]{1,3}){0,4}m"
)


def read_text(path: str | int, most_bytes: int) -> str:
    """Read a file that a person wrote. The ValueError says how to fix one that cannot be read."""
    import charset_normalizer  # slow to import, and most commands read no file

    try:
        with open(path, "rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise ValueError(f"cannot read it ({error.strerror}): check its path") from None
    found = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=1).best()
    if len(content) > most_bytes or found is None:
        raise ValueError(f"it is not text of up to {most_bytes:,} bytes: check its path")
    return str(found)


def parse_yaml(
    content: str, loader: "type[yaml.BaseLoader | yaml.SafeLoader] | None" = None
) -> object:
    """The ValueError begins "is not valid YAML". It never quotes the text, which may hold a key."""
    import yaml  # slow to import

    try:
        return yaml.load(content, loader or yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        # PyYAML also raises built-in errors, for a date such as 2025-13-45 or a misused tag.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        fix = "check its quotes and colons, and look for a tab, a non-breaking space or a ``` fence"
        raise ValueError(f"is not valid YAML{where}: {fix}") from None


def uncoloured(line: str) -> str:
    """Remove a terminal's colour and cursor codes."""
    return _COLOUR.sub("", line)


def plain(text: str) -> str:
    """Spell out control and direction characters, so that a terminal or log shows them as text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def hang(head: str, text: str, width: int, indent: int | None = None) -> list[str]:
    """Wrap text after `head`, with a hanging indent. A flag is never split at a hyphen."""
    margin = " " * (len(head) if indent is None else indent)
    return textwrap.TextWrapper(width, head, margin, break_on_hyphens=False).wrap(text)
