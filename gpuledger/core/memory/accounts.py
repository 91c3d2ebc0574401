"""Splits one GPU's memory in use into parts that add up.

    used = listed + lingering + estimated + unassigned

*Listed* is what NVML shows for a process. The other three make up the *unlisted* memory, which is
known only as a sum: the total less the list. So each change in that sum is booked to the likeliest
owner:

- Memory outlives its process by seconds. A rise that comes as a process leaves the list is
  *lingering*, and stays that process's until the total falls again.
- Where NVML does not show a lease's members, a change during its turn is its *estimated* use.
- The rest is *unassigned*.

A fall is taken from lingering memory first, then from the estimates of draining leases, and then
from the starter's estimate. An example, in GiB, where NVML lists `a` and cannot see `b`:

                              total  listed  lingering  estimated  unassigned
    a serves                     10      10          0          0           0
    b takes 6 in its turn        16      10          0          6           0
    b takes 1 after its turn     17      10          0          6           1
    a exits                      17       0         10          6           1
    the driver frees a's          7       0          0          6           1
    b exits                       0       0          0          6          -6
    b's lease starts to drain     0       0          0          0           0

Between the last two rows, nothing says whose memory went. Unassigned is then negative, and
`estimated_bytes` scales every estimate down to fit.

A neighbour that crashes during a turn looks like the starter freeing memory. The mistake shows when
the neighbour's lease ends with its estimate not returned. If recent falls in another lease's turn
explain over half of that estimate, it is moved to that lease. Here NVML sees neither:

                              total  a's estimate  b's estimate
    a serves, b takes 9          23            14             9
    a crashes                     9            14             0   (and -5 unassigned)
    a's lease starts to drain     9             9             0
    a's lease ends                9             -             9

If the total moves while the list is read, the unlisted memory is only known to lie in a range. It
is then left as it was, if that fits the range. The exception is a process that has left the list:
as much of its memory lingers as the range allows. Say that a 19 GiB engine leaves the list while a
neighbour's free takes the total from 5 to 4 GiB, and the list shows 4 GiB. Up to 1 GiB of the
engine's may linger, so that is booked. Each later list cuts it to the most that fits that list.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from gpuledger.core.readings import Process, Reading
from gpuledger.gpus.model import Gpu
from gpuledger.linux.identity import ProcessId
from gpuledger.units import STILL_BYTES

Ancestry = Callable[[Process], tuple[ProcessId, ...]]

_LINGER_SECONDS = 150  # longer than any drain, so that what a drain gave up on is still reported
_LEFTOVER_SECONDS = 600  # an estimate may be wrong, and then nothing would ever come back
_RECENT_FALL_SECONDS = 30
_RECENT_GROWTH_SECONDS = 600


@dataclass(frozen=True)
class Race:
    """What an engine with no lease went through in its start."""

    sentence: str
    lost_bytes: int | None
    is_harmful: bool  # the engine sizes itself from the whole card


@dataclass
class Holding:
    """One process's memory. Its ancestors are those it had when first seen."""

    process: Process
    since: float
    listed: bool = True
    settled_bytes: int = 0  # its listed size at the last list that was booked
    lingering_bytes: int = 0
    lingering_since: float = 0
    anchor_bytes: int = 0  # its size when it last moved
    grown_bytes: int = 0
    grew_at: float = 0
    orphan_of: tuple[str, str] | None = None  # the id and name of the lease that ended
    guessed_bytes: int = 0  # of what lingers, the part that no list ever showed
    race: Race | None = None  # kept by one process of the engine, so that it ends with the engine

    @property
    def listed_bytes(self) -> int:
        return (self.process.used_bytes or 0) if self.listed else 0

    @property
    def held_bytes(self) -> int:
        return self.listed_bytes + self.lingering_bytes

    @property
    def unsized(self) -> bool:
        return self.listed and self.process.used_bytes is None

    def moved(self, now: float) -> int:
        """How far its size has left its anchor, or 0. The new size then becomes the anchor."""
        change = self.held_bytes - self.anchor_bytes
        if abs(change) <= STILL_BYTES:
            return 0
        self.anchor_bytes = self.held_bytes
        self.grown_bytes, self.grew_at = max(0, self.growth(now) + change), now
        return change

    def growth(self, now: float) -> int:
        return self.grown_bytes if now - self.grew_at < _RECENT_GROWTH_SECONDS else 0


@dataclass(frozen=True)
class Leftover:
    """The estimated use that an ended lease never gave back."""

    lease_id: str
    lease: str
    bytes: int
    unassigned_bytes: int
    since: float = 0


