"""Runs a pod template's containers in the sandbox, by the kubelet's rules."""

import re
from pathlib import PurePath

import yaml

from tests.deploy import image
from tests.deploy.sandbox import DEPLOY, Process, passes

NAMESPACE, NODE_NAME = "team-a", "gpu-node-7"
# What a Service named gpuledger gives to every container that does not opt out.
_SERVICE_LINKS = {
    "GPULEDGER_SERVICE_HOST": "127.0.0.1",
    "GPULEDGER_SERVICE_PORT": "10127",
    "GPULEDGER_PORT": "tcp://127.0.0.1:10127",
}


def manifests(name):
    """The objects in a shipped example, by kind."""
    text = (DEPLOY / "kubernetes" / f"{name}.yaml").read_text()
    return {document["kind"]: document for document in yaml.safe_load_all(text)}


class Pod:
    """A pod, or one of a workload's. `host_paths` is the node's disk, which its pods share."""

    def __init__(self, sandbox, workload, host_paths, network=None):
        self.sandbox = sandbox
        self.name = workload["metadata"]["name"] + (
            "-7d9c4" if "template" in workload["spec"] else ""
        )
        self.spec = {"initContainers": []} | workload["spec"].get("template", workload)["spec"]
        shared_pids = self.spec.get("shareProcessNamespace", False)
        self.network = network or sandbox.network(shared_pids=shared_pids)
        self.environ = {}  # what the cluster adds to every container's
        self.containers = {
            c["name"]: c for c in self.spec["initContainers"] + self.spec["containers"]
        }
        self.children = {}
        self._messages = sandbox.folder()
        self.volumes = {}
        for volume in self.spec["volumes"]:
            match volume.get("hostPath"):
                case {"path": path, "type": "File"}:
                    source = host_paths[str(PurePath(path).parent)] / PurePath(path).name
                case {"path": path}:
                    source = host_paths.setdefault(path, sandbox.folder())
                case _:
                    source = sandbox.folder(mode=0o777)
            self.volumes[volume["name"]] = source

    def up(self):
        """The init containers in order, and then the others together."""
        for container in self.spec["initContainers"]:
            child = self.start(container["name"])
            if container.get("restartPolicy") == "Always":
                self._await_probes(container["name"])
            else:
                assert child.wait() == 0, child.output
        for step in (self.start, self._await_probes):
            for container in self.spec["containers"]:
                step(container["name"])
        return self

    def start(self, name):
        self.children[name] = self.sandbox.start(self._process(self.containers[name]), self.network)
        return self.children[name]

    def probes_pass(self, name):
        container = self.containers[name]
        ports = {port["name"]: port["containerPort"] for port in container.get("ports", [])}
        gets = [probe["httpGet"] for key, probe in container.items() if key.endswith("Probe")]
        assert gets
        return all(self.network.get(ports.get(g["port"], g["port"]), g["path"]) for g in gets)

    def termination_message(self, name):
        return (self._messages / name).read_text()

    def _await_probes(self, name):
        passes(lambda: self.probes_pass(name), self.children[name])

    def _process(self, container):
        fields = {"metadata.name": self.name, "metadata.namespace": NAMESPACE}
        fields["spec.nodeName"] = NODE_NAME
        environ = {
            entry["name"]: entry.get("value") or fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
            for entry in container.get("env", [])
        }
        command, args = (
            [re.sub(r"\$\((\w+)\)", lambda m: environ[m[1]], w) for w in container.get(key, [])]
            for key in ("command", "args")
        )
        ours = "gpuledger" in container["image"]
        process = image.process(command, args) if ours else Process(command + args)
        process.environ |= _SERVICE_LINKS if self.spec.get("enableServiceLinks", True) else {}
        process.environ |= self.environ | environ

        security = self.spec["securityContext"] | container.get("securityContext", {})
        if "runAsUser" in security:
            process.uid, process.gid = security["runAsUser"], security.get("runAsGroup", 0)
        assert process.uid or not security.get("runAsNonRoot")
        process.groups = security.get("supplementalGroups", [])
        process.capabilities = security.get("capabilities", {}).get("add", [])
        process.host_pids = self.spec.get("hostPID", False)

        for mount in container["volumeMounts"]:
            mounts = process.read_only if mount.get("readOnly") else process.writable
            mounts[mount["mountPath"]] = self.volumes[mount["name"]]
        message = process.writable["/dev/termination-log"] = self._messages / container["name"]
        message.write_text("")
        message.chmod(0o666)
        return process
