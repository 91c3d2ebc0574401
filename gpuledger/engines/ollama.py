"""Ollama, which loads models on demand, so that its start says nothing of its size.

It gets no setting. OLLAMA_GPU_OVERHEAD is taken off whatever is free at each load, so a figure
that is right at the grant would push its models onto the CPU once a neighbour had started.
"""

import re
from collections.abc import Sequence

from gpuledger.engines.interface import Demand, Engine, Probe
from gpuledger.engines.parsing.flags import dialled, variables
from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.gpus.model import Device

_HOST = re.compile(r"(?:(https?)://)?(\[[^]]*\]|[^:/]*|[0-9a-fA-F:]+)(?::([0-9]{1,5}))?(?:/.*)?")
_PORTS = {None: 11434, "http": 80, "https": 443}


class Ollama(Engine):
    kind = "ollama"
    needs_size = True

    def __init__(self, found: Invocation) -> None:
        self._environ = found.environ
        match = _HOST.fullmatch(self._environ.get("OLLAMA_HOST", "").strip(" \"'"))
        if match and 0 < (port := int(match[3] or _PORTS[match[1]])) < 65536:
            self._probe = Probe("/api/version", port, dialled(match[2]))

    def name(self) -> str | None:
        return "ollama"

    def demand(self) -> Demand:
        return Demand(source="Ollama loads models on demand")

    def pick(self, visible: Sequence[Device]) -> Sequence[Device] | None:
        return visible

    def configuration(self) -> object:
        return variables(self._environ, "OLLAMA_")
