"""compose.yaml and the Dockerfile: read by Compose itself, and their commands run in a sandbox."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from tests import fake_nvml
from tests.deploy import checks, image
from tests.deploy.sandbox import DEPLOY, Process, main_process, passes
from tests.harness import needs_namespaces
from tests.programs import program

FILE = DEPLOY / "compose" / "compose.yaml"


def compose_config(path):
    argv = [program("docker-compose"), "--file", path, "config", "--format", "json"]
    return subprocess.run(argv, capture_output=True, text=True, env={"PATH": os.defpath})


@pytest.fixture(scope="module")
def services():
    result = compose_config(FILE)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


class Project:
    def __init__(self, sandbox, services):
        self.sandbox, self.services = sandbox, services
        self.networks = {name: sandbox.network() for name in services}
        # A new volume is made like the folder that the first image to mount it has there.
        self.volumes = {
            mount["source"]: sandbox.folder(*image.FOLDERS[mount["target"]])
            for mount in services["gpuledger"]["volumes"]
        }

    def process(self, name):
        service = self.services[name]
        entrypoint, command = service["entrypoint"] or [], service["command"] or []
        built = "build" in service
        process = image.process(entrypoint, command) if built else Process(entrypoint + command)
        process.environ |= {k: v for k, v in service.get("environment", {}).items() if v}
        process.groups = list(map(int, service.get("group_add", [])))
        process.host_pids = service.get("pid") == "host"
        for mount in service["volumes"]:
            if mount["source"] in self.volumes:
                mounts = process.read_only if mount.get("read_only") else process.writable
                mounts[mount["target"]] = self.volumes[mount["source"]]
        return process

    def start(self, name, **changes):
        return self.sandbox.start(replace(self.process(name), **changes), self.networks[name])

    def is_healthy(self, name):
        check = self.services[name].get("healthcheck")
        return self.start(name, argv=check["test"][1:] if check else image.HEALTHCHECK).wait() == 0

    def up(self, *names):
        children = [self.start(name) for name in names]
        for name, child in zip(names, children, strict=True):
            passes(lambda name=name: self.is_healthy(name), child)
        return children


@pytest.fixture
def project(sandbox, services):
    return Project(sandbox, services)


def test_compose_rejects_a_misspelt_key(tmp_path):
    (tmp_path / "compose.yaml").write_text(FILE.read_text().replace("pid: host", "pids: host"))
    result = compose_config(tmp_path / "compose.yaml")
    assert result.returncode
    assert "pids" in result.stderr


def test_every_file_that_it_names_exists(services):
    build = services["gpuledger"]["build"]
    assert Path(build["context"], build["dockerfile"]) == DEPLOY / "Dockerfile"
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    binds = {mount["target"]: Path(mount["source"]) for mount in mounts if mount["type"] == "bind"}
    assert [path for path in binds.values() if not path.exists()] == []

    (provider,) = binds["/etc/grafana/provisioning"].glob("dashboards/*.yml")
    folder = yaml.safe_load(provider.read_text())["providers"][0]["options"]["path"]
    home = Path(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (binds[folder] / home.relative_to(folder)).exists()


def test_only_the_host_itself_can_reach_its_ports(services):
    assert {port["host_ip"] for s in services.values() for port in s["ports"]} == {"127.0.0.1"}


@needs_namespaces
def test_both_engines_start_clean_and_keep_their_leases_through_a_restart(project):
    assert not project.is_healthy("gpuledger")
    assert not project.is_healthy("chat")
    (daemon,) = project.up("gpuledger")
    chat, _ = project.up("chat", "coder")
    before = checks.settled(project.volumes["run"], 2)
    assert {name: lease["verdict"] for name, lease in before.items()} == {
        "chat": "clean",
        "coder": "clean",
    }
    for command in ("status", "doctor"):
        executed = project.start("gpuledger", argv=["gpuledger", command])
        assert executed.wait() == 0, executed.output

    main_process(daemon).terminate()
    assert daemon.wait() == 0
    project.up("gpuledger")
    assert checks.settled(project.volumes["run"], 2)["chat"]["id"] == before["chat"]["id"]
    main_process(chat).terminate()
    assert chat.wait() == 0


@needs_namespaces
def test_after_a_reboot_an_engine_that_comes_up_first_waits_for_the_daemon(project):
    never_published = project.start("chat")
    assert never_published.wait() == 2
    assert "gpuledger.pyz" in never_published.output

    project.up("gpuledger")[0].destroy()
    project.start("chat").says("waiting for a daemon")
    project.up("gpuledger")
    assert checks.settled(project.volumes["run"], 1)["chat"]["verdict"] == "clean"


@needs_namespaces
def test_an_engine_that_is_not_root_gets_in_by_the_group(project):
    project.up("gpuledger")
    outsider = project.start("chat", uid=2000, groups=[])
    assert outsider.wait() == 78
    assert f"--group-add {project.services['chat']['group_add'][0]}" in outsider.output
    project.start("chat", uid=2000).says("ready after")


@needs_namespaces
def test_the_daemon_stays_healthy_while_the_driver_hangs(project):
    (daemon,) = project.up("gpuledger")
    fake_nvml.set_faults(project.sandbox.host.node, hang=True)
    network = project.networks["gpuledger"]
    passes(lambda: network.get(10127, "/healthz") and not network.get(10127, "/readyz"), daemon)
    assert project.is_healthy("gpuledger")


@needs_namespaces
def test_prometheus_scrapes_the_daemon_and_loads_the_alerts(project):
    sandbox, service = project.sandbox, project.services["prometheus"]
    etc, network = sandbox.folder(), project.networks["gpuledger"]
    (etc / "hosts").write_text(f"127.0.0.1 {' '.join(project.services)}\n")
    process = Process([program("prometheus"), *service["command"]])
    process.read_only["/etc/hosts"] = etc / "hosts"
    for mount in service["volumes"]:
        source = Path(mount["source"])
        if mount["type"] == "volume":
            process.writable[mount["target"]] = sandbox.folder()
        else:
            is_config = source.name == "prometheus.yml"
            process.read_only[mount["target"]] = (
                checks.hurried(source, etc) if is_config else source
            )

    project.up("gpuledger")
    port = service["ports"][0]["target"]
    checks.scrapes_and_has_every_alert(sandbox.start(process, network), network, port)
