"""The shipped chart and examples, on an API server and a kubelet."""

import json

import pytest
import yaml

from tests.platforms import cluster, docker, race
from tests.platforms.cluster import apply, helm, kubectl
from tests.platforms.processes import PATIENCE_SECONDS, Failed, eventually
from tests.platforms.supplies import REPOSITORY

CHART = REPOSITORY / "deploy" / "helm" / "gpuledger"
EXAMPLES = REPOSITORY / "deploy" / "kubernetes"
WAIT = f"--timeout={PATIENCE_SECONDS}s"
# The share of each copy of the example.
SHARES = {"chat": 0.35, "coder": 0.25, "big": 1.0}


def pods(*selection):
    return json.loads(kubectl("get", "pods", "--output=json", *selection))["items"]


class Chart(race.Platform):
    socket_folder = "/var/lib/gpuledger/run"

    def install(self, *options):
        helm(
            *("upgrade", "--install", "gpuledger", CHART, "-n", "gpuledger", "--create-namespace"),
            f"--set=image.repository={docker.GPULEDGER.partition(':')[0]}",
            "--set=policy.enabled=true",
            *options,
        )
        kubectl("rollout", "status", "-n", "gpuledger", "daemonset/gpuledger", WAIT)

    def start(self, *names, protected=True):
        apply(*(self._deployment(name, protected) for name in names))

    def _copy(self, example, name):
        text = (EXAMPLES / f"{example}.yaml").read_text()
        return yaml.safe_load(text.replace("chat", name).replace("0.35", str(SHARES[name])))

    def _deployment(self, name, protected):
        copy = self._copy("engine", name)
        if not protected:
            (engine,) = copy["spec"]["template"]["spec"]["containers"]
            engine["env"].append({"name": "GPULEDGER_DISABLE", "value": "1"})
        return copy

    def stop(self):
        kubectl("delete", "deployments", "--all", "--cascade=foreground", WAIT)
        self.node.run("rm -rf /var/log/pods/default_*")

    def log(self, name):
        """From the node's files, as `kubectl logs` shows one start of a container at a time."""
        return self.node.run(f"cut -d' ' -f4- /var/log/pods/default_{name}-*/vllm/*.log")

    def status(self):
        """With curl, as Python takes long to start under emulation."""
        curl = "curl --silent --fail --unix-socket gpuledger.sock http://localhost/v1/status"
        return json.loads(self.node.run(f"cd {self.socket_folder}; {curl}"))


class Labelled(Chart):
    """Stock Deployments, which the policy wraps. Unprotected, they have no label."""

    def _deployment(self, name, protected):
        copy = self._copy("labelled", name)
        if not protected:
            del copy["spec"]["template"]["metadata"]["labels"]["gpuledger/wrap"]
        return copy


class Sidecar(Chart):
    socket_folder = "/var/lib/kubelet/pods/*/volumes/kubernetes.io~empty-dir/run"

    def log(self, name):
        return self.node.run(f"cat /var/log/pods/default_engines-*/{name}/*.log")


@pytest.fixture(scope="module")
def installed(docker_node):
    with cluster.started(docker_node) as node:
        chart = Chart(node)
        chart.open_gate()
        chart.install()
        yield chart


@pytest.fixture
def chart(installed):
    """The chart's daemon, with no engines."""
    installed.stop()
    return installed


def test_the_race_under_kubernetes(chart, report):
    (node,) = json.loads(kubectl("get", "nodes", "--output=json"))["items"]
    report.append(
        "kubelet {kubeletVersion}, {containerRuntimeVersion}".format(**node["status"]["nodeInfo"])
    )
    race.check(chart, report)
    kubectl("wait", "deployments", "--all", "--for=condition=Available", WAIT)

    # The virtual machine has a kernel of its own, so the daemon finds the host's PIDs unaided.
    status = chart.status()
    assert status["daemon"]["host_pids"]
    named = {x["lease"]: x["container"] for x in status["gpus"][0]["processes"]}
    assert named == {
        f"default/{pod['metadata']['labels']['app']}": f"pod {pod['metadata']['uid']}"
        for pod in pods()
    }


def test_labelled_deployments_race_and_keep_their_leases_through_the_operators_pause(chart, report):
    labelled = Labelled(chart.node)
    race.check(labelled, report)
    before = chart.running(*race.NAMES)
    assert {x["labels"]["pod"] for x in before.values()} == {x["metadata"]["name"] for x in pods()}
    assert chart.status()["daemon"]["node"] == cluster.NODE_NAME

    (daemon,) = pods("-n", "gpuledger")
    assert daemon["spec"]["nodeSelector"] == {cluster.PAUSE_LABEL: "true"}
    label = ("label", "node", cluster.NODE_NAME, "--overwrite")
    kubectl(*label, f"{cluster.PAUSE_LABEL}=paused-for-driver-upgrade")
    eventually(lambda: not pods("-n", "gpuledger"))
    with pytest.raises(Failed):
        chart.status()
    kubectl(*label, f"{cluster.PAUSE_LABEL}=true")
    assert race.identities(chart.running(*race.NAMES)) == race.identities(before)
    assert [x["status"]["containerStatuses"][0]["restartCount"] for x in pods()] == [0, 0]


def test_a_lease_outlives_the_daemons_pod_and_ends_with_its_own(chart):
    before = chart.serving("chat")
    chart.install("--set=extraArgs={--reserve=1GiB}")
    assert chart.status()["gpus"][0]["reserve_bytes"] == 1 << 30
    assert race.identities(chart.running("chat")) == race.identities(before)

    kubectl("rollout", "restart", "deployment/chat")
    kubectl("rollout", "status", "deployment/chat", WAIT)
    (pod,) = eventually(lambda: len(found := pods()) == 1 and found)
    lease = chart.running("chat")["chat"]
    assert lease["labels"]["pod"] == pod["metadata"]["name"] != before["chat"]["labels"]["pod"]
    assert lease["kv_cache_bytes"] == before["chat"]["kv_cache_bytes"] > 0
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0


def test_a_refusal_is_the_containers_termination_message(chart):
    def termination():
        statuses = [x for pod in pods() for x in pod["status"].get("containerStatuses", [])]
        states = [x[state] for x in statuses for state in ("state", "lastState")]
        return next((state["terminated"] for state in states if "terminated" in state), None)

    chart.install("--set=extraArgs={--reserve=1GiB}")
    chart.start("big")
    ended = eventually(termination)
    assert ended["exitCode"] == 78
    assert "Largest that fits" in ended["message"]


def test_the_paused_label_frees_the_node_for_a_sidecar_whose_engines_take_turns(chart):
    label = ("label", "node", cluster.NODE_NAME)
    kubectl(*label, "gpuledger-paused=true")
    eventually(lambda: not pods("-n", "gpuledger"))

    sidecar = Sidecar(chart.node)
    example = (EXAMPLES / "sidecar.yaml").read_text().replace("registry.example", "localhost")
    with sidecar.gate_closed():
        kubectl("apply", "--filename=-", input=example)
        logs = [sidecar.says(name, race.AT_THE_GATE, race.QUEUED) for name in race.NAMES]
    assert sum(log.endswith(race.QUEUED) for log in logs) == 1
    assert all(sidecar.first_start(name).serving for name in race.NAMES)
    assert {x["verdict"] for x in sidecar.running(*race.NAMES).values()} == {"unknown"}
    kubectl("rollout", "status", "deployment/engines", WAIT)
    kubectl(*label, "gpuledger-paused-")
