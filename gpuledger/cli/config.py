"""Reads `serve --config`: a YAML file with the daemon's flags, and its reservations."""

from collections.abc import Collection
from typing import NamedTuple

import yaml

from gpuledger.api.codes import read_name
from gpuledger.api.selectors import MAX_SELECTORS
from gpuledger.cli.reserve import read_selector, read_size
from gpuledger.daemon.reservations import Configured
from gpuledger.text import parse_yaml, read_text

_MOST_BYTES = 1 << 20
_FIELDS = ("name", "size", "gpus", "for")


class Config(NamedTuple):
    flags: dict[str, str]  # by flag, each as it would be typed
    reservations: list[Configured]


class _RepeatedKey(Exception):
    """YAML would keep the last value, and say nothing."""


class _Loader(yaml.BaseLoader):
    """Keeps every value as text. YAML's own types would make `off` false, and `0660` 432."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:  # type: ignore[type-arg]
        keys = [key.value for key, _ in node.value]
        if repeated := [key for n, key in enumerate(keys) if key in keys[:n]]:
            raise _RepeatedKey(f"{repeated[0]!r:.40} is given twice: keep one")
        return super().construct_mapping(node, deep)


def read_config(path: str, flags: Collection[str]) -> Config:
    """Raises ValueError, with the fix. It never quotes the file, which may hold a webhook's URL."""
    text = read_text(path, _MOST_BYTES)
    try:
        document = parse_yaml(text.replace("\N{NO-BREAK SPACE}", " ").expandtabs(2), _Loader) or {}
    except _RepeatedKey as error:
        raise ValueError(str(error)) from None
    except ValueError as error:
        raise ValueError(f"it {error}") from None
    if not isinstance(document, dict):
        raise ValueError("it is not a mapping: write one `name: value` on each line")
    found = {}
    entries = document.pop("reservations", None) or []
    for key, value in document.items():
        flag = "--" + key.lstrip("-").replace("_", "-")
        if flag not in flags:
            raise ValueError(f"{key!r:.40} is not a setting: use a flag's name, or `reservations`")
        found[flag] = _joined(key, value)
    return Config(found, _reservations(entries))


def _joined(key: str, value: object) -> str:
    return ",".join(_items(key, value))


def _items(key: str, value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"`{key}` takes a value or a list, with no space after a colon inside it")
    return list(filter(None, (str(item).strip() for item in items)))


def _reservations(entries: object) -> list[Configured]:
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("`reservations` is a list: begin each with `- name:`")
    found: list[Configured] = []
    for number, entry in enumerate(entries, 1):
        try:
            reservation = _reservation(entry)
            if any(earlier.name == reservation.name for earlier in found):
                raise ValueError(f"an earlier one is called {reservation.name}: rename one")
        except ValueError as error:
            raise ValueError(f"reservation {number}: {error}") from None
        found.append(reservation)
    return found


def _reservation(entry: dict[str, object]) -> Configured:
    if unknown := [key for key in entry if key not in _FIELDS]:
        raise ValueError(f"{unknown[0]!r:.40} is not a field: use {', '.join(_FIELDS)}")
    name, size, gpus = (_joined(key, entry.get(key, "")) for key in _FIELDS[:3])
    if not (name and size):
        raise ValueError("it needs a `name` and a `size`")
    selectors = tuple(map(read_selector, _items("for", entry.get("for", []))))
    if any(selector.kind == "pid" for selector in selectors):
        raise ValueError("a PID does not outlast a restart: use `gpuledger reserve` for that")
    if len(selectors) > MAX_SELECTORS:
        raise ValueError(f"`for` takes {MAX_SELECTORS} selectors at most")
    return Configured(read_name(name), read_size(size), gpus or None, selectors)
