import pytest

from gpuledger.core.effects import Found
from gpuledger.units import GIB
from tests.core.rig import Rig


@pytest.fixture
def rig():
    return Rig(gpus=2)


def start(rig, cache_gib, meddle_gib=0):
    lease = rig.ask("a", 10, config_key="k")
    if meddle_gib:
        rig.outsider(meddle_gib)
    rig.ready(lease, kv_cache_bytes=int(cache_gib * GIB))
    return lease


def test_a_disturbed_start_names_its_mover_until_the_next_clean_turn(rig):
    lease = start(rig, 3, meddle_gib=2)
    finding = rig.findings()["start_disturbed"]
    assert (finding.severity, finding.bytes) == ("warning", 2 * GIB)
    assert f"pid {finding.pid} python took 2.0 GiB" in finding.message
    rig.wait(1)
    rig.again(lease)
    rig.ready(lease)
    assert "start_disturbed" not in rig.findings()


def test_a_desktop_that_moves_a_little_pages_nobody(rig):
    start(rig, 5, meddle_gib=0.1)
    assert rig.findings()["start_disturbed"].severity == "info"


def test_a_start_that_fails_disturbed_is_reported_though_its_lease_ends_at_once(rig):
    lease = rig.ask("a", 10)
    rig.outsider(2)
    rig.die(lease)
    found = [(e.finding.code, e.open) for e in rig.effects if isinstance(e, Found)]
    assert found == [("start_disturbed", True), ("start_disturbed", False)]


@pytest.mark.parametrize(
    ("cache", "meddle", "words"),
    [(4.8, 0, None), (4, 0, "no neighbour"), (4, 1, "python took 1.0 GiB")],
)
def test_a_shrunk_cache_blames_a_neighbour_only_if_one_moved(rig, cache, meddle, words):
    rig.die(start(rig, 5))
    start(rig, cache, meddle)
    finding = rig.findings().get("kv_cache_shrunk")
    assert words in finding.message if words else finding is None


def test_a_disturbed_start_does_not_become_what_is_usual(rig):
    rig.die(start(rig, 2, meddle_gib=1))
    rig.wait(1)
    assert start(rig, 5).usual_kv_cache_bytes is None


@pytest.mark.parametrize(
    ("gpus", "used", "opens"),
    [("0", 11, False), ("0", 11.5, True), ("01", 11.5, False), ("01", 12.5, True)],
)
def test_use_well_over_a_claim_is_reported(rig, gpus, used, opens):
    rig.running("a", 10, used, gpus)
    rig.wait(6)
    assert ("over_claim" in rig.findings()) == opens


def test_an_outsider_is_news_only_beside_a_lease_and_a_warning_only_when_it_does_harm(rig):
    other = rig.outsider(2)
    rig.wait(6)
    assert not rig.findings()
    rig.running("a", 20, used=5)
    rig.wait(6)
    assert {code: f.severity for code, f in rig.findings().items()} == {"unleased_use": "info"}
    rig.hold(other, 15)
    rig.wait(6)
    assert rig.findings()["unleased_use"].severity == "warning"
    assert rig.findings()["claim_squeezed"].bytes == 3 * GIB


def test_low_headroom_names_whoever_grew_lately_and_needs_a_shared_card(rig):
    rig.running("alone", 32, used=31.8, gpus="1")
    rig.running("big", 24, used=24)
    _, worker = rig.running("small", 7.5, used=6)
    rig.wait(601)
    assert not rig.findings()
    rig.hold(worker, 7.75)
    rig.wait(6)
    finding = rig.findings()["low_headroom"]
    assert (finding.gpu, finding.pid, finding.bytes) == ("0", worker.id.pid, GIB // 4)


def test_a_finding_does_not_clear_because_its_gpu_cannot_be_read(rig):
    _, worker = rig.running("a", 10, used=15)
    rig.wait(6)
    rig.broken.add("0")
    rig.hold(worker, 10)
    rig.wait(60)
    assert "over_claim" in rig.findings()
    rig.broken.clear()
    rig.wait(31)
    assert not rig.findings()


def test_a_finding_says_that_its_cause_has_gone_before_it_clears():
    rig = Rig()
    _, worker = rig.running("job", 8, used=10)
    rig.wait(6)
    for gib, holds in ((8, False), (10, True)):
        rig.hold(worker, gib)
        assert rig.findings()["over_claim"].holds == holds
