"""What the wrapper says and does about a start that something disturbed."""

import re

import pytest

from tests.harness import until
from tests.launch.driving import vllm


@pytest.fixture
def outsider(bench):
    bench.serve()
    return bench.outsider("1GiB")


def disturbed(bench, outsider, size, *flags):
    """An engine whose solo cache is 6.5 GiB, while the outsider grows to `size`."""
    command = vllm("m", "--gpu-memory-utilization", "0.25", "--sim-gate", bench.gate("m"))
    job = bench.run(*flags, "--", *command)
    job.sees("Snapshot taken")
    outsider.hold(size)
    bench.open("m")
    return job


def test_the_verdict_names_the_mover_and_a_shrunk_engine_is_left_running(bench, outsider):
    job = disturbed(bench, outsider, "3GiB")
    job.sees(r"KV cache 4.50 GiB; the start was disturbed\n")
    assert re.search(
        rf"^gpuledger:   pid {outsider.pid} python.* took 2.0 GiB$", job.err, re.MULTILINE
    )
    assert job.stop() == 0
    assert "restarting" not in job.err


def test_restart_if_shrunk_gets_the_full_cache(bench, outsider):
    job = disturbed(bench, outsider, "3GiB", "--restart-if-shrunk")
    job.sees("KV cache 6.50 GiB; nothing else moved")
    assert job.err.count("restarting") == 1


def test_restart_if_shrunk_restarts_only_once(bench, outsider):
    command = vllm("m", "--gpu-memory-utilization", "0.25", "--sim-gate", bench.gate("m"))
    job = bench.run("--restart-if-shrunk", "--", *command)
    for start, size in enumerate(("3GiB", "5GiB"), start=1):
        until(lambda start=start: job.out.count("Snapshot taken") == start)
        outsider.hold(size)
        bench.open("m")
        until(lambda start=start: job.out.count("Available KV cache") == start)
        bench.gate("m").unlink()
    until(lambda: job.err.count("the start was disturbed") == 2)
    assert job.stop() == 0
    assert job.err.count("restarting") == 1


def test_a_start_that_fails_in_a_disturbed_turn_is_queued_again(bench, outsider):
    job = disturbed(bench, outsider, "9GiB")
    job.sees("KV cache 6.50 GiB; nothing else moved")
    assert "No available memory for the cache blocks" in job.out + job.err
    assert re.search(rf"retry 1 of 2\)\ngpuledger:   pid {outsider.pid} .* took 8.0 GiB", job.err)


def test_with_no_retries_it_fails_and_is_explained(bench, outsider):
    log = bench.folder / "termination-log"
    log.touch()
    job = disturbed(bench, outsider, "9GiB", "--retries", "0")
    assert job.wait() == 1
    assert "queued again" not in job.err
    assert str(outsider.pid) in log.read_text()
    assert job.err.endswith(log.read_text())


def test_a_start_that_fails_in_a_clean_turn_is_explained_and_not_retried(bench, outsider):
    job = bench.run("--", *vllm("m", "--gpu-memory-utilization", "0.25", "--sim-weights", "9GiB"))
    assert job.wait() == 1
    assert job.out.count("Available KV cache memory") == 1
    assert "failed: no_kv_memory" in job.err
    assert "disturbed turn" not in job.err


def test_a_job_that_fails_for_its_own_reasons_in_a_disturbed_turn_is_run_once(bench, outsider):
    script = f"echo begun; until [ -e {bench.gate('job')} ]; do sleep 0.02; done; exit 3"
    job = bench.run("--claim", "1GiB", "--", "sh", "-c", script)
    job.sees("begun")
    outsider.hold("3GiB")
    until(lambda: bench.gpu()["unleased_bytes"] == 3 << 30)
    bench.open("job")
    assert (job.wait(), job.out) == (3, "begun\n")
    assert "the start failed in a disturbed turn" in job.err
