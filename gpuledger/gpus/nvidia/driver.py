"""What can be known about NVIDIA's driver without loading NVML."""

import contextlib
import glob
import os
import re

# Older drivers use one symbol name for process lists whose entries differ in size.
FIRST_WITH_LISTS = (535, 104, 5)
# From this version on, the open kernel module reports PIDs in the caller's namespace.
FIRST_TO_TRANSLATE_PIDS = (565, 57, 1)

MPS_SERVER_NAME = "nvidia-cuda-mps"  # the kernel keeps 15 bytes of a name
MIG_FIX = (
    "if `nvidia-smi -L` on the host shows instances, re-create this container with them; if not,"
    " create some with `nvidia-smi mig -cgi PROFILE -C`, or turn MIG off with `nvidia-smi -mig 0`"
)


def parse_version(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version or "")))


def usable_uuids(root: str = "/") -> set[str]:
    """The UUIDs of the cards whose device files this process may open."""
    found = set()
    for path in glob.glob(os.path.join(root, "proc/driver/nvidia/gpus/*/information")):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            text = file.read()
            uuid = re.search(r"^GPU UUID:\s*(GPU-[0-9a-f-]+)$", text, re.MULTILINE)
            minor = re.search(r"^Device Minor:\s*([0-9]+)$", text, re.MULTILINE)
            # access(2) applies the device cgroup too.
            if uuid and minor and os.access(f"{root}/dev/nvidia{minor[1]}", os.R_OK | os.W_OK):
                found.add(uuid[1])
    return found
