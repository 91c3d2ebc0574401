"""The shipped installer and units, under systemd as PID 1."""

import json
import re

import pytest

from gpuledger import __version__
from tests import fake_nvml
from tests.platforms import race
from tests.platforms.node import CARD, CLONE, Disk, Node
from tests.platforms.processes import Failed, eventually
from tests.platforms.supplies import REPOSITORY

INSTALL = f"{CLONE}/deploy/systemd/install"
UNITS = "/etc/systemd/system"
# The share and port of each copy of the example unit.
ENGINES = {"chat": (0.35, 8000), "coder": (0.25, 8001), "big": (0.9, 8002)}


class Systemd(race.Platform):
    def install(self):
        self.node.run("useradd --system vllm")
        self.configure()
        self.node.run(f"{INSTALL} --with-prometheus")

    def configure(self, *settings):
        # The node is a PID namespace, and the stand-in for NVML gives that namespace's PIDs.
        lines = ("GPULEDGER_PIDS=trust", *settings)
        self.node.disk.write("/etc/default/gpuledger", "\n".join(lines) + "\n")

    def start(self, *names, protected=True, setting=""):
        example = (self.node.disk / f"{CLONE}/deploy/systemd/vllm-chat.service").read_text()
        if not protected:
            setting = "Environment=GPULEDGER_DISABLE=1\nType=exec"
        for name in names:
            share, port = ENGINES[name]
            unit = example.replace("--name chat", f"--name {name}")
            unit = unit.replace("0.35", str(share)).replace("8000", str(port))
            self.node.disk.write(f"{UNITS}/vllm-{name}.service", f"{unit}[Service]\n{setting}\n")
        units = " ".join(f"vllm-{name}" for name in names)
        self.node.run(f"systemctl enable {units}; systemctl start --no-block {units}")

    def stop(self):
        self.node.run(f"""
            systemctl stop 'vllm-*'
            find {UNITS} -name 'vllm-*' -delete
            systemctl daemon-reload
            systemctl reset-failed
            journalctl --sync
        """)
        self._cursor = self.node.run("journalctl --lines 0 --show-cursor").split()[-1]

    def log(self, name):
        return self.journal(f"--unit vllm-{name}")

    def journal(self, options):
        return self.node.run(f"journalctl --output cat --after-cursor '{self._cursor}' {options}")

    def status(self):
        return json.loads(self.gpuledger("status --json"))

    def gpuledger(self, arguments):
        return self.node.run(f"gpuledger {arguments}")

    def unit(self, name):
        """A unit's properties."""
        return dict(x.split("=", 1) for x in self.node.run(f"systemctl show {name}").splitlines())

    def reaches(self, name, **properties):
        """Wait for a unit to have these properties, and return all that it then has."""

        def reached():
            unit = self.unit(name)
            return properties.items() <= unit.items() and unit

        return eventually(reached)

    def get(self, url):
        return self.node.run(f"curl --silent --show-error --fail --location '{url}'")

    def reboot(self):
        self.node.power_off()
        self.node.boot()


@pytest.fixture(scope="module")
def installed():
    with Node(Disk("systemd")) as node:
        systemd = Systemd(node)
        systemd.install()
        yield systemd


@pytest.fixture
def systemd(installed):
    """The node with a healthy driver, a fresh daemon and no engines."""
    fake_nvml.set_faults(installed.node.disk.card)
    installed.configure()
    installed.open_gate()
    installed.stop()
    installed.node.run("systemctl restart gpuledger")
    installed.running()
    installed.release_reservations()
    return installed


def test_the_race_under_systemd(systemd, report):
    report.append(systemd.node.run("systemctl --version").splitlines()[0])
    race.check(systemd, report)
    for name in race.NAMES:
        systemd.reaches(f"vllm-{name}", ActiveState="active", NRestarts="0")


