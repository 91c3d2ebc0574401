"""Cards and shorthands for the engines' tests."""

import shlex

from gpuledger.engines import read_command
from gpuledger.gpus.model import Device, GpuMemory
from gpuledger.gpus.selection import visible_devices
from gpuledger.units import GIB

CAPACITY_BYTES = 80 * GIB
CARDS = [Device(f"GPU-{n}{n}ab", n, "H100", CAPACITY_BYTES) for n in range(4)]
MIXED = [Device("GPU-00ab", 0, "T400", 4 * GIB), *CARDS[1:3]]
EMPTY = [GpuMemory(CAPACITY_BYTES, CAPACITY_BYTES)]


def read(line, **environ):
    return read_command(shlex.split(line), environ)


def picked(line, cards=CARDS, **environ):
    """The indices of the GPUs that a command will use."""
    command = read(line, **environ)
    chosen = command.engine.pick(visible_devices(cards, command.environ))
    return None if chosen is None else [card.index for card in chosen]


def warned(line, shared=False, sized=False, **environ):
    return "\n".join(read(line, **environ).engine.warnings(shared=shared, sized=sized))
