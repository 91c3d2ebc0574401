"""Builds the stand-in for libnvidia-ml.so.1, and changes its behaviour while it is loaded.

A process whose environment comes from `environ` sees the simulated cards through real pynvml.
Each card has a profile, which is how it behaves in health, and may have faults on top of that.
Only NVML shows a profile's memory: a process that allocates on the card does not see it.
"""

import contextlib
import ctypes
import importlib.metadata
import mmap
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.fake_nvml.profiles import COMPUTE, DEFAULT, GRAPHICS, IDEAL, MPS, Profile

__all__ = ["COMPUTE", "DEFAULT", "GRAPHICS", "IDEAL", "MPS"]

# nvmlReturn_t
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, VERSION_MISMATCH, UNKNOWN = 3, 4, 9, 18, 999

_LIBRARY = "libnvidia-ml.so.1"


class Faults(NamedTuple):
    """What is wrong with one card, in the order of `struct faults`."""

    lost: bool = False  # a process that has seen this goes on seeing it
    error: int = 0  # what every call on the card returns
    hang: bool = False  # every call on the card blocks until this is cleared
    hang_in_lists: bool = False  # without the driver's lock, so that other cards still answer
    crash: bool = False
    init_error: int = 0  # for new processes, whichever card has it: VERSION_MISMATCH, say
    hang_in_init: bool = False
    unknown_sizes: bool = False
    empty_lists: bool = False
    list_error: int = 0  # NOT_SUPPORTED, say
    lists: int = COMPUTE  # which lists show the processes that allocate
    drift_bytes: int = 0  # the total grows by this with each list call
    phantoms: int = 0  # extra entries, with PIDs that nobody has
    compute_mode: int = 0
    # These override the profile.
    unified: bool = False
    mig: int = 0  # the Nth context is on GPU instance N % mig, and compute instances take turns
    compute_instances: int = 0
    list_seconds: float | None = None
    driver: str = ""  # GPU 0's counts


class Usage(NamedTuple):
    """Calls so far, by any process. Subtract an earlier Usage to get the calls in between."""

    totals: int  # on unified memory, reads of /proc/meminfo
    compute_lists: int
    graphics_lists: int
    mps_lists: int
    list_seconds: float  # for which the lists held the driver's lock

    @property
    def lists(self) -> int:
        return self.compute_lists + self.graphics_lists + self.mps_lists

    def __sub__(self, earlier):
        return Usage(*(now - then for now, then in zip(self, earlier, strict=True)))


def _structure(words, **others):
    fields = [*((name, ctypes.c_uint64) for name in words), *others.items()]
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


# These mirror the structures in nvml.c.
_Faults = _structure([*Faults._fields[:-2], "has_list_ns", "list_ns"], driver=ctypes.c_char * 16)
_Profile = _structure(
    ["given", "context", "resting", "reserved", "list_ns", "unified", "mig", "compute_instances"],
    driver=ctypes.c_char * 16,
)
_Resident = _structure(["pid", "lists", "used_bytes"])
_Controls = _structure(
    ["inits", "totals", "compute", "graphics", "mps", "list_ns", "locked_until_ns", "host_bytes"],
    host_pids=ctypes.c_uint64 * 8,
    faults=_Faults,
    profile=_Profile,
    residents=_Resident * 16,
)


def build(directory) -> Path:
    """Compile the library, and return the folder for LD_LIBRARY_PATH."""
    folder = Path(directory).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    (header,) = (f for f in importlib.metadata.files("nvidia-nvml-dev") if f.name == "nvml.h")
    flags = ["-shared", "-fPIC", "-O0", "-Wall", "-Werror", "-isystem", header.locate().parent]
    *words, driver = _profile_fields(DEFAULT)
    flags.append(f'-DDEFAULT_PROFILE={{{",".join(map(str, words))},"{driver.decode()}"}}')
    sources = sorted(Path(__file__).parent.glob("*.c"))
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, *flags, *sources, "-o", folder / _LIBRARY], check=True)
    return folder


def environ(library, node) -> dict[str, str]:
    """The node's environment, with the library from `build` in front of any real one."""
    variables = node.environ()
    folders = filter(None, [str(library), variables.get("LD_LIBRARY_PATH")])
    return variables | {"LD_LIBRARY_PATH": os.pathsep.join(folders)}


def meminfo_environ(library) -> dict[str, str]:
    """Add this to `environ`, and /proc/meminfo describes GPU 0 while that card is unified."""
    return {"LD_PRELOAD": str(Path(library, _LIBRARY))}


def set_profile(node, profile: Profile, gpu: int | None = None) -> None:
    """Give one card, or all, this profile without its residents. Faults stay as they are."""
    for controls in _controls(node, gpu):
        controls.profile = _Profile(*_profile_fields(profile))


@contextlib.contextmanager
def playing(node, profile: Profile, gpu: int | None = None):
    """`set_profile`, with a real process for each resident meanwhile. Gives their PIDs."""
    set_profile(node, profile, gpu)
    with contextlib.ExitStack() as stack:
        pids = []
        for lists, used_bytes in profile.residents:
            process = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
            stack.callback(process.kill)
            stack.callback(set_resident, node, process.pid, lists, 0, gpu)
            set_resident(node, process.pid, lists, used_bytes, gpu)
            pids.append(process.pid)
        yield pids


def set_resident(node, pid: int, lists: int, used_bytes: int, gpu: int | None = None) -> None:
    """Put this memory in the total, and under the PID in those lists. With none, it is hidden."""
    for controls in _controls(node, gpu):
        entry = next(entry for entry in controls.residents if entry.pid in (pid, 0))
        entry.pid, entry.lists, entry.used_bytes = pid, lists, used_bytes


def set_host_memory(node, other_bytes: int = 0, pids=()) -> None:
    """Besides the card's use, /proc/meminfo counts this much and the PIDs' real anonymous RSS."""
    (controls,) = _controls(node, 0)
    controls.host_bytes, controls.host_pids = other_bytes, tuple(pids)


def set_faults(node, gpu: int | None = None, **faults) -> None:
    """Give one card, or all, these Faults and no others. With none, it is healthy again."""
    *words, list_seconds, driver = Faults(**faults)
    list_ns = round((list_seconds or 0) * 1e9)
    for controls in _controls(node, gpu):
        controls.faults = _Faults(*words, list_seconds is not None, list_ns, driver.encode())


def usage(node, gpu: int | None = None) -> Usage:
    """The calls on one card, or on all."""
    cards = [(c.totals, c.compute, c.graphics, c.mps, c.list_ns) for c in _controls(node, gpu)]
    *calls, list_ns = map(sum, zip(*cards, strict=True))
    return Usage(*calls, list_ns / 1e9)


def list_calls(node, gpu: int = 0) -> int:
    """Calls so far, by any process, for a card's compute, graphics or MPS list."""
    return usage(node, gpu).lists


def inits(node) -> int:
    """How often any process has begun to initialise the library."""
    return _controls(node, 0)[0].inits


def _profile_fields(profile):
    sizes = profile.context_bytes, profile.resting_bytes, profile.reserved_bytes
    layout = int(profile.unified), profile.mig, profile.compute_instances
    return 1, *sizes, round(profile.list_seconds * 1e9), *layout, profile.driver.encode()


def _controls(node, gpu):
    """The shared `struct controls` of one card, or of each."""
    indices = range(len(node.gpus())) if gpu is None else [gpu]
    return [_map(node.directory / f"gpu{index}.faults") for index in indices]


def _map(path):
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        file.truncate(ctypes.sizeof(_Controls))
        return _Controls.from_buffer(mmap.mmap(file.fileno(), 0))
