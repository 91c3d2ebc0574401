"""The arithmetic of sizes: from what a user asks for, to a claim, to the engine's budget.

A claim is what the ledger sets aside. A budget is what the engine is told that it may use. The two
are equal for a fixed size. A size that varies (`rest`, or one with a floor) may claim all that is
available, so its budget leaves headroom for the CUDA context and the engine's margin.

Example: a 32 GiB card has a neighbour that claims 20 GiB and has no context yet. `rest` claims the
other 12 GiB. Its budget is 12 - 1.5 (its own headroom) - 0.5 (the neighbour's context) = 10 GiB.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuledger.api.documents import LeaseState
from gpuledger.gpus.model import GpuMemory
from gpuledger.units import CONTEXT_BYTES, HEADROOM_BYTES, MIB, Size, format_size, headroom_bytes

REST_MIN_BYTES = HEADROOM_BYTES  # less than this would leave no budget


class Sizing(NamedTuple):
    """The size that a client asks for on each GPU. Shares are of the smallest GPU."""

    size: Size
    floor: Size | None = None
    free_fraction: float | None = None  # in place of `size`: a share of the free memory

    @property
    def is_rest(self) -> bool:
        return self.size == Size() and self.free_fraction is None

    @property
    def varies(self) -> bool:
        return self.is_rest or self.floor is not None

    def wanted_bytes(self, gpus: Sequence[GpuMemory]) -> int | None:
        """The size in bytes. None for the rest, and for a share of GPUs that are not known."""
        if not gpus:
            return self.size.bytes
        if self.free_fraction is not None:
            free_bytes = min(gpu.free_bytes for gpu in gpus)
            return max(REST_MIN_BYTES, int(self.free_fraction * free_bytes))
        return self.size.on(_capacity_bytes(gpus))

    def floor_bytes(self, gpus: Sequence[GpuMemory]) -> int | None:
        return (self.floor.on(_capacity_bytes(gpus)) or None) if self.floor and gpus else None

    def min_bytes(self, gpus: Sequence[GpuMemory]) -> int | None:
        """The least claim whose budget reaches the floor."""
        if (floor_bytes := self.floor_bytes(gpus)) is None:
            return None
        most_bytes = self.wanted_bytes(gpus) or _capacity_bytes(gpus)
        return max(floor_bytes, min(floor_bytes + _headroom_bytes(gpus), most_bytes))

    def budget_bytes(self, claim_bytes: int, suggested: int, gpus: Sequence[GpuMemory]) -> int:
        """The budget for a claim, where `suggested` is the most that leaves headroom."""
        if not self.varies:
            return claim_bytes
        return max(min(claim_bytes, suggested), self.floor_bytes(gpus) or 0)

    def granted_bytes(self, lease: LeaseState) -> int:
        """The budget under a lease that has just been granted."""
        suggested = min(room["suggested_bytes"] for room in lease["rooms"].values())
        return self.budget_bytes(min(lease["claimed_bytes"].values()), suggested, gpus_of(lease))

    def local_bytes(self, gpus: Sequence[GpuMemory], rest_bytes: int | None = None) -> int | None:
        """The budget from the free memory alone, with no grant. `rest_bytes` caps the rest."""
        wanted_bytes = self.wanted_bytes(gpus)
        if not gpus:
            return wanted_bytes
        suggested = min(gpu.free_bytes for gpu in gpus) - _headroom_bytes(gpus)
        claim_bytes = (rest_bytes or suggested) if wanted_bytes is None else wanted_bytes
        return self.budget_bytes(claim_bytes, suggested, gpus)

    def floor_problem(self, gpus: Sequence[GpuMemory]) -> str | None:
        """Describe a floor that is above the most that this size can come to."""
        floor_bytes = self.floor_bytes(gpus)
        if floor_bytes is None:
            return None
        most_bytes = self.size.on(_capacity_bytes(gpus))
        most_bytes = _capacity_bytes(gpus) if most_bytes is None else most_bytes
        if floor_bytes <= most_bytes:
            return None
        return f"comes to {format_size(floor_bytes)}, but it can get only {format_size(most_bytes)}"


def first_claim(size: int | None, min_bytes: int | None, available: int) -> tuple[int, int | None]:
    """Return the least claim that would do, and the claim now. That is None if it does not fit."""
    if size is None:
        least, size = max(REST_MIN_BYTES, min_bytes or 0), available
    else:
        least = min(size, min_bytes or size)
    return least, min(size, available) if least <= available else None


def suggested_bytes(available: int, neighbours: Iterable[tuple[int, int]], *, unified: bool) -> int:
    """The largest size that leaves headroom. `neighbours` has each other lease's claim and use."""
    # `available` has counted a neighbour's context only as far as its use exceeds its claim.
    contexts = sum(
        min(CONTEXT_BYTES, max(0, claimed + CONTEXT_BYTES - used))
        for claimed, used in neighbours
        if claimed
    )
    return max(0, available - headroom_bytes(unified=unified) - contexts) // MIB * MIB


def is_far_over(claimed_bytes: int, used_bytes: int) -> bool:
    """Whether a lease uses so much more than its claim that contexts cannot explain it."""
    return used_bytes - claimed_bytes > max(2 * HEADROOM_BYTES, claimed_bytes // 2)


def gpus_of(lease: LeaseState) -> list[GpuMemory]:
    """A lease's GPUs as they stood at its last grant or refusal."""
    rooms = [lease["rooms"][uuid] for uuid in lease["gpus"] if uuid in lease["rooms"]]
    return [GpuMemory(r["capacity_bytes"], r["free_bytes"], r.get("unified", False)) for r in rooms]


def used_bytes(lease: LeaseState, uuid: str) -> int | None:
    """What a lease uses on a GPU: as measured, else as estimated, else None."""
    measured = lease["used_bytes"][uuid]
    return lease["estimated_bytes"].get(uuid) if measured is None else measured


def _capacity_bytes(gpus: Sequence[GpuMemory]) -> int:
    return min(gpu.capacity_bytes for gpu in gpus)


def _headroom_bytes(gpus: Sequence[GpuMemory]) -> int:
    return headroom_bytes(unified=any(gpu.unified for gpu in gpus))
