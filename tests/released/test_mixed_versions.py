"""A release's clients work with today's daemon, and today's clients with a release's daemon."""

import json
import re
import shutil
import sys

import pytest

from tests.harness import GPULEDGER
from tests.released.versions import GIB, TODAY, call

# What the two engines of the race get when each starts alone.
SOLO_CACHES = {"asr": ("0.35", "4.72"), "aligner": ("0.20", "2.82")}


def test_a_released_launcher_and_client_work_with_todays_daemon(release, make_host):
    release.serve(host := make_host())
    launcher = shutil.copy(host.folder / "run" / "gpuledger.pyz", host.folder)
    command = [sys.executable, "-I", "-S", launcher]  # as in an image without the package
    veteran = host.spawn(
        *command,
        "run",
        "--name=veteran",
        "--claim=1GiB",
        "--ready-log=up",
        "--",
        "sh",
        "-c",
        "echo up; exec cat",
    )
    lease_id = host.lease("veteran", state="running")["id"]

    TODAY.serve(host)
    check_commands(host, command)
    check_python_client(host, release)

    assert host.lease("veteran", state="running")["id"] == lease_id
    veteran.stdin.close()
    assert veteran.wait() == 0
    assert call(host, "GET", f"/v1/leases/{lease_id}")["reason_code"] == "released"


def test_todays_wrapper_and_client_work_with_a_released_daemon(release, make_host):
    release.serve(host := make_host())
    check_commands(host, [GPULEDGER])
    check_python_client(host, TODAY)


def test_todays_options_do_not_stop_a_start_under_a_released_daemon(release, make_host):
    release.serve(host := make_host(32 * GIB, 32 * GIB))
    host.outsider("4GiB")
    flags = "--gpus=auto", "--priority=1", "--keep-room=5m", "--claim=1GiB", "--require-daemon"
    done = host.cli("run", *flags, "--", "printenv", "GPULEDGER_GPUS")
    assert (done.returncode, done.stdout.strip()) == (0, host.gpus[1]), done.stderr
    assert "too old for priorities and kept room" in done.stderr


def test_a_rollback_opens_the_store_and_leaves_its_reservations(release, make_host):
    TODAY.serve(host := make_host())
    host.client.reserve("room", host.gpus, bytes=GIB)
    lease_id = host.client.create("chat", host.gpus, bytes=GIB)["id"]
    release.serve(host)
    assert host.lease("chat")["id"] == lease_id
    TODAY.serve(host)
    assert [entry["name"] for entry in host.client.status()["reservations"]] == ["room"]


@pytest.mark.parametrize("loses_store", [False, True])
def test_a_rollback_under_a_queued_choice_of_gpu_claims_only_one(release, make_host, loses_store):
    TODAY.serve(host := make_host(32 * GIB, 32 * GIB))
    ahead = host.spawn(GPULEDGER, "run", "--name=ahead", "--gpus=0,1", "--claim=1GiB", "--", "cat")
    host.lease("ahead", state="starting")
    flags = "--name=auto", "--gpus=auto", "--priority=1", "--claim=1GiB", "--require-daemon"
    auto = host.spawn(GPULEDGER, "run", *flags, "--", "sh", "-c", "echo on $GPULEDGER_GPUS.")
    host.lease("auto", state="queued")
    host.daemon.destroy()
    if loses_store:
        shutil.rmtree(host.state_dir)
    release.serve(host)
    ahead.stdin.close()
    assert auto.wait() == 0, auto.output
    assert re.search(r"^on (\S+)\.$", auto.output, re.MULTILINE)[1] in host.gpus


def test_an_installed_release_loads_the_plugins_of_todays_wrapper(release, host):
    """An engine's worker finds them through the entry points of the package in its own image."""
    script = (
        "import os, sys; os.chdir(sys.argv[1]); sys.path[:0] = [sys.argv[1]];"
        " from gpuledger.inprocess import plugins; plugins.vllm(); plugins.sglang();"
        " print(plugins.__file__, [m for m in sys.modules if m.startswith('_gpuledger_exact')])"
    )
    engine = host.folder / "vllm"
    engine.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -c "{script}" "{release.folder}"\n')
    engine.chmod(0o755)
    done = host.cli("run", "--exact", "--claim=1GiB", "--", engine, "serve", "model")
    assert done.stdout.startswith(str(release.folder)), done.stderr
    for name in ("vllm", "sglang"):
        assert f"'_gpuledger_exact.inprocess.{name}'" in done.stdout
    assert "not correcting: " not in done.stderr


def check_commands(host, command):
    def run(*arguments, status=0):
        child = host.spawn(*command, *arguments)
        assert child.wait() == status, child.output
        return child.output

    engines = {
        name: host.spawn(
            *command,
            "run",
            "--",
            "vllm",
            "serve",
            name,
            "--gpu-memory-utilization",
            share,
            "--port=0",
        )
        for name, (share, _) in SOLO_CACHES.items()
    }
    for name, (_, cache) in SOLO_CACHES.items():
        output = engines[name].says("gpuledger: ready after").output
        logged = re.search(r"Available KV cache memory: (\S+) GiB", output)[1]
        assert abs(float(logged) - float(cache)) < 0.05, output
        assert abs(host.lease(name, state="running")["kv_cache_bytes"] / GIB - float(logged)) < 0.01

    assert "no room" in run("run", "--claim=20GiB", "--wait=0s", "--", "true", status=75)
    run("turn", "aligner", "--require-daemon", "--claim=7GiB", "--", "true")
    host.lease("aligner", state="running", turn=2, claimed_bytes={host.gpus[0]: 7 * GIB})
    assert re.search(r"aligner +running +7\.00", run("status"))
    assert json.loads(run("release", "asr", "--json"))["state"] == "draining"
    for engine in engines.values():
        engine.terminate()
    assert [engine.wait() for engine in engines.values()] == [0, 0]


def check_python_client(host, version):
    seen = version.script("_program.py", environ=host.environ)
    assert seen.pop("package").startswith(str(version.folder))
    assert seen.pop("verdict") in ("clean", "unknown")  # a loaded machine leaves gaps in readings
    assert seen == {"bytes": 2 * GIB, "bytes_in_turn": 3 * GIB, "code": "no_room", "fits": True}
    turns = call(host, "GET", "/v1/history?lease=program&kind=turn")["entries"]
    assert [(turn["turn"], turn["outcome"]) for turn in turns] == [(2, "ready"), (1, "ready")]
