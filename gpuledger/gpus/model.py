"""What a GPU is, to the daemon and to its clients."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar


@dataclass(frozen=True, slots=True)
class Gpu:
    """A card or a MIG instance. An instance has its card's index, and a slot on it."""

    uuid: str
    index: int
    name: str
    capacity_bytes: int
    unified: bool = False
    mig_slot: int | None = None
    aliases: tuple[str, ...] = ()  # the UUIDs of a MIG instance's other compute instances

    @property
    def label(self) -> str:
        return f"GPU {self.index}" + ("" if self.mig_slot is None else f":{self.mig_slot}")


class Device(NamedTuple):
    """A GPU as CUDA can show it: a card, or a MIG compute instance with its card's index."""

    uuid: str
    index: int  # type: ignore[assignment]
    name: str
    capacity_bytes: int


class GpuMemory(NamedTuple):
    """One of a lease's GPUs at the grant."""

    capacity_bytes: int
    free_bytes: int
    unified: bool = False


_G = TypeVar("_G", Gpu, Device)


def of_one_model(gpus: Iterable[_G], count: int) -> list[list[_G]]:
    """The sets of one model with at least `count` GPUs. CUDA gives a process one MIG instance."""
    by_model: dict[str, list[_G]] = {}
    for gpu in gpus:
        by_model.setdefault(gpu.uuid if gpu.uuid.startswith("MIG-") else gpu.name, []).append(gpu)
    return [group for group in by_model.values() if len(group) >= count]
