"""Who may make another process a member of a lease."""

import os

import pytest

from gpuledger.client import ApiError
from gpuledger.core.effects import Rejected
from gpuledger.daemon.http import auth
from gpuledger.daemon.http.auth import Peer
from gpuledger.linux import proc
from gpuledger.units import GIB
from tests.harness import needs_root

STRANGER = Peer(os.getpid(), uid=os.geteuid() + 4321)
DOCKER = f"0::/system.slice/docker-{'3f2a9c1b7d4e':0<64}.scope\n".encode()


def test_a_named_process_becomes_a_member_of_one_lease_only(bench):
    bench.cards(8 * GIB, 8 * GIB).serve()
    for gpu, name in enumerate("ab"):
        bench.gated(name, "--gpus", gpu, "--claim", "1GiB").sees("started")
    outsider, a, b = bench.outsider("2GiB"), bench.lease("a"), bench.lease("b")
    bench.client.join(a["id"], pid=outsider.pid)
    bench.lease("a", used_bytes={bench.gpus[0]: 2 * GIB})
    for pid, why in ((outsider.pid, "another lease's"), (1, "older"), (2**22, "no process")):
        with pytest.raises(ApiError, match=why):
            bench.client.join(b["id"], pid=pid)


@needs_root
@pytest.mark.parametrize(
    ("contained", "mode", "is_allowed"),
    [(0, 0o660, False), (1, 0o660, True), (2, 0o660, False), (1, 0o640, False), (1, None, True)],
)
def test_another_users_process_must_lead_a_container_of_a_runtime_that_the_caller_can_use(
    spawn, monkeypatch, tmp_path, contained, mode, is_allowed
):
    door = tmp_path / "docker.sock"  # its group is the caller's
    monkeypatch.setattr(auth, "DOCKER_SOCKET", str(door))
    if mode:
        door.touch()
        door.chmod(mode)
    pid, read_file = spawn("sh", "-c", "echo; exec cat").pid, proc.read_file
    inside = [pid, os.getpid()][:contained]

    def with_cgroups(pid, name):
        return DOCKER * (pid in inside) if name == "cgroup" else read_file(pid, name)

    monkeypatch.setattr(proc, "read_file", with_cgroups)
    if is_allowed:
        assert STRANGER.member(pid, ()) == proc.identify(pid)
    else:
        with pytest.raises(Rejected, match="another user's"):
            STRANGER.member(pid, ())
