import contextlib

import pytest

from gpuledger.launch.resource_claim import DRIVER
from tests.control_plane.cluster import Cluster, named, pod_of, soon
from tests.control_plane.plane import ControlPlane
from tests.deploy.pods import manifests
from tests.programs import program

_CONTROLLERS = "deployment,replicaset,daemonset,resource-claim-controller"


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    """With the two classes that NVIDIA's operator and DRA driver would add."""
    home = tmp_path_factory.mktemp("control-plane")
    with ControlPlane(program, home, home) as plane:
        plane.start(_CONTROLLERS)
        is_gpu = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == 'gpu'"
        spec = {"selectors": [{"cel": {"expression": is_gpu}}]}
        plane.create(
            named("node.k8s.io/v1", "RuntimeClass", "nvidia", handler="nvidia"),
            named("resource.k8s.io/v1", "DeviceClass", DRIVER, spec=spec),
        )
        yield plane


@pytest.fixture
def cluster(plane):
    with contextlib.closing(Cluster(plane)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def chart(plane):
    """The chart with its policy, once that is in force. Gives the DaemonSet."""
    cluster = Cluster(plane)
    done = cluster.install(policy={"enabled": True})
    assert done.returncode == 0, done.stderr
    pod = pod_of(manifests("labelled")["Deployment"])
    soon(lambda: "gpuledger.pyz" in str(cluster.try_out(pod).body))
    del pod["spec"]["containers"][0]["command"]
    soon(lambda: cluster.try_out(pod).warnings)
    yield cluster.daemon_set()
    cluster.uninstall()