@pytest.mark.parametrize(
    ("event", "restarts"),
    [
        pytest.param("restart", "0", id="restarted"),
        pytest.param("kill --kill-whom=main --signal=KILL", "1", id="killed"),
        pytest.param("kill --kill-whom=main --signal=STOP", "1", id="frozen"),
    ],
)
def test_engines_keep_their_leases_when_the_daemon_is(systemd, event, restarts):
    before = systemd.serving(*race.NAMES)
    systemd.node.run(f"systemctl {event} gpuledger")
    systemd.reaches("gpuledger", ActiveState="active", NRestarts=restarts)
    assert race.identities(systemd.running(*race.NAMES)) == race.identities(before)


def test_a_queued_engine_outlasts_its_start_timeout(systemd):
    with systemd.gate_closed():
        systemd.start("chat")
        systemd.says("chat", race.AT_THE_GATE)
        systemd.start("coder", setting="TimeoutStartSec=10")
        eventually(lambda: systemd.leases().get("coder", {}).get("state_seconds", 0) > 15)
        assert "waiting for chat" in systemd.unit("vllm-coder")["StatusText"]
    systemd.reaches("vllm-coder", ActiveState="active", NRestarts="0")


def test_stopping_a_queued_engine_is_not_a_failure(systemd):
    with systemd.gate_closed():
        systemd.start("chat")
        systemd.says("chat", race.AT_THE_GATE)
        systemd.start("coder")
        systemd.says("coder", race.QUEUED)
        systemd.node.run("systemctl stop vllm-coder")
    assert systemd.unit("vllm-coder")["ActiveState"] == "inactive"
    systemd.running("chat")


def test_an_engine_with_no_room_is_retried_until_there_is_room(systemd):
    systemd.serving("chat")
    systemd.start("big", setting="RestartSec=1")
    systemd.says("big", "status=75")
    systemd.node.run("systemctl stop vllm-chat")
    eventually(lambda: re.search(r"chat .* reservation", systemd.log("big")))  # its room is kept
    systemd.gpuledger("release chat")
    systemd.reaches("vllm-big", ActiveState="active")


def test_a_units_use_counts_inside_its_reservation_which_survives_a_reboot(systemd):
    hold = "/opt/gpuledger/bin/python -m gpuledger.sim hold 3GiB"
    systemd.node.run(f"systemd-run --unit bursty --setenv GPULEDGER_SIM_DIR={CARD} {hold}")
    systemd.check_reservation("unit:bursty.service", "unit:other.service")
    systemd.reboot()
    assert [x["name"] for x in eventually(systemd.status)["reservations"]] == ["bursty"]


def test_an_engine_that_can_never_fit_is_not_retried(systemd):
    systemd.configure("GPULEDGER_RESERVE=8GiB")
    systemd.node.run("systemctl restart gpuledger")
    systemd.start("big")
    assert systemd.reaches("vllm-big", ExecMainStatus="78")["ActiveState"] == "failed"


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("GPULEDGER_RESERVE=lots", "GPULEDGER_RESERVE"),
        ("GPULEDGER_SOCKET_GROUP=nobodys", "there is no group"),
        ("GPULEDGER_SOCKET_GROUP=video", "add the daemon's user to that group"),
    ],
)
def test_a_bad_setting_stops_the_unit_and_is_named(systemd, setting, advice):
    systemd.configure(setting)
    with pytest.raises(Failed):
        systemd.node.run("systemctl restart gpuledger")
    daemon = systemd.unit("gpuledger")
    assert (daemon["ActiveState"], daemon["NRestarts"]) == ("failed", "0")
    eventually(lambda: advice in systemd.journal("--unit gpuledger"))