@dataclass
class MemoryAccounts:
    gpu: Gpu
    holdings: dict[int, Holding] = field(default_factory=dict)  # by PID
    unlisted_bytes: int | None = None  # at the last list
    estimates: dict[str, int] = field(default_factory=dict)  # by lease id
    seen: set[str] = field(default_factory=set)  # leases that NVML has shown a sized member of
    leftover: Leftover | None = None
    high_bytes: int = 0  # the most that was unassigned lately
    high_at: float = 0
    last_unassigned_bytes: int = 0  # the last change that was booked to nobody
    # By lease id: the falls that were taken from its estimate in a start or a wake, and when the
    # last was. In a sleep, a fall is the lease's own.
    starter_falls: dict[str, tuple[int, float]] = field(default_factory=dict)
    # Counts the changes to who holds what. Each method that makes one adds to it.
    revision: int = field(default=0, compare=False)

    @property
    def hidden_bytes(self) -> int:
        """The memory that belongs to no process, living or dead."""
        return (self.unlisted_bytes or 0) - self._lingering_bytes()

    def hidden_range(self, reading: Reading) -> tuple[int, int]:
        """The least and the most that can be hidden, by a reading that has been booked."""
        least, most = self._unlisted_range(reading)
        return least - self._lingering_bytes(), most - self._lingering_bytes()

    @property
    def unassigned_bytes(self) -> int:
        """Negative when a lease has freed estimated memory, and it is not yet known which."""
        return self.hidden_bytes - sum(self.estimates.values())

    def estimated_bytes(self, lease_id: str) -> int:
        """A lease's estimate, scaled down while the estimates exceed what there is."""
        estimate = self.estimates.get(lease_id, 0)
        if estimate and self.unassigned_bytes < 0:
            return estimate * self.hidden_bytes // sum(self.estimates.values())
        return estimate

    def enter(self, reading: Reading, ancestry: Ancestry, now: float) -> None:
        """Take a reading's process list."""
        self.revision += 1
        self.gpu = reading.gpu
        for holding in self.holdings.values():
            holding.listed = False
        for process in reading.processes or ():
            known = self.holdings.get(process.id.pid)
            if known and known.process.id == process.id:
                known.listed, ancestors = True, known.process.ancestors
                same = process.ancestors == ancestors
                known.process = process if same else replace(process, ancestors=ancestors)
            else:
                first = replace(process, ancestors=ancestry(process))
                self.holdings[process.id.pid] = Holding(first, now)

    def settle(
        self, reading: Reading, starter_id: str | None, draining_ids: Sequence[str], now: float
    ) -> None:
        """Book the change since the last list. `starter_id` is a starter that NVML cannot show."""
        self.revision += 1
        least, most = self._unlisted_range(reading)
        vanished = [holding.settled_bytes for holding in self._vanished()]
        likely = (self.unlisted_bytes or 0) + sum(vanished)
        unlisted = min(max(least, likely), most)
        change = 0 if self.unlisted_bytes is None else unlisted - self.unlisted_bytes
        self.unlisted_bytes = unlisted
        if change == -self.last_unassigned_bytes and change not in (*vanished, sum(vanished)):
            self.last_unassigned_bytes = 0  # undone, as when an allocation in flight gets listed
        elif change > 0:
            self.last_unassigned_bytes = self._rise(change, starter_id, now)
        elif change < 0:
            self.last_unassigned_bytes = -self._fall(-change, draining_ids, starter_id, now)
        for holding in self.holdings.values():
            holding.settled_bytes = holding.listed_bytes
        left = self.leftover
        if left and left.unassigned_bytes - self.unassigned_bytes > left.bytes / 2:
            self.leftover = None

    def note_high(self, now: float) -> None:
        unassigned = self.unassigned_bytes
        if unassigned >= self.high_bytes or now - self.high_at > _RECENT_FALL_SECONDS:
            self.high_bytes, self.high_at = unassigned, now

    def write_off(self, now: float) -> bool:
        """Stop waiting for memory that should long have come back. True if there was any."""
        overdue = [
            holding
            for holding in self.holdings.values()
            if holding.lingering_bytes and now - holding.lingering_since > _LINGER_SECONDS
        ]
        for holding in overdue:
            holding.anchor_bytes -= holding.lingering_bytes
            holding.lingering_bytes = 0
        expired = self.leftover and now - self.leftover.since > _LEFTOVER_SECONDS
        if expired:
            self.leftover = None
        self.revision += bool(overdue or expired)
        return bool(overdue or expired)

    def sweep(self) -> None:
        """Drop the processes that have gone with all their memory."""
        self.revision += 1
        self.holdings = {n: h for n, h in self.holdings.items() if h.listed or h.lingering_bytes}

    def keep_only(self, lease_ids: set[str]) -> None:
        """Forget the leases whose rows the store has lost."""
        self.revision += 1
        self.estimates = {key: n for key, n in self.estimates.items() if key in lease_ids}
        self.starter_falls = {key: x for key, x in self.starter_falls.items() if key in lease_ids}
        self.seen &= lease_ids

    def mark_seen(self, lease_id: str, *, fully: bool) -> None:
        """Record that NVML shows a lease's member. If it shows them `fully`, drop the estimate."""
        self.revision += 1
        self.seen.add(lease_id)
        estimate = self.estimated_bytes(lease_id)
        if fully and self.estimates.pop(lease_id, 0) and self.unlisted_bytes:
            self.unlisted_bytes -= estimate  # whatever is still unlisted will be booked afresh

    def note_race(self, holding: Holding, race: Race) -> None:
        self.revision += 1
        holding.race = race

    def adopt(self, lease_id: str, claim_bytes: int) -> None:
        """Give unassigned memory to an engine that started before it had a lease."""
        self.revision += 1
        own_bytes = self.estimates.get(lease_id, 0) + self.unassigned_bytes
        self.estimates[lease_id] = max(0, min(claim_bytes, own_bytes))
        self.leftover = None

    def begin_turn(self, lease_id: str, *, loads: bool) -> None:
        """Start a turn from the scaled estimate. A lease that `loads` has its claim yet to fill."""
        self.revision += 1
        if lease_id in self.estimates:
            self.estimates[lease_id] = self.estimated_bytes(lease_id)
        self.starter_falls.pop(lease_id, None)
        if loads:
            self.starter_falls[lease_id] = 0, 0

    def begin_drain(self, lease_id: str) -> None:
        """Book a recent unassigned fall to this lease: an engine exits before its lease ends."""
        self.revision += 1
        if lease_id in self.estimates:
            fall = max(self.high_bytes, 0) - self.unassigned_bytes
            self.estimates[lease_id] -= max(0, min(fall, self.estimates[lease_id]))
            self.last_unassigned_bytes = 0  # that fall has an owner now, so no rise can undo it

    def close(self, lease_id: str, name: str, now: float) -> bool:
        """Forget a lease. True if it still had an estimate, which is then booked elsewhere."""
        self.revision += 1
        estimate = self.estimated_bytes(lease_id)
        booked = self.estimates.pop(lease_id, 0)
        self.seen.discard(lease_id)
        self.starter_falls.pop(lease_id, None)
        other = max(self.estimates, key=lambda key: self._starter_fall(key, now), default=None)
        if other and (fall := self._starter_fall(other, now)) > estimate / 2 > 0:
            self.estimates[other] += estimate  # that fall was this lease's
            self.starter_falls[other] = max(0, fall - estimate), now
        elif estimate > STILL_BYTES:
            self.leftover = Leftover(lease_id, name, estimate, self.unassigned_bytes, now)
        return booked != 0

    def _lingering_bytes(self) -> int:
        return sum(holding.lingering_bytes for holding in self.holdings.values())

    def _unlisted_range(self, reading: Reading) -> tuple[int, int]:
        most = reading.used_bytes - sum(holding.listed_bytes for holding in self.holdings.values())
        return max(0, most - reading.torn_bytes), max(0, most)

    def _vanished(self) -> list[Holding]:
        return [h for h in self.holdings.values() if h.settled_bytes and not h.listed_bytes]

    def _rise(self, rise: int, starter_id: str | None, now: float) -> int:
        """Book a rise, and return what is left for nobody."""
        vanished = self._vanished()
        for holding in vanished:
            part = min(rise, holding.settled_bytes)
            holding.lingering_bytes += part
            holding.lingering_since = now
            rise -= part
        if gone := next((holding for holding in vanished if not holding.listed), None):
            gone.lingering_bytes += rise  # it went on allocating after its last reading
            gone.guessed_bytes += rise
        elif starter_id:
            self.estimates[starter_id] = self.estimates.get(starter_id, 0) + rise
        else:
            return rise
        return 0

    def _fall(self, fall: int, draining: Sequence[str], starter_id: str | None, now: float) -> int:
        """Book a fall, and return what is left for nobody."""
        # Several may linger at once. The one whose size is nearest the fall has gone.
        lingering = [h for h in self.holdings.values() if h.lingering_bytes]
        for holding in sorted(lingering, key=lambda h: abs(h.lingering_bytes - fall)):
            part = min(fall, holding.lingering_bytes)
            holding.lingering_bytes -= part
            fall -= part
        for lease_id in (*draining, starter_id):
            if lease_id and (part := min(fall, self.estimates.get(lease_id, 0))):
                self.estimates[lease_id] -= part
                fall -= part
                if lease_id == starter_id and lease_id in self.starter_falls:
                    self.starter_falls[lease_id] = self._starter_fall(lease_id, now) + part, now
        return fall

    def _starter_fall(self, lease_id: str, now: float) -> int:
        fall, at = self.starter_falls.get(lease_id, (0, now))
        return fall if now - at <= _LINGER_SECONDS else 0
