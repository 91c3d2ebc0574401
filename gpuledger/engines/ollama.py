"""Ollama. It loads models on demand, so its start says nothing about its size.

The wrapper adds no setting. Ollama subtracts OLLAMA_GPU_OVERHEAD from the memory that is free at
each load. A value that is right at the grant would push models onto the CPU after a neighbour
starts.
"""

import re
from collections.abc import Sequence

from gpuledger.engines.interface import Demand, Engine, Probe
from gpuledger.engines.parsing.flags import address_to_dial, variables
from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.gpus.model import Device

_HOST = re.compile(r"(?:(https?)://)?(\[[^]]*\]|[^:/]*|[0-9a-fA-F:]+)(?::([0-9]{1,5}))?(?:/.*)?")
_PORTS = {None: 11434, "http": 80, "https": 443}


class Ollama(Engine):
    kind = "ollama"
    may_spill = True
    program = "ollama serve"
    needs_size = True

    def __init__(self, found: Invocation) -> None:
        self._environ = found.environ
        match = _HOST.fullmatch(self._environ.get("OLLAMA_HOST", "").strip(" \"'"))
        if match and 0 < (port := int(match[3] or _PORTS[match[1]])) < 65536:
            self._probe = Probe("/api/version", port, address_to_dial(match[2]))

    def name(self) -> str | None:
        return "ollama"

    def demand(self) -> Demand:
        return Demand(source="Ollama loads models on demand")

    def pick(self, visible: Sequence[Device]) -> Sequence[Device] | None:
        return visible

    def unlimited_because(self) -> str | None:
        return "it loads models later, when a margin that is set now would be wrong"

    def configuration(self) -> object:
        return variables(self._environ, "OLLAMA_")
