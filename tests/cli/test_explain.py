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

from gpuledger.client import LedgerError
from gpuledger.sim import REPORT_CAPACITY_BYTES
from gpuledger.units import GIB
from tests.explain import logs
from tests.harness import GPULEDGER, until
from tests.launch.driving import cache_gib, vllm
from tests.released.versions import RELEASES, Version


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


def test_the_cards_size_turns_a_guess_into_a_figure(explain):
    log = logs.vllm("non-default args: {'gpu_memory_utilization': 0.6}") + logs.TOO_BIG
    out = explain("--card", "24GiB", stdin=log.encode())[1]
    assert "1. Raise to --gpu-memory-utilization 0.70" in out
    for size in ("0.5", "rest", "0GiB", "24"):
        status, _, err = explain("--card", size, stdin=log.encode())
        assert (status, err.count("\n")) == (2, 1)
        assert "GiB" in err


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
    assert failure["figures"]["total_bytes"] == host.gpu()["capacity_bytes"]


def test_a_daemon_that_predates_unwrapped_starts_still_gives_its_turns(host, tmp_path):
    Version.unpack(RELEASES["0.1.0"], tmp_path).serve(host)
    with pytest.raises(LedgerError):
        host.client.history(kind="start")
    assert "took 8.0 GiB" in only_failure(host, fail_beside(host, "8GiB", "0.35")[0])["cause"]


def race_unwrapped(bench):
    """The logs of two engines that load together: the aligner dies, and asr loses cache."""

    def holds(name, least_bytes):
        def used_bytes():
            return sum(row["used_bytes"] for row in bench.gpu()["tenants"] if row["name"] == name)

        until(lambda: used_bytes() >= least_bytes, pause_seconds=0.05)

    bench.cards(REPORT_CAPACITY_BYTES).serve()
    jobs = {}
    for name, fraction in (("aligner", 0.2), ("asr", 0.35)):
        gates = ["--sim-gate", bench.gate(name), "--sim-profile-gate", bench.gate(f"{name}-loaded")]
        jobs[name] = bench.job(*vllm(name, "--gpu-memory-utilization", fraction, *gates))
        jobs[name].sees("Snapshot taken")
        holds(name, 1)
    bench.open("asr", "aligner")
    holds("asr", 4 * GIB)
    holds("aligner", 2 * GIB)
    bench.open("asr-loaded")
    jobs["asr"].sees("Starting vLLM server")
    holds("asr", 7 * GIB)
    bench.open("aligner-loaded")
    assert jobs["aligner"].wait() == 1
    until(lambda: len(bench.client.history(kind="start")["entries"]) == 2)
    return jobs["aligner"], jobs["asr"]


def test_the_history_names_the_neighbours_of_engines_that_nobody_wrapped(bench):
    aligner, asr = race_unwrapped(bench)
    no_daemon = ["--socket", bench.folder / "none"]

    def survivor(*flags):
        [start] = json.loads(bench.cli("explain", "--json", *flags, input=asr.out).stdout)["starts"]
        return start

    failure = only_failure(bench, aligner.out)
    assert (failure["memory"], failure["confidence"]) == ("a neighbour's", "observed")
    assert "(engine asr" in failure["cause"]
    assert ["gpuledger run --" in step for step in failure["advice"]] == [True]
    assert only_failure(bench, aligner.out, "--name", "aligner") == failure
    assert "weights" in only_failure(bench, aligner.out, *no_daemon)["memory"]

    [warning] = survivor()["warnings"]
    lost_gib = float(re.search(r"engine aligner.* lost about (\S+) GiB", warning)[1])
    assert lost_gib == pytest.approx(4.72 - cache_gib(asr), rel=0.2)
    assert survivor(*no_daemon)["warnings"] == []
