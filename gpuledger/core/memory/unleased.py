"""The starts in progress on one GPU that no lease covers. `core/races.py` has their rules."""

from dataclasses import dataclass

from gpuledger.core.memory.audit import Watch, WatchedTurn
from gpuledger.core.readings import KnownEngine
from gpuledger.linux.identity import ProcessId


@dataclass
class UnleasedStart:
    engine: KnownEngine
    turn: WatchedTurn
    watch: Watch
    share_bytes: int | None  # what its flags ask for
    own_bytes: int  # at the last list
    stepped_at: float  # when that last changed
    moved_bytes: int = 0  # the neighbours' net change at the last list
    lost_bytes: int | None = None  # that change when it seemed to size its cache
    blocks: bool = True  # leases wait for it, and its share counts as a claim

    @property
    def claimed_bytes(self) -> int:
        return (self.share_bytes or 0) if self.blocks else 0


class UnleasedStarts:
    def __init__(self) -> None:
        self.by_root: dict[ProcessId, UnleasedStart] = {}
        self.known: set[ProcessId] = set()  # the roots of all the engines on the GPU
        self.watched_since: float | None = None  # the time of the daemon's first process list
        self.revision = 0

    @property
    def blocking(self) -> list[UnleasedStart]:
        return [start for start in self.by_root.values() if start.blocks]

    def add(self, start: UnleasedStart) -> None:
        self.revision += 1
        self.by_root[start.engine.root] = start

    def unblock(self, start: UnleasedStart) -> None:
        self.revision += 1
        start.blocks = False

    def remove(self, start: UnleasedStart) -> None:
        self.revision += 1
        del self.by_root[start.engine.root]
