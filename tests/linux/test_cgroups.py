"""Every runtime's form of cgroup path, and text that is none of them."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuledger.linux.cgroups import Workload, workload_of

ID = "3f2a9c1b7d4e" + "05" * 26
OUTER = "ab" * 32
UID = "7c1e02aa-94b3-4f6d-8a10-5d2e9b0c3f71"
U_I_D = UID.replace("-", "_")
USER = "/user.slice/user-1000.slice"
SLICE = f"/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{U_I_D}.slice"

PATHS = {
    "docker 3f2a9c1b7d4e": [
        f"/docker/{ID}",
        f"/system.slice/docker-{ID}.scope",
        f"/../docker-{ID}.scope",
        f"/docker/{OUTER}/docker/{ID}",
        f"/docker/{ID}/system.slice/inner.service",
    ],
    f"pod {UID}": [
        f"/kubepods/pod{UID}/{ID}",
        f"/kubepods/besteffort/pod{UID}/{ID}",
        f"/kubepods/burstable/pod{UID}/crio-{ID}",
        f"{SLICE}/cri-containerd-{ID}.scope",
        f"{SLICE}/crio-{ID}.scope/container",
        f"/kubepods.slice/kubepods-pod{U_I_D}.slice/docker-{ID}.scope",
        f"/system.slice/containerd.service/kubepods-pod{U_I_D}.slice:cri-containerd:{ID}",
        f"/docker/{OUTER}/kubelet/kubepods/pod{UID}/{ID}",
        f"/../../pod{UID}/{ID}",
    ],
    f"pod {'9d' * 16}": [f"/kubepods/burstable/pod{'9d' * 16}/{ID}"],
    "container 3f2a9c1b7d4e": [f"/../{ID}", f"/../cri-containerd-{ID}.scope", f"/../crio-{ID}"],
    "podman 3f2a9c1b7d4e": [
        f"/machine.slice/libpod-{ID}.scope",
        f"{USER}/user@1000.service/user.slice/libpod-{ID}.scope/container",
        f"/libpod_parent/libpod-{ID}",
    ],
    "slurm job 4711": [
        "/slurm/uid_1000/job_4711/step_0/task_0",
        "/slurm_gpu07/uid_1000/job_4711/step_batch",
        "/system.slice/slurmstepd.scope/job_4711/step_0/user/task_0",
        "/system.slice/gpu07_slurmstepd.scope/job_4711",
    ],
    "slurm job s8B2QQD04HM100": ["/system.slice/slurmstepd.scope/s8B2QQD04HM100/step_0"],
    "unit ollama.service": [
        "/system.slice/ollama.service",
        "/system.slice/ollama.service/workers",
        f"{USER}/user@1000.service/app.slice/ollama.service",
    ],
    "unit vllm@chat.service": ["/system.slice/system-vllm.slice/vllm@chat.service"],
    None: [
        "/",
        "/init.scope",
        f"{USER}/session-4.scope",
        f"{USER}/user@1000.service",
        f"{USER}/user@1000.service/app.slice/vte-spawn-1.scope",
        f"/machine.slice/libpod-conmon-{ID}.scope",
        f"/../crio-conmon-{ID}.scope",
        "/system.slice/slurmstepd.scope/system",
        f"/docker/{ID}0",
        "/system.slice/\x1b[31m.service",
    ],
}
CASES = [(path, name) for name, paths in PATHS.items() for path in paths]


@pytest.mark.parametrize("form", ["0::{}\n", "5:cpu,cpuacct:/\n4:memory:{}\n0::/\n"])
@pytest.mark.parametrize(("path", "name"), CASES)
def test_a_path_names_its_container(form, path, name):
    assert str(workload_of(form.format(path))) == str(name)


def test_a_job_beats_the_unit_that_another_hierarchy_shows():
    text = "3:memory:/slurm/uid_1/job_9/step_0\n1:name=systemd:/system.slice/slurmd.service\n"
    assert workload_of(text) == Workload("slurm job", "9")


PIECES = sorted({piece for path, _ in CASES for piece in re.split(r"([/:.-])", path)})


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(CASES), st.data())
def test_a_damaged_path_gives_nothing_or_a_short_printable_name(case, data):
    text = f"0::{case[0]}"
    for piece in data.draw(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=4)):
        at = data.draw(st.integers(0, len(text)))
        text = text[:at] + piece + text[at + data.draw(st.integers(0, 3)) :]
    name = (workload := workload_of(text)) and str(workload)
    assert name is None or re.fullmatch(
        r"(docker|podman|container|pod|slurm job|unit) [!-~]{1,255}", name
    )
