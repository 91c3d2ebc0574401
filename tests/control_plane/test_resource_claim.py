"""Reading a container's size from its ResourceClaim, with its pod's own token."""

import contextlib
import http.server
import json
import socket
import ssl
import threading

import pytest
import yaml

from gpuledger.errors import CommandError, Failure
from gpuledger.launch import resource_claim
from gpuledger.launch.resource_claim import DRIVER, claimed_size
from gpuledger.units import GIB, HEADROOM_BYTES, MARGIN_BYTES, MIB, parse_size
from tests.control_plane.claims import engine, grant_rights, may
from tests.control_plane.cluster import named, pod_of
from tests.control_plane.plane import ControlPlane
from tests.fake_nvml.profiles import REAL_CARDS
from tests.harness import free_port
from tests.planning.driving import footprint_of, plan
from tests.planning.models import PLAIN, write_model

H100 = REAL_CARDS["h100"]


@pytest.fixture
def place(cluster, tmp_path, monkeypatch):
    """Creates objects, and waits for their pod's place. Gives the environment of that pod."""
    monkeypatch.setattr(resource_claim, "SERVICE_ACCOUNT", tmp_path)

    def place(*objects, without=None, shared=True):
        cluster.add_dra_node("a", H100, H100, shared=shared)
        grant_rights(cluster, without)
        cluster.create(*objects)
        (pod,) = cluster.placed(1)
        return cluster.credentials(pod, tmp_path)

    return place


def allocated_bytes(environ):
    return claimed_size(environ).bytes + HEADROOM_BYTES


def refusal(environ):
    with pytest.raises(CommandError) as caught:
        claimed_size(environ)
    return str(caught.value)


def request(memory, **fields):
    return {"deviceClassName": DRIVER, "capacity": {"requests": {"memory": memory}}} | fields


def pod_with_claim(requests, **uses):
    """A claim that comes from no template, and a pod with a container for each list of uses."""
    claim = named("resource.k8s.io/v1", "ResourceClaim", "own")
    claim["spec"] = {"devices": {"requests": requests}}
    pod = pod_of(engine("chat")[1])
    pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": "own"}]
    pod["spec"]["containers"] = [
        {"name": name, "image": "registry.example/engine", "resources": {"claims": claims}}
        for name, claims in uses.items()
    ]
    return claim, pod


@pytest.mark.parametrize(
    ("memory", "size_bytes"),
    [
        ("12Gi", 12 * GIB),
        ("2.5Gi", 2560 * MIB),
        ("12G", 11445 * MIB),  # rounded up to the device's step
        ("12e9", 11445 * MIB),
        ("32768M", 32_768_000_000),
        ("32768e6", 32_768_000_000),
    ],
)
def test_the_size_is_the_allocation_less_the_headroom(place, memory, size_bytes):
    assert allocated_bytes(place(*engine("chat", memory))) == size_bytes


def test_a_claim_that_asks_for_no_size_gets_the_card(place):
    requests = [{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}]
    environ = place(*pod_with_claim(requests, vllm=[{"name": "gpu"}], proxy=[]))
    assert allocated_bytes(environ) == H100.total_mib * MIB


def test_a_variable_of_the_engines_own_is_not_taken_for_its_containers_name(place):
    environ = place(*engine("chat")) | {"CONTAINER_NAME": "models"}  # as for Azure's blobs
    assert allocated_bytes(environ) == 12 * GIB


def test_each_container_reads_its_own_requests(place):
    choices = [request("500Gi", name="large"), request("7Gi", name="small")]
    requests = [
        {"name": "first", "exactly": request("20Gi")},
        {"name": "second", "firstAvailable": choices},
    ]
    uses = {name: [{"name": "gpu", "request": name}] for name in ("first", "second")}
    environ = place(*pod_with_claim(requests, **uses, both=[{"name": "gpu"}], proxy=[]))
    for name, size_gib in {"first": 20, "second": 7, "both": 27}.items():
        assert allocated_bytes(environ | {"GPULEDGER_CONTAINER": name}) == size_gib * GIB
    assert "container proxy has no GPU" in refusal(environ | {"GPULEDGER_CONTAINER": "proxy"})
    for unclear in ({}, {"GPULEDGER_CONTAINER": "third"}):
        assert "set GPULEDGER_CONTAINER to one of first, second, both" in refusal(environ | unclear)


@pytest.mark.parametrize("gpu_count", [1, 2])
def test_a_planned_template_gives_the_engine_its_planned_budget(place, tmp_path, gpu_count):
    model = write_model(tmp_path / "My_Model-0.6B", PLAIN)
    asked = f"--card {H100.capacity_bytes}B --requests 8 {{}} -- vllm serve {model} -tp {gpu_count}"
    template = yaml.safe_load(plan(asked.format("--resource-claim-template")).out)
    size_bytes = claimed_size(place(template, engine("my-model-0-6b")[1])).bytes
    assert 0 <= size_bytes - plan(asked.format("--json")).engine["needed_bytes"] < MIB

    # What the wrapper takes off covers what the planner expects outside the budget.
    (request,) = template["spec"]["spec"]["devices"]["requests"]
    kept_bytes = parse_size(request["exactly"]["capacity"]["requests"]["memory"]).bytes - size_bytes
    assert kept_bytes == footprint_of(model, f"-tp {gpu_count}").outside_bytes + MARGIN_BYTES


