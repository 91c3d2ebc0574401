"""Finds the version of an engine's package from file names, since an import takes seconds."""

import os
import re
from glob import escape, glob

from gpuledger.engines.parsing.prefixes import Invocation


def installed_version(package: str, found: Invocation) -> tuple[int, ...] | None:
    """Return the version that this command will import, or None if that is unclear."""
    if not found.reads_files:
        return None
    pattern = re.compile(rf"{package}-([0-9]+)\.([0-9]+)(?:\.([0-9]+))?.*\.dist-info")
    extra = filter(None, found.environ.get("PYTHONPATH", "").split(os.pathsep))
    for folders in ([*map(found.path, extra)], *map(_site_folders, _roots(found))):
        names = (name for folder in folders for name in glob(f"{package}-*", root_dir=folder))
        matches = filter(None, map(pattern.fullmatch, names))
        if versions := {tuple(map(int, match.groups("0"))) for match in matches}:
            return versions.pop() if len(versions) == 1 else None
    return None


def _roots(found: Invocation) -> list[str]:
    """Return the installation prefixes that the program may belong to, likeliest first."""
    program = found.python or found.words[0]
    if os.sep in program:
        places = [found.path(program)]
    elif found.on_path:
        folders = found.environ.get("PATH", os.defpath).split(os.pathsep)
        places = [found.path(os.path.join(folder, program)) for folder in folders]
    else:
        return []
    for path in filter(os.path.isfile, places):
        # A script is often linked into a bin folder, but a venv's Python links out of the venv.
        real = os.path.abspath(path) if found.python else os.path.realpath(path)
        root = os.path.dirname(os.path.dirname(real))
        return ["/usr/local", root] if root == "/usr" else [root]
    return []


def _site_folders(root: str) -> list[str]:
    return glob(f"{escape(root)}/lib/python3*/*-packages")
