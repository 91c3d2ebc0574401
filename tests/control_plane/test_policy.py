"""The chart's admission policies, as the API server applies them."""

import copy

import pytest

from gpuledger.api.codes import read_name
from gpuledger.core.rules import Rules
from tests.control_plane.cluster import named, pod_of, soon
from tests.deploy.pods import manifests

pytestmark = pytest.mark.usefixtures("chart")

PROXY = {"name": "proxy", "image": "registry.example/proxy", "command": ["proxy"]}
GPU = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
NO_GPU = {"resources": {"limits": {"nvidia.com/gpu": 0}}}
LIVENESS = {"httpGet": {"path": "/health", "port": 8000}, "initialDelaySeconds": 60}


def stock(*, beside=(), annotations=None, spec=None, **container):
    """The example, with other containers before its engine, and other fields."""
    deployment = manifests("labelled")["Deployment"]
    template = deployment["spec"]["template"]
    template["metadata"]["annotations"] = annotations
    (engine,) = template["spec"]["containers"]
    template["spec"] |= {"containers": [*beside, engine | container]} | (spec or {})
    return deployment


def options(pod):
    command = pod["spec"]["containers"][-1]["command"]
    assert command[:3] == ["python3", "/run/gpuledger.pyz", "run"]
    return command[3 : command.index("--")]


def unlabelled(pod):
    return pod | {"metadata": pod["metadata"] | {"labels": {}}}


def admitted(cluster, pod):
    """With no token, whose volume has a random name."""
    spec = pod["spec"] | {"automountServiceAccountToken": False}
    return cluster.try_out(pod | {"spec": spec})


def test_a_deployments_pod_gets_the_wrapper_the_mount_the_group_and_its_name(cluster):
    assert cluster.try_out(stock()).warnings == []
    cluster.create(stock())
    (pod,) = soon(cluster.pods)
    (engine,), (given,) = pod["spec"]["containers"], pod_of(stock())["spec"]["containers"]
    assert options(pod)[0] == f"--name={cluster.namespace}/chat"
    assert "--keep-room=5m" in options(pod)
    assert (engine["command"][-3:], engine["args"]) == (["--", *given["command"]], given["args"])
    names = [x["name"] for x in engine["env"]]
    assert names == ["POD_NAME", "POD_NAMESPACE", "GPULEDGER_CONTAINER"]
    assert engine["startupProbe"]["failureThreshold"] == given["startupProbe"]["failureThreshold"]
    assert pod["spec"]["securityContext"] == {"supplementalGroups": [10127]}
    hosts = {x["name"]: x["hostPath"] for x in pod["spec"]["volumes"] if "hostPath" in x}
    mounts = [x for x in engine["volumeMounts"] if x["name"] in hosts and x["readOnly"]]
    assert {x["mountPath"]: hosts[x["name"]] for x in mounts} == {
        "/run/gpuledger": {"path": "/var/lib/gpuledger/run", "type": "Directory"},
        "/run/gpuledger.pyz": {"path": "/var/lib/gpuledger/run/gpuledger.pyz", "type": "File"},
    }


@pytest.mark.parametrize("changes", [{}, {"startupProbe": None, "livenessProbe": LIVENESS}])
def test_applying_it_twice_changes_nothing(cluster, changes):
    once = admitted(cluster, pod_of(stock(**changes))).body
    twice = admitted(cluster, pod_of(stock()) | {"spec": once["spec"]})
    assert options(once)
    assert (twice.body["spec"], twice.warnings) == (once["spec"], [])


@pytest.mark.parametrize("name", ["engine", "sidecar"])
def test_a_pod_that_was_wrapped_by_hand_is_left_alone(cluster, name):
    pod = pod_of(manifests(name)["Deployment"])
    pod["metadata"]["labels"]["gpuledger/wrap"] = "true"
    reply = admitted(cluster, pod)
    assert reply.warnings == []
    assert reply.body["spec"] == admitted(cluster, unlabelled(pod)).body["spec"]


