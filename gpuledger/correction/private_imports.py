"""Makes a private copy of gpuledger import from itself, whatever else is installed.

`plugin.unpack` writes this file as `_gpuledger_exact/__init__.py`, and the copy as
`_gpuledger_exact/gpuledger/`. The copy's source is unchanged, so it says `from gpuledger...`.
Each of its modules gets an `__import__` that reads this as `from _gpuledger_exact.gpuledger...`.
The engine's own modules, and its `sys.modules["gpuledger"]`, are not affected.
"""

import builtins
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def _import(
    name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    if level == 0 and name.partition(".")[0] == "gpuledger":
        scope, level = globals(), 1  # relative to this package
    return builtins.__import__(name, scope, local, fromlist, level)


class _PrivateLoader(SourceFileLoader):
    """Finds and loads the modules below this package."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


sys.meta_path.insert(0, _PrivateLoader)
