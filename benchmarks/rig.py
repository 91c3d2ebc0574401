"""What the benchmarks share: a simulated host, measurements of a process, and verdicts."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from gpuledger.units import MIB
from tests import fake_nvml
from tests.harness import Host

# One process for each context. They are orphaned, or they would be members of our own leases.
_CROWD = """
import os, sys
from gpuledger.sim import SimulatedNode
node = SimulatedNode.from_environ()
for n in range(int(sys.argv[1])):
    if not os.fork():
        parent = os.getpid()
        if os.fork():
            os._exit(0)
        while os.getppid() == parent:
            os.sched_yield()
        context = node.open(n % int(sys.argv[2]))
        context.allocate(100 << 20)
        os.write(1, b"holding\\n")
        break
    os.wait()
sys.stdin.read()
"""


@contextlib.contextmanager
def host(capacities: Sequence[int]) -> Iterator[Host]:
    """A running daemon, which reads the cards through pynvml and the stand-in library."""
    with tempfile.TemporaryDirectory(prefix="gl-") as folder:
        library = fake_nvml.build(Path(folder, "lib"))
        with contextlib.closing(Host(folder, library, capacities)) as made:
            made.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has bytecode
            made.environ.pop("GPULEDGER_MAX_GAP")  # the tests' is wider than the default
            made.serve()
            yield made


def crowd(on: Host, count: int, gpus: int) -> None:
    """Put so many processes on the first so many cards."""
    on.spawn(sys.executable, "-c", _CROWD, count, gpus).says("holding", count)


def family(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    """Of a process and its children, from the scheduler's own count: ticks are too coarse."""
    tasks = (task for p in family(pid) for task in Path(f"/proc/{p.pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def rss_mib(pid: int) -> float:
    return sum(process.memory_info().rss for process in family(pid)) / MIB


def heading(title: str, on: str = "simulated cards") -> None:
    machine = f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    print(f"\n{title} ({on}; {machine}, Python {sys.version.split()[0]})", flush=True)


def line(what: str, figure: str, target: str = "", met: bool = True) -> None:
    verdict = target and f"{'met' if met else 'MISSED'}: {target}"
    print(f"  {what:<46}{figure:<30}{verdict}".rstrip(), flush=True)
