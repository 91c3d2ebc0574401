"""Watches what moves outside a lease during its turn, and gives the turn its verdict."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from gpuledger.api import wording
from gpuledger.api.codes import Outcome, Verdict
from gpuledger.core.memory.hidden import HiddenTracker
from gpuledger.core.rules import UNLISTED_FALL_BYTES
from gpuledger.linux.identity import ProcessId
from gpuledger.units import STILL_BYTES, format_size

MAX_TRACKED = 1024
MAX_REPORTED = 32
_MAX_NAMED = 3


@dataclass(frozen=True)
class Party:
    """The owner of some memory. A party with no process stands for the hidden memory."""

    process: ProcessId | None = None
    name: str | None = None
    lease: str | None = None
    lease_id: str | None = None
    container: str | None = None
    tenant: str | None = None  # the name of its engine, if that has no lease

    def __str__(self) -> str:
        pid = self.process.pid if self.process else None
        return wording.party(pid, self.name, self.lease, self.container, self.tenant)


@dataclass
class Mover:
    """One party's change since the grant. Negative means freed."""

    gpu: str
    party: Party
    start_bytes: int = 0
    net_bytes: int = 0
    peak_bytes: int = 0

    def __str__(self) -> str:
        return f"{self.party} {wording.movement(self.net_bytes, self.peak_bytes)}"


