"""Writes the engines' plugins into a folder that goes on the engine's import path.

    _gpuledger_exact/
        __init__.py           private_imports.py
        gpuledger/            a copy of this whole package
        inprocess/ENGINE.py   `register`, where every installed release looks for it
    gpuledger_exact-VERSION.dist-info/    the entry points

No other package has these names, so the folder shadows nothing, not even an installed gpuledger.
"""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from gpuledger import __version__
from gpuledger.correction.notes import PACKAGE

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

NAME = "gpuledger_exact"

_ENTRY_POINT_GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
_METADATA = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {__version__}\n"


def unpack(folder: str) -> None:
    """Fill `folder`, from the installed package or from the launcher. Raises OSError."""
    files = dict(_sources(resources.files("gpuledger"), f"{PACKAGE}/gpuledger"))
    files[f"{PACKAGE}/__init__.py"] = files[f"{PACKAGE}/gpuledger/correction/private_imports.py"]
    entry_points = ""
    for engine, group in _ENTRY_POINT_GROUPS.items():
        alias = f"from gpuledger.correction.{engine} import register\n"
        files[f"{PACKAGE}/inprocess/{engine}.py"] = alias.encode()
        entry_points += f"[{group}]\n{NAME} = {PACKAGE}.inprocess.{engine}:register\n"
    files[f"{NAME}-{__version__}.dist-info/METADATA"] = _METADATA.encode()
    files[f"{NAME}-{__version__}.dist-info/entry_points.txt"] = entry_points.encode()
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _sources(package: "Traversable", prefix: str) -> Iterator[tuple[str, bytes]]:
    for entry in package.iterdir():
        if entry.is_dir():
            yield from _sources(entry, f"{prefix}/{entry.name}")
        elif entry.name.endswith(".py"):
            yield f"{prefix}/{entry.name}", entry.read_bytes()
