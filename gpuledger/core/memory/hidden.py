"""Follows the memory that belongs to no listed process through one turn on one GPU.

That memory is the total less the process list, two separate NVML calls, so it is noisy:

- The starter's own contexts and NVLink buffers are partly in no list.
- An allocation can show in the total before it shows in the list.
- If the total moves during the list, the difference is only known to lie in a range.

So a change is blamed on a stranger only if it is large, if three lists in a row agree on it, and if
it does not turn into the starter's own listed memory. For example, in MiB since the grant:

    hidden     73    1097  1097  1097    73      a stranger took 1097 and gave it back
    own      5000    5000  5200  5200  5200

    hidden      0     620   620   620     9      the starter's context was listed late
    own         0       0     0     0   611

Lists that do not confirm a stranger may not rule one out either. `doubt_seconds` says for how long
they have failed to rule out a gigabyte. After a long doubt, the turn cannot be `clean`.
"""

from dataclasses import dataclass, field

from gpuledger.core.rules import UNLISTED_FALL_BYTES, UNLISTED_RISE_BYTES
from gpuledger.units import GIB, STILL_BYTES

_AGREEING_LISTS = 3
_CALM_LISTS = 2  # one list can be wrong: memory may come and go between its two totals
_RECHECK_SECONDS = 0.5


def is_noise(change_bytes: int) -> bool:
    """Whether a lease's own unlisted memory can explain this change in hidden memory."""
    return -UNLISTED_FALL_BYTES <= change_bytes <= UNLISTED_RISE_BYTES


@dataclass
class HiddenTracker:
    peak_bytes: int = 0  # the largest confirmed change that is over
    confirmed_bytes: int = 0  # the largest of the change in progress
    latest_bytes: int = 0  # that change at the last list that showed it
    own_bytes: int = 0  # the starter's listed memory at that list
    streak: list[int] = field(default_factory=list)
    calm_lists: int = _CALM_LISTS
    looked_at: float | None = None
    doubt_since: float | None = None

    def see(self, least_bytes: int, most_bytes: int, own_bytes: int, *, lingering: bool) -> None:
        """Take the range in which a list puts the change in hidden memory since the grant.

        While a dead process's memory is `lingering`, a change may be that process's, or what it
        had in flight. Nothing is confirmed then.
        """
        surely_bytes = min(max(0, least_bytes), most_bytes)
        if is_noise(least_bytes) and is_noise(most_bytes):
            self._subside(surely_bytes, own_bytes)
        if not is_noise(surely_bytes):
            if surely_bytes * self.latest_bytes < 0:
                self._subside(0, own_bytes)
            self.latest_bytes, self.own_bytes = surely_bytes, own_bytes
        if is_noise(surely_bytes) or lingering:
            self.streak = []
        else:
            self.streak = [*self.streak, surely_bytes][-_AGREEING_LISTS:]
        if len(self.streak) == _AGREEING_LISTS:
            self.confirmed_bytes = max(self.confirmed_bytes, min(self.streak, key=abs), key=abs)
        # A stranger's gigabyte adds to the starter's own rise, or is partly cancelled by it.
        calm = least_bytes > UNLISTED_RISE_BYTES - GIB and most_bytes < GIB - STILL_BYTES
        self.calm_lists = min(_CALM_LISTS, self.calm_lists + 1) if calm else 0

    def doubt_seconds(self, now: float) -> float:
        """Return for how long a gigabyte has not been ruled out. Call it at each look."""
        calm = self.calm_lists == _CALM_LISTS
        if not calm and self.doubt_since is None:
            self.doubt_since = now if self.looked_at is None else self.looked_at
        seconds = 0 if self.doubt_since is None else now - self.doubt_since
        self.looked_at, self.doubt_since = now, None if calm else self.doubt_since
        return seconds

    @property
    def wants_list(self) -> bool:
        """Whether another list could settle something, even if the total stands still."""
        if 0 < len(self.streak) < _AGREEING_LISTS:
            return True
        since = self.doubt_since
        return since is not None and (self.looked_at or since) - since < _RECHECK_SECONDS

    def _subside(self, level_bytes: int, own_bytes: int) -> None:
        """End the change now that hidden memory is within the noise, unless it has only dipped."""
        unexplained_bytes = self.latest_bytes - (own_bytes - self.own_bytes)
        was_own = is_noise(unexplained_bytes) or unexplained_bytes * self.latest_bytes < 0
        if not was_own:
            if abs(level_bytes) > abs(self.latest_bytes) / 2:
                return
            self.peak_bytes = max(self.peak_bytes, self.confirmed_bytes, key=abs)
        self.confirmed_bytes, self.latest_bytes, self.streak = 0, 0, []
