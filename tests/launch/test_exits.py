"""How a wrapped command's end reaches the daemon."""

import signal
import sys

import pytest

from gpuledger.units import GIB
from tests.harness import until
from tests.launch.driving import python, vllm

JOB = ("--name", "job", "--claim", "1GiB", "--ready-log", "up", "--")


def exits(bench, count=1):
    def found():
        entries = bench.client.history(kind="exit")["entries"]
        return entries if sum(entry["count"] for entry in entries) == count else None

    return until(found, pause_seconds=0.05)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("sys.exit(0)", ("stopped", 0, None)),
        ("sys.exit(3)", ("failed", 3, None)),
        ("os.kill(os.getpid(), signal.SIGKILL)", ("failed", 137, 9)),
        ("os.kill(os.getpid(), signal.SIGTERM)", ("stopped", 143, 15)),
    ],
)
def test_an_exit_is_recorded_with_its_status(bench, code, expected):
    bench.serve()
    bench.run(*JOB, *python(code)).wait()
    [entry] = exits(bench)
    assert (entry["outcome"], entry["status"], entry.get("signal")) == expected
    metrics = bench.request("GET", "/metrics")[2].decode()
    assert f'gpuledger_exits_total{{outcome="{expected[0]}"}} 1.0' in metrics


@pytest.mark.parametrize(
    ("number", "outcome"), [(signal.SIGTERM, "stopped"), (signal.SIGKILL, "unknown")]
)
def test_a_signal_to_the_wrapper_is_no_failure(bench, number, outcome):
    bench.serve()
    job = bench.run(*JOB, *python("print('up'); time.sleep(600)"))
    bench.lease("job", state="running")
    job.send_signal(number)
    assert exits(bench)[0]["outcome"] == outcome
    assert bench.client.status()["findings"] == []


def test_a_crash_loop_is_one_entry_and_one_finding_with_the_failure_from_its_log(bench):
    bench.serve()
    for _ in range(3):
        assert bench.run("--memory", "1GiB", "--", *vllm("asr")).wait() == 1
    [entry] = exits(bench, 3)
    assert (entry["count"], entry["failure"]) == (3, "no_kv_memory")
    [finding] = bench.client.history(kind="finding")["entries"]
    assert (finding["code"], finding["count"]) == ("engine_failed", 1)


def test_an_engine_that_dies_just_after_a_neighbour_grew_names_that_neighbour(bench):
    bench.serve()
    job = bench.run("--memory", "8GiB", "--", *vllm("chat"))
    worker = job.sees(r"EngineCore\S* pid=(\d+)")[1]
    bench.lease("chat", state="running")
    neighbour = bench.outsider("9GiB")
    bench.job("kill", "-KILL", worker)
    [entry] = exits(bench)
    assert [(m["pid"], m["bytes"]) for m in entry["disturbances"]] == [(neighbour.pid, 9 * GIB)]
    assert f"pid {neighbour.pid}" in entry["message"]
    assert entry["peak_bytes"] == {bench.gpus[0]: 8 * GIB + GIB // 2}


@pytest.mark.parametrize(
    ("code", "outcome"),
    [("1 / 0", "failed"), ("sys.exit(2)", "failed"), ("raise KeyboardInterrupt", "stopped")],
)
def test_a_python_lease_reports_how_its_block_ended(bench, code, outcome):
    bench.serve()
    program = f"import gpuledger, sys\nwith gpuledger.lease('job', memory='1GiB'): {code}"
    bench.job(sys.executable, "-c", program).wait()
    assert exits(bench)[0]["outcome"] == outcome


@pytest.mark.parametrize(("size", "is_warned"), [("20GiB", True), ("9GiB", False)])
def test_the_wrapper_warns_of_use_far_over_its_claim(bench, size, is_warned):
    bench.serve()
    hold = sys.executable, "-m", "gpuledger.sim", "hold", size
    job = bench.run("--name", "job", "--claim", "8GiB", "--ready-log", "holding", "--", *hold)
    bench.lease("job", state="running")
    job.stop()  # it polls once more as it stops
    assert ("uses 20.0 GiB and claims only 8.0 GiB" in job.err) == is_warned
    assert job.err.count("claims only") == is_warned
