"""Who uses and claims one GPU's memory, worked out from its accounts and its leases."""

from dataclasses import dataclass

from gpuledger.core.lease import LeaseEntry, Phase
from gpuledger.core.memory.accounts import Holding, MemoryAccounts
from gpuledger.core.memory.audit import Party
from gpuledger.core.memory.membership import LeaseIndex
from gpuledger.core.readings import Reading
from gpuledger.units import STILL_BYTES


@dataclass(frozen=True)
class Share:
    """One lease on one GPU. Unless it is `attributed`, its use is an estimate."""

    lease: LeaseEntry
    claimed_bytes: int
    used_bytes: int
    attributed: bool

    @property
    def unused_bytes(self) -> int:
        return max(0, self.claimed_bytes - self.used_bytes)


class Usage:
    """The whole GPU at one revision. It is replaced after a change, and never updated.

    The leases' use, `unleased_bytes` and `unattributed_bytes` add up to what is in use. NVML may
    list a shared buffer under each of its processes. The GPU's total is the truth then, and
    `overlap_bytes` is what the list counts twice.
    """

    def __init__(
        self, accounts: MemoryAccounts, index: LeaseIndex, reading: Reading | None
    ) -> None:
        self._accounts = accounts
        self.per_process = reading is not None and reading.processes is not None
        self.owners = index.owners(accounts.holdings.values())  # by PID
        self._members: dict[str, list[Holding]] = {}
        self.unleased: list[Holding] = []
        for pid, holding in accounts.holdings.items():
            if owner := self.owners.get(pid):
                self._members.setdefault(owner.id, []).append(holding)
            elif holding.listed:
                self.unleased.append(holding)
        present = {lease.id: lease for lease in self.owners.values()} | index.claimants
        self.shares = {lease.id: self._share(lease) for lease in present.values()}
        self.starters = [x for x in present.values() if x.phase is Phase.STARTING]
        self.drainers = [x for x in present.values() if x.phase is Phase.DRAINING]
        self.used_bytes = reading.used_bytes if reading else 0
        self.free_bytes = max(0, accounts.gpu.capacity_bytes - self.used_bytes)
        self.unused_bytes = sum(share.unused_bytes for share in self.shares.values())
        self.unleased_bytes = sum(holding.listed_bytes for holding in self.unleased)
        leased_bytes = sum(share.used_bytes for share in self.shares.values())
        rest = self.used_bytes - self.unleased_bytes - leased_bytes
        self.unattributed_bytes, self.overlap_bytes = max(0, rest), max(0, -rest)

    def share(self, lease: LeaseEntry) -> Share:
        """The share of any lease. `shares` has only those that claim or use something."""
        return self.shares.get(lease.id) or Share(lease, 0, 0, self._is_attributed(lease))

    def members(self, lease: LeaseEntry) -> list[Holding]:
        return self._members.get(lease.id, [])

    def holds_nothing(self, lease: LeaseEntry) -> bool:
        listed = any(holding.listed_bytes or holding.unsized for holding in self.members(lease))
        return not listed and self.share(lease).used_bytes <= STILL_BYTES

    def party(self, holding: Holding) -> Party:
        process = holding.process
        lease = self.owners.get(process.id.pid)
        name, lease_id = (lease.name, lease.id) if lease else (None, None)
        return Party(process.id, process.name, name, lease_id, process.container)

    def outside(self, lease: LeaseEntry) -> dict[Party, int]:
        """The bytes of each process that is not a member of the lease."""
        holdings = self._accounts.holdings.items()
        return {self.party(h): h.held_bytes for n, h in holdings if self.owners.get(n) is not lease}

    def _share(self, lease: LeaseEntry) -> Share:
        used_bytes = sum(holding.held_bytes for holding in self.members(lease))
        used_bytes += self._accounts.estimated_bytes(lease.id)
        claimed_bytes = lease.claim.by_gpu[self._accounts.gpu.uuid]
        return Share(lease, claimed_bytes, used_bytes, self._is_attributed(lease))

    def _is_attributed(self, lease: LeaseEntry) -> bool:
        """Whether NVML's list shows all that a lease uses."""
        accounts, unsized = self._accounts, any(h.unsized for h in self.members(lease))
        if not self.per_process or not lease.request.holder or unsized:
            return False
        if accounts.estimates.get(lease.id, 0) > STILL_BYTES:
            return False
        if lease.id in accounts.seen or any(h.listed_bytes for h in accounts.holdings.values()):
            return True
        # Under WSL2 the list is always empty. That means "nobody" only on an empty card.
        return accounts.hidden_bytes <= STILL_BYTES
