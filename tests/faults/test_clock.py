import os
import struct
import subprocess
import time
from pathlib import Path

import pytest

from gpuledger.units import GIB
from tests.daemon.holders import holder
from tests.harness import until

YEAR = 365 * 86400


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("clock") / "wall_clock.so"
    source = Path(__file__).with_name("wall_clock.c")
    subprocess.run([os.getenv("CC", "cc"), "-shared", "-fPIC", source, "-o", library], check=True)
    return library


class Jumpy:
    """A daemon with a wall clock of its own."""

    def __init__(self, host, shim):
        self._host, self._offset = host, host.folder / "offset"
        self._env = {"LD_PRELOAD": str(shim), "WALL_CLOCK_OFFSET": str(self._offset)}
        self._offset.write_bytes(bytes(8))
        host.serve(env=self._env)

    def jump(self, seconds):
        with open(self._offset, "r+b") as file:
            file.write(struct.pack("q", seconds))
        assert self._host.client.history()["now"] - time.time() == pytest.approx(seconds, abs=60)

    def restart(self):
        self._host.daemon.destroy()
        self._host.serve(env=self._env)


def start(host, name):
    lease = host.client.create(name, host.gpus, bytes=GIB)
    host.client.get(lease["id"], wait_seconds=30)
    host.client.ready(lease["id"])


def turns(host):
    return [entry["lease"] for entry in host.client.history(kind="turn")["entries"]]


@pytest.mark.parametrize("seconds", [YEAR, -YEAR])
def test_a_jump_ends_no_turn_and_no_wait(make_host, shim, seconds):
    host = make_host(32 * GIB)
    daemon = Jumpy(host, shim)
    first = host.client.create("first", host.gpus, bytes=20 * GIB)
    host.client.create("roomless", host.gpus, bytes=20 * GIB, wait_seconds=3600)
    host.client.create("next", host.gpus, bytes=GIB)
    daemon.jump(seconds)
    assert host.client.renew(first["id"])["state"] == "starting"
    assert 0 <= host.client.ready(first["id"])["turn_seconds"] < 180
    host.client.ready(host.lease("next", state="starting")["id"])
    host.lease("roomless", reason_code="waiting_for_room")


@pytest.mark.parametrize("seconds", [YEAR, -YEAR])
def test_history_outlasts_a_jump_that_is_corrected(make_host, shim, seconds):
    host = make_host()
    daemon = Jumpy(host, shim)
    start(host, "before")
    (first, *_) = host.client.history(points=100)["memory"][host.gpus[0]]
    daemon.jump(seconds)
    daemon.restart()  # a new daemon prunes at once, and has only the wrong clock to go by
    start(host, "during")
    assert turns(host) == ["during", "before"]
    daemon.jump(0)
    daemon.restart()
    start(host, "after")
    assert turns(host) == ["after", "before", "during"]
    assert first in host.client.history(points=100)["memory"][host.gpus[0]]


def test_no_entry_ends_before_it_began(make_host, shim):
    host = make_host()
    daemon = Jumpy(host, shim)
    start(host, "again")
    disturbed = holder(host).ask("disturbed", host.gpus, bytes=GIB).granted().lease
    host.outsider("512MiB")
    assert host.client.ready(disturbed["id"])["verdict"] == "disturbed"
    daemon.jump(-YEAR)
    host.client.release(disturbed["id"])
    until(lambda: not host.client.status()["findings"])
    start(host, "again")
    entries = host.client.history(until=1e11)["entries"]
    assert sorted(entry["kind"] for entry in entries) == ["exit", "finding", "turn", "turn", "turn"]
    assert all(entry["first_at"] <= entry["ended_at"] for entry in entries)
