import ctypes.util
import json
import os
import socket
import stat
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

from gpuledger.units import GIB
from tests import fake_nvml
from tests.daemon.holders import holder
from tests.harness import GPULEDGER, until


def fetch(url, method="GET", **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers, method=method)) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def test_a_second_daemon_is_refused_and_a_stale_socket_is_no_obstacle(host):
    same_socket = host.cli("serve", "--state-dir", host.folder / "other")
    same_store = host.cli("serve", "--state-dir", host.state_dir, "--socket", host.folder / "s")
    for result, flag in ((same_socket, "--socket"), (same_store, "--state-dir")):
        assert result.returncode == 78
        assert "another daemon is already using" in result.stderr
        assert flag in result.stderr
    assert host.client.status()["gpus"]
    host.daemon.destroy()
    assert os.path.exists(host.socket)
    host.serve()
    assert stat.S_IMODE(os.stat(host.socket).st_mode) == 0o660


def test_a_file_in_the_sockets_place_is_not_deleted(make_host):
    host = make_host()
    notes = host.folder / "notes"
    notes.write_text("mine")
    result = host.cli("serve", "--socket", notes, "--state-dir", host.state_dir)
    assert (result.returncode, notes.read_text()) == (78, "mine")


@pytest.mark.fresh_daemons
def test_sigterm_stops_it_cleanly_with_its_child_and_leaves_the_launcher(host):
    (child,) = psutil.Process(host.daemon.pid).children()
    host.daemon.terminate()
    assert host.daemon.wait() == 0
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert not os.path.exists(host.socket)
    assert Path(host.socket).with_name("gpuledger.pyz").exists()


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has a driver")
def test_with_no_driver_it_says_what_is_missing_and_points_to_the_demo(make_host):
    host = make_host()
    result = host.cli("serve", "--state-dir", host.state_dir, env={"LD_LIBRARY_PATH": ""})
    assert result.returncode == 69
    assert "libnvidia-ml.so.1" in result.stderr
    assert "gpuledger demo" in result.stderr


def test_with_leases_to_keep_it_outlasts_a_driver_mismatch(host):
    host.client.ready(host.client.create("a", host.gpus, bytes=GIB)["id"])
    host.daemon.destroy()
    fake_nvml.set_faults(host.node, init_error=fake_nvml.VERSION_MISMATCH)
    host.serve()
    assert (host.gpu()["stale"], host.lease("a")["state"]) == (True, "running")
    (finding,) = until(lambda: host.client.status()["findings"])
    assert "different versions" in finding["message"]
    fake_nvml.set_faults(host.node)
    until(lambda: not host.gpu()["stale"])


@pytest.mark.parametrize("fault", ["lost", "hang", "crash"])
def test_a_failing_card_takes_neither_the_daemon_nor_another_card_with_it(make_host, fault):
    host = make_host(32 * GIB, 32 * GIB)
    host.serve()
    fake_nvml.set_faults(host.node, 0, **{fault: True})
    until(lambda: [gpu["stale"] for gpu in host.client.status()["gpus"]] == [True, False])
    assert (host.gpu()["used_bytes"], host.gpu()["available_bytes"]) == (None, None)
    for name, uuid in zip("ab", host.gpus, strict=True):
        host.client.create(name, [uuid], bytes=GIB)
    host.lease("b", state="starting")
    assert host.lease("a")["reason_code"] == "waiting_for_reading"
    assert fetch(f"{host.url}healthz")[0] == 200


def test_readiness_follows_the_driver_and_health_does_not(host):
    assert fetch(f"{host.url}readyz")[0] == 200
    fake_nvml.set_faults(host.node, error=fake_nvml.UNKNOWN)
    until(lambda: fetch(f"{host.url}readyz")[0] == 503)
    assert fetch(f"{host.url}healthz")[0] == 200


