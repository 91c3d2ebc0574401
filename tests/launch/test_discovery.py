"""How the wrapper finds its GPUs when its own NVML fails."""

import json

import psutil
import pytest

from gpuledger.gpus.nvidia.discovery import CHILD_NAME
from gpuledger.sim import SimulatedNode
from gpuledger.units import GIB
from tests import fake_nvml
from tests.harness import until

ALONE = ("--connect-timeout", "0", "--claim", "1GiB", "--gpus", "1")
NO_NVML = {"LD_LIBRARY_PATH": ""}


def test_a_running_engine_registers_once_its_own_nvml_works_again(bench):
    bench.cards(32 * GIB, 32 * GIB)
    fake_nvml.set_faults(bench.node, init_error=fake_nvml.DRIVER_NOT_LOADED)
    bench.gated("job", *ALONE).sees("started")
    fake_nvml.set_faults(bench.node)
    bench.serve()
    assert bench.lease("job", state="starting")["gpus"] == [bench.gpus[1]]


@pytest.mark.fresh_clients
def test_a_retry_that_hangs_delays_no_signal_and_is_not_the_commands_leftover(bench):
    bench.cards(32 * GIB, 32 * GIB).serve()
    broken = SimulatedNode.create(bench.folder / "broken", [GIB])
    fake_nvml.set_faults(broken, init_error=fake_nvml.DRIVER_NOT_LOADED)
    job = bench.gated("job", *ALONE, env={"GPULEDGER_SIM_DIR": str(broken.directory)})
    job.sees("started")
    fake_nvml.set_faults(broken, hang_in_init=True)
    before = fake_nvml.inits(broken)
    until(lambda: fake_nvml.inits(broken) > before)
    (keeper,) = psutil.Process(job.pid).children()
    (child,) = (process for process in keeper.children() if process.name() == CHILD_NAME)
    job.terminate()
    assert job.wait(10) == 143
    assert "left behind" not in job.err
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_a_uuid_in_the_daemons_list_is_matched_in_either_case(bench):
    bench.cards(32 * GIB, 32 * GIB).serve()
    fake_nvml.set_faults(bench.node, 1, lost=True)
    until(lambda: bench.gpu(1)["stale"])
    healthy, lost = (
        bench.run("--dry-run", "--json", "--gpus", uuid.upper(), "--", "true", env=NO_NVML)
        for uuid in bench.gpus
    )
    assert (healthy.wait(), json.loads(healthy.out)["gpus"]) == (0, bench.gpus[:1])
    lost.wait()
    assert "is not a GPU here" not in lost.err
    assert json.loads(lost.out)["gpus"] == []


def test_gpus_all_hides_no_gpu_when_none_can_be_listed(bench):
    env = NO_NVML | {"CUDA_VISIBLE_DEVICES": "1"}
    job = bench.alone(
        "--gpus", "all", "--", "sh", "-c", "echo ${CUDA_VISIBLE_DEVICES-unset}", env=env
    )
    assert (job.wait(), job.out) == (0, "unset\n"), job.err
