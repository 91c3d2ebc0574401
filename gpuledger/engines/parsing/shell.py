"""Splits a string for `sh -c` into words, but only if every shell would split it the same way."""

import re
from typing import NamedTuple

_CONTINUATION = "\\\n"
_GAP = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_SEPARATOR = re.compile(r"&&|[;\n]")
_REDIRECTION = re.compile(r"[0-9]?(?:>&[0-9]|(?:>>?|<)[ \t]*[\w./-]+)(?![^ \t\n;&])")
# One piece of a word: bare, single-quoted, double-quoted or escaped. Whatever a shell would
# expand ($, `, ~, *, braces) matches none of them.
_PIECE = re.compile(
    r"""([^ \t\n|&;<>()$`\\"'*?\[{}~!]+)|'([^']*)'|"((?:[^"$`\\]|\\.)*)"|\\(.)""", re.DOTALL
)
_QUOTED_ESCAPE = re.compile(r'\\\n|\\([$`"\\])')
_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")


class Word(NamedTuple):
    text: str
    assigns: bool  # it has the form NAME=value, with the name unquoted
    start: int  # offsets in the script
    end: int


def is_assignment(text: str) -> bool:
    return _ASSIGNMENT.match(text) is not None


def split_script(script: str) -> list[list[Word]] | None:
    """Return the simple commands of a `;` or `&&` list, or None for anything more complex."""
    commands: list[list[Word]] = [[]]
    at = 0
    while at < len(script):
        if match := _GAP.match(script, at) or _REDIRECTION.match(script, at):
            at = match.end()
        elif match := _SEPARATOR.match(script, at):
            commands.append([])
            at = match.end()
        elif word := _word(script, at):
            commands[-1].append(word)
            at = word.end
        else:
            return None
    return [command for command in commands if command]


def _word(script: str, start: int) -> Word | None:
    text, at = "", start
    while piece := _PIECE.match(script, at):
        bare, single, double, escaped = piece.groups("")
        if piece[0] != _CONTINUATION:
            text += bare + single + _QUOTED_ESCAPE.sub(r"\1", double) + escaped
        at = piece.end()
    if at == start or script[at : at + 1] in ("<", ">"):
        return None  # in `--port 80>log` shells differ on whether 80 is a word
    return Word(text, is_assignment(script[start:at].replace(_CONTINUATION, "")), start, at)
