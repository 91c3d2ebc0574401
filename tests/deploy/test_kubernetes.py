"""The chart and the examples: checked against their schemas, and their commands run."""

import json
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from gpuledger import __version__
from gpuledger.core.rules import Rules
from gpuledger.sim.models import ANY_OTHER_MODEL
from gpuledger.units import GIB
from tests import fake_nvml
from tests.deploy import checks
from tests.deploy.pods import NAMESPACE, NODE_NAME, Pod, manifests
from tests.deploy.sandbox import DEPLOY, ROOT, main_process, passes
from tests.harness import needs_namespaces, until
from tests.programs import program

CHART = DEPLOY / "helm" / "gpuledger"
IMAGE = {"image": {"repository": "registry.example/gpuledger"}}
EVERYTHING = {
    "image": {"repository": "registry.example/gpuledger", "tag": "7", "pullPolicy": "Always"},
    "imagePullSecrets": [{"name": "registry"}],
    "runtimeClassName": "nvidia-cdi",
    "inspectCluster": False,
    "hostPID": True,
    "hostPaths": {"run": "/srv/gpuledger/run", "state": "/srv/gpuledger/state"},
    "socketGroup": 1000540000,
    "listen": {"host": "::", "port": 9400},
    "extraArgs": ["--reserve=1GiB"],
    "resources": {"limits": {"memory": "1Gi"}},
    "affinity": {"nodeAffinity": None},
    "pauseLabel": "nvidia.com/gpu.deploy.client",
    "nodeSelector": {"pool": "inference"},
    "tolerations": [{"operator": "Exists"}],
    "priorityClassName": "system-node-critical",
    "podAnnotations": {"nvidia.cdi.k8s.io/container.gpuledger": "management.nvidia.com/gpu=all"},
    "podLabels": {"team": "platform"},
    "podSecurityContext": {"seLinuxOptions": {"type": "spc_t"}},
    "securityContext": {"runAsUser": 1000540001},
    "extraEnv": [{"name": "GPULEDGER_TURN_TIMEOUT", "value": "45m"}],
    "extraVolumes": [{"name": "driver", "hostPath": {"path": "/srv/driver"}}],
    "extraVolumeMounts": [{"name": "driver", "mountPath": "/opt/driver", "readOnly": True}],
    "policy": {"enabled": True, "defaultPodSecurity": "baseline"},
    "monitoring": {"enabled": True, "interval": "30s", "labels": {"release": "metrics"}},
}
BARE = IMAGE | dict.fromkeys(["affinity", "podSecurityContext", "securityContext", "tolerations"])
BARE |= {"hostPID": False, "runtimeClassName": ""}
# An upgrade with --reuse-values has none of the values that came after its release.
BARE |= dict.fromkeys(["inspectCluster", "pauseLabel", "policy"])


def helm(command, values, chart=CHART):
    argv = [program("helm"), *command.split(), chart, "--values", "-"]
    return subprocess.run(argv, input=yaml.safe_dump(values), capture_output=True, text=True)


def render(values=IMAGE, chart=CHART):
    result = helm("template gpuledger --kube-version=1.36.0", values, chart)
    assert result.returncode == 0, result.stderr
    return {document["kind"]: document for document in yaml.safe_load_all(result.stdout)}


def example(name):
    return manifests(name)["Deployment"]


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def validate(document, oldest):
    for version in (oldest, kubernetes_validate.utils.latest_version()):
        assert kubernetes_validate.validate(document, version, strict=True)


@pytest.mark.parametrize("values", [IMAGE, EVERYTHING, BARE], ids=["default", "all", "bare"])
def test_the_chart_passes_lint_and_the_schemas(values):
    lint = helm("lint --strict", values)
    assert lint.returncode == 0, lint.stdout
    documents = render(values)
    assert "nvidia.com/gpu" not in str(pod_spec(documents["DaemonSet"])["containers"])
    # There is no schema here for the Prometheus Operator's kinds.
    for kind in documents.keys() - {"PodMonitor", "PrometheusRule"}:
        validate(documents[kind], "1.36" if "AdmissionPolicy" in kind else "1.25")


