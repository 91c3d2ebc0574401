"""Any other command: a script, the user's own program, or a shell string too complex to parse."""

from gpuledger.engines.interface import Engine, Progress
from gpuledger.engines.messages import sglang, vllm
from gpuledger.engines.parsing.flags import Flags, Syntax, model_name
from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.engines.server import SizedByFraction
from gpuledger.engines.sglang import Sglang
from gpuledger.engines.vllm import Vllm
from gpuledger.gpus.selection import VISIBLE

_OPENS = {
    Vllm: (vllm.VERSION, vllm.ARGUMENTS, vllm.CORE),
    Sglang: (sglang.ARGUMENTS, sglang.BEGUN),
}


class Unknown(Engine):
    """Watches the output for vLLM or SGLang. A script may start several engines."""

    def __init__(self, found: Invocation, name: str | None = None) -> None:
        self._found, self._name = found, name
        self._reader: SizedByFraction | None = None
        self._unfinished = self._finished = 0
        self._kv_cache_bytes: int | None = None
        self._is_overridden = False

    @property
    def known(self) -> bool:
        return bool(self._reader or self._finished)

    def name(self) -> str | None:
        # The first word of an unparsed string may be an assignment that holds an API key.
        strange = self._found.opaque or "=" in "".join(self._found.words[:1])
        return self._name or (None if strange else model_name(self._found.program))

    def warnings(self, *, shared: bool, sized: bool) -> list[str]:
        if not self._found.opaque or not any(f"{VISIBLE}=" in w for w in self._found.words):
            return []
        return [
            f"the shell string sets {VISIBLE} and cannot be read for certain, so unless it starts a"
            " known engine the claim may be on the wrong GPU: take that out and use --gpus"
        ]

    def read(self, line: str) -> Progress:
        opened = (kind for kind, first in _OPENS.items() if any(m.is_in(line) for m in first))
        if kind := next(opened, None):
            if not isinstance(self._reader, kind):
                self._reader = _new_reader(kind)
            self._unfinished += vllm.CORE.is_in(line)
        elif self._reader and vllm.GAVE_UP.is_in(line):
            self._finish_one(self._reader)
        elif self._reader and (progress := self._reader.read(line)).allocated:
            self._finished += 1
            self._kv_cache_bytes = progress.kv_cache_bytes
            self._finish_one(self._reader)
        self._is_overridden |= vllm.OVERRIDE.is_in(line)
        # The cache size is uncertain if several engines' lines are mixed, or with a block override.
        is_certain = self._finished == 1 and not (self._reader or self._is_overridden)
        allocated = bool(self._finished and not self._reader)
        return Progress(allocated, self._kv_cache_bytes if is_certain else None)

    def _finish_one(self, reader: SizedByFraction) -> None:
        self._unfinished = max(0, self._unfinished - 1)
        self._reader = _new_reader(type(reader)) if self._unfinished else None

    def configuration(self) -> object:
        return Flags(self._found.words, Syntax()).configuration()

    def unlimited_because(self) -> str | None:
        return "no known engine can be read from it"

    def uncorrectable(self) -> str | None:
        return None  # it may be a script that starts vLLM


def _new_reader(kind: type[SizedByFraction]) -> SizedByFraction:
    """Make an engine that only reads output. It gets no flags, since they are not known."""
    return kind([], Invocation([kind.kind], {}, lambda _: [], on_path=False))
