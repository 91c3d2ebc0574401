"""Names the container, pod, job or unit that a process runs in, from its cgroup paths.

No pattern is anchored to the root: from inside a cgroup namespace, paths begin with `/../..`.
"""

import re
from typing import NamedTuple

_ID = r"([0-9a-f]{12})[0-9a-f]{52}(?![0-9a-f])"
_POD = re.compile(
    r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?=[./:]|$)"
)
_SLURM = re.compile(
    r"/slurm(?:_[^/]+)?/uid_[0-9]+/job_([0-9]{1,20})(?=/|$)"
    r"|slurmstepd\.scope/(?:job_([0-9]{1,20})|(s[0-9A-Z]{13}))(?=/|$)"
)
# The first kind to match wins, so a pod beats the Docker container that a nested cluster runs in.
_KINDS = (
    ("pod", _POD),
    ("slurm job", _SLURM),
    ("podman", re.compile(r"/libpod-" + _ID)),
    ("docker", re.compile(r"[/:]docker[-/:]" + _ID)),
    ("container", re.compile(r"(?:/|[/:]cri-containerd[-:]|[/:]crio[-:])" + _ID)),
)
_SERVICE = re.compile(r"[A-Za-z0-9:_.@\\-]{1,247}\.service")


class Workload(NamedTuple):
    """Written as `docker 3f2a9c1b7d4e`, `pod UID`, `slurm job 42` or `unit ollama.service`."""

    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


def workload_of(cgroup_text: str) -> Workload | None:
    """Find the workload in the text of /proc/PID/cgroup."""
    lines = (line.split(":", 2) for line in cgroup_text.split("\n"))
    paths = [fields[2] for fields in lines if len(fields) == 3]
    for kind, pattern in _KINDS:
        for path in paths:
            if matches := list(pattern.finditer(path)):
                innermost = next(filter(None, matches[-1].groups()))
                return Workload(kind, innermost.replace("_", "-"))
    # The v2 line and systemd's own v1 line come last, and are the deepest.
    return next(filter(None, map(_unit, reversed(paths))), None)


def _unit(path: str) -> Workload | None:
    for part in reversed(path.split("/")):
        if part.endswith(".scope") or part.startswith("user@"):
            return None  # a login session, or a terminal in one
        if _SERVICE.fullmatch(part):
            return Workload("unit", part)
    return None
