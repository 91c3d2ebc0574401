"""Writes the engines' plugins into a folder that an engine can have on its import path.

The folder holds one package, under a name of its own, and its entry points. So it shadows nothing
in the engine's environment, not even another version of gpuledger.
"""

import os
import pkgutil
import re

from gpuledger import __version__
from gpuledger.correction.notes import PACKAGE

NAME = "gpuledger_exact"

_MODULES = (
    "text",
    "units",
    "client/http",
    *(f"api/{name}" for name in ("address", "codes", "documents", "environment", "errors")),
    *(f"correction/{name}" for name in ("meter", "notes", "torch_devices", "hooking")),
    *(f"correction/{name}" for name in ("sglang", "vllm")),
)
_IMPORT = re.compile(rb"^( *from )gpuledger\b", re.MULTILINE)
_METADATA = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {__version__}\n"
_ENTRY_POINTS = f"""\
[vllm.general_plugins]
{NAME} = {PACKAGE}.inprocess.vllm:register

[sglang.srt.plugins]
{NAME} = {PACKAGE}.inprocess.sglang:register
"""


def unpack(folder: str) -> None:
    parts = ("", "api/", "client/", "correction/", "inprocess/")
    files = {f"{PACKAGE}/{part}__init__.py": b"" for part in parts}
    for engine in ("vllm", "sglang"):  # an installed 0.1.0 imports these names
        alias = f"from {PACKAGE}.correction.{engine} import register\n"
        files[f"{PACKAGE}/inprocess/{engine}.py"] = alias.encode()
    for module in _MODULES:
        source = pkgutil.get_data("gpuledger", f"{module}.py")  # which reads the launcher too
        if source is None:
            raise FileNotFoundError(f"gpuledger/{module}.py cannot be read")
        files[f"{PACKAGE}/{module}.py"] = _IMPORT.sub(rb"\1" + PACKAGE.encode(), source)
    files[f"{NAME}-{__version__}.dist-info/METADATA"] = _METADATA.encode()
    files[f"{NAME}-{__version__}.dist-info/entry_points.txt"] = _ENTRY_POINTS.encode()
    for name, content in files.items():
        path = os.path.join(folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)
