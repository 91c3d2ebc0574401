import re
import subprocess
import urllib.request
from pathlib import Path

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from gpuledger.daemon.metrics import Metrics
from gpuledger.units import GIB
from tests import fake_nvml
from tests.core.rig import Rig
from tests.harness import until
from tests.programs import program

GOLDEN = Path(__file__).with_name("scrape.txt")
REFERENCE = Path(__file__).parents[2] / "docs" / "metrics.md"
FROM_A_READING = [f"gpu_{x}_bytes" for x in ("used", "available", "unleased", "unattributed")]


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [
            x for family in text_string_to_metric_families(text) for x in family.samples
        ]

    def values(self, name, **labels):
        return [
            sample.value
            for sample in self.samples
            if sample.name == f"gpuledger_{name}" and labels.items() <= sample.labels.items()
        ]


def scrape(rig):
    daemon, nvml_seconds = (
        {"version": "1.2.3", "driver_version": "580.65", "simulated": None},
        {"total": 0.25, "list": 1.5},
    )
    metrics = Metrics(rig.ledger, lambda: rig.now, lambda: daemon, nvml_seconds)
    metrics.count(rig.effects)
    lines = generate_latest(metrics.registries[False]).decode().splitlines(keepends=True)
    return Scrape("".join(line for line in lines if " gpuledger_" in f" {line}"))


def scrape_daemon(host):
    with urllib.request.urlopen(f"{host.url}metrics", timeout=30) as response:
        return Scrape(response.read().decode())


def busy_node():
    rig = Rig(2)
    notebook = rig.outsider(2)
    rig.wait(2)
    chat = rig.ask("chat", 12)
    rig.worker(chat, 12.5)
    asr = rig.ask("asr", 8)
    rig.wait(3)
    rig.ready(chat, kv_cache_bytes=6 * GIB)
    rig.worker(asr, 6)
    rig.hold(notebook, 4)
    rig.wait(7)
    rig.ready(asr, kv_cache_bytes=2 * GIB)
    rig.ask("huge", 40)
    rig.ask("coder", 20, wait=600)
    rig.hidden["1"] = GIB
    rig.wait(10)
    return rig


def test_a_busy_node_gives_the_golden_scrape(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1_800_000_000)
    text = scrape(busy_node()).text
    rounded = re.sub(r"(?m)(?<= )\d+\.\d{6,}$", lambda found: f"{float(found[0]):.2f}", text)
    assert rounded == GOLDEN.read_text()


def test_the_reference_lists_exactly_the_metrics_that_are_served():
    served = re.findall(r"^# TYPE gpuledger_(\w+) (\w+)", scrape(Rig()).text, re.M)
    listed = re.findall(r"^\| `(\w+)` \| (gauge|counter|histogram) ", REFERENCE.read_text(), re.M)
    assert sorted(listed) == sorted(served)


def test_counters_and_findings_start_at_zero():
    fresh = scrape(Rig())
    for verdict in ("clean", "disturbed", "corrected", "unknown"):
        assert fresh.values("turns_total", verdict=verdict) == [0]
        assert fresh.values("turns_failed_total", verdict=verdict) == [0]
    for reason in ("no_room", "never_fits", "gpu_unreadable"):
        assert fresh.values("refusals_total", reason=reason) == [0]
    assert fresh.values("turn_wait_seconds_count") == [0]
    assert set(fresh.values("findings")) == {0}


def test_a_start_that_dies_is_still_counted_when_its_finding_has_gone():
    rig = Rig()
    lease = rig.ask("chat", 8)
    worker = rig.worker(lease, 4)
    rig.outsider(0.5)
    rig.kill(worker)
    rig.die(lease)
    rig.wait(1)
    after = scrape(rig)
    assert after.values("finding_info") == []
    assert after.values("turns_failed_total", verdict="disturbed") == [1]


