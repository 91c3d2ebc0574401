"""llama.cpp's server. It has no fraction, and fits itself into the free memory less a margin."""

import re
from collections.abc import Sequence

from gpuledger.engines.interface import Demand, Probe, Setting
from gpuledger.engines.parsing.flags import Flags, Syntax, model_name
from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.engines.server import Server
from gpuledger.gpus.model import Device, GpuMemory
from gpuledger.gpus.selection import at_ordinals
from gpuledger.units import MIB

_TARGET = "--fit-target"
_MODELS = ("--model", "--hf-repo", "--model-url", "--docker-repo")
_PLACEMENTS = ("--tensor-split", "--override-tensor", "--cpu-moe", "--n-cpu-moe")


class LlamaServer(Server):
    kind = "llama-server"
    may_spill = True
    program = "llama-server"
    variable_prefixes = ("LLAMA_ARG_",)
    syntax = Syntax(
        single=(
            "--model -m",
            "--hf-repo -hf -hfr",
            "--model-url -mu",
            "--docker-repo -dr",
            "--alias -a",
            "--fit -fit",
            f"{_TARGET} -fitt",
            "--n-gpu-layers --gpu-layers -ngl",
            "--ctx-size -c",
            "--tensor-split -ts",
            "--override-tensor -ot",
            "--n-cpu-moe -ncmoe",
            "--split-mode -sm",
            "--main-gpu -mg",
            "--device -dev",
            "--host",
            "--port",
            "--api-prefix",
            "--ssl-cert-file",
            "--hf-token -hft",
        ),
        switches=("--cpu-moe -cmoe",),
        underscores=True,
    )

    def __init__(self, args: Sequence[str], found: Invocation) -> None:
        super().__init__(args, found)
        flags = self.flags
        self._has_flag = _TARGET in flags
        flags.fill_from(found.environ, "LLAMA_ARG_")
        # With no model and no preset, the server is a router that loads models on demand.
        presets = [name for name in flags.names() if name.endswith(("-default", "-spec"))]
        self.needs_size = not presets and not any(name in flags for name in _MODELS)
        self._probe = _probe(flags, found)

    def name(self) -> str | None:
        alias = (self.flags.text("--alias") or "").partition(",")[0]
        return model_name(alias, *map(self.flags.text, _MODELS))

    def demand(self) -> Demand:
        return Demand(source="llama-server has no fraction")

    def pick(self, visible: Sequence[Device]) -> Sequence[Device] | None:
        ordinals = list(range(max(len(visible), 1)))
        if names := self.flags.text("--device"):
            if not re.fullmatch(r"CUDA[0-9]{1,4}(,CUDA[0-9]{1,4})*", names):
                return None  # another back end numbers the cards in its own way
            ordinals = [int(number) for number in re.findall(r"[0-9]+", names)]
        if self.flags.text("--split-mode") == "none":
            ordinals = [ordinals[self.flags.integer("--main-gpu", 0, len(ordinals) - 1) or 0]]
        return at_ordinals(visible, ordinals, self._environ, "change --device")

    def unlimited_because(self) -> str | None:
        """`--fit` shrinks an unset context, and then moves the layers that were not placed."""
        flags = self.flags
        if self.needs_size:
            return "it loads models later, when a margin that is set now would be wrong"
        if flags.text("--fit") in ("off", "false", "disabled", "0"):
            return "--fit is off: leave that flag out"
        by_hand = [name for name in _PLACEMENTS if name in flags]
        by_hand += ["--split-mode"] * (flags.text("--split-mode") in ("row", "tensor"))
        if by_hand:
            return f"--fit does not move layers that {by_hand[0]} has placed"
        if flags.text("--n-gpu-layers") not in (None, "auto", "-1") and "--ctx-size" in flags:
            return "-ngl and -c leave --fit nothing to shrink: leave one of them out"
        return None

    def setting(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> Setting | None:
        if self.unlimited_because():
            return None
        margins = ",".join(str(max(0, -((budget_bytes - r.free_bytes) // MIB))) for r in rooms)
        if self._has_flag:
            return Setting((_TARGET, margins))
        # A build that predates --fit would reject the flag, but ignores the variable.
        return Setting(environ={"LLAMA_ARG_FIT_TARGET": margins})


def _probe(flags: Flags, found: Invocation) -> Probe | None:
    prefix, host = flags.text("--api-prefix") or "", (flags.text("--host") or "").split(",")[0]
    keyed = "--api-key" in flags or "--api-key-file" in flags or "LLAMA_API_KEY" in found.environ
    if prefix and keyed:
        return None  # only the bare /health is exempt from the key
    tls = "--ssl-cert-file" in flags
    if host.endswith(".sock"):
        return Probe(f"{prefix}/health", unix_path=found.path(host), tls=tls)
    return flags.probe(f"{prefix}/health", host, 8080, tls=tls)
