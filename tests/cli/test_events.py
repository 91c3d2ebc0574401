"""`gpuledger events`, as a process beside a real daemon."""

import json
import signal
import subprocess

from gpuledger.units import GIB
from tests.daemon.holders import holder
from tests.harness import GPULEDGER, until
from tests.launch.driving import python


def listening(job, times=1):
    """Wait until it has connected, and has its stream open."""
    until(lambda: job.out.count("connected, with") == times)
    return job


def test_each_change_is_a_line_of_text_or_of_json(bench):
    bench.serve()
    text, data = (listening(bench.job(GPULEDGER, "events", *flag)) for flag in ([], ["--json"]))
    engine, other = holder(bench).ask("chat", bench.gpus, bytes=8 * GIB), holder(bench)
    other.eval("open('/proc/self/comm', 'w').write('\\x1b[2J\\nx')")
    other.take(2 * GIB)
    engine.call("ready")
    bench.run("--name", "big", "--claim", "30GiB", "--wait", "0s", "--", "true").wait()
    engine.call("release", freed=True)
    bench.run("--name", "job", "--claim", "1GiB", "--", *python("sys.exit(3)")).wait()
    for pattern in (
        r"lease +GPU 0: chat \(\w+\) starting: ",
        r"turn +GPU 0: chat was ready .* claiming 8.0 GiB.*\\x1b\[2J\\nx took 2.0 GiB",
        r"warning +GPU 0: start_disturbed: ",
        r"cleared +GPU 0: start_disturbed: ",
        r"lease +GPU 0: big \(\w+\) refused: ",
        r"exit +GPU 0: job failed with status 3",
    ):
        text.sees(pattern)
    assert all(line.isprintable() for line in text.out.splitlines())
    data.sees("engine_failed.*\n")
    events = [json.loads(line) for line in data.out.split("\n")[:-1]]
    assert {event["event"] for event in events} == {"connected", "lease", "finding", "entry"}
    assert {e["kind"] for e in events if e["event"] == "entry"} == {"turn", "refusal", "exit"}


def test_a_reservation_is_shown_as_it_is_made_and_as_it_ends(bench):
    bench.serve()
    job = listening(bench.job(GPULEDGER, "events"))
    bench.client.reserve("room", bench.gpus, bytes=GIB, seconds=0.1)
    job.sees(r"GPU 0: room \(operator\) holds 1.0 GiB")
    job.sees("room .* has ended: its time is up")


def test_it_follows_the_daemon_through_a_restart_and_ends_quietly_on_ctrl_c(bench):
    bench.serve()
    job = listening(bench.job(GPULEDGER, "events"))
    bench.daemon.destroy()
    job.sees("daemon +disconnected")
    bench.serve()
    listening(job, 2)
    holder(bench).ask("chat", bench.gpus, bytes=GIB)
    job.sees("chat .* starting")
    job.send_signal(signal.SIGINT)
    assert (job.wait(), job.err, job.out.count("disconnected")) == (130, "", 1)


def test_it_ends_with_its_reader_though_nothing_happens(bench):
    bench.serve()
    job = bench.job(GPULEDGER, "events", stdout=subprocess.PIPE)
    assert b"connected" in job.stdout.readline()
    job.stdout.close()
    assert (job.wait(60), job.err) == (141, "")


def test_a_refused_wake_is_a_refusal(bench):
    bench.serve()
    job = listening(bench.job(GPULEDGER, "events"))
    engine = holder(bench).ask("chat", bench.gpus, bytes=GIB).granted()
    engine.call("ready")
    bench.outsider("20GiB")
    bench.cli("turn", "chat", "--claim", "20GiB", "--wait", "0s", "--", "true")
    bench.client.reserve("last", bench.gpus, bytes=GIB)
    job.sees("last .* holds")
    assert "refusal  GPU 0: no room for chat" in job.out