def test_an_unreadable_gpu_has_no_figures_from_a_reading_and_keeps_its_claims():
    rig = Rig(2)
    rig.running("chat", 8, 8)
    rig.broken.add("0")
    rig.wait()
    blind = scrape(rig)
    for name in FROM_A_READING:
        assert blind.values(name, gpu="0") == []
        assert len(blind.values(name, gpu="1")) == 1
    assert blind.values("lease_used_bytes") == blind.values("lease_estimated_bytes") == []
    assert blind.values("gpu_readable") == [0, 1]
    assert blind.values("lease_claimed_bytes") == [8 * GIB]


def test_an_estimate_is_not_served_as_use_nor_an_unreported_cache_as_zero():
    rig = Rig(lists=False)
    rig.running("chat", 8, 6)
    seen = scrape(rig)
    assert seen.values("lease_used_bytes") == seen.values("lease_kv_cache_bytes") == []
    assert seen.values("lease_estimated_bytes", lease="chat") == [6 * GIB]


def test_leases_that_share_a_name_are_summed_once_each_part_is_known():
    rig = Rig()
    old = rig.ask("chat", 8)
    rig.worker(old, 7)
    rig.ready(old, kv_cache_bytes=3 * GIB)
    new = rig.ask("chat", 4)
    rig.worker(new, 2)
    assert scrape(rig).values("lease_kv_cache_bytes") == []
    rig.ready(new, kv_cache_bytes=GIB)
    both = scrape(rig)
    assert both.values("lease_claimed_bytes", lease="chat") == [12 * GIB]
    assert both.values("lease_used_bytes", lease="chat") == [9 * GIB]
    assert both.values("lease_kv_cache_bytes", lease="chat") == [4 * GIB]


def test_two_thousand_short_lived_processes_leave_no_series_and_no_state_behind():
    rig = Rig()
    rig.outsider(2, name="notebook")
    names = set()
    for n in range(2000):
        process = rig.outsider(1, name=f"job-{n}")
        if n % 100 == 99:
            samples = scrape(rig).samples
            names |= {sample.labels["tenant"] for sample in samples if "tenant" in sample.labels}
        rig.kill(process)
    card = rig.ledger.cards["0"]
    assert names == {"notebook", "others"}
    assert (len(card.accounts.holdings), len(card.motion.recent)) == (1, 1024)


def test_names_that_come_and_go_leave_no_series_behind():
    rig = Rig()
    idle = len(scrape(rig).samples)
    for number in range(100):
        lease, worker = rig.running(f"job-{number}", 4, 4)
        rig.ask(f"too-big-{number}", 40)
        assert (
            len(scrape(rig).samples) == idle + 3
        )  # its claim, and its use as a lease and a tenant
        rig.die(lease)
        rig.kill(worker)
        rig.wait(2)
    after = scrape(rig)
    assert len(after.samples) == idle
    assert sum(after.values("turns_total")) == sum(after.values("refusals_total")) == 100


def test_a_scrape_answers_while_the_driver_hangs(host):
    host.outsider("2GiB")
    used_bytes = 2 * GIB + fake_nvml.DEFAULT.context_bytes
    until(lambda: scrape_daemon(host).values("gpu_used_bytes") == [used_bytes])
    fake_nvml.set_faults(host.node, hang=True)
    until(lambda: scrape_daemon(host).values("gpu_readable") == [0])
    hung = scrape_daemon(host)
    assert [hung.values(name) for name in FROM_A_READING] == [[]] * 4
    (last_read,) = hung.values("last_reading_timestamp_seconds")
    fake_nvml.set_faults(host.node)
    until(lambda: scrape_daemon(host).values("gpu_used_bytes") == [used_bytes])
    assert scrape_daemon(host).values("last_reading_timestamp_seconds")[0] > last_read + 1


@pytest.mark.parametrize("source", ["daemon", "busy node"])
def test_promtool_finds_no_fault_in_a_scrape(source, request):
    check = [program("promtool"), "check", "metrics"]
    live = source == "daemon"
    text = (scrape_daemon(request.getfixturevalue("host")) if live else scrape(busy_node())).text
    result = subprocess.run(check, input=text, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
