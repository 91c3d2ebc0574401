"""Recognises an engine that is already running, from its process's arguments.

The daemon does this for processes that nobody wrapped. It reads no file that a command names,
because the command is another user's and may be in another mount namespace.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuledger.engines.command import ContainerCommand, read_command
from gpuledger.engines.unknown import Unknown
from gpuledger.errors import CommandError


class RunningEngine(NamedTuple):
    """All that is kept of a command line, which may hold API keys."""

    kind: str
    name: str  # what `gpuledger run` would name its lease
    program: str
    fraction: float | None  # of the card, if its flags or its defaults give one
    port: int | None
    measures_card: bool
    loads_on_demand: bool


def recognise(argv: Sequence[str], environ: Mapping[str, str]) -> RunningEngine | None:
    """Return the engine that these arguments run, or None if it is not a known one."""
    try:
        command = read_command(argv, environ, reads_files=False)
    except CommandError:
        return None
    engine = command.engine
    if isinstance(engine, Unknown) or isinstance(command, ContainerCommand):
        return None
    probe, has_config = engine.probe(), any("--config" in word for word in argv)
    return RunningEngine(
        engine.kind,
        engine.name() or engine.kind,
        engine.program,
        engine.demand().fraction or (None if has_config else engine.default_fraction()),
        probe.port if probe and not has_config else None,
        engine.measures_card,
        engine.needs_size,
    )
