"""Reads a file of engines. Errors never quote it, since it may hold API keys."""

import os
from collections.abc import Mapping

import yaml

from gpuledger.errors import CommandError
from gpuledger.planning.candidate import Wish
from gpuledger.planning.files import compose, entries
from gpuledger.text import parse_yaml, read_text

MOST_ENGINES = 64
_MOST_BYTES = 1 << 20


def read_wishes(
    path: str, environ: Mapping[str, str], requests: int
) -> tuple[list[Wish], list[str]]:
    """Return the engines in a file, or in stdin for `-`, and notes on what was left out.

    `requests` is for the engines that give no number of their own.
    """
    called = "the input" if path == "-" else path
    folder = "" if path == "-" else os.path.dirname(path)
    notes: list[str] = []
    match _load(path, called):
        case {"services": dict(services)}:
            wishes, notes = compose.read_services(services, folder, environ, requests)
        case {"engines": list(listed)} | list(listed):
            wishes = entries.read_list(listed[: MOST_ENGINES + 1], environ, requests)
        case {"engines": dict(named)}:
            listed = [entries.named(name, entry) for name, entry in named.items()]
            wishes = entries.read_list(listed[: MOST_ENGINES + 1], environ, requests)
        case _:
            raise CommandError(
                f"{called} is neither a list of engines nor a Compose file: begin each engine with"
                " `- command: vllm serve MODEL`"
            )
    if not 0 < len(wishes) <= MOST_ENGINES:
        raise CommandError(f"{called} must have from 1 to {MOST_ENGINES} engines that run vLLM")
    return wishes, notes


def _load(path: str, called: str) -> object:
    try:
        # /dev/stdin cannot be opened if it is a socket, or another user's pipe.
        source = os.dup(0) if path == "-" else path
        content = read_text(source, _MOST_BYTES)
    except (OSError, ValueError) as error:
        raise CommandError(f"{called}: {error}. A command goes after --") from None
    try:
        return parse_yaml(content, _ComposeLoader)
    except ValueError as error:
        raise CommandError(f"{called} {error}") from None


class _ComposeLoader(yaml.SafeLoader):
    """Also takes Compose's tags, which matter only when files are merged."""


def _untagged(loader: _ComposeLoader, node: yaml.Node) -> object:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return (
        loader.construct_sequence(node, deep=True)
        if isinstance(node, yaml.SequenceNode)
        else node.value
    )


_ComposeLoader.add_constructor("!override", _untagged)
_ComposeLoader.add_constructor("!reset", lambda *_: None)
