"""Parses an engine's flags as the engine does, given only the few flags that matter here."""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from gpuledger.engines.interface import Probe
from gpuledger.errors import CommandError

N = TypeVar("N", int, float)

_NEGATIVE = re.compile(r"-[0-9]+|-[0-9]*\.[0-9]+")
# Flags and variables that say who may connect and where, which has no bearing on memory.
_INCIDENTAL = re.compile(
    r"(^|[-_.])((api)?keys?|(auth)?token|secret|password|ports?|host(name)?|ip|addr(ess)?|uds)$"
    r"|^--ssl|^--served.model.name$",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r"[0-9]+(\.[0-9]+){3}|[0-9a-fA-F]*:[0-9a-fA-F:.]+")
_MOST_RANKS = 1 << 16


class Syntax(NamedTuple):
    """One engine's flags. Each entry is a flag's main name and its aliases, space-separated."""

    single: Sequence[str] = ()  # take one value
    several: Sequence[str] = ()
    switches: Sequence[str] = ()
    repeated: Sequence[str] = ()  # main names of the flags that keep every value, not the last
    abbreviates: bool = False
    underscores: bool = False  # an underscore in a flag counts as a dash


class Flags:
    """The last value of each flag, under its main name. Unknown flags are kept too."""

    def __init__(self, words: Sequence[str], syntax: Syntax) -> None:
        self._syntax = syntax
        self._names = {
            alias: entry.split()[0]
            for entry in (*syntax.single, *syntax.several, *syntax.switches)
            for alias in entry.split()
        }
        self._values: dict[str, list[str]] = {}
        self.operands: list[str] = []
        self._read(words)

    def _read(self, words: Sequence[str]) -> None:
        single, switches = _main_names(self._syntax.single), _main_names(self._syntax.switches)
        name = None  # the flag that the next plain word belongs to
        for word in words:
            if _is_flag(word):
                name, value = self._split(word)
                is_replaced = name in self._names and name not in self._syntax.repeated
                if is_replaced or name not in self._values:
                    self._values[name] = []
                if name.replace("--no-", "--", 1) in switches - {name}:
                    self._values.pop(name.replace("--no-", "--", 1), None)
                if value is not None:
                    self._values[name].append(value)
                if value is not None or name in switches:
                    name = None
            elif name is None:
                self.operands.append(word)
            else:
                self._values[name].append(word)
                if name in single:
                    name = None

    def _split(self, word: str) -> tuple[str, str | None]:
        """Return a flag's main name, and any value that is joined to it."""
        name, equals, value = word.partition("=")
        if self._syntax.underscores and name.startswith("--"):
            stem, dot, keys = name.partition(".")
            name = stem.replace("_", "-") + dot + keys
        if name not in self._names and self._syntax.abbreviates and name != "--":
            # The engine rejects an ambiguous abbreviation. An older version may know only one of
            # the flags that match, so take the oldest, which the syntax lists first.
            if fitting := [alias for alias in self._names if alias.startswith(name)]:
                name = fitting[0]
            elif word[:2] in self._names:
                return self._names[word[:2]], word[2:]
        return self._names.get(name, name), value if equals else None

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def names(self) -> list[str]:
        return list(self._values)

    def fill_from(self, environ: Mapping[str, str], prefix: str = "") -> None:
        """Fill in missing flags from their variables: `--model-id` from `MODEL_ID`."""
        for name in _main_names(self._syntax.single):
            if value := environ.get(prefix + name[2:].upper().replace("-", "_")):
                self._values.setdefault(name, [value])

    def text(self, name: str) -> str | None:
        """Return a flag's value. "None" and an empty string count as no value."""
        if name not in self._values:
            return None
        if not self._values[name]:
            raise CommandError(f"{name} has no value: give it one, or leave it out")
        value = self._values[name][0]
        return None if value in ("", "None") else value

    def texts(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def integer(self, name: str, least: int = 1, most: int = _MOST_RANKS) -> int | None:
        wanted = f"a whole number from {least} to {most}"
        return self._number(name, int, lambda value: least <= value <= most, wanted)

    def fraction(self, name: str) -> float | None:
        wanted = "a fraction above 0 and up to 1, such as 0.35"
        return self._number(name, float, lambda value: 0 < value <= 1, wanted)

    def _number(self, name: str, kind: type[N], fits: Callable[[N], bool], wanted: str) -> N | None:
        if (text := self.text(name)) is None:
            return None
        with contextlib.suppress(ValueError):
            if fits(kind(text)):
                return kind(text)
        raise bad_value(name, text, wanted)

    def probe(self, path: str, host: str | None, port: int, *, tls: bool = False) -> Probe | None:
        """Build the probe for a server that takes `--port`. Port 0 is random, so it has none."""
        given = self.integer("--port", 0, 65535)
        return None if given == 0 else Probe(path, given or port, address_to_dial(host), tls=tls)

    def configuration(self) -> object:
        """Return the flags and operands, without those that hold secrets and addresses."""
        flags = [item for item in self._values.items() if not _INCIDENTAL.search(item[0])]
        operands = [word for word in self.operands if not _INCIDENTAL.search(word.split("=")[0])]
        return sorted(flags), operands


def _is_flag(word: str) -> bool:
    spaced = " " in word.partition("=")[0]
    return word.startswith("-") and word != "-" and not spaced and not _NEGATIVE.fullmatch(word)


def _main_names(entries: Sequence[str]) -> set[str]:
    return {entry.split()[0] for entry in entries}


def bad_value(name: str, text: str, wanted: str) -> CommandError:
    """Build the error for an invalid value."""
    # A misplaced value may be an API key, so the error quotes only what looks like a number.
    figure = re.fullmatch(r"-?[0-9.,]{1,12} ?([kKmMgGtT]i?[bB]?|%)?", text)
    return CommandError(f"{name}{f' {text}' if figure else ''} is not valid: write {wanted}")


def address_to_dial(host: str | None) -> str:
    """Return the address to connect to, for a server that listens on `host`."""
    host = (host or "").strip("[]")
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def ip_address(host: str | None) -> str | None:
    """Return the host if it is an address. Given a name, TGI and TEI listen on every address."""
    return host if _ADDRESS.fullmatch(host or "") else None


def variables(environ: Mapping[str, str], *prefixes: str) -> list[tuple[str, str]]:
    """Return an engine's own variables, without those that hold secrets and addresses."""
    return sorted(
        (name, value)
        for name, value in environ.items()
        if name.startswith(prefixes) and not _INCIDENTAL.search(name)
    )


def model_name(*candidates: str | None) -> str | None:
    """Name a lease after the first of these models that has a usable name."""
    return next(filter(None, map(_short_name, filter(None, candidates))), None)


def _short_name(model: str) -> str:
    """Return a model's hub name, or the end of its path or URL, as a valid lease name."""
    if "://" in model:
        # What comes before the path and after it may hold credentials.
        model = "/" + re.split(r"[?#]", model.split("://", 1)[1])[0].rpartition("@")[2]
    if model.startswith(("/", ".")) or model.endswith(".gguf"):
        model = model.rstrip("/").rpartition("/")[2].removesuffix(".gguf")
    unaccented = (c for c in unicodedata.normalize("NFKD", model) if not unicodedata.combining(c))
    return re.sub(r"[^A-Za-z0-9._:/@-]+", "-", "".join(unaccented)).strip("-./")[-128:]
