"""The habits of real cards, as plain data for the stand-in library and the core's simulator.

Nothing here was measured by this project. The figures come from public reports.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

MIB = 1 << 20

COMPUTE, GRAPHICS, MPS = 1, 2, 4


class Listed(NamedTuple):
    """A process in NVML's lists."""

    lists: int
    used_bytes: int


@dataclass(frozen=True)
class Profile:
    """How a healthy card differs from an ideal one."""

    context_bytes: int = 0  # for each context: in the total, and in no list
    resting_bytes: int = 0  # always in the total, and in no list
    residents: tuple[Listed, ...] = ()  # what is on the card at rest, such as a desktop
    list_seconds: float = 0  # for each list call
    reserved_bytes: int = 512 * MIB  # the driver's own, on top of the capacity
    driver: str = "580.95.05"
    unified: bool = False  # NVML gives no total, and /proc/meminfo is the card
    mig: int = 0  # equal GPU instances
    compute_instances: int = 1  # in each GPU instance


class Capture(NamedTuple):
    """What nvidia-smi showed at one moment. It rounds each figure to a MiB."""

    used_mib: int
    free_mib: int
    processes: tuple[tuple[int, int], ...] = ()  # (lists, MiB)

    @property
    def listed(self) -> tuple[Listed, ...]:
        return tuple(Listed(lists, mib * MIB) for lists, mib in self.processes)

    @property
    def unlisted_bytes(self) -> int:
        return (self.used_mib - sum(mib for _, mib in self.processes)) * MIB


class RealCard(NamedTuple):
    """One card, captured at rest and again with some compute processes added."""

    driver: str
    total_mib: int
    reserved_mib: int
    idle: Capture
    loaded: Capture

    @property
    def capacity_bytes(self) -> int:
        return (self.total_mib - self.reserved_mib) * MIB

    @property
    def load(self) -> tuple[Listed, ...]:
        """The processes that were added."""
        return self.loaded.listed[len(self.idle.processes) :]

    @property
    def profile(self) -> Profile:
        """The load's unlisted memory is shared equally among its contexts."""
        added_bytes = self.loaded.unlisted_bytes - self.idle.unlisted_bytes
        return replace(
            DEFAULT,
            context_bytes=added_bytes // len(self.load),
            resting_bytes=self.idle.unlisted_bytes,
            residents=self.idle.listed,
            reserved_bytes=self.reserved_mib * MIB,
            driver=self.driver,
        )


IDEAL = Profile()
# Cards without NVSwitch are reported with 9 to 10 MiB unlisted under one engine.
DEFAULT = Profile(context_bytes=9 * MIB, list_seconds=0.001)
# Reported on each of 8 H100 SXM cards under one tensor-parallel engine.
NVSWITCH = replace(DEFAULT, context_bytes=73 * MIB)
UNIFIED = replace(DEFAULT, unified=True)
MIG = replace(DEFAULT, mig=1, compute_instances=2)

_C, _G = COMPUTE, GRAPHICS
_DESKTOP_4080 = ((_C | _G, 25), (_G, 200), (_G, 4), (_G, 120), (_G, 3))

# The figures are from the captures in github.com/utkuozdemir/nvidia_gpu_exporter (MIT).
REAL_CARDS = {
    "rtx-2080-super-595": RealCard(
        "595.71.05",
        total_mib=8192,
        reserved_mib=408,
        idle=Capture(214, 7571, ((_G, 176), (_G, 3))),
        loaded=Capture(819, 6967, ((_G, 176), (_G, 3), (_C, 230), (_C, 370))),
    ),
    "rtx-2080-super-610": RealCard(
        "610.57.04",
        total_mib=8192,
        reserved_mib=400,
        idle=Capture(211, 7582, ((_G, 173), (_G, 3))),
        loaded=Capture(815, 6978, ((_G, 173), (_G, 3), (_C, 230), (_C, 370))),
    ),
    "rtx-4080-super": RealCard(
        "595.71.05",
        total_mib=16376,
        reserved_mib=434,
        idle=Capture(596, 15348, _DESKTOP_4080),
        loaded=Capture(1474, 14470, (*_DESKTOP_4080, (_C, 360), (_C, 503))),
    ),
    "h100": RealCard(
        "590.48.01",
        total_mib=81559,
        reserved_mib=479,
        idle=Capture(0, 81081),
        loaded=Capture(19818, 61263, ((_C, 2566), (_C, 1542), (_C, 15690))),
    ),
    "h200": RealCard(
        "590.48.01",
        total_mib=143771,
        reserved_mib=614,
        idle=Capture(0, 143158),
        loaded=Capture(32362, 110796, ((_C, 2566), (_C, 1542), (_C, 28234))),
    ),
    "l40s": RealCard(
        "595.80",
        total_mib=46068,
        reserved_mib=609,
        idle=Capture(0, 45460),
        loaded=Capture(1235, 44225, ((_C, 538), (_C, 681))),
    ),
}

# Graphics processes, one of them in both lists, and 244 MiB hidden at rest.
DESKTOP = REAL_CARDS["rtx-4080-super"].profile

PROFILES = {
    "ideal": IDEAL,
    "default": DEFAULT,
    "nvswitch": NVSWITCH,
    "desktop": DESKTOP,
    "unified": UNIFIED,
    "mig": MIG,
} | {name: card.profile for name, card in REAL_CARDS.items()}
