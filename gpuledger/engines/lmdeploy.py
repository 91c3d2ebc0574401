"""LMDeploy. Its fraction is of the memory that the weights leave, and limits only the cache."""

from collections.abc import Sequence

from gpuledger.engines.interface import Demand
from gpuledger.engines.parsing.flags import Syntax, model_name
from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.engines.server import Server
from gpuledger.gpus.model import Device
from gpuledger.gpus.selection import at_ordinals

_FRACTION = "--cache-max-entry-count"


class LmDeploy(Server):
    kind = "lmdeploy"
    program = "lmdeploy serve api_server"
    measures_card = True
    variable_prefixes = ("LMDEPLOY_", "TM_", "PYTORCH_")
    syntax = Syntax(
        single=(
            _FRACTION,
            "--model-name",
            "--tp",
            "--dp",
            "--ep",
            "--nnodes",
            "--server-name",
            "--port --server-port",
        ),
        several=("--api-keys",),
        switches=("--ssl",),
    )

    def __init__(self, args: Sequence[str], found: Invocation) -> None:
        super().__init__(args, found)
        flags = self.flags
        self._probe = flags.probe(
            "/health", flags.text("--server-name"), 23333, tls="--ssl" in flags
        )

    def name(self) -> str | None:
        return model_name(self.flags.text("--model-name"), *self.flags.operands[:1])

    def demand(self) -> Demand:
        return Demand(source=f"{_FRACTION} bounds only the cache")

    def pick(self, visible: Sequence[Device]) -> Sequence[Device] | None:
        if any((self.flags.integer(name) or 1) > 1 for name in ("--dp", "--ep", "--nnodes")):
            return None  # its two back ends combine these differently
        count = self.flags.integer("--tp") or 1
        return at_ordinals(visible, range(count), self._environ, "lower --tp")

    def warnings(self, *, shared: bool, sized: bool) -> list[str]:
        if not shared or _FRACTION in self.flags:
            return []
        return [
            f"no {_FRACTION} on a shared card: LMDeploy's cache takes 0.8 of what its weights"
            " leave free, whatever the claim: set it"
        ]
