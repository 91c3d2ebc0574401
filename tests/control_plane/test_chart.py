"""Which nodes get a daemon, and what an install says about the cluster."""

import pytest

from tests.control_plane.cluster import GPU_PRESENT, pod_of, soon
from tests.deploy.pods import manifests

CLIENT, EXPORTER = (f"nvidia.com/gpu.deploy.{name}" for name in ("client", "dcgm-exporter"))
OLDER_OPERATOR = GPU_PRESENT | {EXPORTER: "true"}
OPERATOR = OLDER_OPERATOR | {CLIENT: "true"}


@pytest.fixture(autouse=True)
def _uninstall(cluster):
    yield
    cluster.uninstall()


def installed(cluster, **values):
    """Install the chart. Gives its notes and its nodeSelector."""
    done = cluster.install(**values)
    assert done.returncode == 0, done.stderr
    return done.stdout, cluster.daemon_set()["spec"]["template"]["spec"].get("nodeSelector")


def has_daemons_on(cluster, *names):
    def nodes():
        # With no kubelet to confirm it, a pod's deletion has to be completed here.
        for pod in (pods := cluster.pods()):
            if "deletionTimestamp" in pod["metadata"]:
                path = f"{cluster.path}/pods/{pod['metadata']['name']}?gracePeriodSeconds=0"
                cluster.plane.request("DELETE", path)
        return sorted(pod["spec"].get("nodeName", "") for pod in pods)

    soon(lambda: nodes() == sorted(names))
    assert cluster.daemon_set()["status"]["desiredNumberScheduled"] == len(names)


@pytest.mark.parametrize(("labels", "label"), [(OPERATOR, CLIENT), (OLDER_OPERATOR, EXPORTER)])
def test_the_operators_label_takes_the_daemon_off_a_node_and_brings_it_back(cluster, labels, label):
    cluster.add_node("a", labels)
    cluster.add_node("b", labels)
    cluster.add_node("no-gpu", {})
    notes, selector = installed(cluster, nodeSelector=GPU_PRESENT)
    assert selector == GPU_PRESENT | {label: "true"}
    assert label in notes
    has_daemons_on(cluster, "a", "b")
    for reason in ("paused-for-driver-upgrade", "paused-for-mig-change"):
        cluster.label_node("a", {label: reason})
        has_daemons_on(cluster, "b")
        cluster.label_node("a", {label: "true"})
        has_daemons_on(cluster, "a", "b")


def test_a_label_is_chosen_during_a_pause_but_not_if_a_node_would_lose_its_daemon(cluster):
    cluster.add_node("a", OLDER_OPERATOR)
    cluster.add_node("b", OPERATOR | {EXPORTER: "paused-for-mig-change"})
    assert installed(cluster)[1] == {EXPORTER: "true"}
    cluster.label_node("b", {EXPORTER: "false"})
    notes, selector = installed(cluster)
    assert selector is None
    assert "set pauseLabel" in notes
    has_daemons_on(cluster, "a", "b")


def test_an_upgrade_keeps_the_daemon_on_a_node_that_is_not_the_operators(cluster):
    pool = {"pool": "inference"}
    cluster.add_node("a", OPERATOR | pool)
    cluster.add_node("own-driver", pool)
    installed(cluster, affinity=None, nodeSelector=pool, pauseLabel="")  # as 0.1.0 had it
    has_daemons_on(cluster, "a", "own-driver")
    assert installed(cluster, affinity=None, nodeSelector=pool)[1] == pool


@pytest.mark.parametrize("label", [CLIENT, EXPORTER])
def test_nodes_that_come_after_the_install_are_paused_too(cluster, label):
    assert installed(cluster)[1] is None
    cluster.add_node("a", OPERATOR)
    has_daemons_on(cluster, "a")
    cluster.label_node("a", {label: "paused-for-driver-upgrade"})
    has_daemons_on(cluster)


def test_node_feature_discoverys_labels_get_a_daemon_with_no_operator(cluster):
    devices = {"a": "0302_10de", "b": "0300_10de", "c": "10de", "other-make": "0300_1002"}
    for name, device in devices.items():
        cluster.add_node(name, {f"feature.node.kubernetes.io/pci-{device}.present": "true"})
    installed(cluster)
    has_daemons_on(cluster, "a", "b", "c")
    cluster.label_node("a", {"gpuledger-paused": "true"})
    has_daemons_on(cluster, "b", "c")


def test_where_the_clusters_default_forbids_host_paths_only_an_exempt_namespace_is_wrapped(cluster):
    def admitted():
        return cluster.try_out(pod_of(manifests("labelled")["Deployment"]))

    installed(cluster, policy={"enabled": True, "defaultPodSecurity": "baseline"})
    (warning,) = soon(lambda: admitted().warnings)
    assert "Pod Security level baseline" in warning
    for level, is_wrapped in (("privileged", True), (None, False)):
        labels = {"pod-security.kubernetes.io/enforce": level}
        cluster.plane.call("PATCH", cluster.path, {"metadata": {"labels": labels}})
        soon(lambda: ("hostPath" in str(admitted().body["spec"])) == is_wrapped)  # noqa: B023


def test_a_missing_runtime_class_stops_the_install(cluster):
    cluster.add_node("a")
    done = cluster.install(runtimeClassName="nvidia-cdi")
    assert done.returncode
    assert 'no RuntimeClass "nvidia-cdi"' in done.stderr
    assert "one that it has (nvidia)" in done.stderr

    # Unchecked, the install succeeds, and only an event says why there is no daemon.
    installed(cluster, runtimeClassName="nvidia-cdi", inspectCluster=False)
    soon(lambda: "nvidia-cdi" in str(cluster.plane.items(f"{cluster.path}/events")))
    assert cluster.pods() == []
    installed(cluster, runtimeClassName="")
    has_daemons_on(cluster, "a")


def test_a_cluster_with_no_runtime_class_at_all_is_told_so(cluster):
    path = "/apis/node.k8s.io/v1/runtimeclasses"
    nvidia = cluster.plane.call("GET", f"{path}/nvidia") | {"metadata": {"name": "nvidia"}}
    cluster.plane.call("DELETE", path)
    done = cluster.install()
    cluster.create(nvidia)
    assert done.returncode
    assert "it has none" in done.stderr
