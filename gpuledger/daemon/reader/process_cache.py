"""Turns the driver's PIDs into processes, and caches them while they are listed."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from gpuledger.core.readings import Process
from gpuledger.linux.cgroups import workload_of
from gpuledger.linux.proc import ancestors, read_file, stat, uid_of


class ProcessCache:
    """A cached process costs one read of /proc, which shows whether its PID has been reused."""

    def __init__(self) -> None:
        self._known: dict[int, Process] = {}

    def describe(self, sizes: Mapping[int, int | None]) -> tuple[Process, ...]:
        """The processes behind these PIDs. A PID that was never seen in /proc is left out."""
        found = (self._describe(pid, sizes[pid]) for pid in sorted(sizes))
        return tuple(process for process in found if process)

    def keep_only(self, processes: Iterable[Process]) -> None:
        pids = {process.id.pid for process in processes}
        self._known = {pid: known for pid, known in self._known.items() if pid in pids}

    def _describe(self, pid: int, used_bytes: int | None) -> Process | None:
        known = self._known.get(pid)
        try:
            now = stat(pid)
            if now and (known is None or known.id != now.id):
                self._known.pop(pid, None)
                workload = workload_of(read_file(pid, "cgroup").decode(errors="replace"))
                container = str(workload) if workload else None
                known = Process(now.id, None, now.name, ancestors(pid), container, uid=uid_of(pid))
        except OSError:
            now, known = None, self._known.get(pid)
        if known is None:
            return None
        # Memory outlives its process, so a PID that has left /proc keeps its identity.
        name = now.name if now else known.name
        if (known.used_bytes, known.name) != (used_bytes, name):
            known = replace(known, used_bytes=used_bytes, name=name)
        self._known[pid] = known
        return known
