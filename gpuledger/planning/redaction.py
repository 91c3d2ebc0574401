"""Takes keys and tokens out of a command that is to be printed."""

import re
import shlex
from collections.abc import Sequence

from gpuledger.engines import Command, Setting
from gpuledger.engines.parsing.prefixes import unwrap

# The end of the name of a flag, a variable or a JSON key. vLLM also takes abbreviations.
_NAME = (
    r"(?:keys?|token|secret|passw(?:or)?d|credentials?|authorization"
    r"|--api(?:.k\w*)?|--hf.t\w*)"
)
_IS_SECRET = re.compile(rf"{_NAME}$", re.IGNORECASE)
# Within one word: a setting, a flag in a shell string, and a URL's user and query.
_WITHIN = re.compile(
    rf"""((?:{_NAME}(?:=|["']: *)|--[\w-]{{0,64}}{_NAME} +(?!--)))("[^"]*"|'[^']*'|[^\s"',;&}}]+)"""
    r"|(://)[^\s/]+(?=@)|(\?)(?<=\w\?)[\w-]+=[^\s\"']+",
    re.IGNORECASE,
)


def shown(command: Command, flags: Sequence[str]) -> str:
    """Return the command with these flags added, for a shell. Keys and tokens become `...`."""
    argv, leading = command.launch(Setting(tuple(flags)))
    words = [*(f"{name}={value}" for name, value in leading.items()), *argv]
    for secret in filter(None, _named_secrets(command)):
        whole = re.compile(rf"""(?<![^\s='"]){re.escape(secret)}(?![^\s'";&])""")
        words = [whole.sub("...", word) for word in words]
    return shlex.join(_WITHIN.sub(_hidden, word) for word in words)


def _named_secrets(command: Command) -> list[str]:
    """Return the values of its variables and flags that are named as secrets."""
    secrets = [command.environ.get(name, "") for name in command.sets if _IS_SECRET.search(name)]
    is_secret = False
    for word in unwrap(command.launch(None)[0], command.environ).words:
        if word.startswith("-"):
            name, _, word = word.partition("=")
            is_secret = bool(_IS_SECRET.search(name))
        secrets += [word] if is_secret else []
    return secrets


def _hidden(match: re.Match[str]) -> str:
    quote = match[2][0] if match[2] and match[2][0] in "\"'" else ""
    return f"{match[1] or match[3] or match[4]}{quote}...{quote}"
