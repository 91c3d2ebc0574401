"""`--memory resource-claim`: the size that Kubernetes allocated to this container, on each GPU.

The pod's service-account token names the pod. The pod names its containers' ResourceClaims, and
each claim's status has the memory that the scheduler set aside.

An allocation has to cover more than the engine's budget. The CUDA context is outside the budget,
and NVIDIA's DRA driver offers a card's whole total, of which the GPU driver keeps about 0.5 GiB.
So the size is the allocation less the usual headroom: 12 GiB allocated gives the engine 10.5 GiB.
"""

import base64
import collections
import contextlib
import http.client
import json
import math
import os
import re
import ssl
import time
from collections.abc import Mapping, Sequence
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path
from typing import Any

from gpuledger.errors import CommandError, Failure
from gpuledger.gpus.model import Gpu
from gpuledger.units import HEADROOM_BYTES, MIB, Size, format_duration, format_size

DRIVER = "gpu.nvidia.com"
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_EXAMPLE = "deploy/kubernetes/dra.yaml"
_PATIENCE_SECONDS = 30
_RETRY_SECONDS = 1
_MOST_REPLY_BYTES = 4 << 20  # Kubernetes stores no object above 3 MiB

_UNITS = {"": Decimal(1), "m": Decimal("0.001")} | {
    name: Decimal(base**power)
    for base, names in ((1000, "k M G T P E"), (1024, "Ki Mi Gi Ti Pi Ei"))
    for power, name in enumerate(names.split(), 1)
}

_TEMPLATE = """\
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: "{name}"
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: {driver}
            count: {count}
            capacity:
              requests: {{memory: {size_mib}Mi}}
"""

_Object = dict[str, Any]


def claimed_size(environ: Mapping[str, str], patience_seconds: float = _PATIENCE_SECONDS) -> Size:
    """Return the engine's size. The CommandError or Failure says why there is none, and the fix."""
    api = _KubernetesApi(environ, patience_seconds)
    try:
        by_gpu = _allocated_bytes(api, environ.get("GPULEDGER_CONTAINER"))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise CommandError(
            f"{api.address} does not answer as a Kubernetes API server does: check"
            " KUBERNETES_SERVICE_HOST, or give --memory a size"
        ) from None
    # An engine takes one size for all its GPUs.
    allocated_bytes, kept_bytes = min(by_gpu), _headroom_bytes(len(by_gpu))
    if allocated_bytes <= kept_bytes:
        raise CommandError(
            f"its ResourceClaim has {format_size(allocated_bytes)}, and the CUDA context and a"
            f" margin take {format_size(kept_bytes)}: raise its capacity.requests.memory"
        )
    return Size(bytes=allocated_bytes - kept_bytes)


def claim_template(name: str, budget_bytes: int, gpus: Sequence[Gpu]) -> str:
    """Return the YAML of the ResourceClaimTemplate that gives an engine this budget on each GPU."""
    size_mib = math.ceil((budget_bytes + _headroom_bytes(len(gpus))) / MIB)
    if size_mib * MIB > gpus[0].capacity_bytes:
        raise CommandError(
            f"{name} needs a ResourceClaim of {format_size(size_mib * MIB)}, with the CUDA context"
            " and a margin, which is more than the card has: lower its size"
        )
    text = _TEMPLATE.format(
        name=template_name(name), driver=DRIVER, count=len(gpus), size_mib=size_mib
    )
    # The scheduler would otherwise put several of the shares on one GPU.
    apart = f"      constraints: [{{distinctAttribute: {DRIVER}/uuid}}]\n"
    return text + (apart if len(gpus) > 1 else "")


def template_name(name: str) -> str:
    """Spell an engine's name as Kubernetes requires."""
    return "-".join(re.findall("[a-z0-9]+", name.lower()))[:63].rstrip("-") or "engine"


def _headroom_bytes(gpu_count: int) -> int:
    """On several GPUs, NCCL's buffers are outside the budget too, and take as much again."""
    return HEADROOM_BYTES * (2 if gpu_count > 1 else 1)