def test_what_the_pod_has_is_kept(cluster):
    env = [{"name": "POD_NAME", "value": "mine"}]
    security = {"runAsUser": 1000, "supplementalGroups": [44, 10127]}
    pod = pod_of(stock(beside=[PROXY], env=env, spec={"securityContext": security}))
    before, after = (admitted(cluster, x).body["spec"] for x in (unlabelled(pod), pod))
    assert after["containers"][0] == before["containers"][0]
    assert after["securityContext"] == security
    assert [x for x in after["containers"][1]["env"] if x["name"] == "POD_NAME"] == env
    assert after["volumes"][:1] == before["volumes"]
    assert after["containers"][1]["volumeMounts"][:1] == before["containers"][1]["volumeMounts"]


@pytest.mark.parametrize("period_seconds", [1, 10])
def test_a_liveness_probe_cannot_kill_a_pod_while_it_waits(cluster, period_seconds):
    """Alone, this one ends the container within 90 s, which is less than the wait for a daemon."""
    liveness = LIVENESS | {"periodSeconds": period_seconds}
    pod = pod_of(stock(startupProbe=None, livenessProbe=liveness))
    reply = admitted(cluster, pod)
    (engine,) = reply.body["spec"]["containers"]
    (given,) = admitted(cluster, unlabelled(pod)).body["spec"]["containers"]
    assert (engine["livenessProbe"], reply.warnings) == (given["livenessProbe"], [])
    probe = engine["startupProbe"]
    assert probe["httpGet"] == given["livenessProbe"]["httpGet"]
    assert probe["periodSeconds"] * probe["failureThreshold"] >= 2 * Rules().turn_seconds


def test_a_limit_of_no_gpu_is_no_gpu(cluster):
    assert options(admitted(cluster, pod_of(stock(beside=[PROXY | NO_GPU]))).body)


def test_a_pod_with_nothing_but_a_command_is_wrapped(cluster):
    pod = pod_of(stock()) | {"spec": {"containers": [PROXY]}}
    assert options(admitted(cluster, pod).body)


def test_an_argument_that_only_names_gpuledger_is_no_wrapper(cluster):
    pod = pod_of(stock(command=["vllm", "serve"], args=["m", "--download-dir", "/data/gpuledger"]))
    assert options(admitted(cluster, pod).body)


def test_annotations_choose_the_container_and_add_options(cluster):
    annotations = {
        "gpuledger/container": "vllm",
        "gpuledger/options": " --memory 12GiB\t--exact\n--label=note=a'b\"c;$HOME\n",
    }
    pod = admitted(cluster, pod_of(stock(beside=[PROXY | GPU], annotations=annotations))).body
    assert options(pod)[-4:] == ["--memory", "12GiB", "--exact", "--label=note=a'b\"c;$HOME"]
    assert pod["spec"]["containers"][0]["command"] == PROXY["command"]


@pytest.mark.parametrize(
    ("metadata", "name"),
    [
        ({"name": "chat-0", "generateName": "chat-"}, "chat-0"),  # a StatefulSet's
        ({"generateName": "nightly-eval-"}, "nightly-eval"),  # a Job's
        ({"name": "a" * 253}, "a" * 116),
    ],
)
def test_the_lease_is_named_for_the_workload(cluster, metadata, name):
    pod = pod_of(stock())
    pod["metadata"] = metadata | {"labels": pod["metadata"]["labels"]}
    given = options(admitted(cluster, pod).body)[0].removeprefix("--name=")
    assert read_name(given) == f"{cluster.namespace}/{name}"


