"""The entry point for images that have no Python: the launcher, with a Python of its own.

The daemon's image packs its interpreter, its standard library and their shared libraries when it is
built. The daemon copies that runtime into the socket's folder, beside a shell script:

    gpuledger         runs gpuledger.pyz on the runtime
    runtime-DIGEST/   ld.so, lib/ and bin/python3

The script starts the runtime's own loader, so the image's C library is not used. It sets no
variable, so the command gets the image's environment as it is.
"""

import compileall
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from py_compile import PycInvalidationMode

NAME = "gpuledger"
PACKED = Path(sys.prefix, "portable")  # where the image has the runtime

_PREFIX = "runtime-"
_MOST_RUNTIMES = 3  # a running wrapper may yet import from the one that it started on
_UNUSED = """
    *-packages __pycache__ config-* curses dbm distutils ensurepip idlelib lib2to3 pydoc_data
    sitecustomize.py sqlite3 test tests tkinter turtledemo unittest venv xml xmlrpc
    _codecs_* _curses* _dbm* _gdbm* _sqlite3* _test* _tkinter* _xx* nis.* readline.* xx*
"""
# NVML and threads load these at run time, and they must be of the same release as libc.
_WITH_LIBC = ("libdl.so.2", "libgcc_s.so.1", "libm.so.6", "libpthread.so.0", "librt.so.1")

_SCRIPT = """\
#!/bin/sh
# gpuledger's wrapper, for an image that has no Python. The daemon rewrites this file.
gpuledger_folder=$(dirname "$0")
gpuledger_runtime=$gpuledger_folder/{runtime}
if [ ! -x "$gpuledger_runtime/ld.so" ]; then  # the folder is mounted noexec
    gpuledger_copy=${{TMPDIR:-/tmp}}/gpuledger-{runtime}-$(id -u)
    if [ ! -O "$gpuledger_copy" ]; then
        gpuledger_draft=$(mktemp -d) && cp -R "$gpuledger_runtime/." "$gpuledger_draft" &&
            mv -T "$gpuledger_draft" "$gpuledger_copy" || rm -rf "$gpuledger_draft"
    fi
    if [ ! -O "$gpuledger_copy" ] || [ ! -x "$gpuledger_copy/ld.so" ]; then
        echo "gpuledger: its folder is noexec: set TMPDIR to a writable folder that is not" >&2
        exit 78
    fi
    gpuledger_runtime=$gpuledger_copy
fi
exec "$gpuledger_runtime/ld.so" \\
    --library-path "$gpuledger_runtime/lib${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}" \\
    "$gpuledger_runtime/bin/python3" -I -S -B "$gpuledger_folder/gpuledger.pyz" "$@"
"""


def pack(target: Path) -> None:
    """Copy this Python into a folder of `target` that is named after its content."""
    root, source = target / "draft", Path(sysconfig.get_path("stdlib"))
    stdlib, python = root / "lib" / source.name, root / "bin" / "python3"
    shutil.copytree(source, stdlib, ignore=shutil.ignore_patterns(*_UNUSED.split()))
    unchecked = PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(stdlib, ddir="", quiet=2, legacy=True, invalidation_mode=unchecked)
    for path in list(stdlib.rglob("*.py")):
        path.unlink()
    python.parent.mkdir()
    shutil.copy(sys.executable, python)
    modules = [source / path.relative_to(stdlib) for path in stdlib.rglob("*.so")]
    listed = subprocess.run(
        ["ldd", sys.executable, *modules], capture_output=True, text=True
    ).stdout
    libraries = dict(re.findall(r"^\t(\S+) => (/\S+)", listed, re.MULTILINE))
    libraries |= {name: str(Path(libraries["libc.so.6"]).with_name(name)) for name in _WITH_LIBC}
    for name, library in libraries.items():
        shutil.copy(library, root / "lib" / name)
    shutil.copy(re.findall(r"^\t(/\S+/ld\S+) \(", listed, re.MULTILINE)[0], root / "ld.so")
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, root.rglob("*"))):
        digest.update(path.read_bytes())
    root.rename(target / f"{_PREFIX}{digest.hexdigest()[:12]}")


def is_published(folder: Path, packed: Path = PACKED) -> bool:
    """Return whether the folder has the entry point, or there is no runtime to publish."""
    needed = (path for one in packed.glob(f"{_PREFIX}*") for path in (NAME, f"{one.name}/ld.so"))
    return all(os.path.isfile(folder / path) for path in needed)


def publish(folder: Path, packed: Path = PACKED) -> None:
    """Copy the runtime, if there is one, and then write the script. Each step is atomic."""
    for runtime in packed.glob(f"{_PREFIX}*"):
        with tempfile.TemporaryDirectory(dir=folder, prefix=f".{_PREFIX}") as scratch:
            if not (folder / runtime.name / "ld.so").exists():
                shutil.rmtree(folder / runtime.name, ignore_errors=True)
                shutil.copytree(runtime, Path(scratch, "runtime"))
                Path(scratch, "runtime").rename(folder / runtime.name)
            os.utime(folder / runtime.name)
            script = Path(scratch, NAME)
            script.write_text(_SCRIPT.format(runtime=runtime.name))
            script.chmod(0o755)
            script.replace(folder / NAME)
        for old in sorted(folder.glob(f"{_PREFIX}*"), key=os.path.getmtime)[:-_MOST_RUNTIMES]:
            shutil.rmtree(old, ignore_errors=True)


if __name__ == "__main__":
    pack(PACKED)
