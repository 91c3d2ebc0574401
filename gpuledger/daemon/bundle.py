"""Publishes the launcher, gpuledger.pyz: the wrapper as one file, for images without the package.

The launcher holds all of gpuledger except the daemon and the simulator, and the pure-Python
libraries that the wrapper needs. A new module or import needs no change here. A new library does.
"""

import compileall
import importlib.metadata
import importlib.util
import io
import os
import subprocess
import sys
import tempfile
import zipapp
from collections.abc import Iterator
from pathlib import Path
from py_compile import PycInvalidationMode

from gpuledger.daemon import portable

NAME = "gpuledger.pyz"

_PACKAGES = ("gpuledger", "charset_normalizer", "pynvml", "yaml")
_LEFT_OUT = ("gpuledger/daemon/", "gpuledger/sim/")
_UNCHECKED = PycInvalidationMode.UNCHECKED_HASH
_LICENSED = ("charset-normalizer", "PyYAML")  # pynvml.py has its licence at the top
_FILE_TIME = 1e9  # a zip file cannot hold a date before 1980, and the clock may not be set yet
_TIMEOUT_SECONDS = 20  # the first build holds up the daemon's start, for which systemd allows 60 s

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
        # zipimport compiles the whole module to answer this, and then again to import it.
        ending = "/__init__.py" if self.is_package(fullname) else ".py"
        return self.archive + "/" + self.prefix + fullname.rpartition(".")[2] + ending


sys.path_hooks.insert(0, Importer)

# zipimport reopens the archive for each module, and a newer daemon may have replaced the file.
pinned = "/proc/self/fd/%d" % os.open(os.path.dirname(__file__), os.O_RDONLY)
if os.path.exists(pinned):
    sys.path[0] = pinned

from gpuledger.cli import complain, main

try:
    sys.exit(main())
except ModuleNotFoundError as error:
    if error.name in sys.stdlib_module_names:
        complain("this Python lacks its module %s: run the launcher with a full one" % error.name)
        sys.exit(78)
    complain("`%s` needs the installed package: run it where the daemon runs" % sys.argv[1])
    sys.exit(2)
"""


def publish(folder: Path) -> None:
    """Publish the launcher, and any portable entry point, in a child process.

    Raises OSError, whose text is the same for the same cause.
    A build takes about 18 MiB, and the process that does it never gets all of that back.
    """
    try:
        child = subprocess.run(
            [sys.executable, "-m", __name__, folder.absolute()],
            capture_output=True,
            cwd=Path(__file__).parents[2],  # `python -m` imports from its working directory
            start_new_session=True,  # Ctrl-C is the parent's to handle
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"the build took over {_TIMEOUT_SECONDS} s") from None
    if child.returncode:
        said = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(said or f"the build ended with status {child.returncode}")


def write(folder: Path) -> None:
    """Write the launcher into `folder` atomically, for everyone to read."""
    try:
        content = build()
    except OSError:  # a container with a read-only root may have no temporary folder
        content = build(scratch=folder)
    with tempfile.TemporaryDirectory(dir=folder, prefix=f".{NAME}.") as scratch:
        draft = Path(scratch, NAME)
        draft.write_bytes(content)
        draft.chmod(0o755)
        draft.replace(folder / NAME)


def build(scratch: Path | None = None) -> bytes:
    """Return the launcher's content. It is assembled in a temporary folder under `scratch`."""
    with tempfile.TemporaryDirectory(dir=scratch, prefix=f".{NAME}.") as root:
        for name, content in _files():
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
            Path(root, name).write_bytes(content)
        # Bytecode halves the wrapper's start. Another version of Python falls back on the source.
        compileall.compile_dir(root, ddir=NAME, quiet=2, legacy=True, invalidation_mode=_UNCHECKED)
        for path in Path(root).rglob("*"):
            os.utime(path, (_FILE_TIME, _FILE_TIME))
        archive = io.BytesIO()
        # Not compressed: a minimal Python may have no zlib.
        zipapp.create_archive(root, archive, interpreter="/usr/bin/env python3")
    return archive.getvalue()


def _files() -> Iterator[tuple[str, bytes]]:
    yield "__main__.py", _MAIN.encode()
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            raise FileNotFoundError(f"the launcher needs the module {package}: reinstall gpuledger")
        top = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        for path in top.rglob("*") if top.is_dir() else [top]:
            name = path.relative_to(top.parent).as_posix()
            # A compiled extension cannot be imported from a zip, and each has a Python twin.
            if name.endswith(".py") and not name.startswith(_LEFT_OUT):
                yield name, path.read_bytes()
    for library in _LICENSED:
        for file in importlib.metadata.files(library) or ():
            if file.name == "LICENSE" and Path(file.locate()).is_file():
                yield f"licenses/{library}", file.read_binary()


if __name__ == "__main__":
    try:
        write(Path(sys.argv[1]))
        portable.publish(Path(sys.argv[1]))
    except OSError as error:
        sys.exit(error.strerror or str(error))  # without the file's name, which is a random one
