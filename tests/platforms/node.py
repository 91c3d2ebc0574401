"""A Debian node with a simulated card, and how to boot it with systemd as PID 1."""

import os
import shutil
import signal
from pathlib import Path

import psutil

from gpuledger.sim import REPORT_CAPACITY_BYTES, SimulatedNode
from tests import fake_nvml
from tests.platforms import supplies
from tests.platforms.processes import Server, eventually, run
from tests.platforms.supplies import LOGS, REPOSITORY

SCRATCH = Path("/run/platforms")  # in memory, and private to the suite
GUEST = Path(__file__).with_name("guest")
CLONE = "/srv/gpuledger"
# The card is under /dev, so that a unit's sandbox treats it as it would a real one.
CARD = "/dev/gpus"
CARD_ON_DISK = "/srv/gpus"
_ENVIRONMENT = f"GPULEDGER_SIM_DIR={CARD} PIP_NO_INDEX=1 PIP_FIND_LINKS=/mnt/wheels"


class Disk:
    """A node's root folder: Debian, this clone, a card, and stand-ins for NVIDIA and vLLM."""

    def __init__(self, name):
        self.name, self.root = name, SCRATCH / name / "root"
        self._mount()
        self.write("/etc/hostname", f"{name}\n")
        self.write("/etc/resolv.conf", "")
        self.write("/etc/machine-id", f"{os.urandom(16).hex()}\n")
        self.write(
            "/etc/systemd/system.conf.d/tests.conf",
            f"[Manager]\nDefaultEnvironment={_ENVIRONMENT}\n",
        )
        self.systemctl("disable", "docker", "docker.socket", "containerd", "prometheus")
        self.systemctl("mask", "timers.target", "getty.target")
        self._add_clone()
        self._add_card()
        self._add_model_engine()

    def __truediv__(self, path):
        return self.root / path.lstrip("/")

    def write(self, path, text):
        (self / path).parent.mkdir(parents=True, exist_ok=True)
        (self / path).write_text(text)

    def copy(self, source, path):
        (self / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, self / path)

    def systemctl(self, *arguments):
        run("chroot", self.root, "systemctl", *arguments)

    def _mount(self):
        upper, work = self.root.with_name("upper"), self.root.with_name("work")
        for folder in (self.root, upper, work):
            folder.mkdir(parents=True)
        layers = f"lowerdir={supplies.NODE.path},upperdir={upper},workdir={work}"
        run("mount", "-t", "overlay", "-o", layers, "overlay", self.root)
        # Containers' layers cannot be kept on an overlay.
        for path in ("/var/lib/docker", "/var/lib/containerd"):
            run("mount", "--mkdir", "-t", "tmpfs", "-o", "mode=755", "tmpfs", self / path)

    def _add_clone(self):
        (self / CLONE).mkdir()
        parts = ("README.md", "pyproject.toml", ".dockerignore", "deploy", "gpuledger", "grafana")
        run("cp", "--recursive", *parts, self / CLONE, cwd=REPOSITORY)

    def _add_card(self):
        self.card = SimulatedNode.create(self / CARD_ON_DISK, [REPORT_CAPACITY_BYTES])
        fake_nvml.set_faults(self.card)
        run("chmod", "--recursive", "a+rwX", self.card.directory)
        fake_nvml.build(self / "/usr/lib")
        for program in ("nvidia-runtime", "nvidia-smi"):
            self.copy(GUEST / program, f"/usr/bin/{program}")

    def _add_model_engine(self):
        shutil.copytree(REPOSITORY / "gpuledger", self / "/opt/model-engine/gpuledger")
        run("chroot", self.root, "/usr/bin/python3", "-m", "compileall", "/opt/model-engine")
        self.copy(GUEST / "vllm", "/opt/vllm/bin/vllm")


class Node:
    """A disk, booted by systemd-nspawn with a loopback interface and no other network."""

    def __init__(self, disk):
        self.disk = disk

    def __enter__(self):
        self.boot()
        return self

    def __exit__(self, *_):
        self.power_off()

    def boot(self):
        cgroup = Path("/sys/fs/cgroup", f"{self.disk.name}-{os.urandom(4).hex()}")
        cgroup.mkdir()
        argv = [
            *("sh", "-ec", 'echo $$ >"$0"; exec "$@"', cgroup / "cgroup.procs"),
            *("systemd-nspawn", "--boot", f"--directory={self.disk.root}", "--private-network"),
            *("--register=no", "--keep-unit", "--link-journal=no", "--resolv-conf=off"),
            "--console=read-only",
            "--system-call-filter=@keyring bpf",  # for runc
            f"--bind={self.disk / CARD_ON_DISK}:{CARD}",
            f"--bind-ro={supplies.WHEELS.path}:/mnt/wheels",
            f"--bind-ro={supplies.BASE_IMAGE.path}:/mnt/base-image",
        ]
        self._nspawn = Server(f"{self.disk.name}-nspawn", argv)
        eventually(self._systemd, unless_dead=self._nspawn)
        # A unit that has failed is for the tests to find.
        settled = "systemctl is-system-running | grep -E 'running|degraded'"
        eventually(lambda: self.run(settled), unless_dead=self._nspawn)

    def power_off(self):
        """Shut down in systemd's own order, and keep the journal among the logs."""
        self._nspawn.send_signal(signal.SIGTERM)
        self._nspawn.wait()
        journal = run("chroot", self.disk.root, "journalctl", "--directory=/var/log/journal")
        (LOGS / f"{self.disk.name}-journal.log").write_text(journal)

    def run(self, script):
        """Run a bash script as root, in a unit of its own, and return its standard output."""
        enter = ("nsenter", "--all", f"--target={self._systemd()}")
        unit = ("systemd-run", "--quiet", "--pipe", "--wait", "--collect", "--setenv=HOME=/root")
        script = f"{{ {script}\n}} </dev/null"
        return run(*enter, *unit, "bash", "-e", input=script, env={"PATH": "/usr/sbin:/usr/bin"})

    def _systemd(self):
        children = psutil.Process(self._nspawn.pid).children()
        return next((child.pid for child in children if child.name() == "systemd"), None)
