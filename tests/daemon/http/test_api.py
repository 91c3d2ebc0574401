import json
import re
import socket
from pathlib import Path

import pytest

from gpuledger.client import ApiError, Refused
from gpuledger.units import GIB
from tests import fake_nvml
from tests.daemon.holders import holder
from tests.harness import UNSHARE, needs_namespaces, needs_root, until
from tests.programs import program


def test_the_manuals_shell_script_holds_a_lease_with_curl_for_as_long_as_it_lives(host):
    program("curl"), program("jq")
    manual = (Path(__file__).parents[3] / "docs" / "api.md").read_text()
    script = re.search(r"```bash\n(.*?)```", manual, re.DOTALL)[1]
    first = holder(host).ask("first", host.gpus, bytes=GIB)
    shell = host.spawn("bash", "-c", script + "read -r")
    host.lease("batch", reason_code="waiting_for_turn")
    first.call("ready")
    shell.says("clean")
    lease = host.lease("batch", state="running", liveness="pidfd", holder_pid=shell.pid)
    shell.kill()
    until(lambda: host.client.get(lease["id"])["state"] == "ended")


def test_bad_requests_get_a_4xx_that_names_the_cause_and_change_nothing(host):
    lease = host.client.create("mine", host.gpus, bytes=GIB)
    good, mine = {"name": "a", "gpus": host.gpus}, f"/v1/leases/{lease['id']}"
    creations = [
        (b'{"name": ', 400, "truncated"),
        (b'{"name": "\xff", "gpus": []}', 400, "bad body"),
        (b"[" * 60000, 400, "object"),
        (b"", 400, "name"),
        (good | {"name": "two words"}, 400, "name"),
        (good | {"name": "a\n"}, 400, "name"),
        (good | {"gpus": "0"}, 400, "gpus"),
        (good | {"gpus": []}, 400, "gpus"),
        (good | {"gpus": host.gpus * 2}, 400, "twice"),
        (good | {"bytes": "12GiB"}, 400, "bytes"),
        (good | {"bytes": True}, 400, "bytes"),
        (good | {"bytes": -1}, 400, "bytes"),
        (good | {"bytes": 10**30}, 400, "bytes"),
        (good | {"byte": 1}, 400, "unknown field `byte`"),
        (good | {"fraction": 35}, 400, "fraction"),
        (good | {"fraction": 0.5, "bytes": 1}, 400, "only one"),
        (good | {"bytes": 1, "min_bytes": 2}, 400, "min_bytes"),
        (good | {"wait_seconds": -1}, 400, "wait_seconds"),
        (good | {"labels": {"k": "v" * 70000}}, 413, "65536"),
        (iter([b" " * 70000]), 413, "65536"),
        (good | {"gpus": ["0"]}, 422, host.gpus[0]),
        (good | {"holder_pid": host.daemon.pid}, 422, "not an ancestor"),
    ]
    cases = [("POST", "/v1/leases", *case) for case in creations] + [
        ("GET", "/v1/leases/nobody", None, 404, "no lease"),
        ("GET", f"{mine}?wait=soon", None, 400, "wait"),
        ("GET", f"{mine}?wait=nan", None, 400, "wait"),
        ("POST", f"{mine}/ready", {"bytes": 2 * GIB}, 400, "only lower"),
        ("POST", f"{mine}/ready", {"turn": 2}, 409, "not been granted"),
        ("POST", f"{mine}/turn", None, 409, "is starting"),
        ("PUT", mine, None, 405, "DELETE"),
        ("GET", "/v2/status", None, 404, "openapi"),
    ]
    for method, path, body, expected, cause in cases:
        status, headers, reply = host.request(method, path, body)
        assert (status, headers["Content-Type"]) == (expected, "application/problem+json"), reply
        assert cause in json.loads(reply)["detail"], reply
    (only,) = host.client.status()["leases"]
    assert (only["state"], only["claimed_bytes"]) == ("starting", lease["claimed_bytes"])