def test_no_room_is_kept_for_a_job_or_for_a_pod_that_dra_places(cluster):
    dra = manifests("dra")
    cluster.create(dra["ServiceAccount"])
    for workload in (stock(spec={"restartPolicy": "Never"}), dra["Deployment"]):
        assert "--keep-room" not in str(options(admitted(cluster, pod_of(workload)).body))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"command": None}, "container vllm has no command"),
        ({"beside": [PROXY | GPU]}, "set the annotation gpuledger/container"),
        ({"beside": [PROXY], "resources": None}, "set the annotation gpuledger/container"),
        ({"beside": [PROXY | NO_GPU], "resources": None}, "set the annotation gpuledger/container"),
        ({"annotations": {"gpuledger/options": "--exact --"}}, "options has a --"),
        ({"annotations": {"gpuledger/options": "--ready-log 'is up'"}}, "or quotes"),
        ({"annotations": {"gpuledger/options": '--memory="12GiB"'}}, "or quotes"),
        ({"annotations": {"gpuledger/container": "vlm"}}, "the name of the container"),
        ({"image": "ollama/ollama:0.12.0"}, "no Python"),
        ({"image": "ghcr.io/ggml-org/llama.cpp:server-cuda"}, "no Python"),
        ({"spec": {"os": {"name": "windows"}}}, "only on Linux"),
        ({"volumeMounts": [{"name": "shm", "mountPath": "/run/gpuledger"}]}, "its own volume"),
    ],
)
def test_a_pod_that_cannot_be_wrapped_gets_a_warning_and_is_unchanged(cluster, changes, words):
    pod = pod_of(stock(**changes))
    reply, control = admitted(cluster, pod), admitted(cluster, unlabelled(pod))
    assert (reply.body["spec"], control.warnings) == (control.body["spec"], [])
    (warning,) = reply.warnings
    assert "gpuledger leaves this pod unwrapped" in warning
    assert words in warning


def test_a_namespace_that_forbids_host_paths_still_runs_the_pod(cluster):
    labels = {"pod-security.kubernetes.io/enforce": "baseline"}
    cluster.plane.call("PATCH", cluster.path, {"metadata": {"labels": labels}})
    # The API server's plugins learn of the label one by one.
    path = f"{cluster.path}/pods?dryRun=All"
    (warning,) = soon(lambda: cluster.plane.request("POST", path, pod_of(stock())).warnings)
    assert "Pod Security level baseline" in warning
    assert "gpuledger.pyz" not in str(admitted(cluster, pod_of(stock())).body)


def test_whoever_applies_a_workload_sees_the_warning(cluster):
    deployment = stock(command=None)
    selected = {key: deployment["spec"][key] for key in ("selector", "template")}
    job = {"template": copy.deepcopy(selected["template"])}
    job["template"]["spec"]["restartPolicy"] = "Never"
    daily = {"schedule": "@daily", "jobTemplate": {"spec": job}}
    for workload in (
        deployment,
        named("apps/v1", "StatefulSet", "chat", spec=selected),
        named("apps/v1", "DaemonSet", "chat", spec=selected),
        named("batch/v1", "Job", "chat", spec=job),
        named("batch/v1", "CronJob", "chat", spec=daily),
    ):
        (warning,) = cluster.try_out(workload).warnings
        assert "has no command" in warning


def test_a_label_on_the_deployment_and_not_on_its_pods_gets_a_warning(cluster):
    deployment = stock()
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    deployment["metadata"]["labels"] = {"gpuledger/wrap": labels.pop("gpuledger/wrap")}
    (warning,) = cluster.try_out(deployment).warnings
    assert "in the pod template" in warning


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"annotations": {"gpuledger/memory": "12GiB"}}, "reads only the annotations"),
        ({"startupProbe": {"tcpSocket": {"port": 1}}}, "give it a startupProbe"),
    ],
)
def test_a_likely_mistake_gets_a_warning_and_the_pod_is_still_wrapped(cluster, changes, words):
    reply = admitted(cluster, pod_of(stock(**changes)))
    (warning,) = reply.warnings
    assert words in warning
    assert options(reply.body)
