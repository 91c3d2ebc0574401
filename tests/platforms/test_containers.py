"""`gpuledger run -- docker run` from the host, and the wrapper in an image that has no Python."""

import json

import pytest

from gpuledger.units import GIB
from tests.platforms import docker, race
from tests.platforms.processes import Failed, eventually

FOLDER = "/srv/gpuledger-run"
# The daemon is in its container, so even the host takes the wrapper from the shared folder.
WRAPPER = f"python3 {FOLDER}/gpuledger.pyz run --socket {FOLDER}/gpuledger.sock"
SHARES = {"chat": 0.35, "coder": 0.25}
PORTS = {"chat": 8001, "coder": 8002}


class DockerRun(race.Platform):
    """Each engine is a unit that runs `docker run`. coder's user is not root."""

    def start(self, *names, protected=True, options="", flags=None):
        for name in names:
            user = "--uid nobody -p 'SupplementaryGroups=docker 10127'" * (name == "coder")
            sized = f"--gpu-memory-utilization {SHARES[name]}" if flags is None else flags
            self.node.run(f"""
                systemd-run --unit {name} --remain-after-exit {user} \\
                    --setenv GPULEDGER_DISABLE={int(not protected)} \\
                    -p StandardOutput=truncate:/srv/{name}.log -p KillMode=process \\
                    {WRAPPER} {options} -- docker run --rm --pull never --name {name} \\
                    --gpus device=0 -p 127.0.0.1:{PORTS[name]}:8000 {docker.VLLM} {name} {sized}
            """)

    def stop(self):
        self.node.run("systemctl stop chat coder || :; systemctl reset-failed")
        eventually(lambda: not self.containers())
        self.node.run("rm -f /srv/chat.log /srv/coder.log")

    def log(self, name):
        return self.node.run(f"cat /srv/{name}.log")

    def status(self):
        return json.loads(self.node.run("docker exec daemon gpuledger status --json"))

    def containers(self):
        return set(self.node.run("docker ps -a --format '{{.Names}}'").split()) & set(race.NAMES)

    def pid(self, name):
        return int(self.node.run(f"systemctl show {name} --value -p MainPID"))


@pytest.fixture(scope="module")
def daemon(docker_node):
    platform = DockerRun(docker_node)
    platform.open_gate()
    docker_node.run(f"""
        groupadd --force --gid 10127 gpuledger-containers
        install -d -o 10127 -g 10127 {FOLDER}
        docker run --detach --name daemon --pid host --cgroupns host --gpus all --read-only \\
            --cap-drop ALL --tmpfs /tmp --tmpfs /var/lib/gpuledger:uid=10127,mode=700 \\
            --env GPULEDGER_PIDS=trust --volume {FOLDER}:/run/gpuledger {docker.GPULEDGER}
    """)
    eventually(platform.status)
    yield platform
    platform.stop()
    docker_node.run("docker rm --force daemon")


@pytest.fixture
def host(daemon):
    daemon.stop()
    daemon.running()
    return daemon


def test_the_race_between_two_wrapped_docker_runs(host, report):
    race.check(host, report)
    (gpu,) = host.status()["gpus"]
    assert {(t["name"], t["kind"]) for t in gpu["tenants"]} == {(x, "lease") for x in race.NAMES}
    assert gpu["unleased_bytes"] == 0
    for name, lease in host.leases().items():
        assert lease["claimed_bytes"] == {gpu["uuid"]: int(SHARES[name] * gpu["capacity_bytes"])}
        assert lease["used_bytes"][gpu["uuid"]] > 4 * GIB


@pytest.mark.parametrize(
    "sign", ["--ready-port 8001", "--ready-url http://localhost:8001/health"], ids=["port", "url"]
)
def test_a_size_reaches_the_engine_and_a_published_port_shows_readiness(host, sign):
    with host.gate_closed():
        host.start("chat", options=f"--memory 0.3 {sign}", flags="")
        assert "adding --gpu-memory-utilization 0.30" in host.says("chat", race.AT_THE_GATE)
        eventually(lambda: host.leases()["chat"]["turn_seconds"] > 4)
        assert host.leases()["chat"]["state"] == "starting"
    host.says("chat", "ready after")


@pytest.mark.parametrize("victim", ["wrapper", "keeper", "client"])
def test_no_container_outlives_a_kill(host, victim):
    host.serving("coder")
    pid = host.pid("coder")
    for _ in range(["wrapper", "keeper", "client"].index(victim)):
        pid = int(host.node.run(f"pgrep --oldest --parent {pid}"))
    host.node.run(f"kill -KILL {pid}")
    eventually(lambda: not host.containers())
    host.running()


def test_control_a_container_outlives_a_killed_docker_run(host):
    host.start("chat", protected=False)
    host.says("chat", race.SERVING)
    host.node.run(f"kill -KILL {host.pid('chat')}")
    eventually(lambda: not host.pid("chat"))
    assert host.node.run("curl --silent --fail 127.0.0.1:8001/health; docker kill chat") == "chat\n"


def test_signals_and_the_exit_status_pass(host):
    script = "trap 'exit 7' TERM; echo waiting; while :; do sleep 0.1; done"
    with pytest.raises(Failed) as ended:
        host.node.run(f"""
            {WRAPPER} --claim 1GiB -- docker run --rm {docker.NO_PYTHON} sh -c "{script}" \\
                >/srv/out &
            until grep -q waiting /srv/out; do sleep 0.1; done
            kill $!; wait $!
        """)
    assert ended.value.status == 7


@pytest.mark.parametrize("mode", ["exec", "noexec"])
def test_the_wrapper_runs_in_an_image_that_has_no_python(host, report, mode):
    host.node.run(f"mkdir -p /srv/{mode}; mount --bind -o {mode} {FOLDER} /srv/{mode}")
    run = f"docker run --rm --user 1234 --group-add 10127 --volume /srv/{mode}:/run/gpuledger:ro"
    script = "if command -v python3; then exit 1; fi; env"
    entry = "/run/gpuledger/gpuledger" if mode == "exec" else "sh /run/gpuledger/gpuledger"
    bare = host.node.run(f"{run} {docker.NO_PYTHON} sh -c '{script}'")
    wrapped = host.node.run(f"""
        {run} {docker.NO_PYTHON} {entry} run --require-daemon --gpus 0 --claim 1GiB \\
            --ready-port 8080 -- sh -c '{script}; busybox httpd -f -p 8080 & sleep 3' 2>&1
    """)
    assert f"GPULEDGER_BYTES={GIB}" in wrapped
    assert "Nothing else moved" in wrapped
    added = {x.partition("=")[0] for x in set(wrapped.splitlines()) - set(bare.splitlines())}
    ours = ("gpuledger:", "GPULEDGER_", "CUDA_", "PYTHONUNBUFFERED", "HOSTNAME")
    assert all(name.startswith(ours) for name in added), added
    report.append(host.node.run(f"du -sh {FOLDER}/runtime-*").strip())