def test_one_leases_token_changes_no_other_and_tokens_are_shown_once(host):
    mine, theirs = (host.client.create(name, host.gpus, bytes=GIB) for name in ("mine", "theirs"))
    for call in ("ready", "turn", "release_turn", "join", "renew", "release"):
        with pytest.raises(ApiError, match="not the token of mine") as caught:
            getattr(host.client, call)(mine["id"], theirs["token"])
        assert caught.value.code == "forbidden"
    assert host.client.ready(mine["id"], mine["token"])["state"] == "running"
    shown = json.dumps([host.client.status(), host.client.get(mine["id"]), host.client.history()])
    stored = b"".join(path.read_bytes() for path in host.state_dir.iterdir())
    assert mine["token"] not in shown + host.daemon.output + stored.decode("latin-1")


def test_an_operator_needs_no_token_and_is_logged(host):
    lease = holder(host).ask("a", host.gpus, bytes=GIB).lease
    host.client.release(lease["id"])
    assert "an operator (uid" in until(lambda: host.logged("draining"))[0]["reason"]


@needs_root
def test_another_user_needs_the_group_and_then_the_token(make_host):
    host = make_host()
    host.serve("--socket-group", "4242")
    lease = host.client.create("a", host.gpus, bytes=GIB)
    outside, inside = holder(host), holder(host)
    for user, groups in ((outside, []), (inside, [4242])):
        user.eval(f"os.setgroups({groups}), os.setgid(65534), os.setuid(65534)")
    denied = outside.eval("client.status()")
    assert denied["error"] == "SocketDenied"
    assert "--group-add 4242" in denied["detail"]
    assert inside.eval(f"client.release({lease['id']!r})")["error"] == "forbidden"
    borrowed = inside.ask("b", host.gpus, holder_pid=lease["holder_pid"]).lease
    assert "another user" in borrowed["detail"]
    assert inside.eval(f"client.ready({lease['id']!r}, {lease['token']!r})")["state"] == "running"


@needs_namespaces
def test_root_in_a_container_is_no_operator_and_names_its_holder_by_its_own_pids(host):
    lease = host.client.create("a", host.gpus, bytes=GIB)
    contained = holder(host, [*UNSHARE, "sh", "-c", '"$@"; true', "sh"])
    assert contained.eval(f"client.release({lease['id']!r})")["error"] == "forbidden"
    own = contained.ask("b", host.gpus, bytes=GIB, holder_pid=1).lease
    assert Path(f"/proc/{own['holder_pid']}/comm").read_text() == "sh\n"


def test_pid_1_of_the_host_cannot_be_a_holder(host):
    if not host.client.status()["daemon"]["host_pids"]:
        pytest.skip("needs the host's PID namespace")
    with pytest.raises(ApiError, match="PID 1 never ends"):
        host.client.create("a", host.gpus, holder_pid=1)


def test_a_repeated_request_returns_the_same_lease_or_the_same_refusal(host):
    first, again = (host.client.create("a", host.gpus, bytes=GIB, key="k") for _ in range(2))
    assert (first["id"], first["token"]) == (again["id"], again["token"])
    refusals = set()
    for _ in range(2):
        with pytest.raises(Refused) as caught:
            host.client.create("huge", host.gpus, bytes=99 * GIB, key="h")
        refusals.add((caught.value.code, caught.value.lease["id"]))
    assert [code for code, _ in refusals] == ["never_fits"]


def test_leases_are_capped_per_user(make_host):
    host = make_host()
    host.serve("--max-leases-per-user", "2")
    leases = [host.client.create("a", host.gpus, bytes=GIB) for _ in range(2)]
    with pytest.raises(ApiError, match="--max-leases-per-user"):
        host.client.create("a", host.gpus, bytes=GIB)
    host.client.release(leases[1]["id"])
    assert host.client.create("a", host.gpus, bytes=GIB)["state"] == "queued"


def test_a_process_that_joins_is_counted_with_the_lease(host):
    fake_nvml.set_profile(host.node, fake_nvml.IDEAL)
    engine, worker = holder(host).ask("ray", host.gpus, bytes=4 * GIB), holder(host).take(GIB)
    until(lambda: host.gpu()["unleased_bytes"] == GIB)
    worker.lease = engine.lease
    assert worker.call("join")["used_bytes"] == {host.gpus[0]: GIB}
    assert host.gpu()["unleased_bytes"] == 0


