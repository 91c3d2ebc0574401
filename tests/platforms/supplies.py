"""Downloads and builds what the platforms are made of. Nothing else in the suite has a network.

Each supply is cached under a hash of its recipe, so a changed recipe is built again.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CACHE = REPOSITORY / ".platforms"
LOGS = REPOSITORY / "build" / "platforms"

# The programs that run outside the nodes, and their Debian packages.
HOST_PROGRAMS = {
    "cc": "gcc libc6-dev",
    "ip": "iproute2",
    "mke2fs": "e2fsprogs",
    "mmdebstrap": "mmdebstrap debian-archive-keyring",
    "openssl": "openssl",
    "qemu-system-x86_64": "qemu-system-x86",
    "systemd-nspawn": "systemd-container",
}


class Unavailable(Exception):
    """This machine lacks or refuses something that the suite needs."""


@dataclass(frozen=True)
class Supply:
    name: str
    recipe: str  # a shell command, run in the repository, that makes the folder $OUT
    inputs: tuple[str, ...] = ()  # files that the recipe reads

    @property
    def path(self):
        digest = hashlib.sha256(self.recipe.encode())
        for name in self.inputs:
            digest.update((REPOSITORY / name).read_bytes())
        return CACHE / self.name / digest.hexdigest()[:12]

    def build(self):
        done, log = self.path.with_suffix(".done"), self.path.with_suffix(".log")
        if done.exists():
            return
        print(f"Building {self.name}: see {log}", flush=True)
        shutil.rmtree(self.path.parent, ignore_errors=True)
        self.path.parent.mkdir(parents=True)
        variables = os.environ | {"OUT": str(self.path), "PYTHON": sys.executable}
        with log.open("w") as output:
            status = subprocess.call(
                # An interrupted mmdebstrap then leaves no mount behind.
                ["unshare", "--mount", "sh", "-ec", self.recipe],
                cwd=REPOSITORY,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        if status:
            ending = "\n".join(log.read_text().splitlines()[-10:])
            raise Unavailable(f"{self.name} could not be built. {log} ends:\n{ending}")
        done.touch()


def _debian(packages):
    # The virtual machine boots with no initial RAM disk.
    return (
        "INITRD=No mmdebstrap --mode=root --variant=apt --dpkgopt=force-unsafe-io"
        f' --include={",".join(packages.split())} bookworm "$OUT"'
    )


NODE = Supply(
    "node",
    _debian(
        "systemd systemd-sysv dbus python3 python3-venv procps iproute2 iptables curl prometheus"
        " docker.io containerd runc containernetworking-plugins busybox-static"
        " kmod tiny-initramfs linux-image-cloud-amd64"
    ),
)
BASE_IMAGE = Supply("base-image", _debian("python3-venv python3-pip python-is-python3 passwd"))
PROGRAMS = Supply(
    "programs",
    'micromamba create --yes --quiet --prefix "$OUT" --override-channels --channel conda-forge'
    " kubernetes-server=1.34 kubernetes-client=1.34 etcd kubernetes-helm docker-compose",
)
# For Debian 12's Python, whichever Python runs the tests.
WHEELS = Supply(
    "wheels",
    '"$PYTHON" -m pip download --dest "$OUT" --python-version 3.11 --only-binary :all: hatchling .',
    inputs=("pyproject.toml",),
)


def fetch():
    """Install the host's programs, and build every supply that is not cached."""
    if not PROGRAMS.path.with_suffix(".done").exists() and not shutil.which("micromamba"):
        raise Unavailable("Kubernetes and Compose come from conda-forge: install micromamba")
    _install_host_programs()
    with ThreadPoolExecutor() as pool:
        list(pool.map(Supply.build, (NODE, BASE_IMAGE, PROGRAMS, WHEELS)))


def _install_host_programs():
    missing = [packages for name, packages in HOST_PROGRAMS.items() if not shutil.which(name)]
    if not missing:
        return
    packages = " ".join(missing)
    print(f"Installing {packages}", flush=True)
    install = "apt-get install -qq --no-install-recommends -o DPkg::Lock::Timeout=600"
    script = f"apt-get update -qq; DEBIAN_FRONTEND=noninteractive {install} {packages} >/dev/null"
    if subprocess.call(script, shell=True):
        raise Unavailable(f"apt-get could not install these packages: {packages}")
