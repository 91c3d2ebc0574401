import json
import os
import signal
import sqlite3

import pytest

from gpuledger.cli.config import read_config
from gpuledger.units import GIB
from tests.daemon.holders import holder, running
from tests.harness import needs_root, until

CONFIG = """\
# The café's node
reserve: 1GiB
socket_mode: 0660
reservations:
  - name: ollama
    size: 10GiB
    gpus: [0]
    for: [unit:ollama, "user:root"]
"""


def names(host):
    return sorted(entry["name"] for entry in host.client.status()["reservations"])


def test_a_reserved_tenant_that_grows_changes_nothing_that_is_available(host):
    tenant = host.outsider("1GiB")
    result = host.cli("reserve", "bursty", "10GiB", "--for", f"pid:{tenant.pid}")
    assert result.stdout == "reserved 10.0 GiB on GPU 0 (1.0 GiB in use) as bursty\n"
    before = host.gpu()["available_bytes"]
    tenant.hold("9GiB")
    gpu = until(lambda: (gpu := host.gpu())["used_bytes"] > 9 * GIB and gpu)
    assert gpu["available_bytes"] == before
    [row] = gpu["tenants"]
    assert (row["kind"], row["used_bytes"], row["claimed_bytes"]) == (
        "reservation",
        9 * GIB,
        10 * GIB,
    )
    tenant.destroy()
    until(lambda: not names(host))