class _KubernetesApi:
    """Reads objects in the pod's namespace, as its service account, until a deadline."""

    def __init__(self, environ: Mapping[str, str], patience_seconds: float) -> None:
        self._patience_seconds = patience_seconds
        self._deadline = time.monotonic() + patience_seconds
        host, port = (environ.get(f"KUBERNETES_SERVICE_{part}", "") for part in ("HOST", "PORT"))
        if not host or not re.fullmatch(r"[0-9]{1,5}", port):
            raise CommandError(
                "--memory resource-claim works only in a Kubernetes pod, and"
                " KUBERNETES_SERVICE_HOST and _PORT name no API server: give --memory a size"
            )
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        # Python 3.13's default context refuses the certificate authorities of older clusters.
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            self._token = (SERVICE_ACCOUNT / "token").read_text().strip()
            self._tls.load_verify_locations(SERVICE_ACCOUNT / "ca.crt")
            payload = base64.urlsafe_b64decode(self._token.split(".")[1] + "==")
            bound = json.loads(payload)["kubernetes.io"]
            self.namespace, self.pod = bound["namespace"], bound["pod"]["name"]
            self._account = bound["serviceaccount"]["name"]
        except (OSError, LookupError, TypeError, ValueError):
            raise CommandError(
                f"{SERVICE_ACCOUNT} has no token of this pod's, to read its ResourceClaim with:"
                " set automountServiceAccountToken: true"
            ) from None

    def get(self, group: str, kind: str, name: str) -> _Object:
        status, body = self._fetch(f"{group}/namespaces/{self.namespace}/{kind}/{name}")
        if status == HTTPStatus.FORBIDDEN:
            raise CommandError(
                f"the service account {self.namespace}/{self._account} may not get {kind}: bind it"
                f" to the Role in {_EXAMPLE}"
            )
        if status != HTTPStatus.OK:
            # 401 is a token whose pod has been deleted. 404 may be a cluster with an older DRA.
            raise CommandError(
                f"the API server answered {status} for {kind}/{name}: check that it exists, and"
                " that Kubernetes is 1.34 or later"
            )
        found: _Object = json.loads(body)
        return found

    def _fetch(self, path: str) -> tuple[int, bytes]:
        """Retry while the API server is down or busy, as it is during an upgrade."""
        while True:
            try:
                status, body = self._request(path)
                if status < HTTPStatus.TOO_MANY_REQUESTS:
                    return status, body
                why = f"status {status}"
            except (OSError, http.client.HTTPException) as error:
                why = str(error)
            if time.monotonic() + _RETRY_SECONDS >= self._deadline:
                raise Failure(
                    os.EX_UNAVAILABLE,
                    f"cannot read its ResourceClaim from the API server at {self.address} within"
                    f" {format_duration(self._patience_seconds)} ({why}): check that the server is"
                    " up, and that no NetworkPolicy blocks it",
                )
            time.sleep(_RETRY_SECONDS)

    def _request(self, path: str) -> tuple[int, bytes]:
        left_seconds = max(_RETRY_SECONDS, self._deadline - time.monotonic())
        server = http.client.HTTPSConnection(self.address, timeout=left_seconds, context=self._tls)
        with contextlib.closing(server):
            server.request("GET", path, headers={"Authorization": f"Bearer {self._token}"})
            reply = server.getresponse()
            return reply.status, reply.read(_MOST_REPLY_BYTES)


def _allocated_bytes(api: _KubernetesApi, container_name: str | None) -> list[int]:
    """What the container has on each of its GPUs."""
    pod = api.get("/api/v1", "pods", api.pod)
    container = _container(pod, container_name)
    # A claim from a template has a generated name, which only the pod's status gives.
    entries = pod["spec"].get("resourceClaims", []) + pod["status"].get("resourceClaimStatuses", [])
    names = {entry["name"]: entry.get("resourceClaimName") for entry in entries}
    by_gpu: collections.Counter[tuple[str, str]] = collections.Counter()
    for use in _uses(container):
        claim = api.get("/apis/resource.k8s.io/v1", "resourceclaims", names[use["name"]])
        for result in claim["status"].get("allocation", {}).get("devices", {}).get("results", []):
            request = result["request"].partition("/")[0]  # after the slash is a subrequest
            if result["driver"] == DRIVER and use.get("request", request) == request:
                by_gpu[result["pool"], result["device"]] += _memory_bytes(claim, result)
    if not by_gpu:
        raise CommandError(
            f"container {container['name']} has no GPU from a ResourceClaim: give it one under"
            f" resources.claims, as in {_EXAMPLE}, or give --memory a size"
        )
    return list(by_gpu.values())


def _container(pod: _Object, name: str | None) -> _Object:
    """This container: the one of that name, or else the only one that has claims."""
    containers: list[_Object] = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    if name:
        found = [container for container in containers if container["name"] == name]
    else:
        found = list(filter(_uses, containers)) or containers[:1]
    if len(found) != 1:
        raise CommandError(
            "cannot tell which of the pod's containers this is: set GPULEDGER_CONTAINER to one of"
            f" {', '.join(container['name'] for container in containers)}"
        )
    return found[0]


def _uses(container: _Object) -> list[dict[str, str]]:
    return list(container.get("resources", {}).get("claims", []))


def _memory_bytes(claim: _Object, result: _Object) -> int:
    quantity = result.get("consumedCapacity", {}).get("memory")
    if quantity is None:
        raise CommandError(
            f"ResourceClaim {claim['metadata']['name']} has a whole GPU, and no size: run NVIDIA's"
            " DRA driver with --consumable-shares=memory, or use --memory rest"
        )
    number = quantity.rstrip("".join(_UNITS))  # it may have an exponent instead, as in 12e9
    return int(Decimal(number) * _UNITS[quantity.removeprefix(number)])
