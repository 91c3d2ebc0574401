"""The versions under test: each release, unpacked from the git history, and today's code.

The tests in this folder hold today's code to what the releases promised, so a restructuring must
leave them unchanged. They use only the command, HTTP, the documented Python names, the SQLite file
and tests/harness.py. Only a release's own code, which never changes, is ever looked into.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.harness import until

# To add a release, add its version and commit here.
RELEASES = {"0.1.0": "8bef51f"}

GIB = 1 << 30
HERE = Path(__file__).resolve().parent
_REPOSITORY = HERE.parent.parent


@dataclass(frozen=True)
class Version:
    """One version's code. `folder` holds its `gpuledger` package."""

    folder: Path

    @classmethod
    def unpack(cls, commit, folder):
        """Without the history the test is skipped, or fails under GPULEDGER_REQUIRE_TOOLS=1."""
        try:
            command = ["git", "-C", _REPOSITORY, "archive", commit, "gpuledger", "docs/*.md"]
            archive = subprocess.run(command, capture_output=True, check=True).stdout
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            why = os.fsdecode(getattr(error, "stderr", "git is not installed")).strip()
            required = os.environ.get("GPULEDGER_REQUIRE_TOOLS") == "1"
            (pytest.fail if required else pytest.skip)(
                f"the release at {commit} cannot be unpacked ({why}): use a full git clone"
            )
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        return cls(folder)

    def edited(self, folder, *edits):
        """Return a copy for a control. An edit is a file, a text in it, and its replacement."""
        shutil.copytree(self.folder / "gpuledger", folder / "gpuledger")
        for name, old, new in edits:
            path = folder / "gpuledger" / name
            assert old in path.read_text(), (name, old)
            path.write_text(path.read_text().replace(old, new))
        return Version(folder)

    @property
    def variables(self):
        return {"PYTHONPATH": str(self.folder)}

    def script(self, name, *arguments, environ=os.environ):
        """Run a script from this folder with this version's package, and return its JSON."""
        done = subprocess.run(
            [sys.executable, HERE / name, *map(str, arguments)],
            env=environ | self.variables,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def serve(self, host, *flags, prefix=(), env=None):
        """Replace the host's daemon, if it has one, with this version's."""
        stop(host)
        if self == TODAY and not (prefix or env):
            host.serve(*flags)  # the harness has a cheaper way to start this one
            return
        argv = [*prefix, sys.executable, "-m", "gpuledger", "serve", "--listen", "off", *flags]
        variables = self.variables | {"GPULEDGER_STATE_DIR": str(host.state_dir)} | (env or {})
        pids = [] if prefix else ["--pids", "trust"]
        host.daemon = host.spawn(*argv, *pids, env=variables, cwd=self.folder)
        until(lambda: host.daemon.poll() is not None or _answers(host))
        assert host.daemon.poll() is None, host.daemon.output


TODAY = Version(_REPOSITORY)


def stop(host):
    """Kill the host's daemon, and wait until its socket is closed."""
    if host.daemon:
        host.daemon.destroy()
        host.daemon = None
        until(lambda: not _answers(host))


def call(host, method, path, body=None, headers=None):
    """Make one request, and return the JSON of the reply, whatever its status."""
    return json.loads(host.request(method, path, body, headers)[2])


def _answers(host):
    try:
        return host.request("GET", "/healthz")[0] == 200
    except OSError:
        return False
