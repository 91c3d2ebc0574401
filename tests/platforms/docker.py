"""A node that runs Docker, with local stand-ins for the public images."""

import json
import re

import yaml

from gpuledger import __version__
from tests.platforms import supplies
from tests.platforms.node import CLONE, GUEST
from tests.platforms.supplies import REPOSITORY

_DEPLOY = REPOSITORY / "deploy"
_SERVICES = yaml.safe_load((_DEPLOY / "compose" / "compose.yaml").read_text())["services"]

PYTHON = re.search(r"ARG BASE=(\S+)", (_DEPLOY / "Dockerfile").read_text())[1]
VLLM = re.sub(r"\$\{\w+:-(.*)\}", r"\1", _SERVICES["chat"]["image"])
PROMETHEUS = _SERVICES["prometheus"]["image"]
PAUSE = "localhost/pause:1"
NO_PYTHON = "localhost/no-python:1"
GPULEDGER = f"localhost/gpuledger:{__version__}"


def install(node):
    """Start Docker with the stand-in for NVIDIA's runtime, and build the images."""
    disk = node.disk
    disk.copy(
        supplies.PROGRAMS.path / "bin/docker-compose", "/usr/lib/docker/cli-plugins/docker-compose"
    )
    disk.copy(GUEST / "build-images", "/usr/bin/build-images")
    # Docker accepts a request for NVIDIA's GPUs only where this program exists.
    disk.copy(disk / "/usr/bin/true", "/usr/bin/nvidia-container-runtime-hook")
    settings = {"default-runtime": "nvidia", "runtimes": {"nvidia": {"path": "nvidia-runtime"}}}
    disk.write("/etc/docker/daemon.json", json.dumps(settings))
    node.run(f"""
        systemctl enable --now docker || {{ journalctl --unit docker --lines 20; exit 1; }}
        build-images {PYTHON} {VLLM} {PROMETHEUS} {PAUSE} {NO_PYTHON}
        cd {CLONE}
        docker build -f deploy/Dockerfile -t {GPULEDGER} .
    """)
