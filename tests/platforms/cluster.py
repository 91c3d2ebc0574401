"""A Kubernetes cluster: a control plane of plain processes, and one node in a virtual machine.

The kubelet needs cgroup controllers and a kernel of its own, which a container cannot give it.
"""

import base64
import contextlib
import json
import shutil
import subprocess

from tests.control_plane.plane import ControlPlane, client_variables
from tests.platforms import docker, supplies
from tests.platforms.node import CARD, CARD_ON_DISK, GUEST, SCRATCH, Disk, Node
from tests.platforms.processes import Failed, Server, eventually, run
from tests.platforms.supplies import LOGS

NODE_NAME = "kubernetes"
PAUSE_LABEL = "nvidia.com/gpu.deploy.client"
_BIN = supplies.PROGRAMS.path / "bin"
_HOME = SCRATCH / "control-plane"
# These networks exist only in the suite's own namespace.
_API_ADDRESS, _NODE_ADDRESS = "10.200.0.1", "10.200.0.2"
_PODS = "10.202.0.0/24"

_KERNEL_OPTIONS = (
    "root=/dev/nvme0n1 rootwait rw console=ttyS0"
    # These make emulation faster.
    " mitigations=off norandmaps init_on_alloc=0 apparmor=0 audit=0 cryptomgr.notests"
)
_CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{docker.PAUSE}"
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.nvidia.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.nvidia.options.BinaryName = "/usr/bin/nvidia-runtime"
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"x509": {"clientCAFile": "/etc/kubernetes/cert.pem"}},
    "resolvConf": "",
    "makeIPTablesUtilChains": False,
    "runtimeRequestTimeout": "10m",
    # Measuring the disk is slow under emulation, and no image could be pulled again.
    "localStorageCapacityIsolation": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"nodefs.available": "1%"},
}
_POD_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {"type": "bridge", "isGateway": True, "ipam": {"type": "host-local", "subnet": _PODS}}
    ],
}
_UNITS = {
    "devices": f"""
        [Service]
        Type=oneshot
        RemainAfterExit=yes
        ExecStart=modprobe --all virtio_pci virtio_net
        ExecStart=ip address add {_NODE_ADDRESS}/24 dev eth0
        ExecStart=ip link set eth0 up
        ExecStart=mount --bind --mkdir {CARD_ON_DISK} {CARD}
    """,
    "serial-shell": """
        [Unit]
        After=devices.service
        [Service]
        ExecStart=serial-shell
    """,
    "kubelet": f"""
        [Unit]
        Wants=containerd.service
        After=containerd.service devices.service
        [Service]
        ExecStart=kubelet --config=/etc/kubernetes/kubelet.json --node-ip={_NODE_ADDRESS} \
            --kubeconfig=/etc/kubernetes/kubeconfig --node-labels=nvidia.com/gpu.present=true \
            --housekeeping-interval=10m
    """,
}


def kubectl(*arguments, **options):
    return _client("kubectl", *arguments, **options)


def helm(*arguments):
    return _client("helm", *arguments)


def apply(*objects):
    kubectl("apply", "--filename=-", input="\n".join(map(json.dumps, objects)))


def _client(program, *arguments, **options):
    return run(_BIN / program, *arguments, env=client_variables(_HOME), **options)


