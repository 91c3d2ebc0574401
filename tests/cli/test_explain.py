"""`gpuledger explain` as a person runs it."""

import gzip
import json
import os
import re
import socket
import subprocess
import sys
from datetime import date, timedelta

import pytest

from tests.explain import logs
from tests.harness import GPULEDGER, until


@pytest.fixture
def explain(tmp_path):
    def run(*args, stdin=b"", **env):
        env = os.environ | {"GPULEDGER_SOCKET": str(tmp_path / "none.sock")} | env
        command = [sys.executable, "-m", "gpuledger", "explain", *map(str, args)]
        done = subprocess.run(command, input=stdin, capture_output=True, env=env)
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return run


def test_a_file_and_stdin_give_one_answer_with_no_daemon_and_no_complaint(explain, tmp_path):
    packed = logs.ENCODINGS["gzip of utf-16"](logs.TOO_BIG)
    (tmp_path / "engine.log.1").write_bytes(packed)
    status, out, err = explain(tmp_path / "engine.log.1")
    assert (status, err) == (0, "")
    assert "1.25 GiB short" in out
    assert explain("-", stdin=packed) == explain(stdin=logs.TOO_BIG.encode()) == (0, out, "")


def test_json_has_one_entry_for_each_distinct_failure(explain):
    [failure] = json.loads(explain("--json", stdin=logs.NOT_FREE.encode() * 2)[1])["failures"]
    assert failure.keys() >= {"kind", "confidence", "cause", "figures", "advice", "count"}
    assert (failure["kind"], failure["confidence"]) == ("not_enough_free", "observed")
    assert (failure["count"], failure["figures"]["suggested_fraction"]) == (2, 0.65)


@pytest.mark.parametrize(
    ("path", "complaint"),
    [("/", "Is a directory"), ("no\x1b[2Jfile", "No such")],
)
def test_what_is_not_a_log_gets_one_plain_line(explain, path, complaint):
    status, out, err = explain(path)
    assert (status, out) == (1, "")
    assert complaint in err
    assert err[:-1].isprintable()


def test_a_gzip_that_breaks_off_is_explained_as_far_as_it_goes(explain):
    out = explain(stdin=gzip.compress(logs.TOO_BIG.encode())[:-12])[1]
    assert "no_kv_memory" in out
    assert "Only its beginning could be read" in out


def test_log_text_stays_plain_even_on_an_ascii_terminal(explain):
    log = logs.TOO_BIG.replace("example/chat", "\x1b]0;x\x07[bold]\u202e\xe9")
    status, out, _ = explain(stdin=log.encode(), PYTHONIOENCODING="ascii")
    assert status == 0
    assert out.startswith(r"\x1b]0;x\x07[bold]\u202e\xe9 failed")


def test_a_daemon_that_never_answers_does_not_stop_the_answer(explain, tmp_path):
    with socket.socket(socket.AF_UNIX) as frozen:
        frozen.bind(str(tmp_path / "s"))
        frozen.listen()
        answer = explain("--socket", tmp_path / "s", "--name", "chat", stdin=logs.TOO_BIG.encode())
    assert "no_kv_memory" in answer[1]
    assert (answer[0], answer[2]) == (0, "")


def fail_beside(host, outsider_size, fraction):
    """The log of a model engine that fails in its turn, while an outsider grows to this size."""
    outsider, gate = host.outsider("0"), host.folder / "gate"
    engine = [sys.executable, "-m", "gpuledger.sim", "vllm", "serve", "asr", "--port", "0"]
    engine += ["--gpu-memory-utilization", fraction, "--sim-load-seconds", "0", "--sim-gate", gate]
    options = ["--name", "asr", "--claim", fraction, "--retries", "0"]
    run = host.spawn(GPULEDGER, "run", *options, "--", *engine).says("Snapshot taken")
    outsider.hold(outsider_size)
    gate.touch()
    assert run.wait() == 1
    until(lambda: host.client.history(kind="turn")["entries"])
    return run.output, outsider


def only_failure(host, log, *flags):
    [failure] = json.loads(host.cli("explain", "--json", *flags, input=log).stdout)["failures"]
    assert failure["count"] == 1
    return failure


def test_the_history_names_a_neighbour_that_the_log_does_not_show(host):
    log, outsider = fail_beside(host, "8GiB", "0.35")
    failure = only_failure(host, log)
    assert (failure["kind"], failure["confidence"]) == ("no_kv_memory", "observed")
    assert f"pid {outsider.pid}" in failure["cause"]
    assert "took 8.0 GiB" in failure["cause"]

    another_day = re.sub(r" \d\d-\d\d ", f" {date.today() - timedelta(days=3):%m-%d} ", log)
    unstamped = re.sub(r" \d\d-\d\d \S+", "", log)
    assert only_failure(host, log, "--socket", host.folder / "none")["confidence"] == "likely"
    assert only_failure(host, another_day, "--name", "asr")["confidence"] == "likely"
    assert only_failure(host, unstamped)["confidence"] == "likely"
    assert only_failure(host, unstamped, "--name", "asr")["cause"] == failure["cause"]


def test_the_history_rules_a_race_out_and_gives_the_budget(host):
    failure = only_failure(host, fail_beside(host, "0", "0.1")[0])
    assert "rules out a race" in failure["cause"]
    assert failure["figures"]["budget_bytes"] == int(0.1 * host.gpu()["capacity_bytes"])
