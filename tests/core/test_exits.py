import pytest

from gpuledger.api.codes import ExitOutcome
from gpuledger.core import exits
from gpuledger.core.effects import Exited, Found
from gpuledger.core.lease import ExitReport
from gpuledger.units import GIB
from tests.core.rig import Rig

CRASH = ExitReport(ExitOutcome.FAILED, 1, None, "oom_serving")


def end(rig, lease, worker, report):
    rig.kill(worker)
    if report:
        rig.ledger.report_exit(lease, report)
    rig.ledger.release(lease, "its holder", rig.now, freed=True)
    rig.wait(1.1)
    return [effect for effect in rig.effects if isinstance(effect, Exited)][-1]


@pytest.mark.parametrize(("seconds", "is_named"), [(5, True), (70, False)])
def test_a_crash_names_the_neighbour_that_grew_in_the_minute_before(seconds, is_named):
    rig = Rig()
    lease, worker = rig.running("chat", 10, used=12)
    rig.hold(worker, 10)
    rig.outsider(9, name="batch")
    rig.wait(seconds)
    sentence = end(rig, lease, worker, CRASH).sentence
    assert sentence.startswith("chat failed with status 1 (oom_serving); its peak use was 12.0 GiB")
    assert ("batch took 9.0 GiB" in sentence) == is_named
    assert rig.findings()["engine_failed"].message == sentence
    assert lease.reason.sentence.startswith("it failed with status 1")


@pytest.mark.parametrize("report", [None, ExitReport(ExitOutcome.STOPPED, 143, 15)])
def test_only_a_reported_failure_is_called_one(report):
    rig = Rig()
    lease, worker = rig.running("chat", 10, used=10)
    exited = end(rig, lease, worker, report)
    assert exited.report.outcome == ("stopped" if report else "unknown")
    assert (exited.claims, rig.findings()) == ({"0": 10 * GIB}, {})


@pytest.mark.parametrize(("seconds", "is_named"), [(1, True), (10, False)])
def test_a_neighbour_that_has_left_is_blamed_only_if_it_left_just_before(seconds, is_named):
    rig = Rig()
    lease, worker = rig.running("chat", 10, used=10)
    rig.kill(rig.outsider(9, name="batch"))
    rig.wait(seconds)
    exited = end(rig, lease, worker, CRASH)
    assert (len(exited.movers), "batch" in exited.sentence) == (1, is_named)


def test_a_lease_that_never_had_a_turn_has_no_exit():
    rig = Rig()
    rig.ask("first", 10)
    rig.die(rig.ask("queued", 10))
    assert not any(isinstance(effect, Exited) for effect in rig.effects)


def test_a_crash_loop_is_one_finding_that_blames_no_earlier_round_and_clears_when_it_stops():
    rig = Rig()
    for _ in range(3):
        exited = end(rig, *rig.running("chat", 10, used=10), CRASH)
    assert exited.movers == ()
    assert rig.findings()["engine_failed"].message.endswith("failed 3 times")
    assert sum(isinstance(effect, Found) for effect in rig.effects) == 1
    rig.now += exits.LOOP_SECONDS
    rig.wait()
    assert rig.findings() == {}