def test_a_file_of_engines_gets_a_template_for_each_or_none(cluster, tmp_path):
    model, engines = write_model(tmp_path / "small", PLAIN), tmp_path / "engines.yaml"
    listed = [
        {"name": "7", "command": f"vllm serve {model}", "share": 5},
        {"name": "team/speech_v2.", "command": "python speech.py", "memory": "20GiB"},
    ]
    engines.write_text(json.dumps(listed))
    templates = yaml.safe_load_all(plan(f"--card 22GiB --resource-claim-template {engines}").out)
    first, second = (cluster.try_out(template).body for template in templates)
    assert (first["metadata"]["name"], second["metadata"]["name"]) == ("7", "team-speech-v2")
    (request,) = first["spec"]["spec"]["devices"]["requests"]
    assert parse_size(request["exactly"]["capacity"]["requests"]["memory"]).bytes < 5 * GIB

    for card, status, words in (("16GiB", 75, "does not fit"), ("21GiB", 78, "lower its size")):
        result = plan(f"--card {card} --resource-claim-template {engines}")
        assert (result.status, result.out) == (status, "")
        assert words in result.err
    engines.write_text(json.dumps([listed[0] | {"name": name} for name in ("a_b", "A.b")]))
    assert "rename one" in plan(f"--card 22GiB --resource-claim-template {engines}").err


def test_with_no_claim_it_says_so(place):
    _, pod = pod_with_claim([], vllm=[])
    del pod["spec"]["resourceClaims"]
    assert "container vllm has no GPU from a ResourceClaim: give it one" in refusal(place(pod))


def test_a_driver_that_shares_no_gpu_is_named(place):
    assert "--consumable-shares=memory" in refusal(place(*engine("chat"), shared=False))


def test_a_claim_with_no_room_for_the_context_is_refused(place):
    assert "has 1.5 GiB, and the CUDA context" in refusal(place(*engine("chat", "1536Mi")))


@pytest.mark.parametrize("resource", ["pods", "resourceclaims"])
def test_each_right_in_the_example_is_needed(place, cluster, resource):
    words = f"{cluster.namespace}/gpuledger-engine may not get {resource}: bind it to the Role"
    assert words in refusal(place(*engine("chat"), without=resource))


def test_the_example_cannot_list_or_change_anything(cluster):
    grant_rights(cluster)
    for group, resource in (("", "pods"), ("resource.k8s.io", "resourceclaims")):
        assert not any(may(cluster, verb, group, resource) for verb in ("list", "patch", "delete"))


def test_outside_a_pod_or_with_no_token_it_says_so(place, tmp_path):
    environ = place(*engine("chat"))
    assert "works only in a Kubernetes pod" in refusal({})
    (tmp_path / "token").write_text("not.a.token")
    assert "automountServiceAccountToken: true" in refusal(environ)
    (tmp_path / "token").unlink()
    assert "automountServiceAccountToken: true" in refusal(environ)


def test_an_api_server_that_is_down_hung_or_not_the_clusters_own_is_named(place, cluster, tmp_path):
    def unreachable(port):
        with pytest.raises(Failure) as caught:
            claimed_size(environ | {"KUBERNETES_SERVICE_PORT": str(port)}, patience_seconds=1)
        (line,) = caught.value.lines
        assert caught.value.status == 69
        assert f"the API server at 127.0.0.1:{port} within 1 s" in line
        return line

    environ = place(*engine("chat"))
    assert "refused" in unreachable(free_port())
    with socket.create_server(("127.0.0.1", 0)) as hung:
        assert "timed out" in unreachable(hung.getsockname()[1])
    (other := tmp_path / "other").mkdir()
    stranger = ControlPlane(None, other, other)
    (tmp_path / "ca.crt").write_text(stranger.certificate.read_text())
    assert "CERTIFICATE_VERIFY_FAILED" in unreachable(cluster.plane.port)


@contextlib.contextmanager
def failing_first(plane, replies):
    """A server that gives these replies, and then the API server's. Gives its variables."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = replies.pop(0) if replies else plane.request("GET", self.path)[:2]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(plane.certificate, plane.key)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {"KUBERNETES_SERVICE_PORT": str(server.server_port)}
        finally:
            server.shutdown()


def test_a_busy_api_server_is_asked_again_and_a_wrong_answer_is_not_believed(place, plane):
    environ = place(*engine("chat"))
    with failing_first(plane, [(503, {}), (429, {})]) as variables:
        assert allocated_bytes(environ | variables) == 12 * GIB
    with failing_first(plane, [(200, ["a pod"]), (404, {})]) as variables:
        assert "does not answer as a Kubernetes API server does" in refusal(environ | variables)
        assert "answered 404 for pods/chat-" in refusal(environ | variables)