def test_every_option_is_tried():
    assert EVERYTHING.keys() == yaml.safe_load((CHART / "values.yaml").read_text()).keys()


def test_the_pause_label_joins_the_node_selector():
    selector = pod_spec(render(EVERYTHING)["DaemonSet"])["nodeSelector"]
    assert selector == {"pool": "inference", "nvidia.com/gpu.deploy.client": "true"}
    assert "nodeSelector" not in pod_spec(render()["DaemonSet"])


def test_lint_rejects_a_broken_template(tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "gpuledger")
    template = chart / "templates" / "daemonset.yaml"
    template.write_text(template.read_text().replace("      containers:", "    containers"))
    lint = helm("lint --strict", IMAGE, chart)
    assert lint.returncode
    assert "daemonset.yaml" in lint.stdout


@pytest.mark.parametrize(
    ("name", "oldest"),
    [("engine", "1.25"), ("sidecar", "1.29"), ("labelled", "1.34"), ("dra", "1.34")],
)
def test_the_examples_pass_the_schemas_and_a_misspelt_field_does_not(name, oldest):
    workload = example(name)
    validate(workload, oldest)
    pod_spec(workload)["hostPid"] = True
    with pytest.raises(kubernetes_validate.ValidationError, match="hostPid"):
        validate(workload, oldest)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({}, "set image.repository"),
        (IMAGE | {"hostPid": False}, "hostPid"),
        (IMAGE | {"pauseLabel": "nvidia.com/gpu.deploy.client=true"}, "pauseLabel"),
        (IMAGE | {"socketGroup": "video"}, "socketGroup"),
        (IMAGE | {"monitoring": {"runbookBaseUrl": "git.example/x"}}, "runbookBaseUrl"),
        (IMAGE | {"hostPaths": {"run": "/run"}}, "hostPaths"),  # it would be given to the daemon
    ],
)
def test_a_mistake_in_the_values_is_named(values, words):
    result = helm("template gpuledger", values)
    assert result.returncode
    assert words in result.stderr


def test_the_chart_and_the_sidecar_are_of_this_version():
    image = f"registry.example/gpuledger:{__version__}"
    assert pod_spec(render()["DaemonSet"])["containers"][0]["image"] == image
    assert pod_spec(example("sidecar"))["initContainers"][0]["image"] == image


