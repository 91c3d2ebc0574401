"""The wrapper's side of `--exact`: installs the plugin for a start, and reads its ranks' notes."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from itertools import pairwise

from gpuledger.correction import plugin
from gpuledger.correction.notes import FOLDER_VARIABLE, Note, read_notes

_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
_NAMES = f"{plugin.NAME},gpuledger"  # "gpuledger" is the installed package's entry point


class Correction:
    """One start's plugin and ranks."""

    def __init__(self, gpus: list[str], rank_count: int | None) -> None:
        self._gpus, self._rank_count = gpus, rank_count
        self._folder = self._problem = ""

    @classmethod
    @contextlib.contextmanager
    def prepare(
        cls, gpus: list[str], rank_count: int | None, environ: Mapping[str, str]
    ) -> Iterator["Correction"]:
        """Write the plugin into a temporary folder, and remove the folder after the block.

        Stay in the block until the command exits, since it may start more workers at any time. If
        the plugin cannot be written, `problem` says why.
        """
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
        """Return the command's environment, with the variables that load the plugin."""
        if not self._folder:
            return dict(environ)
        added = {
            FOLDER_VARIABLE: self._folder,
            "PYTHONPATH": _append(environ.get("PYTHONPATH"), self._folder, os.pathsep),
            _RAY_PREFIXES: _append(environ.get(_RAY_PREFIXES), "GPULEDGER_"),
        }
        # Only extend a list that exists: a new list would turn every other plugin off.
        # SGLang treats an empty list as no list.
        if "VLLM_PLUGINS" in environ:
            added["VLLM_PLUGINS"] = _append(environ["VLLM_PLUGINS"], _NAMES)
        if environ.get("SGLANG_PLUGINS"):
            added["SGLANG_PLUGINS"] = _append(environ["SGLANG_PLUGINS"], _NAMES)
        return {**environ, **added}

    def all_allocated(self) -> bool:
        """Whether every rank has finished allocating. False if the rank count is unknown."""
        return self._rank_count is not None and self._all_finished(self._notes())

    def problem(self) -> str | None:
        """Return why a measurement was not corrected, if there is a known reason."""
        return self._problem or next(filter(None, (note.problem for note in self._notes())), None)

    def outcome(self) -> tuple[dict[str, int], str | None]:
        """Return the correction on each GPU, or no corrections and the reason."""
        notes = self._notes()
        if problem := self.problem():
            return {}, problem
        if not notes:
            return {}, "no rank of vLLM or SGLang has loaded the plugin"
        if not self._all_finished(notes):
            return {}, "not every rank had finished measuring"
        # The daemon's figures are per lease, so two ranks on a GPU count each other's memory.
        in_order = sorted(notes, key=lambda note: (note.gpu or "", note.began_at))
        if any(a.gpu == b.gpu and b.began_at < a.finished_at for a, b in pairwise(in_order)):
            return {}, "two of its engines measured on one GPU at once: wrap each by itself"
        figures = {g: [n.corrected_bytes for n in notes if n.gpu == g] for g in self._gpus}
        if not all(figures.values()):
            return {}, "no rank has reported from one of its GPUs"
        return {gpu: max(sizes, key=abs) for gpu, sizes in figures.items()}, None

    def _all_finished(self, notes: list[Note]) -> bool:
        return len(notes) >= (self._rank_count or 0) and all(note.finished for note in notes)

    def _notes(self) -> list[Note]:
        return read_notes(self._folder) if self._folder else []


def _append(listed: str | None, entry: str, separator: str = ",") -> str:
    return f"{listed}{separator}{entry}" if listed else entry


def _make_folder(environ: Mapping[str, str]) -> str:
    """Create the plugin's folder. A container with a read-only root still has /dev/shm."""
    for parent in filter(None, (environ.get("TMPDIR"), "/tmp")):
        if os.pathsep not in parent:
            with contextlib.suppress(OSError):
                return os.path.abspath(tempfile.mkdtemp(prefix="gpuledger-exact-", dir=parent))
    return tempfile.mkdtemp(prefix="gpuledger-exact-", dir="/dev/shm")
