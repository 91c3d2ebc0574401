"""Base classes for the engines whose flags gpuledger reads."""

from collections.abc import Sequence

from gpuledger.engines.interface import Engine, Setting
from gpuledger.engines.parsing.config_file import with_config
from gpuledger.engines.parsing.flags import Flags, Syntax, variables
from gpuledger.engines.parsing.installed import installed_version
from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.engines.parsing.shares import round_down
from gpuledger.gpus.model import GpuMemory


class Server(Engine):
    """An engine that is configured by flags and environment variables."""

    syntax: Syntax
    variable_prefixes: tuple[str, ...]  # of the variables that can change its memory use

    def __init__(self, args: Sequence[str], found: Invocation) -> None:
        self.flags, self._environ = Flags(args, self.syntax), found.environ
        self._variables = variables(found.environ, *self.variable_prefixes)

    def configuration(self) -> object:
        return self.flags.configuration(), self._variables


class SizedByFraction(Server):
    """What vLLM and SGLang share: a fraction flag, `--config FILE` and a plugin for `--exact`."""

    title: str  # its name in messages
    flag: str  # the flag that takes the fraction
    oldest_with_plugin: tuple[int, ...]
    allows_empty_config = False

    def __init__(self, args: Sequence[str], found: Invocation) -> None:
        super().__init__(with_config(args, found, may_be_empty=self.allows_empty_config), found)
        self._version = installed_version(self.kind, found)
        self._release = f"{self.title} {'.'.join(map(str, self._version or ()))}"
        self._ignores_config = bool(self.flags.text("--config"))
        self._fraction = self.flags.fraction(self.flag)

    def ratio(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> tuple[int, int]:
        """Return the fraction for this budget, as a numerator and a denominator in bytes."""
        raise NotImplementedError

    def setting(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> Setting | None:
        fraction = round_down(*self.ratio(budget_bytes, rooms))
        return Setting((self.flag, fraction)) if fraction else None

    def unlimited_because(self) -> str | None:
        return None

    def suggest(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> str | None:
        ratio = self.ratio(budget_bytes, rooms)
        fraction = round_down(*ratio, decimals=2) or round_down(*ratio, decimals=3)
        return f"{self.flag} {fraction}" if fraction else None

    def warnings(self, *, shared: bool, sized: bool) -> list[str]:
        ignored = f"{self.title} loads a file only for `--config FILE`, in full and with a space"
        return [ignored] if self._ignores_config else []

    def uncorrectable(self) -> str | None:
        is_too_old = self._version and self._version < self.oldest_with_plugin
        return f"the plugin does not know {self._release}" if is_too_old else None

    def configuration(self) -> object:
        return self._version, self.flags.configuration(), self._variables