def test_a_packaged_chart_carries_the_rules_and_dashboards_and_scrapes_its_own_pods(tmp_path):
    subprocess.run([program("helm"), "package", CHART, "--destination", tmp_path], check=True)
    documents = render(EVERYTHING, next(tmp_path.glob("*.tgz")))
    assert documents["PrometheusRule"]["spec"] == checks.RULES
    dashboards = {name: json.loads(text) for name, text in documents["ConfigMap"]["data"].items()}
    assert dashboards == {
        f"gpuledger-{name}": json.loads((ROOT / "grafana" / "dashboards" / name).read_text())
        for name in ("fleet.json", "node.json")
    }

    monitor, pod = documents["PodMonitor"]["spec"], documents["DaemonSet"]["spec"]["template"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    (endpoint,), (port,) = monitor["podMetricsEndpoints"], pod["spec"]["containers"][0]["ports"]
    assert endpoint["port"] == port["name"]
    assert render().keys() == {"DaemonSet"}


@pytest.mark.parametrize("slash", ["", "/"])
def test_a_base_url_turns_every_alerts_runbook_path_into_a_link(slash):
    def links(spec):
        return [x["annotations"]["runbook_url"] for group in spec["groups"] for x in group["rules"]]

    base = "https://git.example:8443/gpuledger/blob/main"
    documents = render(IMAGE | {"monitoring": {"enabled": True, "runbookBaseUrl": base + slash}})
    assert links(documents["PrometheusRule"]["spec"]) == [
        f"{base}/{path}" for path in links(checks.RULES)
    ]


@pytest.mark.parametrize("name", ["engine", "sidecar", "labelled", "dra"])
def test_start_up_probes_and_rollouts_allow_for_a_whole_turn_in_the_queue(name):
    workload = example(name)
    for container in pod_spec(workload)["containers"]:
        probe = container["startupProbe"]
        allowed_seconds = probe["periodSeconds"] * probe["failureThreshold"]
        assert 2 * Rules().turn_seconds <= allowed_seconds
        assert allowed_seconds < workload["spec"]["progressDeadlineSeconds"]


@needs_namespaces
def test_an_engine_on_a_new_node_waits_for_the_launcher_and_outlives_the_daemons_pod(sandbox):
    disk = {}
    engine = Pod(sandbox, example("engine"), disk)
    assert engine.start("vllm").wait() == 2  # without its init container
    waiting = engine.start("launcher")
    daemon = Pod(sandbox, render()["DaemonSet"], disk)
    assert daemon.start("gpuledger").wait() == 78  # likewise
    assert waiting.poll() is None
    daemon.up()
    assert waiting.wait() == 0

    engine.up()
    lease = checks.settled(daemon.volumes["run"], 1)[f"{NAMESPACE}/chat"]
    assert lease["labels"] == {"pod": engine.name, "namespace": NAMESPACE}
    assert (lease["verdict"], lease["liveness"]) == ("clean", "pidfd")

    main_process(daemon.children["gpuledger"]).terminate()
    assert daemon.children["gpuledger"].wait() == 0
    Pod(sandbox, render()["DaemonSet"], disk).up()
    assert checks.settled(daemon.volumes["run"], 1)[lease["name"]]["id"] == lease["id"]
    assert engine.probes_pass("vllm")

    main_process(engine.children["vllm"]).terminate()
    client = checks.client(daemon.volumes["run"])
    (kept,) = until(lambda: client.status()["reservations"])
    assert kept["name"] == lease["name"]


@needs_namespaces
def test_a_refusal_reaches_the_termination_message(sandbox):
    disk = {}
    Pod(sandbox, render(IMAGE | {"extraArgs": ["--reserve=25GiB"]})["DaemonSet"], disk).up()
    engine = Pod(sandbox, example("engine"), disk)
    assert engine.start("vllm").wait() == 78
    assert f"{NAMESPACE}/chat can never fit" in engine.termination_message("vllm")


@needs_namespaces
def test_with_every_option_it_serves_and_its_probes_pass_while_the_driver_hangs(sandbox):
    workload = render(EVERYTHING)["DaemonSet"]
    pod_spec(workload)["enableServiceLinks"] = True  # no variable of theirs may become a setting
    daemon = Pod(sandbox, workload, {}).up()
    socket = (daemon.volumes["run"] / "gpuledger.sock").stat()
    assert (socket.st_uid, socket.st_gid) == (1000540001, 1000540000)
    status = checks.client(daemon.volumes["run"]).status()
    assert (status["daemon"]["node"], status["gpus"][0]["reserve_bytes"]) == (NODE_NAME, GIB)

    fake_nvml.set_faults(sandbox.host.node, hang=True)
    passes(lambda: not daemon.network.get(9400, "/readyz"), daemon.children["gpuledger"])
    assert daemon.probes_pass("gpuledger")


@needs_namespaces
def test_without_host_pids_an_engine_still_starts_but_gets_no_verdict(sandbox):
    disk = {}
    daemon = Pod(sandbox, render(BARE)["DaemonSet"], disk).up()
    Pod(sandbox, example("engine"), disk).up()
    (lease,) = checks.settled(daemon.volumes["run"], 1).values()
    assert (lease["verdict"], lease["liveness"]) == ("unknown", "ttl")


@needs_namespaces
def test_the_sidecar_gives_both_engines_their_full_caches(sandbox):
    pod = Pod(sandbox, example("sidecar"), {}).up()
    leases = checks.settled(pod.volumes["run"], 2)
    assert leases.keys() == {"chat", "coder"}
    for lease in leases.values():
        assert lease["labels"] == {"pod": pod.name, "namespace": NAMESPACE}
        assert (lease["verdict"], lease["liveness"]) == ("unknown", "pidfd")
        (claimed_bytes,) = lease["claimed_bytes"].values()
        solo_bytes = claimed_bytes - sum(ANY_OTHER_MODEL)
        assert lease["kv_cache_bytes"] == pytest.approx(solo_bytes, abs=GIB / 100)
