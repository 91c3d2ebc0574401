"""Text Embeddings Inference. It has no cache, and no flag limits its memory."""

from collections.abc import Sequence

from gpuledger.engines.interface import Demand
from gpuledger.engines.parsing.flags import Syntax, ip_address, model_name
from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.engines.server import Server
from gpuledger.gpus.model import Device
from gpuledger.gpus.selection import at_ordinals


class Tei(Server):
    kind = "tei"
    program = "text-embeddings-router"
    variable_prefixes = ("MAX_", "DTYPE", "POOLING")
    syntax = Syntax(single=("--model-id", "--served-model-name", "--hostname", "--port -p"))

    def __init__(self, args: Sequence[str], found: Invocation) -> None:
        super().__init__(args, found)
        self.flags.fill_from(found.environ)
        self._probe = self.flags.probe("/health", ip_address(self.flags.text("--hostname")), 3000)

    def name(self) -> str | None:
        return model_name(*map(self.flags.text, ("--served-model-name", "--model-id")))

    def demand(self) -> Demand:
        return Demand(source="TEI has no fraction")

    def pick(self, visible: Sequence[Device]) -> Sequence[Device] | None:
        return at_ordinals(visible, [0], self._environ, "show it a GPU")
