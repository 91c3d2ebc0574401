"""What a listener that hides processes serves. tests/daemon/test_serve.py has the listener."""

import json
import urllib.request
from typing import Any, get_args, get_type_hints, is_typeddict

from gpuledger.api.documents import Daemon, LeaseState, Public, Status
from gpuledger.daemon import views
from gpuledger.daemon.http import read_routes
from gpuledger.daemon.http.redaction import marked_fields, redact
from gpuledger.units import GIB
from tests.core.rig import Rig
from tests.daemon.holders import holder

SERVED = [*(route.returns for route in read_routes.ROUTES), *read_routes._ALL_EVENTS.values()]
DAEMON = Daemon(version="1.2.3", driver_version=None, host_pids=True, simulated=None)


class Grown(Daemon):
    """A document that has gained fields."""

    command_line: str
    uptime_seconds: Public[int]
    extras: Public[Any]


def marks(kind):
    """The mark of each field that a document of this type can serve, or None if it has none."""
    found = {}
    for argument in get_args(kind):
        found |= marks(argument)
    for name in get_type_hints(kind) if is_typeddict(kind) else ():
        inner, mark = marked_fields(kind).get(name, (None, None))
        found[f"{kind.__name__}.{name}"] = mark
        if mark in ("public", "tenants"):
            found |= marks(inner)
    return found


def fields_marked(mark, kinds):
    return {name for kind in kinds for name, found in marks(kind).items() if found == mark}


def test_every_field_that_tcp_serves_has_a_mark():
    assert fields_marked(None, SERVED) == set(), "mark these in gpuledger/api/documents.py"


def test_control_a_field_with_no_mark_is_found():
    assert fields_marked(None, [list[Grown | None]]) == {"Grown.command_line"}


def test_a_new_field_is_withheld_until_it_is_marked():
    added = {"command_line": "train.py", "uptime_seconds": 5, "undeclared": "train.py"}
    assert redact(DAEMON | added, Grown) == DAEMON | {"uptime_seconds": 5}
    assert redact({"daemon": DAEMON | added}, Status) == {"daemon": DAEMON}


def test_a_document_whose_type_is_not_known_is_withheld():
    assert redact(DAEMON, None) is None
    assert redact({"extras": {"pid": 7}}, Grown) == {"extras": None}


def test_the_fields_that_name_a_process_stay_hidden():
    assert fields_marked("private", SERVED) >= {
        "Disturbance.container",
        "Disturbance.name",
        "Disturbance.pid",
        "Finding.pid",
        "GpuState.processes",
        "LeaseState.holder_pid",
        "Tenant.largest",
    }
    assert fields_marked("sentence", SERVED) >= {
        "Entry.message",
        "Finding.message",
        "LeaseState.audit",
        "LeaseState.reason",
    }
    assert fields_marked("tenant name", SERVED) >= {"Tenant.name", "TenantUse.name"}


def test_a_status_that_names_no_process_is_served_whole():
    rig = Rig()
    rig.ask("chat", 8)
    rig.ask("asr", 4)
    status = views.status(rig.ledger, DAEMON, rig.now)
    for lease in status["leases"]:
        lease["holder_pid"] = None
    assert redact(status, Status) == status


def test_a_leases_labels_are_not_taken_for_fields():
    labels = {"container": "vllm", "processes": "4", "reason": "rapid test"}
    shown = redact({"holder_pid": 7, "labels": labels}, LeaseState)
    assert shown == {"holder_pid": None, "labels": labels}


def test_events_are_redacted_too(make_host):
    host = make_host()
    host.serve("--listen", "0.0.0.0:0")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(host.url.replace("0.0.0.0", "127.0.0.1") + "v1/events", timeout=60) as lines:
        engine, other = holder(host).ask("a", host.gpus, bytes=4 * GIB).granted(), holder(host)
        other.take(2 * GIB)
        engine.call("ready")
        events = (json.loads(line[6:]) for line in lines if line.startswith(b"data: "))
        finding = next(event for event in events if event.get("code") == "start_disturbed")
        lease = next(event for event in events if event.get("state") == "running")
    assert (finding["open"], finding["lease"], finding["pid"]) == (True, "a", None)
    assert finding["message"].startswith("this names a process")
    assert lease["audit"].startswith("this names a process")
    moved = [(mover["pid"], mover["name"], mover["bytes"]) for mover in lease["disturbances"]]
    assert moved == [(None, None, 2 * GIB)]