def test_a_member_is_told_what_is_not_its_own_but_never_zero_for_unknown(host):
    host.outsider("3GiB")
    engine = holder(host).ask("a", host.gpus, bytes=4 * GIB).granted()
    assert engine.call("neighbours")[host.gpus[0]]["bytes"] is None  # NVML shows no member yet
    figures = engine.take(GIB).call("neighbours")[host.gpus[0]]
    unlisted_bytes = 2 * fake_nvml.DEFAULT.context_bytes
    assert figures == {"bytes": 3 * GIB + unlisted_bytes, "used_bytes": 4 * GIB + unlisted_bytes}


def test_changes_and_findings_are_streamed_as_events(host):
    with socket.socket(socket.AF_UNIX) as sock, sock.makefile("rb") as lines:
        sock.connect(host.socket)
        sock.sendall(b"GET /v1/events HTTP/1.0\r\n\r\n")
        next(line for line in lines if line.startswith(b": listening"))
        engine = holder(host).ask("a", host.gpus, bytes=4 * GIB)
        host.outsider("2GiB")
        engine.call("ready")
        events = (json.loads(line[6:]) for line in lines if line.startswith(b"data: "))
        seen = [
            event.get("state") or event["code"] for _, event in zip(range(4), events, strict=False)
        ]
    assert seen == ["queued", "starting", "start_disturbed", "running"]


def test_history_entries_are_streamed_to_those_who_ask(host):
    with socket.socket(socket.AF_UNIX) as sock, sock.makefile("rb") as lines:
        sock.connect(host.socket)
        sock.sendall(b"GET /v1/events?all=true HTTP/1.0\r\n\r\n")
        next(line for line in lines if line.startswith(b": listening"))
        host.client.release(host.client.create("a", host.gpus, bytes=GIB)["id"])
        entries = (json.loads(next(lines)[6:]) for line in lines if line == b"event: entry\n")
        assert [next(entries)["kind"], next(entries)["kind"]] == ["turn", "exit"]


def test_the_spec_and_the_manual_describe_the_same_calls_and_fields(host):
    spec = json.loads(host.request("GET", "/v1/openapi.json")[2])
    manual = (Path(__file__).parents[3] / "docs" / "api.md").read_text()
    calls = {f"{method.upper()} {path}" for path in spec["paths"] for method in spec["paths"][path]}
    documented = set(re.findall(r"`((?:GET|POST|DELETE) /[^`?]*)", manual))
    assert documented == calls
    schemas = spec["components"]["schemas"]
    fields = {field for schema in schemas.values() for field in schema.get("properties", ())}
    assert fields - set(re.findall(r"\w+", manual)) == set()


def test_the_spec_keeps_the_names_of_its_schemas(host):
    """A client that was generated from the spec has them as its class names."""
    schemas = json.loads(host.request("GET", "/v1/openapi.json")[2])["components"]["schemas"]
    released = """
        AllocatedRequest Blocker Daemon Disturbance Entry Finding FindingCode GpuState History
        Largest LeaseRequest LeaseState Neighbours NewLease Problem ProcessUse ReadyRequest
        Refusal Room Sample Severity Status Tenant TenantUse TurnRequest
    """
    assert set(released.split()) <= schemas.keys()


def test_only_its_token_passes_on_the_id_of_a_lease_and_only_once_it_has_ended(host):
    def create(replaces, key=None):
        return host.client.create("new", host.gpus, bytes=GIB, key=key, replaces=replaces)

    old = host.client.create("old", host.gpus, bytes=GIB)
    held = old["id"], old["token"]
    assert create(held)["id"] != old["id"]
    host.client.release(*held, freed=True)
    assert create((old["id"], "wrong"))["id"] != old["id"]
    first, repeat = create(held, "key"), create(held, "key")
    assert (first["id"], first["token"]) == (repeat["id"], repeat["token"]) == held
    assert host.client.get(old["id"])["name"] == "new"
