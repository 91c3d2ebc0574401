"""What the daemon says to systemd and to its clients before the driver has answered."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuledger.units import GIB
from tests import fake_nvml
from tests.daemon.test_serve import fetch
from tests.harness import GPULEDGER, until


@pytest.fixture
def idle_host(make_host):
    return make_host(32 * GIB)


@pytest.fixture
def systemd(idle_host):
    """The socket on which the host's daemons notify."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(str(idle_host.folder / "notify"))
        sock.settimeout(15)  # less than the 20 s that NVML is given to start
        yield sock


def serve_with_a_hung_driver(host, systemd):
    fake_nvml.set_faults(host.node, hang=True)
    flags = "--state-dir", host.state_dir, "--listen", "127.0.0.1:0", "--pids", "trust"
    env = {"NOTIFY_SOCKET": systemd.getsockname()}
    host.daemon = host.spawn(GPULEDGER, "serve", *flags, env=env)
    until(lambda: fake_nvml.inits(host.node))
    assert systemd.recv(99) == b"READY=1"
    host.url = until(lambda: host.logged("waiting_for_driver"))[0]["url"]


def test_a_slow_driver_delays_no_boot_and_requests_wait_for_its_answer(idle_host, systemd):
    host = idle_host
    serve_with_a_hung_driver(host, systemd)
    with ThreadPoolExecutor(2) as pool:
        status = pool.submit(host.client.status)
        lease = pool.submit(host.client.create, "a", host.gpus, bytes=GIB)
        assert systemd.recv(99) == b"WATCHDOG=1"
        assert [fetch(host.url + path)[0] for path in ("healthz", "readyz")] == [200, 503]
        assert (status.done(), lease.done()) == (False, False)
        fake_nvml.set_faults(host.node)
        assert [gpu["uuid"] for gpu in status.result()["gpus"]] == host.gpus
        assert lease.result()["state"] == "starting"


def test_a_wrapper_that_outwaits_a_hung_driver_starts_and_registers_later(idle_host, systemd):
    host = idle_host
    serve_with_a_hung_driver(host, systemd)
    fake_nvml_works = host.folder / "own-cards"  # the wrapper's own look at NVML does not hang
    shutil.copytree(host.node.directory, fake_nvml_works, symlinks=True)
    fake_nvml.set_faults(type(host.node)(fake_nvml_works))
    run = GPULEDGER, "run", "--name", "job", "--claim", "1GiB", "--connect-timeout", "1s"
    wrapper = host.spawn(
        *run, "--", "sleep", "600", env={"GPULEDGER_SIM_DIR": str(fake_nvml_works)}
    )
    wrapper.says("WITHOUT a lease")
    fake_nvml.set_faults(host.node)
    host.lease("job")
    assert wrapper.poll() is None


def test_restored_leases_can_be_renewed_while_the_driver_hangs(idle_host, systemd):
    host = idle_host
    host.serve()
    lease = host.client.ready(host.client.create("a", host.gpus, bytes=GIB)["id"])
    host.daemon.destroy()
    serve_with_a_hung_driver(host, systemd)
    assert host.client.renew(lease["id"])["state"] == "running"
    assert not host.logged("serving")


def test_a_driver_that_fails_late_still_ends_the_daemon_with_its_message(idle_host, systemd):
    host = idle_host
    serve_with_a_hung_driver(host, systemd)
    fake_nvml.set_faults(host.node, init_error=fake_nvml.VERSION_MISMATCH, error=fake_nvml.UNKNOWN)
    assert host.daemon.wait() == 69
    assert "gpuledger demo" in host.daemon.output
    assert "Traceback" not in host.daemon.output