def test_the_socket_goes_to_a_group_that_the_daemon_has_joined(systemd):
    systemd.configure("GPULEDGER_SOCKET_GROUP=render")
    systemd.node.run("groupadd --force render; usermod -aG render gpuledger")
    systemd.node.run("systemctl restart gpuledger")
    status = "setpriv --reuid=vllm --regid=vllm --groups={} gpuledger status"
    systemd.node.run(status.format("render"))
    with pytest.raises(Failed, match="render"):
        systemd.node.run(status.format("gpuledger"))


def test_the_manuals_addresses_answer_and_lead_to_the_alerts(systemd):
    eventually(lambda: systemd.get("http://127.0.0.1:10128/-/ready"))
    manual = (REPOSITORY / "docs" / "systemd.md").read_text()
    pages = {url: systemd.get(url) for url in re.findall(r"`(http://127\S+)`", manual)}
    (prometheus,) = (page for url, page in pages.items() if ":10128" in url)
    alerts = re.search(r'href="(\S+)">Alerts<', prometheus)[1]
    assert "GpuledgerDaemonMissing" in systemd.get(f"http://127.0.0.1:10128{alerts}")
    query = "http://127.0.0.1:10128/api/v1/query?query=gpuledger_gpu_capacity_bytes"
    eventually(lambda: json.loads(systemd.get(query))["data"]["result"])


def test_running_the_installer_again_upgrades_the_daemon_and_the_alerts(systemd):
    before = systemd.serving(*race.NAMES)
    systemd.node.run(f"""
        cp -a {CLONE} /srv/newer
        cd /srv/newer
        sed -i 's/"{__version__}"/"99.0"/' gpuledger/__init__.py
        sed -i 's/GpuledgerLongQueue/GpuledgerNewerAlert/' deploy/prometheus/gpuledger.rules.yml
        deploy/systemd/install
    """)
    assert systemd.status()["daemon"]["version"] == "99.0"
    assert race.identities(systemd.running(*race.NAMES)) == race.identities(before)
    rules = eventually(lambda: systemd.get("http://127.0.0.1:10128/api/v1/rules"))
    assert "GpuledgerNewerAlert" in rules


def test_a_reboot_stops_the_daemon_last_and_brings_the_engines_back(systemd):
    before = systemd.serving(*race.NAMES)
    systemd.reboot()
    stops = re.findall(r"^(Stopp\w+) (vllm|gpuledger\.)", systemd.journal("_PID=1"), re.MULTILINE)
    assert stops[-2:] == [("Stopping", "gpuledger."), ("Stopped", "gpuledger.")]
    assert stops.count(("Stopped", "vllm")) == 2
    for name, lease in systemd.running(*race.NAMES).items():
        assert lease["id"] != before[name]["id"]
        assert lease["verdict"] == "clean"
        assert lease["kv_cache_bytes"] == before[name]["kv_cache_bytes"] > 0


def test_docker_starts_with_the_launcher_in_place_while_the_driver_hangs(systemd, report):
    systemd.node.run("systemctl enable docker")
    fake_nvml.set_faults(systemd.node.disk.card, hang_in_init=True)
    systemd.reboot()
    systemd.node.run("systemctl disable docker")
    systemd.reaches("docker", ActiveState="active")
    daemon = systemd.unit("gpuledger")
    assert (daemon["ActiveState"], daemon["NRestarts"]) == ("active", "0")
    assert systemd.unit("gpuledger-devices")["SubState"] == "running"  # nvidia-smi still hangs
    systemd.node.run("test -s /run/gpuledger/gpuledger.pyz")
    began, ready = (int(daemon[f"{x}TimestampMonotonic"]) for x in ("InactiveExit", "ActiveEnter"))
    assert int(systemd.unit("docker")["ExecMainStartTimestampMonotonic"]) >= ready
    report.append(f"Docker waited {(ready - began) / 1e6:.1f} s for the daemon")

    fake_nvml.set_faults(systemd.node.disk.card)
    eventually(lambda: systemd.get("http://127.0.0.1:10127/readyz"))
    assert systemd.serving("chat")["chat"]["verdict"] == "clean"
