"""Every engine's messages, by the phrases that identify them in a log without white space."""

from typing import NamedTuple

from gpuledger.engines import messages
from gpuledger.engines.messages import (
    Message,
    ctranslate2,
    libraries,
    llama,
    ollama,
    sglang,
    tensorrt,
    tgi,
    unknown,
    vllm,
)
from gpuledger.engines.messages.message import squeezed

_BY_ENGINE = {
    messages.VLLM: vllm.MESSAGES,
    messages.SGLANG: sglang.MESSAGES,
    messages.LLAMA: llama.MESSAGES,
    messages.OLLAMA: ollama.MESSAGES,
    messages.TENSORRT: tensorrt.MESSAGES,
    messages.TGI: tgi.MESSAGES,
    messages.CTRANSLATE2: ctranslate2.MESSAGES,
    "": (*libraries.MESSAGES, *unknown.MESSAGES),
}


class Meaning(NamedTuple):
    """A message that a phrase may begin, and the engine that prints it."""

    message: Message
    engine: str


def _index() -> dict[str, list[Meaning]]:
    meanings: dict[str, list[Meaning]] = {}
    for engine, known in _BY_ENGINE.items():
        for message in known:
            for phrase in message.phrases:
                meanings.setdefault(squeezed(phrase), []).append(Meaning(message, engine))
    return meanings


BY_PHRASE = _index()
