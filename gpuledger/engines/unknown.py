"""Any other command: a script, a program of the user's own, a shell string too rich to read."""

from gpuledger.engines.interface import Engine, Progress
from gpuledger.engines.parsing.flags import Flags, Syntax, model_name
from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.engines.recognition import Recogniser
from gpuledger.gpus.selection import VISIBLE


class Unknown(Engine):
    def __init__(self, found: Invocation) -> None:
        self._found = found
        self._recogniser = Recogniser()

    def name(self) -> str | None:
        # A roughly split string may start with an assignment, and so with a key.
        strange = self._found.opaque or "=" in "".join(self._found.words[:1])
        return None if strange else model_name(self._found.program)

    def warnings(self, *, shared: bool, sized: bool) -> list[str]:
        if not self._found.opaque or not any(f"{VISIBLE}=" in w for w in self._found.words):
            return []
        return [
            f"the shell string sets {VISIBLE} and cannot be read for certain, so the claim may be"
            " on the wrong GPU: take that out and use --gpus"
        ]

    def read(self, line: str) -> Progress:
        progress = self._recogniser.read(line)
        self.known = self._recogniser.has_recognised
        return progress

    def configuration(self) -> object:
        return Flags(self._found.words, Syntax()).configuration()

    def uncorrectable(self) -> str | None:
        return None  # it may be a script that starts vLLM
