"""status, top and history."""

import json
import os
import pty
import re
import time
from datetime import datetime, timedelta
from decimal import Decimal

import pytest
from rich.console import Console

from gpuledger.cli.history import parse_moment
from gpuledger.cli.views.screen import screen
from gpuledger.units import GIB
from tests import fake_nvml
from tests.daemon.holders import holder, running
from tests.harness import GPULEDGER, until

HOSTILE = "\x1b[2J[red]x[/b]"


@pytest.fixture
def busy(host):
    """A disturbed lease, an outsider with a hostile name, a starter and a waiter."""
    engine, other = holder(host).ask("chat", host.gpus, bytes=8 * GIB), holder(host)
    other.eval(f"open('/proc/self/comm', 'w').write({HOSTILE!r})")
    other.take(2 * GIB + 5_000_000)
    engine.take(7 * GIB + 5_000_000).call("ready", kv_cache_bytes=3 * GIB)
    holder(host).ask("a-very/long-name@" * 3, host.gpus, bytes=4 * GIB).granted().take(5_000_000)
    holder(host).ask("waiter", host.gpus, bytes=GIB)
    until(lambda: len(host.gpu()["processes"]) == 3)
    return host


def test_status_rows_add_up_to_the_card_as_printed(busy):
    text = busy.cli("status").stdout
    *rows, capacity = map(Decimal, re.findall(r"^.{45} +(\d+\.\d\d)\b", text, re.MULTILINE))
    assert (len(rows), sum(rows)) == (5, capacity)
    assert re.search(r"1\. waiter .*waiting for", text)
    assert "start_disturbed" in text
    gpu = json.loads(busy.cli("status", "--json").stdout)["gpus"][0]
    assert gpu["unleased_bytes"] == 2 * GIB + 5_000_000


def test_reports_fit_80_columns_and_keep_other_peoples_text_as_text(busy):
    for command in (["status"], ["top"], ["history", "--gpu", "0"]):
        text = busy.cli(*command, env={"COLUMNS": "80"}).stdout
        assert max(map(len, text.splitlines())) <= 80, text
        assert "\x1b" not in text
        assert r"\x1b[2J[red]x[/b]" in text


def test_the_bar_in_top_shows_use_and_claims_in_proportion(busy):
    bar = re.search(r"^\[(.*)\]$", busy.cli("top", env={"COLUMNS": "80"}).stdout, re.MULTILINE)[1]
    cell_bytes = busy.gpu()["capacity_bytes"] / len(bar)
    for letter, size in {"A": 7, "a": 1, "b": 4, "#": 2}.items():
        assert bar.count(letter) == pytest.approx(size * GIB / cell_bytes, abs=1)


def test_top_follows_changes_on_a_terminal_and_says_when_the_daemon_has_gone(host):
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    host.spawn(GPULEDGER, "top", "--interval", "0.1", stdout=theirs, env=env)
    os.close(theirs)

    def shows(pattern):
        seen = b""
        while not re.search(pattern, seen):
            seen = seen[-4096:] + os.read(ours, 65536)

    shows(rb"GPU 0")
    running(host, "newcomer", 4 * GIB, 3 * GIB)
    shows(rb"newcomer[^\n]*\+3\.00")
    host.daemon.destroy()
    shows(rb"NO DAEMON")
    os.close(ours)


def test_an_unreadable_gpu_shows_claims_and_no_figure_for_use(host):
    running(host, "chat", 4 * GIB, 3 * GIB)
    fake_nvml.set_faults(host.node, lost=True)
    until(lambda: host.gpu()["stale"])
    for command in ("status", "top"):
        text = host.cli(command).stdout
        assert "UNREADABLE" in text
        assert re.search(r"chat +running +4\.00 +\?", text)
        assert "3.00" not in text


def test_history_answers_what_happened_on_a_gpu_around_a_time(busy):
    now = datetime.now()
    text = " ".join(busy.cli("history", "--gpu", "0", "--around", f"{now:%H:%M}").stdout.split())
    assert re.search(
        r"chat was ready after .* with 3.00 GiB of KV cache. Verdict disturbed: pid \d+", text
    )
    assert "Memory on GPU 0" in text
    earlier = busy.cli("history", "--around", f"{now - timedelta(hours=3):%H:%M}").stdout
    assert "No turns, refusals or findings." in earlier
    entries = json.loads(busy.cli("history", "--kind", "turn", "--json").stdout)["entries"]
    assert [entry["lease"] for entry in entries] == ["chat"]


def test_a_time_of_day_is_the_last_time_that_it_was():
    soon = datetime.now() + timedelta(minutes=5)
    assert time.time() - parse_moment(f"{soon:%H:%M}") == pytest.approx(86400, abs=4000)
    assert parse_moment("2026-09-08T03:14:00Z") == 1788837240
    assert time.time() - parse_moment("2h") == pytest.approx(7200, abs=60)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--gpu", "7"], "not one of GPU 0"),
        (["--around", "25:00"], "write 03:14"),
        (["--limit", "-1"], "limit"),
    ],
)
def test_a_bad_question_gets_one_line(host, args, words):
    result = host.cli("history", *args)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr


@pytest.mark.parametrize("command", ["status", "top", "history"])
def test_with_no_daemon_a_report_says_so_and_exits_69(make_host, command):
    result = make_host().cli(command)
    assert (result.returncode, result.stdout) == (69, "")
    assert "gpuledger serve" in result.stderr


def test_on_a_short_terminal_top_still_names_its_tenants_and_counts_what_it_leaves_out(busy):
    for n in range(20):
        busy.client.create(f"w{n}", busy.gpus, bytes=GIB)
    console = Console(width=80, height=18, force_terminal=True, color_system=None)
    with console.capture() as captured:
        console.print(screen(busy.client.status(), {}, None, console))
    text = captured.get()
    assert len(text.splitlines()) <= 18
    assert "A chat 7.0" in text
    assert re.search(r"Queue: \d+ of 21 shown", text)
    assert "start_disturbed" in text
