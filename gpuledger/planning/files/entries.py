"""Reads the short list: for each engine a command, and optionally its requests and its share."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gpuledger.api.codes import read_name
from gpuledger.engines import read_command
from gpuledger.engines.parsing.flags import Flags, Syntax
from gpuledger.errors import CommandError
from gpuledger.gpus.selection import VISIBLE
from gpuledger.planning.candidate import Wish
from gpuledger.units import MOST_REQUESTS, Size, parse_size

_KEYS = ("name", "command", "requests", "share", "memory", "gpus")
_WRAPPER = Syntax(single=("--name", "--memory --claim", "--gpus", "--requests"))


def read_list(listed: Sequence[object], environ: Mapping[str, str], requests: int) -> list[Wish]:
    wishes = []
    for number, entry in enumerate(listed, 1):
        with about(f"engine {number}"):
            fields = entry if isinstance(entry, dict) else {"command": entry}
            argv = words_of(fields.get("command"))
            wishes.append(with_fields(read_wish(argv, environ, requests), fields))
    return wishes


def named(name: object, entry: object) -> dict[object, object]:
    return {"name": name, **(entry if isinstance(entry, dict) else {"command": entry})}


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Say which engine an error is about."""
    try:
        yield
    except CommandError as error:
        raise CommandError(f"{subject}: {error}") from None


def words_of(command: object) -> list[str]:
    """Split a command that is one string, as a shell would. A list is taken word for word."""
    if isinstance(command, list) and not any(isinstance(word, list | dict) for word in command):
        return [str(word) for word in command]
    if not isinstance(command, str):
        raise CommandError("write its command as `command: vllm serve MODEL`")
    try:
        # In a folded YAML string, a backslash at the end of a line has a space after it.
        return shlex.split(re.sub(r"(?<=\s)\\\s", " ", command))
    except ValueError:
        raise CommandError("its command has a quote that is not closed: close it") from None


def read_wish(argv: list[str], environ: Mapping[str, str], requests: int) -> Wish:
    """Read a command. If `gpuledger run` wraps it, that one's options count too."""
    options = Flags([], _WRAPPER)
    if is_wrapped(argv):
        split = argv.index("--")
        options, argv = Flags(argv[:split], _WRAPPER), argv[split + 1 :]
    command = read_command(argv, environ)
    engine, gpus = command.engine, command.environ.get(VISIBLE, "")
    share = engine.demand().fraction
    size = Size(fraction=share) if share and engine.kind != "vllm" else None
    wish = Wish(engine.name() or engine.kind, command, requests, 1, size, _listed(gpus))
    given = {
        name[2:]: options.text(name) for name in ("--name", "--memory", "--gpus", "--requests")
    }
    unplanned = (None, "auto", "rest")
    return with_fields(wish, {key: text for key, text in given.items() if text not in unplanned})


def is_wrapped(argv: list[str]) -> bool:
    before = argv[: argv.index("--")] if "--" in argv else []
    return "run" in before and any("gpuledger" in word for word in before[: before.index("run")])


def with_fields(wish: Wish, fields: Mapping[str, object]) -> Wish:
    if unknown := [str(key) for key in fields if key not in _KEYS]:
        raise CommandError(f"{unknown[0][:20]!r} is not a key: choose from {', '.join(_KEYS)}")
    given = {key: _text(key, value) for key, value in fields.items() if key != "command"}
    return replace(
        wish,
        name=_name(given["name"]) if given.get("name") else wish.name,
        requests=_requests(given["requests"]) if given.get("requests") else wish.requests,
        share=_share(given["share"]) if given.get("share") else wish.share,
        size=_size(given["memory"]) if given.get("memory") else wish.size,
        gpus=_listed(given.get("gpus", "")) or wish.gpus,
    )


def _text(key: str, value: object) -> str:
    values = value if isinstance(value, list) and key == "gpus" else [value]
    if any(isinstance(item, list | dict) for item in values):
        raise CommandError(f"{key} takes one value")
    return ",".join(str(item).strip() for item in values if item is not None)


def _listed(gpus: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, gpus.split(","))))


def _name(text: str) -> str:
    try:
        return read_name(text)
    except ValueError as error:
        raise CommandError(str(error)) from None


def _requests(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MOST_REQUESTS:
        raise CommandError(f"requests must be a whole number from 1 to {MOST_REQUESTS:,}")
    return int(text)


def _share(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]{1,20})?) ?(%?)", text)):
        raise CommandError("share must be a number such as 2, 0.25 or 25%")
    return float(match[1]) / (100 if match[2] else 1)


def _size(text: str) -> Size:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise CommandError(f"memory: {error}") from None
    if not size.bytes and not size.fraction:
        raise CommandError("memory must be a size such as 4GiB or 0.25")
    return size
