"""Publishes gpuledger.pyz: the wrapper as one file, for images that do not have the package."""

import importlib.metadata
import importlib.util
import io
import marshal
import os
import tempfile
import zipfile
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path

NAME = "gpuledger.pyz"

_PACKAGE = Path(__file__).resolve().parent.parent
_BUNDLED = (
    "*.py",
    *(
        f"cli/{name}.py"
        for name in ("__init__", "arguments", "target", "views/__init__", "views/tables")
    ),
    *(f"cli/{command}.py" for command in ("run", "turn", "release", "status", "explain")),
    *(f"{name}/**/*.py" for name in ("api", "linux", "gpus", "client", "correction")),
    *(f"{name}/**/*.py" for name in ("engines", "explain", "inprocess", "launch")),
)
# A .pyc header after the magic number: hash-based, and not to be checked against its source.
_UNCHECKED = (1).to_bytes(4, "little") + bytes(8)

# An old Python must be able to parse this, to say that it is too old.
_MAIN = """\
import os
import sys
import zipimport

if sys.version_info < (3, 10):
    sys.stderr.write("gpuledger: the launcher needs Python 3.10 or later: run it with one\\n")
    sys.exit(78)


class Importer(zipimport.zipimporter):
    def get_filename(self, fullname):
        # zipimport's own compiles the whole module to answer, and then again to import it.
        ending = "/__init__.py" if self.is_package(fullname) else ".py"
        return self.archive + "/" + self.prefix + fullname.rpartition(".")[2] + ending


sys.path_hooks.insert(0, Importer)

# zipimport opens the archive anew for each module, and a newer daemon may have replaced it.
pinned = "/proc/self/fd/%d" % os.open(os.path.dirname(__file__), os.O_RDONLY)
if os.path.exists(pinned):
    sys.path[0] = pinned

from gpuledger.cli import complain, main

try:
    sys.exit(main())
except ModuleNotFoundError as error:
    if error.name != "gpuledger.cli." + sys.argv[1]:
        raise
    complain("`%s` needs the installed package: run it where the daemon runs" % sys.argv[1])
    sys.exit(2)
"""


def publish(folder: Path) -> None:
    """Write the launcher into `folder`, for everyone to read. Nobody sees half of it."""
    descriptor, draft = tempfile.mkstemp(dir=folder, prefix=f".{NAME}.")
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, 0o755)
            file.write(build())
        os.replace(draft, folder / NAME)
    finally:
        Path(draft).unlink(missing_ok=True)


def build() -> bytes:
    """Return the launcher's content."""
    file = io.BytesIO()
    file.write(b"#!/usr/bin/env python3\n")
    # Stored, not deflated: a minimal Python may have no zlib.
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in _entries():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def _entries() -> Iterator[tuple[str, bytes]]:
    yield "__main__.py", _MAIN.encode()
    for name, path in _modules():
        yield name, path.read_bytes()
        # Saves compiling at each start. Another version of Python passes over it to the source.
        code = SourceFileLoader(name, str(path)).get_code(name)
        yield name + "c", importlib.util.MAGIC_NUMBER + _UNCHECKED + marshal.dumps(code)
    # pynvml.py carries its licence at its head.
    for file in importlib.metadata.files("PyYAML") or ():
        if file.name == "LICENSE" and Path(file.locate()).is_file():
            yield "yaml/LICENSE", file.read_binary()


def _modules() -> Iterator[tuple[str, Path]]:
    paths = [path for pattern in _BUNDLED for path in sorted(_PACKAGE.glob(pattern))]
    for path in paths:
        yield path.relative_to(_PACKAGE.parent).as_posix(), path
    yield "pynvml.py", _source("pynvml")
    for path in sorted(_source("yaml").parent.glob("*.py")):
        if path.name != "cyaml.py":
            yield f"yaml/{path.name}", path


def _source(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise FileNotFoundError(f"the launcher needs the module {module}: reinstall gpuledger")
    return Path(spec.origin)
