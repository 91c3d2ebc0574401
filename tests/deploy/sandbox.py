"""Runs a deployment file's commands unchanged, as its user and with its mounts.

There is no container engine here: bubblewrap gives each command the namespaces that one would,
over this machine's programs. Its network has a loopback and nothing else.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import gpuledger
from gpuledger.linux.proc import in_host_pid_namespace
from tests import fake_nvml
from tests.harness import GPULEDGER, until
from tests.programs import program

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"

_SYSTEM = ("/bin", "/etc/alternatives", "/etc/ld.so.cache", "/lib", "/lib64", "/sbin", "/usr")
_PREFIX = Path(GPULEDGER).parents[1]


@dataclass
class Process:
    """What a Compose service, a pod's container or a systemd unit asks for."""

    argv: list[str]
    environ: dict[str, str] = field(default_factory=dict)
    uid: int = 0
    gid: int = 0
    groups: list[int] = field(default_factory=list)
    capabilities: list[str] = field(default_factory=list)
    writable: dict[str, Path] = field(default_factory=dict)
    read_only: dict[str, Path] = field(default_factory=dict)
    host_pids: bool = False
    umask: int = 0o022


class Sandbox:
    def __init__(self, host, library):
        self.host = host
        self._brought = self.folder()
        # As in an engine's image, this Python does not have gpuledger.
        (self._brought / "python3").symlink_to(os.path.realpath(sys.executable))
        shutil.copy(library / "libnvidia-ml.so.1", self._brought)
        fake_nvml.set_faults(host.node)
        for path in host.node.directory.glob("*.faults"):
            path.chmod(0o666)  # or only root would meet them

    def folder(self, uid=0, gid=0, mode=0o755):
        path = Path(tempfile.mkdtemp(dir=self.host.folder))
        os.chown(path, uid, gid)
        path.chmod(mode)
        return path

    def network(self, *, shared_pids=False):
        return Network(self.host, shared_pids)

    def start(self, process, network):
        argv = [
            *network.enter,
            *self._walls(process, network),
            *self._identity(process),
            *process.argv,
        ]
        return self.host.spawn(*argv, umask=process.umask)

    def run(self, process, network):
        """Run it to its end, and return its status and output."""
        child = self.start(process, network)
        return child.wait(), child.output

    def _walls(self, process, network):
        shown = [Path(sys.base_prefix), _PREFIX, Path(gpuledger.__file__).parent, self._brought]
        flags = [program("bwrap"), "--die-with-parent", "--cap-add", "ALL"]
        flags += [] if process.host_pids or network.shared_pids else ["--unshare-pid", "--as-pid-1"]
        flags += ["--proc", "/proc", "--dev", "/dev", "--chdir", "/"]
        binds = [("--bind", source, target) for target, source in process.writable.items()]
        binds += [("--ro-bind", source, target) for target, source in process.read_only.items()]
        binds += [("--ro-bind", path, path) for path in (*filter(os.path.exists, _SYSTEM), *shown)]
        binds += [("--bind", self.host.node.directory, self.host.node.directory)]
        if "/opt" not in process.writable:
            binds += [("--ro-bind", _PREFIX, "/opt/gpuledger")]
        for bind in sorted(binds, key=lambda bind: len(Path(bind[2]).parts)):
            flags += ["--dir", Path(bind[2]).parent, *bind]
        return [*flags, "--remount-ro", "/"]

    def _identity(self, process):
        cards = self.host.node.directory
        path = f"{cards}/bin:{self._brought}:/usr/sbin:/usr/bin:/sbin:/bin"
        environ = {"PATH": "$PATH", "LD_LIBRARY_PATH": str(self._brought)} | process.environ
        environ |= {"PATH": environ["PATH"].replace("$PATH", path), "GPULEDGER_SIM_DIR": str(cards)}
        if process.host_pids and not in_host_pid_namespace():
            environ["GPULEDGER_PIDS"] = "trust"  # the stand-in's PIDs are the caller's own
        kept = "".join(f",+{name.lower()}" for name in process.capabilities)
        return [
            *(program("setpriv"), f"--reuid={process.uid}", f"--regid={process.gid}"),
            f"--groups={','.join(map(str, [process.gid, *process.groups]))}",
            *("--inh-caps=-all", "--ambient-caps=-all", f"--bounding-set=-all{kept}"),
            *("--no-new-privs", "env", "-i", *map("=".join, environ.items())),
        ]


class Network:
    """A container's, a pod's or a node's network namespace. A pod may share its PIDs too."""

    def __init__(self, host, shared_pids):
        self.shared_pids = shared_pids
        flags = "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--as-pid-1"
        flags += "--proc", "/proc"  # bubblewrap looks its child up there, by its PID in the pod
        holder = host.spawn(program("bwrap"), *flags, "sh", "-c", "echo up; exec cat").says("up")
        self.enter = [program("nsenter"), f"--target={main_process(holder).pid}", "--net"]
        self.enter += ["--pid", "--mount"] if shared_pids else []

    def get(self, port, path):
        """The body of a successful answer, or None."""
        curl = program("curl"), "--fail", "--silent", "--globoff", "--noproxy", "*"
        argv = [*self.enter, *curl, f"http://127.0.0.1:{port}{path}"]
        result = subprocess.run(argv, capture_output=True, text=True)
        return None if result.returncode else result.stdout or "empty"


def passes(check, child):
    """Wait for a health check of something that must not end meanwhile."""
    until(lambda: child.poll() is not None or check())
    assert child.poll() is None, child.output


def main_process(child):
    """The one that a platform would send SIGTERM to."""
    (process,) = psutil.Process(child.pid).children()
    return process
