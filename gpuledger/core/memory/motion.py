"""Notices memory that moves outside a turn or a drain, so that a grant can wait for quiet."""

from collections import deque

from gpuledger.core.lease import Phase
from gpuledger.core.memory import hidden
from gpuledger.core.memory.accounts import MemoryAccounts
from gpuledger.core.memory.audit import Party
from gpuledger.core.memory.usage import Usage
from gpuledger.units import STILL_BYTES

_MAX_RECENT = 1024


class Motion:
    """An anchor is a figure's value when it last moved. Small steps away from it add up."""

    def __init__(self, accounts: MemoryAccounts) -> None:
        self._accounts = accounts
        self.moved_at: dict[str | None, float] = {}  # by lease id; None is everyone else
        self.total_moved_at: float | None = None  # if it has moved since the last list
        self.unassigned_anchor = self._total_anchor = 0
        self.recent: deque[tuple[float, Party, int]] = deque(maxlen=_MAX_RECENT)  # when, who, bytes

    def still(self, seconds: float, now: float) -> bool:
        """Whether nothing has moved for this long, and no dead process's memory is about to."""
        moves = [*self.moved_at.values(), self.total_moved_at]
        return all(at is None or now - at >= seconds for at in moves) and not any(
            not holding.listed and not holding.orphan_of and holding.lingering_bytes > STILL_BYTES
            for holding in self._accounts.holdings.values()
        )

    def see_total(self, used_bytes: int, now: float) -> None:
        if abs(used_bytes - self._total_anchor) > STILL_BYTES:
            self._total_anchor, self.total_moved_at = used_bytes, now

    def see_accounts(self, usage: Usage, now: float, *, first: bool) -> bool:
        """Record who has moved, unless this is the first reading. Return whether anyone has."""
        accounts, movers = self._accounts, []
        for pid, holding in accounts.holdings.items():
            if change := holding.moved(now):
                movers.append(usage.owners.get(pid))
                self.recent.extend([] if first else [(now, usage.party(holding), change)])
        change = accounts.unassigned_bytes - self.unassigned_anchor
        has_sizes = accounts.seen or any(h.listed_bytes for h in accounts.holdings.values())
        if abs(change) > STILL_BYTES and not (has_sizes and hidden.is_noise(change)):
            self.unassigned_anchor = accounts.unassigned_bytes
            movers.append(None)
        at = now if self.total_moved_at is None else self.total_moved_at
        for lease in () if first else movers:
            if not (lease and lease.phase in (Phase.STARTING, Phase.DRAINING)):
                self.moved_at[lease.id if lease else None] = at
        return bool(movers)

    def end_list(self, used_bytes: int, *, explained: bool) -> None:
        """Anchor the total. A move that the list has not `explained` was made and undone."""
        if self.total_moved_at is not None and not explained:
            self.moved_at[None] = self.total_moved_at
        self._total_anchor, self.total_moved_at = used_bytes, None
