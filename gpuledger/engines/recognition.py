"""Recognises vLLM and SGLang by their output, where the command that starts them cannot be read."""

import re

from gpuledger.engines.interface import Engine, Progress
from gpuledger.engines.parsing.prefixes import Invocation

_OPENS = re.compile(
    r"(?P<vllm>vLLM API server version|non-default args:"
    r"|(?P<core>Initializing an? (?:V[01] )?LLM engine))"
    r"|server_args=ServerArgs\(|Init torch distributed begin"
)
_FAILED = "Engine core initialization failed"
_OVERRIDDEN = "Overriding num_gpu_blocks"


class Recogniser:
    """Follows the engines that one script starts, which may be several."""

    def __init__(self) -> None:
        self._reader: Engine | None = None
        self._unfinished = self._finished = 0
        self._kv_cache_bytes: int | None = None
        self._is_overridden = False

    @property
    def has_recognised(self) -> bool:
        return bool(self._reader or self._finished)

    def read(self, line: str) -> Progress:
        if opening := _OPENS.search(line):
            kind = "vllm" if opening["vllm"] else "sglang"
            if not self._reader or self._reader.kind != kind:
                self._reader = _new_reader(kind)
            self._unfinished += bool(opening["core"])
        elif self._reader and _FAILED in line:
            self._finish_one(self._reader)
        elif self._reader and (progress := self._reader.read(line)).allocated:
            self._finished += 1
            self._kv_cache_bytes = progress.kv_cache_bytes
            self._finish_one(self._reader)
        self._is_overridden |= _OVERRIDDEN in line
        # The lines of several engines are mixed, and a block override makes the figure a ceiling.
        is_certain = self._finished == 1 and not (self._reader or self._is_overridden)
        allocated = bool(self._finished and not self._reader)
        return Progress(allocated, self._kv_cache_bytes if is_certain else None)

    def _finish_one(self, reader: Engine) -> None:
        self._unfinished = max(0, self._unfinished - 1)
        self._reader = _new_reader(reader.kind) if self._unfinished else None


def _new_reader(kind: str) -> Engine:
    """An engine with no flags, since they are not known."""
    found = Invocation([kind], {}, list, on_path=False)
    if kind == "vllm":
        from gpuledger.engines.vllm import Vllm

        return Vllm([], found)
    from gpuledger.engines.sglang import Sglang

    return Sglang([], found)
