"""The shipped Dockerfile and Compose file, under Docker."""

import json
import re

import pytest

from gpuledger import __version__
from gpuledger.units import GIB
from tests.platforms import docker, race
from tests.platforms.node import CLONE
from tests.platforms.processes import Failed, eventually

COMPOSE = (
    f"docker compose --progress quiet -f {CLONE}/deploy/compose/compose.yaml -f /srv/override.json"
)


class Compose(race.Platform):
    def compose(self, arguments):
        return self.node.run(f"{COMPOSE} {arguments}")

    def configure(self, *, protected=True):
        # The node is a PID namespace, and the stand-in for NVML gives that namespace's PIDs.
        services = {"gpuledger": {"environment": ["GPULEDGER_PIDS=trust"]}}
        if not protected:
            services |= {name: {"environment": ["GPULEDGER_DISABLE=1"]} for name in race.NAMES}
        self.node.disk.write("/srv/override.json", json.dumps({"services": services}))

    def up(self, *arguments):
        self.compose(f"up --detach --pull never {' '.join(arguments)}")

    def start(self, *names, protected=True):
        self.configure(protected=protected)
        self.up(*names)

    def stop(self):
        self.compose(f"rm --stop --force {' '.join(race.NAMES)}")

    def log(self, name):
        return self.node.run(f"docker logs gpuledger-{name}-1 2>&1")

    def status(self):
        return json.loads(self.gpuledger("status --json"))

    def gpuledger(self, arguments):
        return self.compose(f"exec -T gpuledger gpuledger {arguments}")

    def inspect(self, name):
        return json.loads(self.node.run(f"docker inspect gpuledger-{name}-1"))[0]

    def prometheus(self, path):
        url = f"http://127.0.0.1:9090/api/v1/{path}"
        return json.loads(self.node.run(f"curl --silent --fail '{url}'"))["data"]


@pytest.fixture(scope="module")
def project(docker_node):
    compose = Compose(docker_node)
    compose.configure()
    compose.open_gate()
    compose.up("--build", "--wait", "gpuledger", "prometheus")
    yield compose
    compose.compose("down --volumes")


@pytest.fixture
def compose(project):
    """The daemon and Prometheus, with no engines."""
    project.stop()
    project.running()
    project.release_reservations()
    return project


def test_the_race_under_docker_compose(compose, report):
    report.append(compose.node.run("docker version -f 'Docker {{.Server.Version}}'").strip())
    race.check(compose, report)
    for name in race.NAMES:
        eventually(lambda x=name: compose.inspect(x)["State"]["Health"]["Status"] == "healthy")
        assert compose.inspect(name)["RestartCount"] == 0


def test_prometheus_scrapes_the_daemon_by_its_services_name(compose):
    found = eventually(
        lambda: compose.prometheus("query?query=gpuledger_gpu_capacity_bytes")["result"]
    )
    assert [series["metric"]["instance"] for series in found] == ["gpuledger:10127"]


def test_an_upgrade_replaces_the_daemon_and_the_alerts_and_leaves_the_engines(compose):
    before = compose.serving(*race.NAMES)
    # Like `git pull`, `sed -i` puts new files in place of the old ones.
    compose.node.run(f"""
        cd {CLONE}
        sed -i 's/"{__version__}"/"99.0"/' gpuledger/__init__.py
        sed -i 's/GpuledgerLongQueue/GpuledgerNewerAlert/' deploy/prometheus/gpuledger.rules.yml
    """)
    compose.up("--build", "gpuledger", "prometheus", *race.NAMES)
    compose.compose("restart prometheus")
    assert eventually(compose.status)["daemon"]["version"] == "99.0"
    assert race.identities(compose.running(*race.NAMES)) == race.identities(before)
    assert "GpuledgerNewerAlert" in str(eventually(lambda: compose.prometheus("rules")))


def test_a_killed_containers_lease_ends_and_its_neighbours_stays(compose):
    before = compose.serving(*race.NAMES)
    assert before["coder"]["liveness"] == "pidfd"
    compose.compose("kill coder")
    assert compose.running("chat")["chat"]["id"] == before["chat"]["id"]


def test_a_container_with_no_lease_is_named_as_the_cause_of_a_disturbed_start(compose):
    def holds():
        return "holding" in compose.node.run("docker logs notebook")

    with compose.gate_closed():
        compose.start("chat")
        compose.says("chat", race.AT_THE_GATE)
        notebook = compose.node.run(
            "docker run --detach --name notebook --env PYTHONPATH=/opt/model-engine"
            f" --entrypoint python3 {docker.VLLM} -m gpuledger.sim hold 3GiB"
        )
        eventually(holds)
    lease = compose.running("chat")["chat"]
    compose.node.run("docker rm --force notebook")
    assert lease["verdict"] == "disturbed"
    movers = {x["container"]: round(x["bytes"] / GIB) for x in lease["disturbances"]}
    assert movers == {f"docker {notebook[:12]}": 3}


def test_a_containers_use_counts_inside_its_reservation(compose):
    notebook = compose.node.run(
        "docker run --detach --name notebook --env PYTHONPATH=/opt/model-engine"
        f" --entrypoint python3 {docker.VLLM} -m gpuledger.sim hold 3GiB"
    )
    try:
        compose.check_reservation(f"container:{notebook.strip()}", f"container:{'0' * 12}")
    finally:
        compose.node.run("docker rm --force notebook")


def test_an_engine_that_is_not_root_needs_the_sockets_group(compose):
    def claim(options):
        return compose.node.run(
            f"docker run --rm --user 1234 --cap-drop ALL {options}"
            f" --volume gpuledger_run:/run/gpuledger:ro --entrypoint python3 {docker.VLLM}"
            " /run/gpuledger/gpuledger.pyz run --claim 1GiB -- printenv GPULEDGER_BYTES"
        )

    assert int(claim("--group-add 10127")) == GIB
    with pytest.raises(Failed, match="10127") as refusal:
        claim("")
    assert refusal.value.status == 78


def test_after_a_reboot_the_engines_take_turns_whichever_container_is_first(compose):
    before = compose.serving(*race.NAMES)
    compose.node.power_off()
    compose.node.boot()
    for name in race.NAMES:
        eventually(lambda x=name: len(re.findall("ready after", compose.log(x))) == 2)
    for name, lease in compose.running(*race.NAMES).items():
        assert lease["id"] != before[name]["id"]
        assert lease["verdict"] == "clean"
        assert lease["kv_cache_bytes"] == before[name]["kv_cache_bytes"] > 0
