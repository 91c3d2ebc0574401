"""Schemathesis, seeded, against a real daemon's socket and its own OpenAPI spec."""

import json
import socket
from collections import defaultdict

import pytest
import requests
import schemathesis
import urllib3
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.core.failures import FailureGroup
from schemathesis.specs.openapi import checks

from gpuledger.units import GIB
from tests import fake_nvml
from tests.harness import until

POSITIVE, NEGATIVE = schemathesis.GenerationMode.POSITIVE, schemathesis.GenerationMode.NEGATIVE
_CONFORMANCE = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
_CHECKS = [not_a_server_error, *_CONFORMANCE]


class UnixAdapter(requests.adapters.HTTPAdapter):
    """Sends every request to one socket, whatever its URL says."""

    def __init__(self, path):
        super().__init__()

        class Connection(urllib3.connection.HTTPConnection):
            def _new_conn(self):
                sock = socket.socket(socket.AF_UNIX)
                sock.connect(path)
                return sock

        self._pool = urllib3.HTTPConnectionPool("localhost")
        self._pool.ConnectionCls = Connection

    def get_connection_with_tls_context(self, *_, **__):
        return self._pool

    def close(self):
        self._pool.close()


@pytest.fixture
def call(host):
    with requests.Session() as session:
        session.trust_env = False
        session.adapters.clear()
        session.mount("http://", UnixAdapter(host.socket))
        yield lambda case, checks=_CHECKS: case.call_and_validate(
            base_url="http://localhost", session=session, checks=checks
        )


def spec_of(host):
    return json.loads(host.request("GET", "/v1/openapi.json")[2])


def aim(case, host):
    """Give a generated request a real lease and GPU, so that it gets past the look-ups."""
    for lease in host.client.status()["leases"]:
        host.client.release(lease["id"])
    for reservation in host.client.status()["reservations"]:
        host.client.release_reservation(reservation["id"])
    if case.path == "/v1/reservations/{id}":
        case.path_parameters = {"id": host.client.reserve("aimed", host.gpus, bytes=1)["id"]}
    elif "{id}" in case.path:
        lease = host.client.create("aimed", host.gpus, bytes=GIB, exact=True)
        assert host.client.get(lease["id"], wait_seconds=30)["state"] == "starting"
        if case.method == "POST" and case.path.endswith(("/turn", "/start")):
            host.client.ready(lease["id"])
        case.path_parameters = {"id": lease["id"]}
        case.headers["Authorization"] = f"Bearer {lease['token']}"
    if isinstance(case.body, dict):
        case.body.pop("holder_pid", None)
        real = {"gpus": host.gpus, "gpu": host.gpus[0]}
        if case.path == "/v1/reservations":  # few generated bodies have exactly one size
            case.body = {"name": case.body.get("name"), "gpus": [], "bytes": GIB}
        case.body |= {key: real[key] for key in real.keys() & case.body.keys()}


def test_no_generated_request_gets_a_5xx_or_a_reply_outside_the_spec(host, call):
    statuses = defaultdict(set)
    # The event stream has no end to wait for.
    schema = schemathesis.openapi.from_dict(spec_of(host)).exclude(path="/v1/events")
    for operation in (result.ok() for result in schema.get_all_operations()):
        # An id can be any string, so only a body or a query can be against the spec.
        can_be_wrong = bool(list(operation.body) or list(operation.query))
        takes_input = can_be_wrong or "{id}" in operation.path
        for mode in [POSITIVE] * takes_input + [NEGATIVE] * can_be_wrong:

            @settings(
                max_examples=20,
                derandomize=True,
                deadline=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(operation.as_strategy(generation_mode=mode), st.booleans())
            def ask(case, aimed):
                if aimed:
                    aim(case, host)
                statuses[case.operation.label].add(call(case).status_code // 100)

            ask()
        if not takes_input:
            call(operation.Case())
    assert statuses == {label: {2, 4} for label in statuses}
    assert len(statuses) >= 16
    assert "Traceback" not in host.daemon.output


def test_a_daemon_that_can_read_no_gpu_keeps_to_the_spec_too(host, call):
    schema = schemathesis.openapi.from_dict(spec_of(host))
    host.client.create("a", host.gpus, bytes=GIB)
    fake_nvml.set_faults(host.node, error=fake_nvml.UNKNOWN)
    until(lambda: call(schema["/readyz"]["GET"].Case(), _CONFORMANCE).status_code == 503)
    assert call(schema["/v1/status"]["GET"].Case()).json()["gpus"][0]["stale"]


def test_control_a_reply_that_differs_from_the_spec_is_caught(host, call):
    spec = spec_of(host)
    spec["components"]["schemas"]["GpuState"]["properties"]["index"] = {"type": "string"}
    with pytest.raises(FailureGroup):
        call(schemathesis.openapi.from_dict(spec)["/v1/status"]["GET"].Case())
