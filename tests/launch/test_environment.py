"""An environment that the bare command accepts does not stop the wrapped command."""

import os
import sys

import pytest

from tests.harness import GPULEDGER

pytestmark = pytest.mark.fresh_clients


@pytest.mark.parametrize("bypass", [[], ["GPULEDGER_DISABLE=1"]], ids=["wrapped", "bypassed"])
@pytest.mark.parametrize("entry", ["=x", "=", "==x"])
def test_a_variable_with_no_name_does_not_stop_the_command(make_host, entry, bypass):
    wrapper = "env", entry, "KEPT=yes", *bypass, GPULEDGER, "run", "--connect-timeout=0s"
    child = make_host().spawn(*wrapper, "--", "printenv", "KEPT")
    assert child.wait() == 0, child.output
    assert "yes" in child.output.splitlines()


def test_the_commands_own_env_prefix_may_set_a_variable_with_no_name(make_host):
    child = make_host().spawn(GPULEDGER, "run", "--connect-timeout=0s", "--", "env", "=x", "env")
    assert child.wait() == 0, child.output
    assert "=x" in child.output.splitlines()


def test_names_and_values_that_are_not_utf8_reach_the_command_unchanged(make_host):
    wrapper = "env", os.fsdecode(b"caf\xe9=\xff"), GPULEDGER, "run", "--connect-timeout=0s"
    check = r"import os; assert os.environb[b'caf\xe9'] == b'\xff'"
    child = make_host().spawn(*wrapper, "--", sys.executable, "-c", check)
    assert child.wait() == 0, child.output


@pytest.mark.parametrize("limit_kib", [100_000, 200_000, 300_000, 400_000])
def test_a_limit_on_address_space_does_not_stop_the_command(bench, limit_kib):
    bench.serve()
    limited = "sh", "-c", f'ulimit -v {limit_kib}; exec "$@"', "sh"
    job = bench.gated("job", "--claim", "1GiB", prefix=limited)
    bench.open("job")
    job.sees("ready after")
    assert "Traceback" not in job.err


def test_a_label_that_is_not_utf8_is_spelled_out(bench):
    bench.serve()
    label = os.fsdecode(b"team=caf\xe9")
    bench.gated("job", "--label", label, env={"POD_NAME": os.fsdecode(b"\xff")}).sees("started")
    assert bench.lease("job")["labels"] == {"team": "caf\\xe9", "pod": "\\xff"}


@pytest.mark.parametrize(
    ("count", "kept"), [(14, {"pod", "namespace"}), (15, {"pod"}), (16, set())]
)
def test_a_pods_labels_give_way_to_the_users(bench, count, kept):
    bench.serve()
    keys = {f"k{number}" for number in range(count)}
    pod = {"POD_NAME": "chat-0", "POD_NAMESPACE": "serving"}
    bench.gated("job", *(f"--label={key}=v" for key in keys), env=pod).sees("started")
    assert set(bench.lease("job")["labels"]) == keys | kept


def test_a_command_that_is_shown_no_gpu_runs_with_no_lease_and_waits_for_nobody(bench):
    bench.serve()
    bench.gated("slow").sees("started")
    job = bench.run(
        "--", "env", "CUDA_VISIBLE_DEVICES=", "sh", "-c", "echo ${GPULEDGER_LEASE-none}"
    )
    assert (job.wait(), job.out) == (0, "none\n")
    assert job.err == "gpuledger: no GPU is visible to command, so it runs with no lease\n"
