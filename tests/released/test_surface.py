"""Today's code keeps every release's public surface. The controls alter a copy of a release."""

import functools
import re

import pytest

from tests.harness import needs_namespaces
from tests.released import scene, surface
from tests.released.versions import TODAY, Version

of_python = functools.cache(surface.of_python)


def test_python_names_are_kept(release):
    assert of_python(release).broken_by(of_python(TODAY)) == []


def test_commands_are_kept(release, make_host):
    release.serve(old := make_host())
    TODAY.serve(new := make_host())
    promised = surface.of_commands(release, old)
    assert promised.broken_by(surface.of_commands(TODAY, new)) == []

    # These are found by trying, so a probe that no longer works would drop them from the pin.
    assert set(promised.offers) >= {
        "a nested run locks the outer keeper's folders in /proc",
        "run locks the socket's folder",
        "run writes to GPULEDGER_TERMINATION_LOG",
        "serve reads GPULEDGER_STATE_DIR",
    }


@needs_namespaces
def test_routes_values_and_metrics_are_kept(release, make_host):
    promised = surface.of_busy_daemon(release, host := make_host(*scene.CARDS))
    host.close()
    assert promised.broken_by(surface.of_busy_daemon(TODAY, make_host(*scene.CARDS))) == []

    # The scene must have shown the metrics and reasons that the release's manual lists.
    words = set(re.findall(r"(?:gpuledger_)?(\w+)", " ".join(promised.offers)))
    reasons = (release.folder / "docs/api.md").read_text().partition("| state | `reason_code` |")[2]
    listed = re.findall(r"`(\w+)`", reasons.partition("\n\n")[0])
    listed += re.findall(r"^\| `(\w+)`", (release.folder / "docs/metrics.md").read_text(), re.M)
    assert len(listed) > 40
    assert set(listed) - words == set()


def test_control_python_additions_pass_and_other_changes_fail(first_release, tmp_path):
    altered = first_release.edited(
        tmp_path,
        ("client/lease.py", "    wait: TimeLike = 10,", "    wait: TimeLike = 10, rank: int = 0,"),
        ("client/lease.py", "    def _mark_ready(", "    def new(self): ...\n    def _mark_ready("),
        ("core/readings.py", "unified: bool = False", "unified: bool = False; bus: str = ''"),
        # The rest break a promise.
        ("client/lease.py", "def joined(", "def is_joined("),
        ("client/lease.py", "connect_timeout: TimeLike = 10", "connect_timeout: TimeLike = 5"),
        ("client/lease.py", "def ready(self, *,", "def ready(self, *, rank,"),
        ("client/errors.py", "DaemonUnavailable(LedgerError)", "DaemonUnavailable(Exception)"),
        ("core/readings.py", "mig_slot", "slot"),
        ("sim/node.py", "index_or_uuid: int | str, *, lag", "*, index_or_uuid: int | str, lag"),
    )
    assert of_python(first_release).broken_by(of_python(altered)) == [
        "new: gpuledger.Lease.ready needs rank",
        "no longer: a simulated GPU has mig_slot",
        "no longer: gpuledger.DaemonUnavailable is a subclass of LedgerError",
        "no longer: gpuledger.Lease has joined",
        "no longer: gpuledger.lease has the default connect_timeout=10",
        "no longer: gpuledger.sim.SimulatedNode.open takes index_or_uuid at position 0",
    ]


