"""status, top and history."""

import json
import os
import pty
import re
import sys
import time
from datetime import datetime, timedelta
from decimal import Decimal

import pytest
from rich.console import Console

from gpuledger.cli.history import parse_moment
from gpuledger.cli.views.filters import StatusFilter
from gpuledger.cli.views.screen import screen
from gpuledger.units import GIB
from tests import fake_nvml
from tests.daemon.holders import holder, running
from tests.daemon.test_tenants import tenant, unwrapped
from tests.harness import GPULEDGER, until
from tests.launch.driving import python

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


def used_column(text):
    end = re.search(r"^  GiB .* used", text, re.MULTILINE)[0]
    cells = re.findall(rf"^  .{{{len(end) - 9}}}([ \d]{{4}}\.\d\d)\b", text, re.MULTILINE)
    return list(map(Decimal, cells))


def test_status_rows_add_up_to_the_card_as_printed(busy):
    text = busy.cli("status").stdout
    *rows, capacity = used_column(text)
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
        r"chat was ready after .* with 3.00 GiB of KV cache, claiming 8.0 GiB. Verdict disturbed",
        text,
    )
    assert "Memory on GPU 0" in text
    earlier = busy.cli("history", "--around", f"{now - timedelta(hours=3):%H:%M}").stdout
    assert "No turns, starts, exits, refusals or findings." in earlier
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


@pytest.mark.parametrize("command", ["status", "top", "history", "events"])
def test_with_no_daemon_a_report_says_so_and_exits_69(make_host, command):
    result = make_host().cli(command)
    assert (result.returncode, result.stdout) == (69, "")
    assert "gpuledger serve" in result.stderr


def test_on_a_short_terminal_top_still_names_its_tenants_and_counts_what_it_leaves_out(busy):
    for n in range(20):
        busy.client.create(f"w{n}", busy.gpus, bytes=GIB)
    text = frame(busy.client.status(), 80, 18)
    assert len(text.splitlines()) <= 18
    assert "A chat 7.0" in text
    assert re.search(r"Queue: \d+ of 21 shown", text)
    assert "start_disturbed" in text


def words(result):
    assert (result.returncode, result.stderr) == (0, "")
    return " ".join(result.stdout.split())


def test_status_has_the_kv_cache_and_uses_a_wide_terminal(busy):
    narrow, wide = (busy.cli("status", env={"COLUMNS": n}).stdout for n in ("80", "200"))
    long_name = "a-very/long-name@" * 3
    assert f"  {long_name}\n" in narrow
    assert re.search(rf"{long_name} starting +4\.00", wide)
    assert re.search(r"chat +running +8\.00 +7\.0\d +3\.00  \w{12} disturbed", narrow)


def test_status_runs_from_the_launcher_with_the_standard_library_alone(busy):
    launcher = busy.folder / "run" / "gpuledger.pyz"
    child = busy.spawn(sys.executable, "-I", "-S", launcher, "status", "--url", busy.url)
    assert child.wait() == 0, child.output
    assert re.search(r"chat +running", child.output)


def test_a_name_or_a_gpu_narrows_the_status(make_host):
    host = make_host(32 * GIB, 32 * GIB)
    host.serve()
    chat = running(host, "chat", 4 * GIB, 3 * GIB, labels={"team": HOSTILE})
    running(host, "coder", 4 * GIB, 3 * GIB, gpu=1)
    for name in ("chat", chat.lease["id"]):
        text = words(host.cli("status", name))
        assert r"labels team=\x1b[2J" in text
        assert ("GPU 0" in text, "GPU 1" in text, "coder" in text) == (True, False, False)
    for command in ("status", "top"):
        text = words(host.cli(command, "--gpu", "1"))
        assert ("chat" in text, "coder" in text) == (False, True)
    narrowed = json.loads(host.cli("status", "coder", "--json").stdout)
    assert [gpu["index"] for gpu in narrowed["gpus"]] == [1]
    assert [lease["name"] for lease in narrowed["leases"]] == ["coder"]
    for args, status, fix in (["chta"], 78, "chat, coder"), (["--gpu=2"], 2, "GPU 0, GPU 1"):
        result = host.cli("status", *args)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1)
        assert fix in result.stderr

    chat.take(2 * GIB, gpu=1)
    until(lambda: len(host.gpu(1)["tenants"]) == 2)
    assert "chat running 0.00 2.00" in words(host.cli("status", "chat"))
    assert "did not claim this GPU" in words(host.cli("status", "--gpu", "1"))


