"""Nothing on the wrapper's side pays for a huge open-files limit, and the command keeps it."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.fake_nvml import inits, set_faults
from tests.harness import GPULEDGER, until

pytestmark = pytest.mark.fresh_clients

_, HARD = resource.getrlimit(resource.RLIMIT_NOFILE)
AT_HARD_LIMIT = ["prlimit", f"--nofile={HARD}:{HARD}"]


def test_a_huge_limit_delays_no_start_turn_or_python_lease(host, tmp_path):
    library, source = tmp_path / "huge_limit.so", Path(__file__).with_name("huge_limit.c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    program = (
        "import os, gpuledger\n"
        "with gpuledger.lease('inner') as lease: lease.ready()\n"
        "print(lease.joined, os.sysconf('SC_OPEN_MAX'))"
    )
    script = f'"$0" -c "$1" && {GPULEDGER} turn chat --require-daemon -- echo in turn'
    # With two cards, only the wrapper's own look at NVML can say which is meant.
    done = host.cli(
        *("run", "--name=chat", "--claim=1GiB", "--require-daemon"),
        *("--", "sh", "-c", script, sys.executable, program),
        env={"LD_PRELOAD": str(library)},
    )
    assert (done.returncode, done.stdout) == (0, "True 1073741816\nin turn\n"), done.stderr


@pytest.mark.skipif(HARD <= 4096, reason="needs a hard limit above 4,096 open files")
@pytest.mark.fresh_daemons
def test_only_the_nvml_child_has_a_lower_limit_and_it_holds_no_inherited_file(host):
    set_faults(host.node, hang_in_init=True)
    before, (reader, writer) = inits(host.node), os.pipe()
    with open(reader), open(writer, "w"):
        command = ["sh", "-c", "echo limits $(ulimit -Sn) $(ulimit -Hn)"]
        argv = [*AT_HARD_LIMIT, GPULEDGER, "run", "--claim=1GiB", "--", *command]
        wrapper = host.spawn(*argv, pass_fds=[writer])
        until(lambda: inits(host.node) > before)
        (keeper,) = psutil.Process(wrapper.pid).children()
        (child,) = keeper.children()
        assert child.rlimit(resource.RLIMIT_NOFILE) == (4096, 4096)
        pipe = os.readlink(f"/proc/self/fd/{writer}")
        assert (pipe in files_of(keeper), pipe in files_of(child)) == (True, False)
    set_faults(host.node)
    wrapper.says(f"limits {HARD} {HARD}")


def files_of(process):
    return [os.readlink(path) for path in Path(f"/proc/{process.pid}/fd").iterdir()]


@pytest.fixture
def host(make_host):
    host = make_host(32 << 30, 32 << 30)
    host.serve()
    return host
