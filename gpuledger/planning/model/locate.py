"""Finds a model where vLLM would: in a folder, in the Hugging Face cache, or on the Hub."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuledger.errors import CommandError
from gpuledger.planning.model.checkpoint import (
    CONFIG,
    Checkpoint,
    gguf_error,
    names_in,
    read_checkpoint,
)

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")
_GGUF_NAME = re.compile(r".*(\.gguf|-gguf(:\w+)?)", re.IGNORECASE)
_WEIGHTS = (".safetensors", ".bin", ".gguf")


@dataclass(frozen=True)
class ModelSource:
    """A model as a command names it."""

    name: str
    environ: Mapping[str, str] = field(repr=False)
    folder: str = ""  # the command's working directory
    revision: str = "main"
    download_folder: str | None = None
    # For a command in a container: the folder here for each folder that is mounted there.
    mounts: Mapping[str, str] = field(default_factory=dict)

    def path(self, name: str) -> str:
        """Return where a path of the command's is, for this process."""
        path = os.path.join(self.folder, name)
        return mounted_from(path, self.mounts) or path


def mounted_from(path: str, mounts: Mapping[str, str]) -> str | None:
    """Return where a container's path is on this machine, if a mount covers it."""
    path = os.path.normpath(path)
    covering = [inside for inside in mounts if f"{path}/".startswith(f"{inside}/")]
    inside = max(covering, key=len, default=None)
    return None if inside is None else mounts[inside] + path[len(inside) :]


def read_model(source: ModelSource, *, may_ask_hub: bool) -> Checkpoint:
    """Raises CommandError, with one line, if the model cannot be read."""
    name, path = source.name, source.path(source.name)
    if os.path.isdir(path):
        return read_checkpoint(path, path)
    if "://" in name:  # not quoted, since it may hold credentials
        raise CommandError("a model at a URL cannot be read: name a folder that holds it")
    if _GGUF_NAME.fullmatch(name):
        raise gguf_error(name)
    if os.path.isfile(path):
        raise CommandError(f"{path} is a file: name the folder that holds it and its {CONFIG}")
    if not _HUB_NAME.fullmatch(name):
        raise CommandError(f"there is no folder {path}: check the model's path")
    caches = [source.download_folder, cache_folder(source.environ)]
    snapshots = [s for c in caches if c and (s := _snapshot(source.path(c), name, source.revision))]
    loaded = [s for s in snapshots if any(file.endswith(_WEIGHTS) for file in names_in(s))]
    has_client = importlib.util.find_spec("huggingface_hub") is not None
    if may_ask_hub and has_client and not loaded:
        from gpuledger.planning.model import hub

        return hub.read_remote(name, source.revision, source.environ.get("HF_TOKEN"))
    if snapshots:  # with --download-dir, the config stays in the usual cache
        return read_checkpoint(snapshots[-1], (loaded or snapshots)[0])
    extra = ", or install gpuledger[hub] to read it on the Hub" if may_ask_hub else ""
    raise CommandError(
        f"{name} is not a folder, and not in the Hugging Face cache at"
        f" {source.path(cache_folder(source.environ))}: download it{extra}"
    )


def cache_folder(environ: Mapping[str, str]) -> str:
    """Return the Hugging Face cache that a process with these variables uses."""
    home = environ.get("HOME") or os.path.expanduser("~")
    top = environ.get("HF_HOME") or f"{environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = environ.get("HF_HUB_CACHE") or environ.get("HUGGINGFACE_HUB_CACHE") or f"{top}/hub"
    return home + cache[1:] if cache.startswith("~/") else cache


def _snapshot(cache: str, name: str, revision: str) -> str | None:
    """Return the folder of one revision. A branch or a tag is a file that holds its commit."""
    repository = os.path.join(cache, f"models--{name.replace('/', '--')}")
    with contextlib.suppress(OSError, ValueError), open(f"{repository}/refs/{revision}") as file:
        revision = file.read(64).strip()
    folder = f"{repository}/snapshots/{revision}"
    return folder if revision and os.path.isdir(folder) else None