def test_an_unwrapped_engine_is_shown_and_found_by_its_name(bench):
    bench.serve()
    unwrapped(bench, "asr")
    tenant(bench, "asr", starting=True)
    assert "asr starting 11.20 0.50 no lease, vllm, pid" in words(bench.cli("status"))
    assert "asr starting 11.20 0.50" in words(bench.cli("top"))
    bench.outsider("1GiB")
    until(lambda: len(bench.gpu()["tenants"]) == 2)
    bench.open("asr")
    tenant(bench, "asr", starting=False)
    assert "start_raced: asr" in words(bench.cli("status", "asr"))
    until(lambda: bench.client.history(kind="finding")["entries"])

    text = words(bench.cli("history", "asr"))
    assert re.search(r"start GPU 0: asr \(vllm.* took 1.0 GiB.* its share was 11.2 GiB", text)
    assert "finding GPU 0: start_raced" in text
    assert "No turns" in words(bench.cli("history", "as"))
    for flags, kinds in (["--kind=start"], ["start"]), (["--limit=1"], ["finding"]):
        found = json.loads(bench.cli("history", "--lease=asr", "--json", *flags).stdout)
        assert [entry["kind"] for entry in found["entries"]] == kinds


def test_history_tells_how_an_engine_ended(bench):
    bench.serve()
    bench.run("--name", "job", "--claim", "1GiB", "--", *python("sys.exit(3)")).wait()
    until(lambda: bench.client.history(kind="exit")["entries"])
    text = words(bench.cli("history", "--kind", "exit"))
    assert re.search("exit GPU 0: job failed with status 3.* Its claim was 1.0 GiB", text)
    assert "Verdict" not in text


def test_a_sleep_and_a_wake_read_as_such_in_history(host):
    engine = running(host, "chat", 8 * GIB, GIB)
    for number, size_bytes in (2, 2 * GIB), (3, 8 * GIB):
        engine.call("turn", bytes=size_bytes)
        host.lease("chat", state="starting", turn=number)
        engine.call("ready")
    until(lambda: len(host.client.history(kind="turn")["entries"]) == 3)
    text = words(host.cli("history", "chat"))
    assert "chat lowered its claim from 8.0 GiB to 2.0 GiB in turn 2" in text
    assert "chat raised its claim from 2.0 GiB to 8.0 GiB in turn 3" in text
    assert "chat claimed 8.0 GiB in turn 3" in words(host.cli("history", "--limit", "1"))


def test_a_reservation_is_a_row_and_a_lease_inside_it_counts_once(host):
    bursty = host.outsider("1GiB")
    host.client.reserve("bursty", host.gpus, bytes=4 * GIB, selectors=[f"pid:{bursty.pid}"])
    host.client.reserve("room", host.gpus, bytes=10 * GIB, selectors=["lease:chat"], seconds=28800)
    running(host, "chat", 8 * GIB, 6 * GIB)
    text, gpu = host.cli("status").stdout, host.gpu()
    *rows, capacity = used_column(text)
    assert sum(rows) == capacity
    text = " ".join(text.split())
    assert f"bursty reserved 4.00 1.00 for pid:{bursty.pid}" in text
    assert "room reserved 10.00 0.00 for lease:chat, 8 h left" in text
    assert re.search(r"\(14\.00 reserved\).* capacity 8\.00", text)
    bar = re.search(r"^\[(.*)\]$", host.cli("top").stdout, re.MULTILINE)[1]
    share = gpu["available_bytes"] / gpu["capacity_bytes"]
    assert bar.count(".") == pytest.approx(share * len(bar), abs=1)
    narrowed = json.loads(host.cli("status", "room", "--json").stdout)
    assert [entry["name"] for entry in narrowed["reservations"]] == ["room"]
    held = "bursty 1.0 GiB (4.0 GiB reserved)"
    until(lambda: held in words(host.cli("history", "--gpu", "0")), pause_seconds=0.5)