def test_tcp_is_read_only_and_on_loopback_checks_the_host(host):
    lease = host.client.create("a", host.gpus, bytes=GIB)
    assert fetch(f"{host.url}v1/leases", "POST")[0] == 404
    assert fetch(f"{host.url}v1/leases/{lease['id']}", "DELETE")[0] == 404
    assert fetch(f"{host.url}v1/status", Host="localhost:1234")[0] == 200
    assert fetch(f"{host.url}v1/status", Host="127.0.0.1.example.com")[0] == 403


@pytest.mark.parametrize("exposed", [False, True])
def test_beyond_loopback_processes_are_left_out_unless_asked_for(make_host, exposed):
    host = make_host()
    host.serve("--listen", "0.0.0.0:0", env={"GPULEDGER_EXPOSE_PROCESSES": str(int(exposed))})
    engine, other = holder(host).ask("a", host.gpus, bytes=4 * GIB), holder(host)
    other.eval("open('/proc/self/comm', 'w').write('secret-project')")
    other.take(2 * GIB)
    engine.call("ready")
    until(lambda: "secret-project" in json.dumps(host.client.history(points=9)["memory"]))
    for path in ("v1/status", "v1/history?points=9"):
        _, text = fetch(host.url.replace("0.0.0.0", "127.0.0.1") + path)
        assert ("secret-project" in text) == exposed
        assert (f'"pid":{other.pid}' in text or f"pid {other.pid}" in text) == exposed


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--reserve", "10%"], {}, "--reserve: '10%' is not a number with a unit"),
        (
            [],
            {"GPULEDGER_TURN_TIMEOUT": "soon"},
            "GPULEDGER_TURN_TIMEOUT: 'soon' is not a duration",
        ),
        (["--listen", "10127"], {}, "write 127.0.0.1:10127"),
        (["--socket-group", "no-such-group"], {}, "there is no group"),
        (["--socket-mode", "rw"], {}, "octal"),
    ],
)
def test_a_bad_setting_gets_one_line_with_its_source(make_host, flags, env, words):
    host = make_host()
    result = host.cli("serve", "--state-dir", host.state_dir, *flags, env=env)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr


def test_a_flag_beats_its_variable(make_host):
    host = make_host(32 * GIB)
    host.serve(
        "--reserve", "2GiB", env={"GPULEDGER_RESERVE": "5GiB", "GPULEDGER_SOCKET_MODE": "600"}
    )
    assert host.gpu()["available_bytes"] == 30 * GIB
    assert stat.S_IMODE(os.stat(host.socket).st_mode) == 0o600


def test_a_port_that_was_asked_for_and_is_taken_is_an_error(make_host):
    host = make_host()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = host.cli("serve", "--state-dir", host.state_dir, "--listen", address)
    assert result.returncode == 78
    assert "already in use" in result.stderr


def test_the_console_log_shows_escape_codes_as_text(make_host):
    host = make_host()
    flags = "--state-dir", host.state_dir, "--listen", "off", "--log-format", "console"
    daemon = host.spawn(GPULEDGER, "serve", *flags).says("serving")
    engine, other = holder(host).ask("a", host.gpus, bytes=4 * GIB), holder(host)
    other.eval(r"open('/proc/self/comm', 'w').write('\x1b[2Jwiped')")
    other.take(GIB)
    engine.call("ready")
    assert "\x1b" not in daemon.says("wiped").output


def test_simulated_cards_are_served_with_no_driver_and_survive_a_restart(make_host):
    host = make_host()
    bare = {"LD_LIBRARY_PATH": "", "GPULEDGER_SIM_DIR": ""}
    host.serve("--simulate", "--sim-gpus", "16GiB,80GiB", env=bare)
    gpus = host.client.status()["gpus"]
    assert [gpu["capacity_bytes"] for gpu in gpus] == [16 * GIB, 80 * GIB]
    host.client.create("a", [gpus[1]["uuid"]], fraction=0.5)
    host.daemon.destroy()
    host.serve("--simulate", env=bare)
    assert host.gpu(1)["available_bytes"] == 40 * GIB
    assert "simulated" in host.cli("status").stdout
