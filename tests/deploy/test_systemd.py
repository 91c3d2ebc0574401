"""The units: checked by systemd-analyze, and their commands run in a sandbox with no systemd."""

import configparser
import contextlib
import re
import shlex
import socket
import subprocess

import pytest

from tests import fake_nvml
from tests.deploy import checks
from tests.deploy.sandbox import DEPLOY, ROOT, Process, main_process, passes
from tests.harness import GPULEDGER, needs_namespaces
from tests.programs import program

UNITS = DEPLOY / "systemd"
IDS = {"gpuledger": 61001, "vllm": 61002, "dynamic": 61003}


def verify(folder, edit=str):
    """What systemd-analyze says of the units. It exits with 0 on most mistakes."""
    for path in UNITS.glob("*.service"):
        text = path.read_text().replace("/opt/gpuledger/bin/gpuledger", GPULEDGER)
        (folder / path.name).write_text(
            edit(text.replace("=prometheus", "=" + program("prometheus")))
        )
    argv = [program("systemd-analyze"), "verify", "--recursive-errors=no", *folder.iterdir()]
    result = subprocess.run(argv, capture_output=True, text=True)
    # It also speaks of this machine's own units.
    ours = [line for line in result.stderr.splitlines() if re.search("gpuledger|vllm-chat", line)]
    return result.returncode, "\n".join(ours)


class Unit:
    """A unit's [Service], as its main process would get it. `disk` is the node's own."""

    def __init__(self, sandbox, name, disk):
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_string((UNITS / name).read_text().replace("\\\n", " "))
        self.service = service = parser["Service"]
        user = IDS[service.get("User", "dynamic")]
        self.process = process = Process(shlex.split(service["ExecStart"]), uid=user, gid=user)
        process.host_pids, process.umask = True, int(service.get("UMask", "022"), 8)
        process.groups = [IDS[group] for group in service.get("SupplementaryGroups", "").split()]
        for kind, parent in (("RuntimeDirectory", "/run"), ("StateDirectory", "/var/lib")):
            if kind in service:
                path, mode = f"{parent}/{service[kind]}", int(service.get(f"{kind}Mode", "755"), 8)
                process.writable[path] = disk.setdefault(path, sandbox.folder(user, user, mode))
        process.read_only = {path: disk[path] for path in disk.keys() - process.writable.keys()}

        self.notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        address = process.writable["/run/systemd/notify"] = sandbox.folder() / "notify"
        self.notices.bind(str(address))
        self.notices.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        address.chmod(0o777)
        if service.get("Type") == "notify":
            process.environ["NOTIFY_SOCKET"] = "/run/systemd/notify"

    def start(self, sandbox, network):
        self.child = sandbox.start(self.process, network)
        return self

    def notifies(self, assignment):
        """Wait for this from the main process, the only one that systemd listens to."""
        self.notices.settimeout(60)
        while True:
            data, ((_, _, credentials),), _, _ = self.notices.recvmsg(4096, socket.CMSG_SPACE(12))
            if assignment in data.decode():
                assert memoryview(credentials).cast("i")[0] == main_process(self.child).pid
                return data.decode()

    def forget_notices(self):
        self.notices.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                self.notices.recv(4096)

    def is_final(self, status):
        return str(status) in self.service["RestartPreventExitStatus"].split()


@pytest.fixture
def network(sandbox):
    return sandbox.network()


@pytest.fixture
def disk():
    return {}


@pytest.fixture
def start(sandbox, network, disk):
    with contextlib.ExitStack() as stack:

        def start(name, **environ):
            unit = Unit(sandbox, f"{name}.service", disk)
            stack.enter_context(unit.notices)
            unit.process.environ |= environ
            unit.process.read_only["/opt/vllm/bin"] = sandbox.host.node.directory / "bin"
            return unit.start(sandbox, network)

        yield start


def test_systemd_finds_nothing_wrong_with_the_units(tmp_path):
    assert verify(tmp_path) == (0, "")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("WatchdogSec", "WatchDogSec"), ("ProtectSystem=strict", "ProtectSystem=all")],
)
def test_systemd_finds_a_mistake(tmp_path, right, wrong):
    _, said = verify(tmp_path, lambda text: text.replace(right, wrong))
    assert "gpuledger.service" in said


def test_no_setting_hides_the_gpus_or_their_users_or_replaces_the_sockets_folder():
    text = (UNITS / "gpuledger.service").read_text()
    settings = dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))
    assert settings["RuntimeDirectoryPreserve"] == "yes"
    assert not settings.keys() & {
        *("PrivateDevices", "DevicePolicy", "DeviceAllow", "ProtectClock", "ProcSubset"),
        *("ProtectProc", "PrivateUsers", "PrivatePIDs", "PrivateNetwork", "DynamicUser"),
    }


