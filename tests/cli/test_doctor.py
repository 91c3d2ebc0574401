"""`gpuledger doctor`, as a process, on nodes that the stand-in library plays."""

import http.server
import json
import os
import socket
import socketserver
import subprocess
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from gpuledger import __version__
from gpuledger.cli.doctor.daemon import check_daemon
from gpuledger.cli.doctor.launcher import check_launcher
from gpuledger.sim import SimulatedNode
from gpuledger.units import GIB
from tests import fake_nvml
from tests.fake_nvml import set_faults
from tests.forked import ForkedCommand
from tests.harness import GPULEDGER, UNSHARE, needs_namespaces, until

pytestmark = pytest.mark.skipif(
    os.readlink("/proc/self/ns/pid") != "pid:[4026531836]",
    reason="per-process figures need the host's PID namespace",
)


@pytest.fixture
def node(tmp_path):
    """Two cards, with this process holding 2 GiB of the first."""
    node = SimulatedNode.create(tmp_path / "node", [32 * GIB] * 2)
    context = node.open(0)
    context.allocate(2 * GIB)
    yield node
    context.close()


@pytest.fixture
def path():
    with TemporaryDirectory() as folder:  # shorter than tmp_path, as a socket's must be
        yield Path(folder, "socket")


@pytest.fixture
def status(path):
    """What a server on the socket says, so that it can be any version in any state."""
    daemon = {"version": __version__, "host_pids": True, "simulated": None, "node": "gpu-1"}
    gpu = {"label": "GPU 0", "stale": False, "problem": None, "per_process": True}
    document = {"gpus": [gpu], "findings": [], "daemon": daemon}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

    with socketserver.UnixStreamServer(str(path), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield document
        server.shutdown()


@pytest.fixture
def doctor(nvml_library, node, path, tmp_path_factory):
    def run(*arguments, under=()):
        arguments = ["doctor", "--socket", path, *arguments]
        environ = fake_nvml.environ(nvml_library, node) | {"COLUMNS": "80"}
        if under:
            argv = [*under, GPULEDGER, *arguments]
            done = subprocess.run(argv, env=environ, capture_output=True, text=True)
        else:
            folder = tmp_path_factory.mktemp("doctor")
            out, errors = folder / "out", folder / "errors"
            code = ForkedCommand(arguments, out, environ, errors).wait()
            done = subprocess.CompletedProcess(arguments, code, out.read_text(), errors.read_text())
        assert done.stderr == ""
        return done

    return run


def flaws(done):
    """{name: "status: detail. fix"} for the checks that are not ok."""
    report = json.loads(done.stdout)
    found = [check for check in report["checks"] if check["status"] != "ok"]
    broken = any(check["status"] == "broken" for check in found)
    assert (report["ok"], done.returncode) == (not broken, int(broken))
    assert all(check["fix"] for check in found if check["status"] != "unknown")
    return {c["name"]: f"{c['status']}: {c['detail']}. {c['fix']}" for c in found}


def test_a_healthy_node_passes_every_check(doctor, status):
    assert flaws(doctor("--json")) == {}
    lines = doctor().stdout.splitlines()
    assert "ok       GPU 0          Simulated GPU 32GiB, 2.0 GiB of 32.0 GiB in use" in lines
    assert lines[-1] == "Everything that was checked works."


@pytest.mark.parametrize(
    ("faults", "name", "verdict", "advice"),
    [
        ({"init_error": fake_nvml.VERSION_MISMATCH}, "driver", "broken", "reboot"),
        ({"init_error": fake_nvml.DRIVER_NOT_LOADED}, "driver", "broken", "modprobe"),
        ({"lost": True}, "GPU 0", "broken", "fallen off the bus"),
        ({"crash": True}, "GPU 0", "broken", "crashed"),
        ({"driver": "470.82.01"}, "GPU 1", "broken", "upgrade the driver"),
        ({"driver": "525.60.13"}, "per-process", "limited", "535.104.05"),
        ({"unknown_sizes": True}, "per-process", "limited", "WSL2"),
        ({"empty_lists": True}, "per-process", "limited", "WSL2"),
        ({"compute_mode": 3}, "compute mode", "limited", "nvidia-smi -i 0 -c DEFAULT"),
        ({"compute_mode": 2}, "compute mode", "broken", "no process can use it"),
    ],
)
def test_a_fault_is_named_with_its_fix(doctor, status, node, faults, name, verdict, advice):
    set_faults(node, 0, **faults)
    flaw = flaws(doctor("--json"))[name]
    assert flaw.startswith(verdict)
    assert advice in flaw


def test_a_hanging_driver_and_no_daemon_still_get_a_report_in_80_columns(doctor, node):
    set_faults(node, hang_in_init=True)
    done = doctor("--timeout", "1s")
    assert done.returncode == 1
    assert "the driver gave no answer in 1 s" in done.stdout
    assert done.stdout.endswith("Broken: driver, socket.\n")
    assert max(map(len, done.stdout.splitlines())) <= 80


def test_mig_instances_are_listed(doctor, status, node):
    set_faults(node, 1, mig=2)
    done = doctor()
    assert done.returncode == 0
    assert "GPU 1:2" in done.stdout
    assert "each instance of GPU 1" in done.stdout


def test_exclusive_mode_is_right_for_a_card_with_an_mps_server(doctor, status, node):
    set_faults(node, 0, compute_mode=3)
    comm = Path("/proc/self/comm")
    name = comm.read_text().strip()
    comm.write_text("nvidia-cuda-mps-server")
    try:
        done = doctor("--json")
    finally:
        comm.write_text(name)
    assert flaws(done) == {}
    assert "a server is on GPU 0" in done.stdout


@needs_namespaces
def test_it_is_the_daemons_pid_namespace_that_counts(doctor, status):
    assert "PID namespace" not in flaws(doctor("--json", under=UNSHARE))
    status["daemon"]["host_pids"] = False
    status["gpus"][0]["per_process"] = False
    assert "--pid=host" in flaws(doctor("--json"))["PID namespace"]


@needs_namespaces
def test_a_daemon_that_trusts_pids_outside_the_hosts_namespace_is_believed(make_host):
    host = make_host()
    host.outsider("2GiB")
    host.serve("--pids", "trust", prefix=UNSHARE)
    assert host.gpu()["per_process"]
    done = host.cli("doctor", "--json")
    assert flaws(done).keys() == {"unwrapped"}
    assert "outside the daemon's PID namespace" in flaws(done)["unwrapped"]
    assert "has `--pids trust`" in done.stdout


def test_trust_in_a_driver_that_cannot_translate_pids_is_limited(doctor, status):
    status["daemon"] |= {"host_pids": False, "driver_version": "550.54.15"}
    flaw = flaws(doctor("--json"))["PID namespace"]
    assert flaw.startswith("limited")
    assert "driver 550.54.15 gives the host's PIDs" in flaw


def test_a_socket_folder_that_anyone_can_write_is_broken(doctor, status, path):
    path.parent.chmod(0o777)
    found = flaws(doctor("--json"))
    assert found.keys() == {"launcher"}
    assert found["launcher"].startswith("broken")
    assert f"chmod o-w {path.parent}" in found["launcher"]


@pytest.mark.parametrize(
    ("name", "mode", "verdict"),
    [
        ("run/gpuledger.pyz", 0o755, "ok"),
        ("run/gpuledger.pyz", 0o757, "broken"),
        ("run", 0o1777, "limited"),
        (".", 0o777, "broken"),
        (".", 0o1777, "ok"),
    ],
)
def test_each_way_to_replace_the_launcher_is_found(path, name, mode, verdict):
    top = path.parent
    (top / "run").mkdir(0o755)
    (top / "run" / "gpuledger.pyz").touch(0o755)
    (top / "link").symlink_to("run")
    (top / name).chmod(mode)
    assert check_launcher(str(top / "link")).status == verdict


def test_a_pods_own_volume_may_be_open_to_all_its_containers(path, tmp_path):
    folder, mountinfo = path.parent, tmp_path / "mountinfo"
    folder.chmod(0o777)
    for source, verdict in (
        ("/pods/1/volumes/kubernetes.io~empty-dir/run", "ok"),
        ("/run", "broken"),
    ):
        mountinfo.write_text(f"36 35 8:1 {source} {folder} rw - ext4 /dev/sda1 rw\n")
        assert check_launcher(str(folder), str(mountinfo)).status == verdict


def test_the_daemons_troubles_are_reported_as_plain_text(doctor, status):
    status["daemon"]["version"] = "0.0.1\x1b[2J"
    status["gpus"][0] |= {"stale": True, "problem": "it needs a reset"}
    done = doctor()
    assert "cannot read GPU 0 (it needs a reset)" in done.stdout
    assert r"0.0.1\x1b[2J" in done.stdout
    assert done.stdout.endswith("Broken: daemon. Limited: versions.\n")


def test_a_daemon_whose_store_is_failing_is_not_ok(doctor, status):
    status["findings"] = [{"code": "over_claim", "message": "chat is over its claim"}]
    assert flaws(doctor("--json")) == {}
    status["findings"] += [{"code": "store_failing", "message": "the disk is full"}]
    assert flaws(doctor("--json"))["daemon"].startswith("broken: answers, but the disk is full")
    assert "ok       daemon" not in doctor().stdout


def test_another_programs_socket_is_told_from_the_daemons(doctor, status):
    status.clear()
    assert "another program" in flaws(doctor("--json"))["daemon"]


def test_a_socket_that_nobody_listens_on_means_no_daemon(doctor, path):
    with socket.socket(socket.AF_UNIX) as left_over:
        left_over.bind(str(path))
    assert "start `gpuledger serve`" in flaws(doctor("--json"))["daemon"]


def test_a_folder_in_the_sockets_place_is_explained(doctor, path):
    path.mkdir()
    assert "is not a socket" in flaws(doctor("--json"))["socket"]


@pytest.mark.skipif(os.geteuid() != 0, reason="changing user takes root")
@pytest.mark.parametrize("folder_mode", [0o755, 0o700])
def test_a_socket_that_this_user_may_not_open_names_its_group(status, path, folder_mode):
    path.parent.chmod(folder_mode)
    path.chmod(0o600)
    os.seteuid(4242)
    try:
        (check, _), _ = check_daemon(str(path), 5)
    finally:
        os.seteuid(0)
    assert check.status == "broken"
    assert f"--group-add {path.stat().st_gid}" in check.fix


def test_it_understands_a_real_daemon(host):
    host.outsider("2GiB")
    assert flaws(host.cli("doctor", "--json")) == {}
    set_faults(host.node, lost=True)
    until(lambda: host.gpu()["stale"])
    assert "fallen off the bus" in flaws(host.cli("doctor", "--json"))["daemon"]


def test_a_daemon_that_ignores_pids_is_limited(host):
    host.outsider("2GiB")
    host.daemon.destroy()
    host.serve("--pids", "ignore")
    found = flaws(host.cli("doctor", "--json"))
    assert found.keys() == {"daemon", "unwrapped"}
    assert "not named, watched or waited for on GPU 0" in found["unwrapped"]
    assert found["daemon"].startswith("limited")
    assert "verdicts are unknown" in found["daemon"]
    assert "--pids ignore" in found["daemon"]


def test_a_simulating_daemon_needs_no_driver(host):
    set_faults(host.node, init_error=fake_nvml.DRIVER_NOT_LOADED)
    assert flaws(host.cli("doctor", "--json"))["driver"].startswith("broken")
    host.daemon.destroy()
    host.serve("--simulate")
    found = flaws(host.cli("doctor", "--json"))
    assert found.keys() == {"driver"}
    assert found["driver"].startswith("limited: the daemon's cards are simulated")


def test_a_daemon_that_predates_tenants_cannot_watch_unwrapped_engines(doctor, status):
    assert "their starts are watched" in doctor("--json").stdout
    del status["daemon"]["node"]
    assert "upgrade the daemon" in flaws(doctor("--json"))["unwrapped"]


@needs_namespaces
@pytest.mark.parametrize(("group", "is_blind"), [(4242, True), (0, False)])
def test_a_proc_that_hides_processes_from_the_daemon_is_found(make_host, group, is_blind):
    host = make_host()
    host.outsider("2GiB")
    # With no capabilities, even root is kept from a process that has some.
    mount = f"mount -t proc -o hidepid=2,gid={group} proc /proc"
    script = f'{mount} && exec setpriv --bounding-set=-all --inh-caps=-all "$@"'
    host.serve(prefix=["unshare", "--mount", "sh", "-c", script, "sh"])
    assert (host.gpu()["tenants"] == []) == is_blind
    found = flaws(host.cli("doctor", "--json"))
    assert ("ProtectProc" in found.get("unwrapped", "")) == is_blind
