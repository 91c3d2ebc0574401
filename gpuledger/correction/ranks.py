"""The wrapper's side of `--exact`: put the plugin in the engine's way, and hear from its ranks."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from itertools import pairwise

from gpuledger.correction import plugin
from gpuledger.correction.notes import FOLDER_VARIABLE, Note, read_notes

_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
_NAMES = f"{plugin.NAME},gpuledger"  # the second is the installed package's, which loads the first


class Correction:
    """One start's plugin and ranks. With no `folder`, `problem` says why there is none."""

    def __init__(self, gpus: list[str], rank_count: int | None) -> None:
        self._gpus, self._rank_count = gpus, rank_count
        self._folder = self._problem = ""

    @classmethod
    @contextlib.contextmanager
    def prepare(
        cls, gpus: list[str], rank_count: int | None, environ: Mapping[str, str]
    ) -> Iterator["Correction"]:
        """The folder lasts as long as the command, which may start more workers at any time."""
        correction = cls(gpus, rank_count)
        with contextlib.ExitStack() as cleanup:
            try:
                folder = _make_folder(environ)
                cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
                plugin.unpack(folder)
                correction._folder = folder
            except OSError as error:
                correction._problem = f"the plugin cannot be written ({error}): set TMPDIR"
            yield correction

    def environ(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The command's environment, with the plugin in it."""
        if not self._folder:
            return dict(environ)
        added = {
            FOLDER_VARIABLE: self._folder,
            "PYTHONPATH": _append(environ.get("PYTHONPATH"), self._folder, os.pathsep),
            _RAY_PREFIXES: _append(environ.get(_RAY_PREFIXES), "GPULEDGER_"),
        }
        # To start a list would turn every other plugin off. An empty one means all to SGLang.
        if "VLLM_PLUGINS" in environ:
            added["VLLM_PLUGINS"] = _append(environ["VLLM_PLUGINS"], _NAMES)
        if environ.get("SGLANG_PLUGINS"):
            added["SGLANG_PLUGINS"] = _append(environ["SGLANG_PLUGINS"], _NAMES)
        return {**environ, **added}

    def all_allocated(self) -> bool:
        """Only where the command says how many ranks there are: more might be yet to start."""
        if self._rank_count is None:
            return False
        notes = self._notes()
        return len(notes) >= self._rank_count and all(note.finished for note in notes)

    def problem(self) -> str | None:
        """Why a rank has left a measurement alone, if one has."""
        return self._problem or next(filter(None, (note.problem for note in self._notes())), None)

    def outcome(self) -> tuple[dict[str, int], str | None]:
        """The bytes corrected for on each GPU if every rank corrected. Else none, and why."""
        notes = self._notes()
        if problem := self.problem():
            return {}, problem
        if not notes:
            return {}, "no rank of vLLM or SGLang has loaded the plugin"
        if len(notes) < (self._rank_count or 0) or not all(note.finished for note in notes):
            return {}, "not every rank had finished measuring"
        # A rank is told what is not its lease's, so it takes a sibling's memory for its own.
        in_order = sorted(notes, key=lambda note: (note.gpu or "", note.began_at))
        if any(a.gpu == b.gpu and b.began_at < a.finished_at for a, b in pairwise(in_order)):
            return {}, "two of its engines measured on one GPU at once: wrap each by itself"
        figures = {g: [n.corrected_bytes for n in notes if n.gpu == g] for g in self._gpus}
        if not all(figures.values()):
            return {}, "no rank has reported from one of its GPUs"
        return {gpu: max(sizes, key=abs) for gpu, sizes in figures.items()}, None

    def _notes(self) -> list[Note]:
        return read_notes(self._folder) if self._folder else []


def _append(listed: str | None, entry: str, separator: str = ",") -> str:
    return f"{listed}{separator}{entry}" if listed else entry


def _make_folder(environ: Mapping[str, str]) -> str:
    """A container with a read-only root still has /dev/shm, as the engines need it."""
    for parent in filter(None, (environ.get("TMPDIR"), "/tmp")):
        if os.pathsep not in parent:
            with contextlib.suppress(OSError):
                return os.path.abspath(tempfile.mkdtemp(prefix="gpuledger-exact-", dir=parent))
    return tempfile.mkdtemp(prefix="gpuledger-exact-", dir="/dev/shm")
