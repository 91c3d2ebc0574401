"""The plugin's folder beside an installed gpuledger of another version."""

import subprocess
import sys

from gpuledger.correction import plugin
from tests.released.versions import RELEASES, TODAY, Version

LOAD = """
import sys, gpuledger
from gpuledger.inprocess import plugins
plugins.vllm(); plugins.sglang()
assert sys.modules["gpuledger"] is gpuledger
print(*sys.modules)
"""


def run(version, code, folder):
    environ = version.variables | {"GPULEDGER_EXACT": str(folder)}
    done = subprocess.run(
        [sys.executable, "-S", "-c", code], env=environ, cwd=folder, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return set(done.stdout.split())


def test_the_copy_imports_nothing_from_the_installed_package(tmp_path):
    plugin.unpack(str(tmp_path))
    modules = run(TODAY, LOAD, tmp_path)
    assert "_gpuledger_exact.gpuledger.correction.meter" in modules
    assert "gpuledger.correction.meter" not in modules


def test_the_installed_package_loads_a_released_wrappers_plugins(tmp_path):
    release = Version.unpack(RELEASES["0.1.0"], tmp_path)
    (folder := tmp_path / "plugin").mkdir()
    run(release, "from gpuledger.launch.plugin import unpack; unpack('.')", folder)
    assert "_gpuledger_exact.client.meter" in run(TODAY, LOAD, folder)
