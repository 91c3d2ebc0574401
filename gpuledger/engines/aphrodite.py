"""Aphrodite, a fork of vLLM. It has vLLM's flags for memory and GPUs, and a port of its own."""

from gpuledger.engines.vllm import Vllm


class Aphrodite(Vllm):
    kind = "aphrodite"
    program = "aphrodite run"
    title = "Aphrodite"
    default_port = 2242
    variable_prefixes = ("APHRODITE_", "PYTORCH_")
    syntax = Vllm.syntax._replace(
        single=(*Vllm.syntax.single, f"{Vllm.flag} -gmu"),
        several=(*Vllm.syntax.several, "--api-keys"),
    )

    def uncorrectable(self) -> str | None:
        return "there is no plugin for Aphrodite"
