"""An engine on any compute instance of a MIG GPU instance gets its lease on that GPU instance."""

import sys
from functools import partial

import pytest

from gpuledger.engines import read_command
from gpuledger.gpus.model import Gpu
from gpuledger.launch import Options
from gpuledger.launch.placement import place
from tests.fake_nvml import set_faults
from tests.harness import GPULEDGER

ENGINE = ["sh", "-c", "echo sees $CUDA_VISIBLE_DEVICES; exec cat"]


@pytest.fixture
def host(make_host):
    """Two GPU instances with two compute instances each, and no daemon yet."""
    host = make_host()
    set_faults(host.node, mig=2, compute_instances=2)
    # The stand-in's UUIDs have the number of GPU instances, and the slot. It uses every other slot.
    host.first, host.second = (f"MIG-0002{slot:04x}{host.gpus[0][12:]}" for slot in (4, 6))
    return host


def start(host, *flags, env=None):
    flags = ["--name=chat", "--claim=2GiB", "--ready-log=sees", *flags]
    return host.spawn(GPULEDGER, "run", *flags, "--", *ENGINE, env=env).says(f"sees {host.second}")


@pytest.mark.parametrize("chosen_by", ["flag", "variable"])
def test_the_second_compute_instance_gets_a_lease_and_further_turns(host, chosen_by):
    host.serve()
    if chosen_by == "flag":
        start(host, "--require-daemon", "--gpus", host.second)
    else:
        start(host, "--require-daemon", env={"CUDA_VISIBLE_DEVICES": host.second})
    assert host.lease("chat", state="running")["gpus"] == [host.first]
    done = host.cli("turn", "chat", "--require-daemon", "--claim=25%", "--", "true")
    assert done.returncode == 0, done.stderr
    quarter_bytes = host.gpu(1)["capacity_bytes"] // 4
    host.lease("chat", turn=2, claimed_bytes={host.first: quarter_bytes})


def test_it_registers_with_a_daemon_that_comes_later(host):
    start(host, "--connect-timeout=0s", "--gpus", host.second)
    host.serve()
    assert host.lease("chat", state="running")["gpus"] == [host.first]


def test_the_daemon_names_the_instance_for_a_container_with_no_nvml(host):
    host.serve()
    assert host.gpu(1)["aliases"] == [host.second]
    start(host, "--require-daemon", "--gpus", host.second, env={"LD_LIBRARY_PATH": ""})
    assert host.lease("chat", state="running")["gpus"] == [host.first]


def test_the_daemon_names_the_instance_for_a_container_that_sees_only_the_second(host):
    host.serve()
    only_second = {Gpu(host.second, 0, "MIG 1c.3g.40gb", 16 << 30): 16 << 30}
    options = Options(**dict.fromkeys(Options._fields) | {"command": ["true"]})
    read = partial(read_command, options.command)
    placement = place(options, {}, only_second, host.client.status(), read)
    assert [device.uuid for device in placement.devices] == [host.first]


@pytest.mark.parametrize("gpus", ["sys.argv[1]", "0", "None"])
def test_a_python_lease_takes_the_second_compute_instance(host, gpus):
    host.serve()
    program = (
        "import sys, gpuledger\n"
        f"with gpuledger.lease('chat', gpus={gpus}, require_daemon=True) as lease:\n"
        "    print(*lease.gpus)"
    )
    visible = {"CUDA_VISIBLE_DEVICES": host.second}
    child = host.spawn(sys.executable, "-c", program, host.second, env=visible)
    assert (child.wait(), child.output) == (0, f"{host.first}\n")
