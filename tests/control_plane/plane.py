"""A Kubernetes control plane of plain processes, with shared devices and mutating policies."""

import contextlib
import http.client
import json
import ssl
import subprocess
from typing import NamedTuple

from tests.harness import Child, free_port, until

_GATES = "--feature-gates=DRAConsumableCapacity=true,MutatingAdmissionPolicy=true"
_CLUSTER_WIDE = {"DeviceClass", "Namespace", "Node", "ResourceSlice", "RuntimeClass"}
_START_SECONDS = 300


class Reply(NamedTuple):
    status: int
    body: dict
    warnings: list[str]


class ControlPlane(contextlib.ExitStack):
    """`find` gives a program's path by its name. Leaving the `with` block ends every process."""

    def __init__(self, find, home, logs, address="127.0.0.1"):
        super().__init__()
        self._find, self.home, self._logs = find, home, logs
        self.address, self.port = address, free_port()
        self.kubeconfig, self.certificate = home / "kubeconfig", home / "cert.pem"
        self.key = home / "key.pem"
        self._servers = []
        self._make_credentials()
        self._tls = ssl.create_default_context(cafile=self.certificate)
        self._tls.load_cert_chain(self.certificate, self.key)

    def start(self, controllers="*"):
        store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            *("etcd", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            f"--listen-peer-urls={peers}",
        )
        self._start(
            *("kube-apiserver", _GATES, f"--etcd-servers={store}"),
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
            *(f"--bind-address={self.address}", f"--advertise-address={self.address}"),
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",  # the others refuse a loopback address
            "--service-cluster-ip-range=10.201.0.0/24",
            "--authorization-mode=RBAC",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=tests",
            f"--service-account-key-file={self.certificate}",
            f"--service-account-signing-key-file={self.key}",
            f"--client-ca-file={self.certificate}",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self.key}",
            f"--kubelet-client-certificate={self.certificate}",
            f"--kubelet-client-key={self.key}",
        )
        until(self._is_ready, _START_SECONDS, 0.2)
        client = (
            *(_GATES, f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"),
            *("--kube-api-qps=500", "--kube-api-burst=500"),
        )
        self._start("kube-scheduler", *client)
        self._start(
            *("kube-controller-manager", *client, f"--controllers={controllers}"),
            f"--root-ca-file={self.certificate}",
            f"--service-account-private-key-file={self.key}",
            "--node-monitor-grace-period=1h",
        )

    def helm(self, *arguments, **options):
        argv, variables = [self._find("helm"), *arguments], client_variables(self.home)
        return subprocess.run(argv, env=variables, capture_output=True, text=True, **options)

    def request(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        connection = http.client.HTTPSConnection(self.address, self.port, context=self._tls)
        with contextlib.closing(connection):
            headers = {"Content-Type": f"application/{kind}"}
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            content = json.load(reply) if "json" in reply.headers["Content-Type"] else {}
            return Reply(reply.status, content, reply.headers.get_all("Warning", []))

    def call(self, method, path, body=None):
        """The body of a request that must succeed."""
        reply = self.request(method, path, body)
        assert reply.status < 300, reply.body
        return reply.body

    def items(self, path):
        return self.call("GET", path)["items"]

    def create(self, *objects, namespace=None):
        for document in objects:
            self.call(
                "POST", _collection(document, namespace) + "?fieldValidation=Strict", document
            )

    def try_out(self, document, namespace):
        """The reply to creating an object. Nothing is stored."""
        query = "?dryRun=All&fieldValidation=Strict"
        reply = self.request("POST", _collection(document, namespace) + query, document)
        assert reply.status == 201, reply.body
        return reply

    def _start(self, name, *arguments):
        log = self._logs / f"{name}.log"
        server = Child([self._find(name), *arguments], log, cwd=self.home, env={})
        self.callback(server.destroy)
        self._servers.append(server)

    def _is_ready(self):
        for server in self._servers:
            assert server.poll() is None, f"{server.log} ends:\n{server.output[-2000:]}"
        with contextlib.suppress(ConnectionError):
            return self.request("GET", "/readyz").status == 200
        return False

    def _make_credentials(self):
        """One self-signed certificate is the authority, the API server and every client."""
        argv = [
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"),
            *("-keyout", self.key, "-out", self.certificate),
            *("-subj", "/CN=tests/O=system:masters"),
            *("-addext", f"subjectAltName=IP:{self.address}"),
        ]
        subprocess.run(argv, check=True, capture_output=True)
        # The paths are relative to the kubeconfig, so the three files can be copied together.
        server = f"https://{self.address}:{self.port}"
        cluster = {"server": server, "certificate-authority": self.certificate.name}
        user = {"client-certificate": self.certificate.name, "client-key": self.key.name}
        settings = {
            "clusters": [{"name": "tests", "cluster": cluster}],
            "users": [{"name": "tests", "user": user}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        self.kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | settings))


def client_variables(home):
    """The whole environment for helm or kubectl, which then know of no other cluster."""
    return {"HOME": home, "KUBECONFIG": home / "kubeconfig"}


def _collection(document, namespace):
    version, kind = document["apiVersion"], document["kind"]
    scope = "" if kind in _CLUSTER_WIDE else f"/namespaces/{namespace}"
    plural = kind.lower() + ("es" if kind.endswith("s") else "s")
    return f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{plural}"
