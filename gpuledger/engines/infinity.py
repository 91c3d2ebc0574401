"""Infinity, a server of embeddings. It has no cache, and no flag limits its memory."""

import re
from collections.abc import Sequence

from gpuledger.engines.interface import Demand
from gpuledger.engines.parsing.flags import Syntax, model_name
from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.engines.server import Server
from gpuledger.gpus.model import Device
from gpuledger.gpus.selection import at_ordinals


class Infinity(Server):
    kind = "infinity"
    program = "infinity_emb v2"
    variable_prefixes = ("INFINITY_",)
    syntax = Syntax(
        single=(
            "--model-id --model-name-or-path",
            "--served-model-name",
            "--device-id",
            "--host",
            "--port",
        ),
        repeated=("--model-id", "--served-model-name", "--device-id"),  # once for each model
    )

    def __init__(self, args: Sequence[str], found: Invocation) -> None:
        super().__init__(args, found)
        self.flags.fill_from(found.environ, "INFINITY_")
        self._probe = self.flags.probe("/health", self.flags.text("--host"), 7997)

    def name(self) -> str | None:
        # A variable lists several models with semicolons between them.
        names = map(self.flags.text, ("--served-model-name", "--model-id"))
        return model_name(*((name or "").partition(";")[0] for name in names))

    def demand(self) -> Demand:
        return Demand(source="Infinity has no fraction")

    def pick(self, visible: Sequence[Device]) -> Sequence[Device] | None:
        listed = re.findall(r"[0-9]{1,4}", " ".join(self.flags.texts("--device-id")))
        return at_ordinals(visible, map(int, listed or "0"), self._environ, "change --device-id")
