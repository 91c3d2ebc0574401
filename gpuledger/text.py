"""Prepares text for a terminal, other programs' text included. Any package may import this."""

import re
import textwrap

# The escape character, and how `cat -v`, JSON, syslog, pagers and lossy copies spell it.
_ESCAPES = "\x1b \u241b \ufffd " + r"^[ \u001b \u001B \\u001b \x1b \033 \e #033 ESC"
# One flat list of alternatives lets the regex engine skip ahead to their first characters. The
# last alternative is a colour code that has lost its escape character.
_COLOUR = re.compile(
    "".join(rf"{re.escape(escape)}\[[0-9;?]{{0,24}}[A-Za-z]|" for escape in _ESCAPES.split())
    + r"\[[0-9]{1,2}(?:;[0-9]{1,3}){0,4}m"
)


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