@needs_namespaces
def test_the_daemon_says_it_is_ready_and_feeds_the_watchdog_while_the_driver_hangs(
    sandbox, network, disk, start
):
    daemon = start("gpuledger")
    daemon.notifies("READY=1")
    assert (disk["/run/gpuledger"] / "gpuledger.pyz").stat().st_mode & 0o004
    assert network.get(10127, "/readyz")

    fake_nvml.set_faults(sandbox.host.node, hang=True)
    passes(lambda: not network.get(10127, "/readyz"), daemon.child)
    daemon.forget_notices()
    daemon.notifies("WATCHDOG=1")
    main_process(daemon.child).terminate()
    assert daemon.child.wait() == 0


@needs_namespaces
def test_a_queued_engine_extends_its_timeout_and_is_ready_once_it_answers(
    sandbox, network, disk, start
):
    start("gpuledger").notifies("READY=1")
    client = checks.client(disk["/run/gpuledger"])
    ahead = client.create(name="ahead", gpus=sandbox.host.gpus, fraction=0.1)

    stopped = start("vllm-chat")
    assert "waiting for ahead" in stopped.notifies("EXTEND_TIMEOUT_USEC=")
    main_process(stopped.child).terminate()
    assert str(stopped.child.wait()) == stopped.service["SuccessExitStatus"]

    engine = start("vllm-chat")
    engine.notifies("EXTEND_TIMEOUT_USEC=")
    client.ready(ahead["id"], ahead["token"])
    engine.notifies("READY=1")
    assert network.get(8000, "/health")
    assert checks.settled(disk["/run/gpuledger"], 2)["chat"]["verdict"] == "clean"


@needs_namespaces
def test_an_engine_that_can_never_fit_is_not_restarted(start):
    start("gpuledger", GPULEDGER_RESERVE="25GiB").notifies("READY=1")
    engine = start("vllm-chat")
    assert engine.child.wait() == 78
    assert engine.is_final(78)
    assert not engine.is_final(75)


@needs_namespaces
def test_the_daemon_is_restarted_for_a_missing_driver_but_not_for_a_bad_setting(sandbox, start):
    daemon = start("gpuledger", GPULEDGER_RESERVE="lots")
    assert daemon.is_final(daemon.child.wait())
    fake_nvml.set_faults(sandbox.host.node, init_error=fake_nvml.DRIVER_NOT_LOADED)
    daemon = start("gpuledger")
    assert not daemon.is_final(daemon.child.wait())


@pytest.fixture
def install(sandbox, network):
    """Runs the installer on a root of its own, where pip and systemctl only note their calls."""
    root = sandbox.folder()
    for name in ("etc", "opt", "bin", "tools", "systemd/system"):
        (root / name).mkdir(parents=True)
    note = '#!/bin/sh\necho "${0##*/} $*" >> /opt/calls\n'
    scripts = {
        "systemctl": note,
        "pip": note,
        "python": "#!/bin/sh\n[ $1 = -c ] || install -D -t $3/bin /run/tools/pip\n",
    }
    for name, script in scripts.items():
        (root / "tools" / name).write_text(script)
        (root / "tools" / name).chmod(0o755)
    (root / "tools" / "prometheus").symlink_to(program("prometheus"))

    def run(*flags):
        process = Process(["/run/clone/deploy/systemd/install", *flags], umask=0o077)
        process.environ = {"PATH": "/run/tools:$PATH", "PYTHON": "/run/tools/python"}
        process.capabilities = ["CHOWN", "DAC_OVERRIDE"]
        process.writable = {
            "/etc": root / "etc",
            "/opt": root / "opt",
            "/usr/local/bin": root / "bin",
        }
        process.read_only = {
            "/run/clone": ROOT,
            "/run/tools": root / "tools",
            "/run/systemd": root / "systemd",
        }
        return *sandbox.run(process, network), root

    return run


@needs_namespaces
def test_the_installer_sets_up_a_daemon_that_its_prometheus_scrapes(
    sandbox, network, disk, start, install
):
    status, output, root = install("--with-prometheus")
    assert status == 0, output
    assert (root / "etc/passwd").read_text().startswith("gpuledger:")
    units = sorted(path.name for path in (root / "etc/systemd/system").iterdir())
    assert sorted((root / "opt/calls").read_text().splitlines()[-1].split()[2:]) == units

    etc = root / "etc/gpuledger"
    edited = checks.hurried(etc / "prometheus.yml", etc).read_text()
    assert install()[0] == 0
    assert (etc / "prometheus.yml").read_text() == edited

    disk["/etc/gpuledger"] = etc
    start("gpuledger").notifies("READY=1")
    checks.scrapes_and_has_every_alert(start("gpuledger-prometheus").child, network, 10128)


@needs_namespaces
def test_the_installer_changes_nothing_when_it_is_misused(install):
    status, output, root = install("--with-promethues")
    assert (status, output) == (1, "install: usage: install [--with-prometheus]\n")
    assert not (root / "opt/gpuledger").exists()