def test_control_command_additions_pass_and_other_changes_fail(first_release, host, tmp_path):
    altered = first_release.edited(
        tmp_path,
        ("cli/doctor.py", "parser.add_json()", "parser.add_json(); parser.add_argument('--new')"),
        ("launch/plan.py", "exports = {", "exports = {'GPULEDGER_NEW': 1,"),
        # The rest break a promise.
        ("cli/run.py", '"--label",', '"--tag",'),
        ("cli/_target.py", 'Failure(MISCONFIGURED, f"no live', 'Failure(3, f"no live'),
        ("cli/serve.py", "{name.upper()}", "{name.upper().replace('TTL', 'LIFE')}"),
        ("launch/plan.py", '"GPULEDGER_UNLEASED":', '"GPULEDGER_ALONE":'),
    )
    promised = surface.Surface(
        {
            "doctor has --json",
            "release unheard-of exits with 78",
            "run --claim 1GiB --connect-timeout 0s gives the command GPULEDGER_BYTES",
            "run --claim 1GiB --connect-timeout 0s gives the command GPULEDGER_UNLEASED",
            "run has --label VALUE",
            "serve reads GPULEDGER_RESERVE",
            "serve reads GPULEDGER_TTL",
            "turn big -- unheard-of exits with 127",
        }
    )
    found = surface.of_commands(altered, host, only="^serve$|^release| -- unheard-of|0s.*'env")
    assert {"doctor has --new VALUE", "run has --tag VALUE"} <= set(found.offers)
    assert promised.broken_by(found) == [
        "no longer: release unheard-of exits with 78",
        "no longer: run --claim 1GiB --connect-timeout 0s gives the command GPULEDGER_UNLEASED",
        "no longer: run has --label VALUE",
        "no longer: serve reads GPULEDGER_TTL",
    ]


def test_control_api_additions_pass_and_other_changes_fail(first_release, make_host, tmp_path):
    altered = first_release.edited(
        tmp_path,
        ("daemon/requests.py", "adopt: bool = False", "adopt: bool = False; rank: int = 0"),
        ("daemon/requests.py", "le=2000", "le=4000"),
        ("daemon/documents.py", "simulated: str | None", "simulated: str | None; up: int = 0"),
        ("daemon/read_routes.py", "ROUTES = (", "ROUTES = (Route('GET', '/new', status, Status),"),
        ("core/findings/board.py", "    OVER_CLAIM =", "    NEW = 'new'\n    OVER_CLAIM ="),
        # The rest break a promise.
        ("daemon/requests.py", "bound: bool = False", "tied: bool = False"),
        ("daemon/requests.py", "    gpu: Uuid\n", "    gpu: Uuid\n    rank: int\n"),
        ("daemon/requests.py", '"refusal", "finding"', '"refusal"'),
        ("daemon/requests.py", "le=300", "le=60"),
        ("daemon/documents.py", "host_pids: bool", "host_pids: bool | None"),
        ("daemon/documents.py", "    truncated: bool", "    more: bool"),
        ("daemon/read_routes.py", '"/readyz"', '"/ready"'),
        ("daemon/metrics.py", '"queue_length"', '"queued"'),
        ("daemon/metrics.py", '"name", "per_process"', '"model", "per_process"'),
        ("core/lease.py", '"never_fits"', '"too_large"'),
    )
    first_release.serve(host := make_host())
    promised = surface.of_daemon(host)
    altered.serve(host)
    assert promised.broken_by(surface.of_daemon(host)) == [
        "new: GET /v1/status 200.daemon.host_pids can be null",
        "new: POST /v1/leases/{id}/allocated body needs rank",
        "no longer: GET /readyz 200 exists",
        "no longer: GET /readyz 200 is text/plain",
        "no longer: GET /readyz 503 exists",
        "no longer: GET /readyz 503 is text/plain",
        "no longer: GET /v1/history 200 always has truncated",
        "no longer: GET /v1/history 200.truncated exists",
        "no longer: GET /v1/history query kind takes finding",
        "no longer: POST /v1/leases/{id}/turn body.bound exists",
        "no longer: POST /v1/leases/{id}/turn body.bound has the default False",
        "no longer: POST /v1/leases/{id}/turn body.bound takes boolean",
        "no longer: gpuledger_gpu_info has the label name",
        "no longer: gpuledger_queue_length has the label gpu",
        "no longer: gpuledger_queue_length has the label uuid",
        "no longer: gpuledger_queue_length is a gauge",
        "no longer: gpuledger_refusals_total has reason=never_fits",
        "tighter: GET /v1/leases/{id} query wait maximum",
    ]


@pytest.mark.parametrize(
    ("required", "outcome"), [("0", pytest.skip.Exception), ("1", pytest.fail.Exception)]
)
def test_a_missing_history_is_reported(required, outcome, monkeypatch, tmp_path):
    monkeypatch.setenv("GPULEDGER_REQUIRE_TOOLS", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="git clone") as caught:
        Version.unpack("0" * 40, tmp_path)
    assert caught.type is outcome
