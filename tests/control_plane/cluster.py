"""What one test has in the control plane: a namespace, nodes with no kubelet, and the chart."""

import json
import os
import uuid

from gpuledger.launch.resource_claim import DRIVER
from tests.deploy.sandbox import DEPLOY
from tests.harness import until

GPU_PRESENT = {"nvidia.com/gpu.present": "true"}
DRA = "/apis/resource.k8s.io/v1"


def named(version, kind, name, **fields):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}} | fields


def pod_of(workload, name="engine"):
    template = workload["spec"]["template"]
    metadata = template["metadata"] | {"name": name}
    return named("v1", "Pod", name, metadata=metadata, spec=template["spec"])


def soon(condition):
    return until(condition, 180, 0.2)


class Cluster:
    def __init__(self, plane):
        self.plane = plane
        self.namespace = f"team-{os.urandom(3).hex()}"
        self.path = f"/api/v1/namespaces/{self.namespace}"
        self.create(named("v1", "Namespace", self.namespace))
        self.create(named("v1", "ServiceAccount", "default"))

    def close(self):
        """Remove what another test could see. Nothing runs in a namespace that has no nodes."""
        for kind in ("deployments", "replicasets"):
            self.plane.call("DELETE", f"/apis/apps/v1/namespaces/{self.namespace}/{kind}")
        self.plane.call("DELETE", f"{self.path}/pods?gracePeriodSeconds=0")
        self.plane.call("DELETE", f"{DRA}/resourceslices")
        self.plane.call("DELETE", "/api/v1/nodes")

    def create(self, *objects):
        self.plane.create(*objects, namespace=self.namespace)

    def try_out(self, document):
        return self.plane.try_out(document, self.namespace)

    def pods(self):
        return self.plane.items(f"{self.path}/pods")

    def placed(self, count):
        """Wait until the scheduler has placed that many pods, and return them."""
        path = f"{self.path}/pods?fieldSelector=spec.nodeName!="
        return until(lambda: len(found := self.plane.items(path)) >= count and found, 180, 1)

    def add_node(self, name, labels=GPU_PRESENT, replicas=0):
        """`replicas` is what the device plugin would offer for time-slicing."""
        room = {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": str(replicas)}
        metadata = {"name": name, "labels": labels}
        self.create(named("v1", "Node", name, metadata=metadata, status={"capacity": room}))
        self.plane.call("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})

    def label_node(self, name, labels):
        self.plane.call("PATCH", f"/api/v1/nodes/{name}", {"metadata": {"labels": labels}})

    def add_dra_node(self, name, *cards, shared=True):
        """Publish the cards as NVIDIA's driver does: in one slice, in a pool named for the node."""
        self.add_node(name)
        # An earlier test's claims may still hold a pool that has only the node's name.
        pool = {"name": f"{self.namespace}-{name}", "generation": 1, "resourceSliceCount": 1}
        devices = [_device(index, card, shared) for index, card in enumerate(cards)]
        spec = {"driver": DRIVER, "nodeName": name, "pool": pool, "devices": devices}
        self.create(named("resource.k8s.io/v1", "ResourceSlice", f"{name}-{DRIVER}", spec=spec))

    def install(self, **values):
        values = {"image": {"repository": "registry.example/gpuledger"}} | values
        command = "upgrade", "--install", "gpuledger", DEPLOY / "helm" / "gpuledger"
        options = f"--namespace={self.namespace}", "--values=-"
        return self.plane.helm(*command, *options, input=json.dumps(values))

    def uninstall(self):
        command = "uninstall", "gpuledger", "--ignore-not-found", f"--namespace={self.namespace}"
        done = self.plane.helm(*command)
        assert done.returncode == 0, done.stderr

    def daemon_set(self):
        path = f"/apis/apps/v1/namespaces/{self.namespace}/daemonsets/gpuledger"
        return self.plane.call("GET", path)

    def credentials(self, pod, folder):
        """Fill a folder as the kubelet does for the pod's service account. Gives its variables."""
        metadata, account = pod["metadata"], pod["spec"]["serviceAccountName"]
        bound = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"]}
        path = f"{self.path}/serviceaccounts/{account}/token"
        issued = self.plane.call("POST", path, {"spec": {"boundObjectRef": bound}})
        (folder / "token").write_text(issued["status"]["token"])
        (folder / "ca.crt").write_text(self.plane.certificate.read_text())
        (folder / "namespace").write_text(self.namespace)
        address, port = self.plane.address, str(self.plane.port)
        return {"KUBERNETES_SERVICE_HOST": address, "KUBERNETES_SERVICE_PORT": port}


def _device(index, card, shared):
    """The memory is NVML's total, with the driver's reserve in it."""
    total = f"{card.total_mib}Mi"
    policy = {"default": total, "validRange": {"min": "1Mi", "max": total, "step": "1Mi"}}
    return {
        "name": f"gpu-{index}",
        "attributes": {"type": {"string": "gpu"}, "uuid": {"string": f"GPU-{uuid.uuid4()}"}},
        "allowMultipleAllocations": shared,
        "capacity": {"memory": {"value": total} | ({"requestPolicy": policy} if shared else {})},
    }