def test_reservations_survive_a_kill_and_all_but_a_pids_survive_a_reboot(host):
    for name, *flags in (
        ["plain"],
        ["timed", "--until", "8h"],
        ["pid", "--for", f"pid:{os.getpid()}"],
    ):
        assert host.cli("reserve", name, "2GiB", *flags).returncode == 0
    host.daemon.destroy()
    host.serve()
    assert names(host) == ["pid", "plain", "timed"]
    host.daemon.destroy()
    with sqlite3.connect(host.state_dir / "ledger.db") as db:
        db.execute("UPDATE meta SET value = 'an earlier boot' WHERE key = 'boot_id'")
    db.close()
    host.serve()
    plain, timed = host.client.status()["reservations"]
    assert plain["left_seconds"] is None
    assert 7 * 3600 < timed["left_seconds"] < 8 * 3600
    assert host.gpu()["reserved_bytes"] == 4 * GIB
    assert "no longer reserved" in host.cli("release", "plain").stdout
    host.daemon.destroy()
    host.serve()
    assert names(host) == ["timed"]


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["40GiB"], 75, "at most 31.4 GiB fits"),
        (["rest"], 2, "write 12GiB"),
        (["10G"], 2, "10GiB or 10GB"),
        (["1GiB", "--for", "ollama"], 2, "unit:"),
        (["1GiB", "--for", "container:web"], 2, "not its name"),
        (["1GiB", "--for", "user:no-such-user"], 2, "no user"),
        (["1GiB", "--for", "pid:4194303"], 78, "no process"),
        (["1GiB", "--until", "0s"], 2, "longer than zero"),
        (["1GiB", "--gpus", "3"], 78, "choose from 0"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(host, args, status, words):
    result = host.cli("reserve", "room", *args)
    assert (result.returncode, result.stderr.count("\n"), names(host)) == (status, 1, [])
    assert words in result.stderr


@needs_root
def test_a_user_can_neither_make_nor_take_nor_release_what_is_anothers(make_host):
    host = make_host()
    host.serve("--socket-mode", "0666")
    host.cli("reserve", "room", "12GiB", "--for", "lease:chat")
    engine = running(host, "chat2", 12 * GIB, GIB, keep_room_seconds=600)
    engine.send_signal(signal.SIGKILL)
    until(lambda: names(host) == ["chat2", "room"])
    user = holder(host)
    user.eval("os.setuid(65534)")
    assert user.eval(f"client.reserve('mine', {host.gpus}, bytes=1)")["error"] == "forbidden"
    for entry in host.client.status()["reservations"]:
        assert user.eval(f"client.release_reservation({entry['id']!r})")["error"] == "forbidden"
    for name in ("chat", "chat2"):
        assert user.ask(name, host.gpus, bytes=12 * GIB).lease["error"] == "no_room"

    user.ask("own", host.gpus, bytes=GIB, keep_room_seconds=600).granted().call("release")
    own = until(lambda: host.client.status()["reservations"][2:])[0]
    assert user.eval(f"client.release_reservation({own['id']!r})")["name"] == "own"


def test_a_lease_that_an_operator_releases_keeps_no_room(host):
    running(host, "chat", GIB, 0, keep_room_seconds=600)
    host.cli("release", "chat")
    until(lambda: not host.leases())
    assert names(host) == []


def test_a_sleep_hands_its_room_to_a_wake_that_needs_no_size(host):
    running(host, "b", 24 * GIB, 0)
    host.cli("turn", "b", "--claim", "1GiB", "--", "true")
    running(host, "a", 24 * GIB, 0)
    holder(host).ask("batch", host.gpus, bytes=20 * GIB, wait_seconds=600)
    assert host.cli("turn", "a", "--claim", "1GiB", "--hand-to", "b", "--", "true").returncode == 0
    assert host.cli("turn", "b", "--wake", "--", "true").returncode == 0
    leases = host.leases()
    assert [leases[name]["asleep"] for name in "ab"] == [True, False]
    assert (leases["b"]["claimed_bytes"][host.gpus[0]], leases["batch"]["turn"]) == (24 * GIB, 0)


def test_the_config_file_sets_flags_and_reservations_that_go_when_it_does(make_host):
    host = make_host()
    path = host.folder / "config.yaml"
    path.write_text(CONFIG + "  - {name: lost, size: 1GiB, gpus: 5}\n")
    host.serve("--config", path)
    [entry] = json.loads(host.request("GET", "/v1/reservations")[2])["reservations"]
    assert (entry["origin"], entry["selectors"]) == ("config", ["unit:ollama.service", "user:0"])
    assert (host.gpu()["reserve_bytes"], host.gpu()["reserved_bytes"]) == (GIB, 10 * GIB)
    [finding] = until(lambda: host.client.status()["findings"])
    assert (finding["code"], "lost: `gpus`" in finding["message"]) == ("reservation_not_made", True)
    assert "change it there" in host.cli("reserve", "ollama", "1GiB").stderr
    assert "choose from ollama" in host.cli("release", "olama").stderr
    host.daemon.destroy()
    path.write_text("reserve: 1GiB\n")
    host.serve(env={"GPULEDGER_CONFIG": str(path), "GPULEDGER_RESERVE": "2GiB"})
    assert (host.gpu()["reserve_bytes"], names(host)) == (2 * GIB, [])


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.encode("cp1252"),
        CONFIG.replace("  ", "\t").encode(),
        CONFIG.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    ],
)
def test_a_config_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    (tmp_path / "clean").write_text(CONFIG)
    (tmp_path / "saved").write_bytes(content)
    flags = "--reserve", "--socket-mode"
    clean, saved = (read_config(tmp_path / name, flags) for name in ("clean", "saved"))
    assert saved == clean
    assert clean.flags == {"--reserve": "1GiB", "--socket-mode": "0660"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("resrve: 1GiB", "'resrve' is not a setting"),
        ("reserve: 1G", "config.yaml: reserve:"),
        ("reserve: 1GiB\nreserve: 2GiB", "given twice"),
        ("webhook: [hunter2", "not valid YAML at line 1"),
        ("reservations:\n- name: a", "reservation 1: it needs a `name` and a `size`"),
        ("reservations:\n- {name: a, size: 1GiB, for: [unit: x]}", "no space after a colon"),
    ],
)
def test_a_bad_config_file_gets_one_line_and_changes_nothing(make_host, text, words):
    host = make_host()
    (host.folder / "config.yaml").write_text(text)
    result = host.cli(
        "serve", "--state-dir", host.state_dir, "--config", host.folder / "config.yaml"
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr
    assert "hunter2" not in result.stderr
    assert not host.state_dir.exists()
