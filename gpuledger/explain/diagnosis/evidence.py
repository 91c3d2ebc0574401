"""All that is known of one failure: its start, the starts beside it, and the ledger's audit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpuledger.explain.log.starts import LoggedStart
from gpuledger.explain.report import Row, gib

_MOST_NAMED = 3


@dataclass(frozen=True)
class Neighbour:
    """A neighbour whose memory changed during a turn. Negative is freed."""

    name: str
    net_bytes: int
    peak_bytes: int
    gpu: str | None
    leased: bool

    def __str__(self) -> str:
        verb = "took" if self.peak_bytes > 0 else "freed"
        said = f"{self.name} {verb} {gib(abs(self.peak_bytes))}"
        if gib(self.net_bytes) == gib(self.peak_bytes):
            return said
        return f"{said} at the peak ({gib(self.net_bytes)} net)"


@dataclass(frozen=True)
class LedgerEvidence:
    """What the ledger saw of a start. Sizes are of its tightest GPU."""

    verdict: str | None = None
    movers: Sequence[Neighbour] = ()
    claimed_bytes: int | None = None
    capacity_bytes: int | None = None
    room_bytes: int | None = None

    @classmethod
    def of(cls, document: dict[str, Any]) -> "LedgerEvidence":
        """From a lease, or a turn in the history."""
        rooms = (document.get("rooms") or {}).values()
        movers = map(_mover, document.get("disturbances") or ())
        claims = (document.get("claimed_bytes") or {}).values()
        return cls(
            document.get("verdict"),
            sorted(movers, key=lambda mover: -abs(mover.peak_bytes)),
            min(filter(None, claims), default=None),
            min(filter(None, (room.get("capacity_bytes") for room in rooms)), default=None),
            min(filter(None, (room.get("suggested_bytes") for room in rooms)), default=None),
        )

    @property
    def taken_bytes(self) -> int:
        """The most that neighbours took on any one GPU."""
        takers = self.moved(1)
        gpus = {mover.gpu for mover in takers}
        return max(sum(mover.peak_bytes for mover in takers if mover.gpu == gpu) for gpu in gpus)

    def moved(self, sign: int) -> list[Neighbour]:
        """Those that took (1) or freed (-1) memory in a turn that was not corrected for them."""
        if self.verdict != "disturbed":
            return []
        return [mover for mover in self.movers if mover.peak_bytes * sign > 0]


def _mover(disturbance: dict[str, Any]) -> Neighbour:
    pid, name = disturbance.get("pid"), disturbance.get("name")
    lease, container = disturbance.get("lease"), disturbance.get("container")
    details = [f"pid {pid}" if pid else "", f"lease {lease}" if lease and name else "", container]
    who = name or lease or ("a process" if pid else "something with no visible process")
    if any(details):
        who += f" ({', '.join(map(str, filter(None, details)))})"
    net_bytes = disturbance.get("bytes") or 0
    peak_bytes = disturbance.get("peak_bytes") or net_bytes
    return Neighbour(who, net_bytes, peak_bytes, disturbance.get("gpu"), bool(lease))


def listed(items: Sequence[object]) -> str:
    """`a, b and c`, and a count of any more."""
    names = [str(item) for item in items[:_MOST_NAMED]]
    if len(items) > _MOST_NAMED:
        names.append(f"{len(items) - _MOST_NAMED} more")
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


class Evidence:
    """`figures` are the log's and the ledger's, and a diagnosis adds those that it works out."""

    def __init__(
        self, start: LoggedStart, rivals: Sequence[LoggedStart], audit: LedgerEvidence
    ) -> None:
        self.start = start
        self.rivals = rivals
        self.audit = audit
        self.figures = figures = dict(start.figures)
        if "k_bytes" in figures:
            figures["kv_cache_bytes"] = figures.pop("k_bytes") + figures.pop("v_bytes")
        if "final_cache_bytes" in figures:
            figures["kv_cache_bytes"] = figures.pop("final_cache_bytes")
        if audit.capacity_bytes:
            figures.setdefault("total_bytes", audit.capacity_bytes)
        self._budget_label = "budget"
        if audit.claimed_bytes and "budget_bytes" not in figures:
            figures["budget_bytes"] = audit.claimed_bytes
            self._budget_label = "budget (the lease's claim)"

    @property
    def clean(self) -> bool:
        """Whether the ledger rules out that a neighbour skewed the engine's measurement."""
        return self.audit.verdict in ("clean", "corrected")

    def audit_sentence(self) -> str:
        """What the ledger saw, where that does not explain the failure."""
        if self.audit.verdict == "clean":
            return "gpuledger saw nothing else move during this start: that rules out a race."
        if self.audit.verdict == "corrected":
            return "The engine's measurement was corrected for its neighbours: no race."
        if self.audit.movers:
            return f"During the start {listed(self.audit.movers)}, which does not explain this."
        return "gpuledger could not tell whether anything else moved." if self.audit.verdict else ""

    def budget_rows(self) -> list[Row]:
        """Where the memory went, as far as the figures go."""
        figures = self.figures
        names = (
            ("consumed_bytes", "weights and non-torch memory"),
            ("weights_bytes", "" if "consumed_bytes" in figures else "weights"),
            ("non_torch_bytes", "non-torch memory (and what neighbours took)"),
            ("activation_bytes", "peak activations"),
        )
        rows = [(label, figures[name]) for name, label in names if label and name in figures]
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
