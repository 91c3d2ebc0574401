"""Engines that nobody wrapped, as real processes under a real daemon."""

import json
import re
import urllib.request

import pytest

from gpuledger.sim import REPORT_CAPACITY_BYTES
from gpuledger.units import GIB
from tests.harness import needs_root, until
from tests.launch.driving import cache_gib, vllm

SOLO_GIB = {"asr": 4.72, "aligner": 2.82}
FRACTIONS = {"asr": 0.35, "aligner": 0.2}


@pytest.fixture
def card(bench):
    return bench.cards(REPORT_CAPACITY_BYTES)


def command(name, *flags):
    return vllm(name, "--gpu-memory-utilization", FRACTIONS.get(name, 0.2), *flags)


def unwrapped(bench, name, *flags, **options):
    """An engine that waits after its snapshot, until `bench.open(name)`."""
    job = bench.job(*command(name, "--sim-gate", bench.gate(name), *flags), **options)
    job.sees("Snapshot taken")
    return job


def tenant(bench, name, **expected):
    def found():
        rows = (row for row in bench.gpu()["tenants"] if row["name"] == name)
        return next((row for row in rows if expected.items() <= row.items()), None)

    return until(found, pause_seconds=0.05)


def starts(bench, count):
    def found():
        entries = bench.client.history(kind="start")["entries"]
        return {entry["tenant"]: entry for entry in entries} if len(entries) == count else None

    return until(found, pause_seconds=0.05)


def findings(bench):
    return bench.client.status()["findings"]


def test_two_unwrapped_engines_that_race_are_named_with_what_the_survivor_lost(card):
    card.serve()
    jobs = {}
    for name in ("aligner", "asr"):
        jobs[name] = unwrapped(card, name, "--sim-profile-gate", card.gate(f"{name}-loaded"))
        tenant(card, name, starting=True, engine="vllm", kind="unleased")
    card.open("asr", "aligner")
    tenant(card, "asr", used_bytes=GIB // 2 + (3963 << 20))
    tenant(card, "aligner", used_bytes=GIB // 2 + (1792 << 20))
    card.open("asr-loaded")
    tenant(card, "asr", starting=False)
    card.open("aligner-loaded")
    assert jobs["aligner"].wait() == 1

    entries = starts(card, 2)
    assert (entries["aligner"]["outcome"], entries["aligner"]["verdict"]) == ("failed", "disturbed")
    assert [mover["tenant"] for mover in entries["aligner"]["disturbances"]] == ["asr"]
    [finding] = findings(card)
    assert (finding["code"], finding["severity"]) == ("start_raced", "warning")
    assert re.match(r"asr .*engine aligner.* lost about .*gpuledger run", finding["message"])
    lost_gib = SOLO_GIB["asr"] - cache_gib(jobs["asr"])
    assert finding["bytes"] / GIB == pytest.approx(lost_gib, rel=0.2)

    card.daemon.destroy()
    card.serve()
    assert findings(card) == [finding]
    jobs["asr"].stop()
    until(lambda: not findings(card))


def test_unwrapped_engines_that_start_in_turn_open_no_finding(card):
    card.serve()
    for name in ("asr", "aligner"):
        job = unwrapped(card, name)
        tenant(card, name, starting=True)
        card.open(name)
        assert cache_gib(job) == SOLO_GIB[name]
        job.sees("Starting vLLM server")
    assert {entry["verdict"] for entry in starts(card, 2).values()} == {"unknown"}
    assert findings(card) == []


def test_an_engine_that_was_there_before_the_daemon_is_named_and_the_card_adds_up(card):
    unwrapped(card, "asr")
    card.outsider("1GiB")
    card.serve()
    assert not tenant(card, "asr", engine="vllm")["starting"]
    gpu = card.gpu()
    parts = [row["used_bytes"] for row in gpu["tenants"]]
    assert len(parts) == 2
    assert sum(parts) + gpu["unattributed_bytes"] + gpu["free_bytes"] == gpu["capacity_bytes"]


@pytest.mark.parametrize("can_see", [True, False])
def test_a_wrapped_engine_waits_for_an_unwrapped_start_that_the_daemon_can_see(card, can_see):
    card.serve(*([] if can_see else ["--pids", "ignore"]))
    first = unwrapped(card, "asr")
    second = card.run("--", *command("aligner"))
    second.sees("waiting for asr .* no lease" if can_see else "Starting vLLM server")
    card.open("asr")
    if can_see:
        assert [cache_gib(first), cache_gib(second)] == [SOLO_GIB["asr"], SOLO_GIB["aligner"]]
    else:
        assert cache_gib(first) < 0


def test_an_unwrapped_engine_that_hangs_holds_a_lease_up_only_until_the_bound(card):
    card.serve(rules={"unleased_start_seconds": 2})
    unwrapped(card, "asr", "--gpu-memory-utilization", "0.9")
    tenant(card, "asr", starting=True)
    assert cache_gib(card.run("--", *command("aligner"))) == SOLO_GIB["aligner"]
    assert tenant(card, "asr", starting=True)["claimed_bytes"] == 0


@needs_root
@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_start_that_stays_below_its_share_ends_when_it_listens(card, is_hidden):
    # With no capabilities, even root cannot see the files of a process that has some.
    card.serve(prefix=["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * is_hidden)
    job = unwrapped(card, "asr")
    tenant(card, "asr", starting=True)
    card.outsider("3GiB")
    card.open("asr")
    job.sees("Starting vLLM server")
    row = tenant(card, "asr", starting=False)
    assert row["used_bytes"] < 0.8 * 0.35 * REPORT_CAPACITY_BYTES


def test_an_unwrapped_engines_secrets_reach_nothing_and_a_hiding_listener_hides_its_name(card):
    card.serve("--listen", "0.0.0.0:0")
    flags = "--api-key", "sk-hunter2", "--served-model-name", "<b>private</b>"
    job = unwrapped(card, "asr", *flags, env={"HF_TOKEN": "hf_hunter2"})
    name = until(lambda: [t["name"] for t in card.gpu()["tenants"] if t["starting"]])[0]
    assert "private" in name
    assert "<" not in name
    card.outsider("1GiB")
    card.open("asr")
    job.sees("Starting vLLM server")
    until(lambda: findings(card))

    paths = "/v1/status", "/v1/history?points=100", "/metrics"
    local = [card.request("GET", path)[2].decode() for path in paths]
    url = card.url.replace("0.0.0.0", "127.0.0.1").rstrip("/")
    remote = [urllib.request.urlopen(url + path).read().decode() for path in paths]
    stored = [file.read_bytes().decode("latin-1") for file in card.state_dir.iterdir()]
    assert all("private" in text for text in local)
    assert not any("private" in text for text in remote)
    assert not any("hunter2" in text for text in (*local, *remote, *stored, card.daemon.output))
    [gpu] = json.loads(remote[0])["gpus"]
    [row] = gpu["tenants"]
    assert (row["name"], row["engine"], row["pids"]) == ("no lease", None, [])
    assert row["used_bytes"] == gpu["unleased_bytes"]
    assert re.findall(r'gpuledger_tenant_used_bytes{.*tenant="(.*?)"', remote[2]) == ["no lease"]