@dataclass
class Watch:
    """One GPU during one turn."""

    hidden: Mover
    movers: dict[str, Mover] = field(default_factory=dict)
    crowd_peak_bytes: int = 0  # the peak sum of the movers that are each too small to count
    own_peak_bytes: int = 0
    own_seen: bool = False
    tracker: HiddenTracker = field(default_factory=HiddenTracker)
    host_start_bytes: int | None = None  # on unified memory, the starter's host memory at first
    guessed_bytes: int = 0  # hidden memory that was booked to a member as it died

    @classmethod
    def begin(cls, gpu: str, outside: Mapping[Party, int], hidden_bytes: int) -> "Watch":
        movers = {_key(party): Mover(gpu, party, held) for party, held in outside.items()}
        return cls(Mover(gpu, Party(), hidden_bytes), movers)

    def see_processes(self, outside: Mapping[Party, int], members: Collection[Party]) -> None:
        for party in members:  # a process that joins in mid-turn was never a neighbour
            self.movers.pop(_key(party), None)
        present = {_key(party): (party, held) for party, held in outside.items()}
        for key, (party, _) in present.items():
            known = self.movers.setdefault(key, Mover(self.hidden.gpu, party))
            if party.lease or not known.party.lease:
                known.party = party
        for key, mover in self.movers.items():
            mover.net_bytes = (present[key][1] if key in present else 0) - mover.start_bytes
            mover.peak_bytes = max(mover.peak_bytes, mover.net_bytes, key=abs)
        crowd = sum(m.net_bytes for m in self.movers.values() if not _counts(m))
        self.crowd_peak_bytes = max(self.crowd_peak_bytes, crowd, key=abs)
        if len(self.movers) > MAX_TRACKED:
            gone = sorted(
                self.movers.keys() - present, key=lambda k: abs(self.movers[k].peak_bytes)
            )
            for key in gone[: len(gone) // 2]:
                del self.movers[key]

    def see_hidden(
        self, least_bytes: int, most_bytes: int, own_bytes: int, *, lingering: bool
    ) -> None:
        """Take the range in which a list puts the memory that no process accounts for."""
        hidden, tracker = self.hidden, self.tracker
        start = hidden.start_bytes
        tracker.see(least_bytes - start, most_bytes - start, own_bytes, lingering=lingering)
        hidden.net_bytes = tracker.latest_bytes if tracker.confirmed_bytes else 0
        hidden.peak_bytes = max(tracker.peak_bytes, tracker.confirmed_bytes, key=abs)

    def drop_doubtful(self, outcome: Outcome, *, unified: bool) -> str | None:
        """Drop a hidden move that may have been the starter's own, and return it in words."""
        hidden, moved_bytes = self.hidden, self.hidden.peak_bytes or self.tracker.latest_bytes
        # A member that dies in mid-allocation explains a hidden rise only if the start failed.
        if outcome is Outcome.READY and self.guessed_bytes > UNLISTED_FALL_BYTES:
            moved_bytes = moved_bytes or self.guessed_bytes
        never_listed = outcome is not Outcome.READY and not self.own_seen and moved_bytes > 0
        if not moved_bytes or (hidden.peak_bytes and not unified and not never_listed):
            return None
        hidden.net_bytes = hidden.peak_bytes = 0
        size = format_size(abs(moved_bytes))
        if unified:  # the kernel's figure and the starter's share of it are both estimates
            return f"the host's memory moved by about {size} that its own processes do not explain"
        return f"{size} with no visible process moved, and may have been its own"

    def disturbances(self, *, attributed: bool) -> list[Mover]:
        """Return the movers. Hidden memory counts only if the lease's own is `attributed`."""
        crowd = abs(self.crowd_peak_bytes) > STILL_BYTES
        found = [replace(m) for m in self.movers.values() if _counts(m) or (crowd and m.peak_bytes)]
        hidden = self.hidden
        hidden = replace(hidden, peak_bytes=max(hidden.peak_bytes, hidden.net_bytes, key=abs))
        return [*found, hidden] if attributed and _counts(hidden) else found


@dataclass(frozen=True)
class Audit:
    verdict: Verdict
    outcome: Outcome
    sentence: str
    movers: tuple[Mover, ...] = ()


@dataclass
class WatchedTurn:
    number: int  # a lease's first turn is 1
    began_at: float
    watches: dict[str, Watch] = field(default_factory=dict)  # by GPU
    shared: bool = False
    gap: str | None = None  # why some of it went unseen
    corrections: dict[str, int | None] = field(default_factory=dict)
    ended_at: float | None = None
    audit: Audit | None = None  # once it has ended
    overdue: bool = False  # it timed out, and the holder has not been ready since

    @property
    def is_start(self) -> bool:
        return self.number == 1

    @property
    def corrected(self) -> bool:
        return all(self.corrections.get(gpu) is not None for gpu in self.watches)

    @property
    def spoiled(self) -> bool:
        """Whether it can no longer be clean."""
        movers = (mover for watch in self.watches.values() for mover in watch.movers.values())
        return self.gap is not None or any(map(_counts, movers))

    def miss(self, why: str) -> None:
        """Record that some of the turn went unseen. The first reason is kept."""
        self.gap = self.gap or why

    def seconds(self, now: float) -> float:
        return (now if self.ended_at is None else self.ended_at) - self.began_at


def judge(turn: WatchedTurn, outcome: Outcome, *, attributed: bool, exact: bool) -> Audit:
    """Judge a turn that has ended. `attributed`: NVML showed the lease's own memory."""
    found = [m for w in turn.watches.values() for m in w.disturbances(attributed=attributed)]
    movers = tuple(sorted(found, key=lambda m: -abs(m.peak_bytes))[:MAX_REPORTED])
    if not attributed:
        verdict = Verdict.UNKNOWN
        sentence = "NVML does not show which memory is its own, so what else moved is not known"
    elif turn.corrected and (movers or _largest(turn.corrections.values()) > STILL_BYTES):
        verdict = Verdict.CORRECTED
        amount = format_size(_largest(turn.corrections.values()), 2)
        sentence = f"its measurement was corrected by {amount}"
        sentence += f": {in_words(movers)}" if movers else ""
    elif movers:
        verdict = Verdict.DISTURBED
        sentence = in_words(movers) + (", and its measurement was not corrected" if exact else "")
    elif turn.gap:
        verdict = Verdict.UNKNOWN
        sentence = f"nothing else was seen to move, but {turn.gap}"
    else:
        verdict, sentence = Verdict.CLEAN, "nothing else moved"
    return Audit(verdict, outcome, sentence, movers)


def in_words(movers: tuple[Mover, ...]) -> str:
    more = len(movers) - _MAX_NAMED
    return "; ".join(map(str, movers[:_MAX_NAMED])) + (f"; and {more} more" if more > 0 else "")


def _largest(corrections: Iterable[int | None]) -> int:
    return max(abs(correction or 0) for correction in corrections)


def _counts(mover: Mover) -> bool:
    return abs(mover.peak_bytes) > STILL_BYTES


def _key(party: Party) -> str:
    return "{}:{}".format(*party.process) if party.process else ""
