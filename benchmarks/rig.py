"""What the benchmarks share: a simulated host, measurements of a process, and printing."""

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

# Starts one process for each context. Each is orphaned, so that it is no member of our leases.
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
    """Start a daemon that reads simulated cards through pynvml and the fake NVML library."""
    with tempfile.TemporaryDirectory(prefix="gl-") as folder:
        library = fake_nvml.build(Path(folder, "lib"))
        with contextlib.closing(Host(folder, library, capacities)) as made:
            made.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has bytecode
            made.environ.pop("GPULEDGER_MAX_GAP")  # the tests use a wider gap than the default
            made.serve()
            yield made


def crowd(on: Host, count: int, gpus: int) -> None:
    """Spread `count` processes with no lease over the first `gpus` cards."""
    on.spawn(sys.executable, "-c", _CROWD, count, gpus).says("holding", count)


def family(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    """Return the CPU time of a process tree. It uses schedstat, as clock ticks are too coarse."""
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
