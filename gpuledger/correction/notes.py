"""The notes in which an engine's ranks report to the wrapper: one small file for each rank.

Only the wrapper sees every rank, so only the wrapper can say that all of them were corrected.
"""

import json
import os
from glob import glob
from typing import NamedTuple

FOLDER_VARIABLE = "GPULEDGER_EXACT"  # the folder that holds the plugin, and these notes
PACKAGE = "_gpuledger_exact"  # the plugin's name there, which no installed package has

_ENDING = ".note"
UNIFIED_UNCORRECTABLE = "on unified memory its own host memory cannot be told from a neighbour's"


class Note(NamedTuple):
    gpu: str | None = None
    corrected_bytes: int = 0
    problem: str | None = None  # why a measurement was not corrected
    finished: bool = False
    began_at: float = 0  # on the node's monotonic clock
    finished_at: float = 0

    def write(self, folder: str, name: str) -> None:
        draft = os.path.join(folder, f"{name}.draft")
        with open(draft, "w") as file:
            json.dump(self, file)
        os.replace(draft, os.path.join(folder, name + _ENDING))


def read_notes(folder: str) -> list[Note]:
    """Return every rank's note. A folder that cannot be listed has none."""
    notes = []
    for name in sorted(glob(f"*{_ENDING}", root_dir=folder)):
        try:
            with open(os.path.join(folder, name)) as file:
                notes.append(Note(*json.load(file)))
        except (OSError, TypeError, ValueError):
            notes.append(Note(problem="a rank's note could not be read"))
    return notes
