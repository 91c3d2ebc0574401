"""Text Generation Inference. Its fraction is a ceiling on the whole card, neighbours included."""

from collections.abc import Sequence

from gpuledger.engines.interface import Demand, Setting
from gpuledger.engines.parsing.flags import Syntax, ip_address, model_name
from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.engines.parsing.shares import round_down, spell
from gpuledger.engines.server import Server
from gpuledger.gpus.model import Device, GpuMemory
from gpuledger.gpus.selection import VISIBLE, at_ordinals

_FRACTION = "--cuda-memory-fraction"


class Tgi(Server):
    kind = "tgi"
    program = "text-generation-launcher"
    measures_card = True
    variable_prefixes = ("MAX_", "QUANTIZE", "DTYPE", "KV_CACHE_", "CUDA_GRAPHS")
    syntax = Syntax(
        single=(_FRACTION, "--model-id", "--num-shard", "--sharded", "--hostname", "--port -p")
    )

    def __init__(self, args: Sequence[str], found: Invocation) -> None:
        super().__init__(args, found)
        flags = self.flags
        self._has_flag = _FRACTION in flags
        flags.fill_from(found.environ)
        self._fraction = flags.fraction(_FRACTION)
        self._probe = flags.probe("/health", ip_address(flags.text("--hostname")), 3000)

    def name(self) -> str | None:
        return model_name(self.flags.text("--model-id"))

    def demand(self) -> Demand:
        return Demand(source=f"{_FRACTION} {spell(self._fraction or 1)} bounds the whole card")

    def pick(self, visible: Sequence[Device]) -> Sequence[Device] | None:
        listed = VISIBLE in self._environ or "NVIDIA_VISIBLE_DEVICES" in self._environ
        spreads = listed and self.flags.text("--sharded") != "false"
        count = self.flags.integer("--num-shard") or (max(len(visible), 1) if spreads else 1)
        return at_ordinals(visible, range(count), self._environ, "lower --num-shard")

    def unlimited_because(self) -> str | None:
        # The launcher refuses a flag that is given twice, and a flag beats the variable.
        return f"its own {_FRACTION} stands: leave that out" if self._has_flag else None

    def setting(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> Setting | None:
        if self._has_flag:
            return None
        ceilings = [(capacity - free + budget_bytes, capacity) for capacity, free, _ in rooms]
        fraction = round_down(*min(ceilings, key=lambda ceiling: ceiling[0] / ceiling[1]))
        return Setting(environ={"CUDA_MEMORY_FRACTION": fraction}) if fraction else None

    def warnings(self, *, shared: bool, sized: bool) -> list[str]:
        if (sized and not self._has_flag) or not shared:
            return []
        return [
            f"TGI fills the card up to its {_FRACTION}, neighbours' memory included:"
            " leave that flag out and add --memory"
        ]