class VirtualMachine:
    """A disk booted by QEMU with an emulated processor, and reached through a serial port."""

    def __init__(self, disk):
        image = disk.root.with_name("image")
        run("mke2fs", "-q", "-t", "ext4", "-d", disk.root, image, "6G")
        (kernel,) = (disk / "/boot").glob("vmlinuz-*")
        argv = [
            *("qemu-system-x86_64", "-nodefaults", "-display", "none"),
            *("-accel", "tcg", "-cpu", "Nehalem", "-m", "3G"),
            # The guest's clock counts instructions, so a busy host cannot make its probes time out.
            *("-icount", "shift=0"),
            *("-kernel", kernel, "-append", _KERNEL_OPTIONS),
            *("-serial", f"file:{LOGS}/{disk.name}-console.log", "-serial", "stdio"),
            *("-drive", f"id=disk,file={image},format=raw,if=none,cache=unsafe"),
            *("-device", "nvme,drive=disk,serial=1"),
            *("-netdev", "tap,id=net,ifname=tap0,script=no,downscript=no"),
            *("-device", "virtio-net-pci,netdev=net,romfile="),
        ]
        self.qemu = Server("qemu", argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._answer() == b"ready"

    def run(self, script):
        """Run a bash script as root, and return its output."""
        self.qemu.stdin.write(base64.b64encode(script.encode()) + b"\n")
        self.qemu.stdin.flush()
        status, _, encoded = self._answer().partition(b" ")
        output = base64.b64decode(encoded).decode(errors="replace")
        if int(status):
            raise Failed(script, int(status), output)
        return output

    def _answer(self):
        if not (line := self.qemu.stdout.readline()):
            self.qemu.wait()
            self.qemu.check()
        return line.strip()


@contextlib.contextmanager
def started(docker_node):
    """The cluster, with the images that Docker has built. Yields its node."""
    _make_network()
    _HOME.mkdir(parents=True)
    with ControlPlane(_BIN.joinpath, _HOME, LOGS, _API_ADDRESS) as plane:
        disk = _make_disk(docker_node, plane)
        plane.start()
        node = VirtualMachine(disk)
        plane.enter_context(node.qemu)
        _add_gpu(node)
        yield node
        (LOGS / f"{NODE_NAME}-events.log").write_text(kubectl("events", "--all-namespaces"))


def _make_network():
    script = f"""
        link set lo up
        tuntap add tap0 mode tap
        address add {_API_ADDRESS}/24 dev tap0
        link set tap0 up
    """
    run("ip", "-batch", "-", input=script)


def _make_disk(docker_node, plane):
    disk = Disk(NODE_NAME)
    _load_images(docker_node, disk)
    disk.copy(_BIN / "kubelet", "/usr/bin/kubelet")
    disk.copy(GUEST / "serial-shell", "/usr/bin/serial-shell")
    for path in (plane.kubeconfig, plane.certificate, plane.key):
        disk.copy(path, f"/etc/kubernetes/{path.name}")
    disk.write("/etc/kubernetes/kubelet.json", json.dumps(_KUBELET))
    disk.write("/etc/containerd/config.toml", _CONTAINERD)
    disk.write("/etc/cni/net.d/pods.conflist", json.dumps(_POD_NETWORK))
    for name, text in _UNITS.items():
        disk.write(f"/etc/systemd/system/{name}.service", text)
    disk.systemctl("add-wants", "multi-user.target", *_UNITS)
    return disk


def _load_images(docker_node, disk):
    """Unpack the images in a container, which takes a fraction of the time under emulation."""
    archive = "/srv/images.tar"
    docker_node.run(
        f"docker save --output {archive} {docker.PAUSE} {docker.GPULEDGER} {docker.VLLM}"
    )
    shutil.move(docker_node.disk / archive, disk / archive)
    with Node(disk) as node:
        node.run(f"systemctl start containerd; ctr --namespace k8s.io images import {archive}")
    (disk / archive).unlink()


def _add_gpu(node):
    """Do what NVIDIA's operator would: a runtime class, a label, and time-slicing replicas."""
    runtime_class = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    apply(runtime_class | {"metadata": {"name": "nvidia"}})
    ready = ("wait", f"node/{NODE_NAME}", "--for=condition=Ready", "--timeout=1m")
    eventually(lambda: kubectl(*ready), unless_dead=node.qemu)
    kubectl("label", "node", NODE_NAME, f"{PAUSE_LABEL}=true")
    replicas = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "4"}}})
    kubectl("patch", "node", NODE_NAME, "--subresource=status", "--patch", replicas)
