"""The evidence on one failure: its start, the overlapping starts, and the ledger's audit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpuledger.api import wording
from gpuledger.api.documents import Disturbance, Entry, LeaseState, Room
from gpuledger.engines.messages import VLLM
from gpuledger.explain.log.starts import LoggedStart
from gpuledger.explain.report import Row
from gpuledger.units import STILL_BYTES

_MOST_NAMED = 3


@dataclass(frozen=True)
class LedgerEvidence:
    """What the ledger saw of a start. Sizes are those of its tightest GPU."""

    verdict: str | None = None
    movers: Sequence[Disturbance] = ()  # the largest first
    claimed_bytes: int | None = None
    capacity_bytes: int | None = None
    room_bytes: int | None = None
    is_unwrapped: bool = False  # it had no lease, so the beginning of its start was not watched
    lost_bytes: int | None = None  # the daemon's estimate of the cache that a race cost it

    @classmethod
    def of(cls, turn: LeaseState | Entry, *rooms: Room) -> "LedgerEvidence":
        """Read a lease and its rooms, or a turn in the history, which has no rooms."""
        return cls(
            turn.get("verdict"),
            sorted(turn.get("disturbances") or (), key=lambda mover: -abs(mover["peak_bytes"])),
            _least((turn.get("claimed_bytes") or {}).values()),
            _least(room["capacity_bytes"] for room in rooms),
            _least(room["suggested_bytes"] for room in rooms),
        )

    @property
    def takers(self) -> list[Disturbance]:
        """The neighbours that took memory, if the turn was disturbed and not corrected."""
        return [m for m in self.movers if m["peak_bytes"] > 0 and self.verdict == "disturbed"]

    @property
    def givers(self) -> list[Disturbance]:
        """The neighbours that freed memory, if the turn was disturbed and not corrected."""
        return [m for m in self.movers if m["peak_bytes"] < 0 and self.verdict == "disturbed"]

    @property
    def has_lost_cache(self) -> bool:
        return bool(self.takers) and (self.lost_bytes is None or self.lost_bytes > STILL_BYTES)

    @property
    def taken_bytes(self) -> int:
        """The most that the takers took on any one GPU."""
        gpus = {taker["gpu"] for taker in self.takers}
        return max(sum(t["peak_bytes"] for t in self.takers if t["gpu"] == gpu) for gpu in gpus)


def _least(sizes: Iterable[int]) -> int | None:
    return min(filter(None, sizes), default=None)


def movements(movers: Sequence[Disturbance]) -> str:
    """Say who moved and by how much: `pid 4242 trainer took 3.0 GiB`."""
    clauses = []
    for m in movers:
        who = wording.party(m["pid"], m["name"], m["lease"], m["container"], m.get("tenant"))
        clauses.append(f"{who} {wording.movement(m['bytes'], m['peak_bytes'])}")
    return listed(clauses)


def names(starts: Sequence[LoggedStart], unnamed: str = "another engine") -> str:
    """List the engines that these starts belong to, each once."""
    return listed(list(dict.fromkeys(start.name or unnamed for start in starts)))


def listed(items: list[str]) -> str:
    """Join items as `a, b and c`. Beyond three, give only a count of the rest."""
    if len(items) > _MOST_NAMED:
        items = [*items[:_MOST_NAMED], f"{len(items) - _MOST_NAMED} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


class Evidence:
    """What is known about one start.

    `rivals` are the starts in the same log that overlap this one. `figures` come from the log and
    the ledger, and a diagnosis adds the figures that it works out.
    """

    def __init__(
        self, start: LoggedStart, rivals: Sequence[LoggedStart], audit: LedgerEvidence
    ) -> None:
        self.start = start
        self.rivals = rivals
        self.audit = audit
        self.figures = figures = dict(start.figures)
        if "final_cache_bytes" in figures:
            figures["kv_cache_bytes"] = figures.pop("final_cache_bytes")
        if audit.capacity_bytes:
            figures.setdefault("total_bytes", audit.capacity_bytes)
        self._budget_label = "budget"
        total, fraction = figures.get("total_bytes"), figures.get("fraction")
        if start.engine == VLLM and total and fraction:
            figures.setdefault("budget_bytes", round(total * fraction))
        if audit.claimed_bytes and "budget_bytes" not in figures:
            figures["budget_bytes"] = audit.claimed_bytes
            self._budget_label = "budget (its claim)"

    @property
    def gpu(self) -> str:
        """Name the GPU that the figures are of, as the subject of a sentence."""
        if "gpu" in self.figures:
            return f"GPU {self.figures['gpu']}"
        rank = self.start.fullest.partition("pid=")[0].rpartition("rank=")[2]
        return f"The GPU of rank {rank}" if rank else "The GPU"

    def fullest_sentence(self) -> str:
        return f"{self.gpu} was the fullest, so its figures rule." if self.start.fullest else ""

    @property
    def clean(self) -> bool:
        """Whether the ledger rules out that a neighbour skewed the engine's measurement."""
        return self.audit.verdict in ("clean", "corrected")

    def audit_sentence(self) -> str:
        """Say what the ledger saw, for a failure that no neighbour explains."""
        if self.audit.verdict == "clean":
            return "gpuledger saw nothing else move during this start: that rules out a race."
        if self.audit.verdict == "corrected":
            return "The engine's measurement was corrected for its neighbours: no race."
        if movers := self.audit.movers:
            return f"During the start {movements(movers)}, which does not explain this."
        return "gpuledger could not tell whether anything else moved." if self.audit.verdict else ""

    def budget_rows(self) -> list[Row]:
        """Return a table of where the memory went, as far as the figures show."""
        figures = self.figures
        labels = (
            ("consumed_bytes", "weights and non-torch memory"),
            ("weights_bytes", "" if "consumed_bytes" in figures else "weights"),
            ("non_torch_bytes", "non-torch memory (and what neighbours took)"),
            ("activation_bytes", "peak activations"),
            ("state_bytes", "Mamba state"),
        )
        rows = [(label, figures[name]) for name, label in labels if label and name in figures]
        budget, cache = figures.get("budget_bytes"), figures.get("kv_cache_bytes")
        if budget and cache is not None and rows and "activation_bytes" not in figures:
            rest = budget - cache - sum(size for _, size in rows)
            others = "the rest" if self.clean else "what neighbours took"
            rows += [(f"activations, CUDA graphs and {others}", rest)] if rest > 0 else []
        elif "graph_bytes" in figures:
            rows.append(("CUDA graphs (not always counted in the budget)", figures["graph_bytes"]))
        if cache is not None:
            rows.append(("left for the KV cache", cache))
        return ([(self._budget_label, budget)] if budget else []) + rows
