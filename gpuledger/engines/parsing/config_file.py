"""Reads the YAML files that engines take in place of flags."""

import os
import stat
from collections.abc import Sequence

from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.errors import CommandError
from gpuledger.text import parse_yaml, plain

_MOST_BYTES = 1 << 20


def with_config(args: Sequence[str], found: Invocation, *, may_be_empty: bool) -> list[str]:
    """Replace `--config FILE` by the file's flags. They go first, so the other flags win."""
    if "--config" not in args or not found.reads_files:
        return list(args)
    at = args.index("--config")
    if args.count("--config") > 1:
        raise CommandError("--config is given twice, and the engine takes one: merge the files")
    name = args[at + 1] if args[at + 1 :] else ""
    if name.startswith("-") or not name.lower().endswith((".yaml", ".yml")):
        raise CommandError("--config needs the name of a file that ends in .yaml or .yml")
    config = load(found.path(name))
    if not config and not may_be_empty:
        raise CommandError(f"the config file {plain(name)} is empty: fill it, or drop --config")
    flags = []
    for key, value in config.items():
        if isinstance(value, list) and value:
            flags += [f"--{key}", *map(str, value)]
        elif value is not False and value != []:
            flags.append(f"--{key}={value}")
    after_model = 0 if args[0].startswith("-") else 1
    return [*args[:after_model], *flags, *args[after_model:at], *args[at + 2 :]]


def load(path: str) -> dict[object, object]:
    """Read a YAML file's mapping. Errors never quote the file, since it may hold an API key."""
    shown = f"the config file {plain(path)}"
    content = _read(path, shown)
    try:
        config = parse_yaml(content)
    except ValueError as error:
        raise CommandError(f"{shown} {error}") from None
    if not isinstance(config, dict | None):
        raise CommandError(f"{shown} is not a mapping: write one `name: value` on each line")
    return config or {}


def _read(path: str, shown: str) -> str:
    try:
        # Reading a pipe would leave nothing in it for the engine.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise CommandError(f"{shown} is not a regular file: check the path and its mount")
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        fix = "check the path and its permissions"
        raise CommandError(f"cannot read {shown} ({error.strerror}): {fix}") from None
    if len(content) > _MOST_BYTES:
        raise CommandError(f"{shown} is over 1 MiB: check that it is the right file")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise CommandError(f"{shown} is not UTF-8: save it as UTF-8, as the engine needs") from None
