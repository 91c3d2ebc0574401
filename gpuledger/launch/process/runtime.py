"""Asks Docker or Podman about the command's image and container. The keeper uses this too."""

import contextlib
import json
import os
import shutil
from typing import Any, NamedTuple

_TIMEOUT_SECONDS = 15


class Runtime(NamedTuple):
    argv: list[str]  # the words before `run`
    environ: dict[str, str]

    def inspect(self, kind: str, name: str) -> Any:
        """Return the runtime's document on an "image" or a "container", or None."""
        try:
            return json.loads(self.call(kind, "inspect", name))[0]
        except (ValueError, LookupError):
            return None

    def call(self, *words: str) -> bytes:
        """Return the output. The status is lost, since another thread may reap the process."""
        import subprocess  # slow to import, and only a container needs it

        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            return subprocess.run(
                [*self.argv, *words],
                env=self.environ,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
            ).stdout
        return b""


class ContainerHandle(NamedTuple):
    """Finds a container by the file to which `run` writes its id, before it starts it."""

    runtime: Runtime
    id_file: str
    scratch: str  # a temporary folder that goes with the container

    def read_id(self) -> str:
        with contextlib.suppress(OSError), open(self.id_file, "rb") as file:
            return os.fsdecode(file.read(64)).strip()
        return ""

    def close(self) -> bool:
        """Kill the container, once its `run` has gone. Return whether it was still running."""
        name = self.read_id()
        found = self.runtime.inspect("container", name) if name else None
        is_running = bool(found and found["State"]["Running"])
        if is_running:
            self.runtime.call("kill", name)
        elif found and found["State"]["Status"] == "created":
            self.runtime.call("rm", "--force", name)  # the request to start it may be under way
        shutil.rmtree(self.scratch, ignore_errors=True)
        return is_running
