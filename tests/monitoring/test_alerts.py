"""Each alert fires on its trouble and stays quiet on its look-alikes, as promtool runs them."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from gpuledger.api.codes import FindingCode
from gpuledger.units import GIB
from tests.programs import program

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy" / "prometheus" / "gpuledger.rules.yml"
ALERTS = {
    rule["alert"].removeprefix("Gpuledger"): rule
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
}
UP = 'up{job="gpuledger", instance="node"}'

# Values are in promtool's notation, a minute apart: 5+2x3 is 5 7 9 11, and 5x3 is 5 5 5 5.


def finding(code, severity, minutes=60):
    labels = f'code="{code}", severity="{severity}", gpu="0", lease="chat"'
    return {f"gpuledger_finding_info{{{labels}}}": f"1x{minutes} stale"}


def card(used, available, claimed="40x60"):
    """A card of 80 GiB, with its figures in GiB."""
    figures = {"capacity": "80x60", "used": used, "available": available, "claimed": claimed}
    return {
        f'gpuledger_gpu_{name}_bytes{{gpu="0"}}': re.sub(
            r"(?<![x\d])[\d.]+", lambda gib: str(round(float(gib[0]) * GIB)), values
        )
        for name, values in figures.items()
    }


def engine(usage, waiting="0x60", preemptions="0x60", gauge="kv_cache_usage_perc"):
    series = {gauge: usage, "num_requests_waiting": waiting, "num_preemptions_total": preemptions}
    return {f'vllm:{name}{{model_name="chat"}}': values for name, values in series.items()}


def failed(verdict, values):
    return {f'gpuledger_turns_failed_total{{verdict="{verdict}"}}': values}


def refusals(values):
    return {'gpuledger_refusals_total{reason="no_room"}': values}


# alert, case, the severity that it fires with (None if it must not), series
CASES = [
    ("StartDisturbed", "the cache suffered", "warning", finding("start_disturbed", "warning")),
    ("StartDisturbed", "a desktop moved a little", None, finding("start_disturbed", "info")),
    ("StartRaced", "it sizes from the card", "warning", finding("start_raced", "warning")),
    ("StartRaced", "it has a fixed cache", None, finding("start_raced", "info")),
    ("EngineFailed", "one crash", "warning", finding("engine_failed", "warning", 15)),
    ("EngineFailed", "orderly stops", None, {'gpuledger_exits_total{outcome="stopped"}': "0+1x60"}),
    ("OutsideClaim", "a second GPU", "warning", finding("outside_claim", "warning")),
    ("OutsideClaim", "a stray context", None, finding("outside_claim", "info")),
    ("ReservationNotMade", "it is open", "warning", finding("reservation_not_made", "warning")),
    ("ReservationNotMade", "another finding", None, finding("over_claim", "warning")),
    ("OverReservation", "it is open", "warning", finding("over_reservation", "warning")),
    ("OverReservation", "another finding", None, finding("over_claim", "warning")),
    ("KvCacheShrunk", "by a little", "warning", finding("kv_cache_shrunk", "warning")),
    ("KvCacheShrunk", "by over half", "critical", finding("kv_cache_shrunk", "critical")),
    ("KvCacheShrunk", "another finding", None, finding("over_claim", "warning")),
    ("OrphanedMemory", "it stays", "warning", finding("orphaned_memory", "warning")),
    ("OrphanedMemory", "it soon goes", None, finding("orphaned_memory", "warning", 2)),
    ("OrphanedMemory", "it harms nobody", None, finding("orphaned_memory", "info")),
    ("ClaimSqueezed", "by much", "warning", finding("claim_squeezed", "warning")),
    ("ClaimSqueezed", "by a little", None, finding("claim_squeezed", "info")),
    ("LowHeadroom", "it lasts", "warning", finding("low_headroom", "warning")),
    ("LowHeadroom", "a spike", None, finding("low_headroom", "warning", 2)),
    ("TurnOverdue", "it is open", "warning", finding("turn_overdue", "warning")),
    ("TurnOverdue", "another finding", None, finding("unleased_use", "warning")),
    ("StoreFailing", "it lasts", "warning", finding("store_failing", "warning")),
    ("StoreFailing", "it recovers", None, finding("store_failing", "warning", 2)),
    ("DisturbedStartFailed", "the first", "warning", failed("disturbed", "0x9 1x50")),
    ("DisturbedStartFailed", "long ago", None, failed("disturbed", "3x60")),
    ("DisturbedStartFailed", "by its own fault", None, failed("clean", "0+1x60")),
    ("GpuFillingUp", "a leak", "warning", card("50+0.4x60", "30-0.4x60")),
    ("GpuFillingUp", "a leak that takes days", None, card("50+0.01x60", "30-0.01x60")),
    ("GpuFillingUp", "one big step", None, card("45x20 78x40", "35x20 2x40")),
    ("GpuFillingUp", "growth into a claim", None, card("10+1x60", "5x60", "75x60")),
    ("GpuFillingUp", "starts in a row", None, card("10+1x60", "70-1x60", "10+1x60")),
    ("GpuFillingUp", "a card with no lease", None, card("50+0.4x60", "30-0.4x60", "0x60")),
    ("LongQueue", "half an hour", "warning", {"gpuledger_queue_longest_wait_seconds": "0+60x30"}),
    ("LongQueue", "a cold compile", None, {"gpuledger_queue_longest_wait_seconds": "0+60x14 0x45"}),
    ("RepeatedRefusals", "a crash loop", "warning", refusals("0x4 1x4 2x4 3x4 4x40")),
    ("RepeatedRefusals", "two tries", None, refusals("0x30 1x4 2x25")),
    ("RepeatedRefusals", "a daemon restart", None, refusals("9x30 0x30")),
    ("ReadingsStale", "a hung driver", "critical", {"gpuledger_gpu_readable": "1x9 0x50"}),
    ("ReadingsStale", "one bad reading", None, {"gpuledger_gpu_readable": "1x9 0 1x50"}),
    ("DaemonMissing", "it is down", "warning", {UP: "1x9 0x50"}),
    ("DaemonMissing", "no target is left", "warning", {UP: "1x9 stale"}),
    ("DaemonMissing", "a restart", None, {UP: "1x9 0 0 1x50"}),
    ("DaemonMissing", "another job is down", None, {'up{job="vllm"}': "0x60"}),
    ("KvCachePressure", "requests wait", "warning", engine("0.97x60", waiting="4x60")),
    ("KvCachePressure", "preemptions", "warning", engine("0.97x60", preemptions="0+3x60")),
    (
        "KvCachePressure",
        "an older vLLM",
        "warning",
        engine("0.97x60", waiting="4x60", gauge="gpu_cache_usage_perc"),
    ),
    ("KvCachePressure", "full and keeping up", None, engine("0.97x60")),
    ("KvCachePressure", "waiting for compute", None, engine("0.4x60", waiting="4x60")),
]


def promtool(*arguments):
    result = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def assert_fired(folder, series, expected):
    """Over an hour of these series, exactly these (alert, severity) pairs fire."""
    ever = 'max by (alertname, severity) (max_over_time(ALERTS{alertstate="firing"}[1h]))'
    samples = [
        {"labels": f'{{alertname="Gpuledger{alert}", severity="{severity}"}}', "value": 1}
        for alert, severity in expected
    ]
    test = {
        "interval": "1m",
        "input_series": [{"series": k, "values": v} for k, v in ({UP: "1x60"} | series).items()],
        "promql_expr_test": [{"expr": ever, "eval_time": "1h", "exp_samples": samples}],
    }
    path = folder / "test.yml"
    path.write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", path)


def test_promtool_accepts_the_rules():
    promtool("check", "rules", RULES)


@pytest.mark.parametrize(
    ("alert", "severity", "series"),
    [pytest.param(alert, *rest, id=f"{alert}: {case}") for alert, case, *rest in CASES],
)
def test_an_alert_fires_only_on_its_trouble(alert, severity, series, tmp_path):
    assert_fired(tmp_path, series, [(alert, severity)] if severity else [])


def test_every_alert_has_a_firing_and_a_quiet_case():
    covered = {(alert, bool(severity)) for alert, _, severity, _ in CASES}
    assert covered == {(alert, fires) for alert in ALERTS for fires in (True, False)}


def test_no_info_finding_raises_anything(tmp_path):
    series = {k: v for code in FindingCode for k, v in finding(code.value, "info").items()}
    assert_fired(tmp_path, series, [])


def sections(path):
    """A Markdown file's sections, by anchor."""
    found = re.findall(r"^#+ (.+)\n((?:(?!#+ ).*\n)*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-"): text for x, text in found}


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_links_to_a_runbook_section_that_names_it(alert):
    path, anchor = ALERTS[alert]["annotations"]["runbook_url"].split("#")
    assert f"`Gpuledger{alert}`" in sections(ROOT / path)[anchor]


def test_the_runbook_has_a_section_for_every_finding():
    assert {code.value for code in FindingCode} <= sections(ROOT / "docs" / "runbook.md").keys()


def test_every_alert_that_the_runbook_names_exists():
    named = re.findall(r"`Gpuledger(\w+)`", (ROOT / "docs" / "runbook.md").read_text())
    assert set(named) == ALERTS.keys()
