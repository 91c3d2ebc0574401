"""The scheduler places engines by memory, and the wrapper and the ledger agree with it."""

import collections
import itertools
import json
import random
from types import SimpleNamespace

import pytest

from gpuledger.errors import MISCONFIGURED
from gpuledger.units import CONTEXT_BYTES, GIB, HEADROOM_BYTES, MIB, parse_size
from tests import fake_nvml
from tests.control_plane.claims import engine, grant_rights
from tests.control_plane.cluster import DRA, soon
from tests.deploy import checks
from tests.deploy.pods import Pod, manifests
from tests.deploy.sandbox import Sandbox
from tests.fake_nvml.profiles import REAL_CARDS
from tests.harness import free_port, needs_namespaces

pytestmark = needs_namespaces

H100, H200, L40S = (REAL_CARDS[name] for name in ("h100", "h200", "l40s"))
# One GPU each: before 1.35, the scheduler does not go on to a node's second shared GPU.
CARDS = {f"node-{n}": card for n, card in zip(range(50), itertools.cycle([H100, L40S, H200, H100]))}
SIZES_MIB = {"embed": 4096, "asr": 7500, "chat": 12288, "coder": 20480, "large": 35840}
REPLICAS = 40
# Engines stay on this machine's loopback, where the API server is.
LOOPBACK = SimpleNamespace(enter=[], shared_pids=False)


class Kubelet:
    """Runs the chart's daemon on a simulated H100, and pods as the API server has them."""

    def __init__(self, cluster, sandbox, daemon_set):
        self._cluster, self._sandbox, self._disk = cluster, sandbox, {}
        self.run_folder = Pod(sandbox, daemon_set, self._disk).up().volumes["run"]

    def start(self, stored, options=(), memory="resource-claim"):
        pod = Pod(self._sandbox, json.loads(json.dumps(stored)), self._disk, LOOPBACK)
        (token,) = (folder for name, folder in pod.volumes.items() if "kube-api-access" in name)
        pod.environ = self._cluster.credentials(stored, token)
        container = pod.containers["vllm"]
        at = container["command"].index("--memory=resource-claim")
        container["command"][at : at + 1] = [f"--memory={memory}", *options]
        container["args"] += ["--host=127.0.0.1", f"--port={free_port()}"]
        pod.start("vllm")
        return pod


@pytest.fixture
def kubelet(cluster, chart, make_host, nvml_library):
    host = make_host(H100.capacity_bytes)
    sandbox = Sandbox(host, nvml_library)
    fake_nvml.set_profile(host.node, H100.profile)
    return Kubelet(cluster, sandbox, chart)


def app(pod):
    return pod["metadata"]["labels"]["app"]


def test_200_engines_on_50_nodes_overfill_no_gpu_and_read_their_sizes(cluster, kubelet):
    for name, card in CARDS.items():
        cluster.add_dra_node(name, card)
    grant_rights(cluster)
    for name, size_mib in SIZES_MIB.items():
        cluster.create(*engine(name, f"{size_mib}Mi", REPLICAS))
    pods = cluster.placed(200)

    allocated = collections.Counter()
    claims = cluster.plane.items(f"{DRA}/namespaces/{cluster.namespace}/resourceclaims")
    for claim in claims:
        (result,) = claim["status"]["allocation"]["devices"]["results"]
        node = result["pool"].removeprefix(f"{cluster.namespace}-")
        allocated[node] += parse_size(result["consumedCapacity"]["memory"]).bytes
    assert len(claims) == 200
    assert allocated == wanted_bytes(pods)
    assert overfull(pods) == []

    by_size = itertools.groupby(sorted(pods, key=app), app)
    for stored in [pod for _, same in by_size for pod in random.Random(0).sample([*same], 2)]:
        wrapper = kubelet.start(stored, ["--dry-run", "--json"]).children["vllm"]
        assert wrapper.wait() == 0, wrapper.output
        budget_bytes = json.loads(wrapper.output)["budget_bytes"]
        assert budget_bytes == SIZES_MIB[app(stored)] * MIB - HEADROOM_BYTES


def test_time_slicing_overfills_gpus_with_the_same_engines(cluster):
    for name in CARDS:
        cluster.add_node(name, replicas=4)
    for name in SIZES_MIB:
        text = json.dumps(manifests("labelled")["Deployment"]).replace('"chat"', f'"{name}"')
        deployment = json.loads(text)
        deployment["spec"]["replicas"] = REPLICAS
        cluster.create(deployment)
    assert overfull(cluster.placed(200))


def wanted_bytes(pods):
    by_node = collections.Counter()
    for pod in pods:
        by_node[pod["spec"]["nodeName"]] += SIZES_MIB[app(pod)] * MIB
    return by_node


def overfull(pods):
    return [name for name, size in wanted_bytes(pods).items() if size > CARDS[name].total_mib * MIB]


def fill_a_card(cluster):
    """Four pods whose claims take an H100's last MiB. Gives them, and their sizes by name."""
    sizes_mib = {"large": 40960, "coder": 20480, "chat": 12288}
    sizes_mib["asr"] = H100.total_mib - sum(sizes_mib.values())
    cluster.add_dra_node("a", H100)
    grant_rights(cluster)
    for name, size_mib in sizes_mib.items():
        cluster.create(*engine(name, f"{size_mib}Mi"))
    return cluster.placed(4), {name: size_mib * MIB for name, size_mib in sizes_mib.items()}


def test_the_ledger_admits_a_card_that_the_scheduler_has_filled(cluster, kubelet):
    pods, sizes = fill_a_card(cluster)
    cluster.create(*engine("one-more", "1Mi"))
    soon(lambda: "cannot allocate all claims" in str(cluster.pods()))

    for pod in [kubelet.start(stored) for stored in pods]:
        pod.children["vllm"].says("from its ResourceClaim").says("Starting vLLM server")
    leases = checks.settled(kubelet.run_folder, 4)
    for stored in pods:
        lease = leases[f"{cluster.namespace}/{app(stored)}"]
        (claimed_bytes,), (used_bytes,) = (
            lease[x].values() for x in ("claimed_bytes", "used_bytes")
        )
        assert claimed_bytes == sizes[app(stored)] - HEADROOM_BYTES
        assert claimed_bytes - GIB < used_bytes <= sizes[app(stored)]
        assert (lease["verdict"], lease["labels"]["pod"]) == ("clean", stored["metadata"]["name"])


def test_room_for_the_context_alone_would_not_be_enough(cluster, kubelet):
    """The scheduler hands out the driver's reserve too, so the last engine would die."""
    (*first, last), sizes = fill_a_card(cluster)

    def start(stored):
        memory = f"{sizes[app(stored)] - CONTEXT_BYTES}B"
        return kubelet.start(stored, memory=memory).children["vllm"]

    for wrapper in [*map(start, first)]:
        wrapper.says("Starting vLLM server")
    assert start(last).says("on startup is less than desired").wait() == 1


def test_a_missing_right_is_the_containers_termination_message(cluster, kubelet):
    cluster.add_dra_node("a", H100)
    grant_rights(cluster, without="resourceclaims")
    cluster.create(*engine("chat"))
    pod = kubelet.start(*cluster.placed(1))
    assert pod.children["vllm"].wait() == MISCONFIGURED
    (line,) = pod.termination_message("vllm").splitlines()
    assert "may not get resourceclaims" in line