def test_status_shows_a_sleeper_and_how_a_waiter_will_be_placed(make_host):
    host = make_host(32 * GIB, 32 * GIB)
    host.serve()
    engine = holder(host).ask("chat", host.gpus[:1], bytes=8 * GIB).granted()
    engine.take(GIB).call("ready", kv_cache_bytes=6 * GIB)
    running(host, "coder", 8 * GIB, GIB, gpu=1)
    assert "asleep" not in words(host.cli("status"))
    assert "KV cache 6.00 GiB" in words(host.cli("status", "chat"))
    engine.call("turn", bytes=2 * GIB)
    host.lease("chat", state="starting", turn=2)
    engine.call("ready")
    fields = {"bytes": 31 * GIB, "wait_seconds": 600, "gpu_count": 1, "priority": 5}
    holder(host).ask("batch", host.gpus, **fields)
    text = words(host.cli("status"))
    assert re.search(r"chat asleep 2.00 1.00 \w+ wakes to 8.0 GiB", text)
    assert "KV cache 6.00 GiB when awake" in words(host.cli("status", "chat"))
    assert re.search(r"1\. batch \(\w+, any 1 of GPU 0, GPU 1, [\d.]+ s, priority 5\)", text)


def test_a_finding_whose_cause_has_gone_says_so(host):
    running(host, "chat", 4 * GIB, 3 * GIB)
    outsider = host.outsider("20GiB")
    until(lambda: host.client.status()["findings"])
    assert "clearing" not in words(host.cli("status"))
    outsider.hold("0GiB")
    until(lambda: not any(finding["holds"] for finding in host.client.status()["findings"]))
    assert "(clearing): at the time, pid" in words(host.cli("status"))


def frame(status, width, height):
    console = Console(width=width, height=height, force_terminal=True, color_system=None)
    with console.capture() as captured:
        console.print(screen(status, StatusFilter(), {}, None, console))
    return captured.get()


def test_top_shows_every_gpu_and_the_findings_of_a_large_node_or_counts_them(make_host):
    host = make_host(*[32 * GIB] * 8)
    host.serve()
    names = [f"Qwen/Qwen2.5-{n}B-Instruct" for n in range(8)]
    for gpu, name in enumerate(names):
        lease = host.client.create(name, [host.gpus[gpu]], bytes=GIB)
        host.lease(name, state="starting")
        if gpu:
            host.client.ready(lease["id"])
    host.outsider("31.9GiB", "--gpu", 7)
    until(lambda: host.client.status()["findings"])
    status = host.client.status()
    for width in 60, 80, 200:
        text = frame(status, width, 24)
        assert len(text.splitlines()) <= 24
        assert re.findall(r"^GPU (\d)", text, re.MULTILINE) == list("01234567")
        assert status["findings"][0]["code"] in text
    short = frame(status, 80, 10)
    assert len(short.splitlines()) <= 10
    assert re.search(r"GPUs: 3 of 8 shown.*Findings: 0 of \d shown", short, re.DOTALL)
    wide = frame(status, 200, 40)
    assert all(f"A {name} " in wide for name in names)
    assert wide.count("(starting)") == 1


def test_a_finding_says_which_of_several_gpus_it_is_about(make_host):
    host = make_host(32 * GIB, 32 * GIB)
    host.serve()
    run = "run", "--name", "job", "--gpus", "1", "--claim", "1GiB", "--"
    host.cli(*run, *python("sys.exit(3)"))
    until(lambda: host.client.status()["findings"])
    for command in ["status"], ["status", "job"], ["top"]:
        assert "engine_failed on GPU 1: job failed" in words(host.cli(*command))


def test_repeated_turns_do_not_date_a_change_of_claim_to_the_last(host):
    engine = running(host, "chat", 8 * GIB, GIB)
    for number in 2, 3:
        engine.call("turn", bytes=2 * GIB)
        host.lease("chat", state="starting", turn=number)
        engine.call("ready")
    until(lambda: host.client.history(kind="turn")["entries"][0]["count"] == 2)
    assert "chat claimed 2.0 GiB in turn 3" in words(host.cli("history", "chat"))
