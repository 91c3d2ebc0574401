from dataclasses import replace

import pytest

from gpuledger.core.effects import UnleasedStartEnded
from gpuledger.core.memory import tenants
from gpuledger.core.readings import KnownEngine
from gpuledger.units import GIB
from tests.core.rig import Rig, states


def ended(rig):
    return {e.engine.name: e for e in rig.effects if isinstance(e, UnleasedStartEnded)}


def starting(rig):
    return [t.name for t in tenants.of_gpu(rig.ledger.cards["0"]) if t.starting]


def listen(rig, process):
    size_bytes = rig.listed["0"].pop(process)
    process = replace(process, engine=replace(process.engine, is_listening=True))
    rig.hold(process, size_bytes / GIB)
    return process


@pytest.mark.parametrize(("change", "words"), [(2, "lost about 2.0"), (-2, "gained about 2.0")])
def test_only_what_moves_before_the_cache_is_sized_counts_as_lost(change, words):
    rig = Rig()
    neighbour = rig.outsider(3)
    engine = rig.engine("chat", 0.5)
    rig.hold(neighbour, 3 + change)
    rig.hold(engine, 4)
    rig.hold(engine, 8)
    rig.hold(neighbour, 9)
    rig.hold(engine, 8.3)
    engine = listen(rig, engine)
    finding = rig.findings()["start_raced"]
    assert (finding.bytes, finding.severity) == (change * GIB, "warning")
    assert words in finding.message
    assert finding.message.endswith("`gpuledger run -- vllm serve ...`")
    rig.wait(60)
    assert "start_raced" in rig.findings()
    rig.kill(engine)
    assert rig.findings() == {}


def test_an_engine_that_does_not_measure_the_card_gets_no_warning_and_no_figure():
    rig = Rig()
    engine = rig.engine("chat", 0.5, measures_card=False)
    rig.outsider(3)
    rig.hold(engine, 11)
    finding = rig.findings()["start_raced"]
    assert (finding.bytes, finding.severity) == (None, "info")


def test_a_lone_start_opens_nothing_and_is_never_called_clean():
    rig = Rig()
    engine = rig.engine("chat", 0.5)
    assert (starting(rig), rig.available()) == (["chat"], pytest.approx(32 * 0.65))
    rig.hold(engine, 11)
    assert (starting(rig), rig.findings()) == ([], {})
    assert ended(rig)["chat"].audit.verdict == "unknown"


def test_a_start_that_dies_in_a_race_names_the_other_engine():
    rig = Rig()
    first = rig.engine("first", 0.5)
    rig.engine("second", 4)
    rig.kill(first)
    audit = ended(rig)["first"].audit
    assert (audit.outcome, [m.party.tenant for m in audit.movers]) == ("failed", ["second"])
    assert rig.findings() == {}


@pytest.mark.parametrize("facts", [{"loads_on_demand": True}, {"is_listening": True}])
def test_an_engine_that_already_serves_is_not_starting(facts):
    rig = Rig()
    rig.engine("chat", 2, **facts)
    assert starting(rig) == []


def test_an_engine_that_was_there_before_the_daemon_is_not_starting():
    rig = Rig()
    rig.engine("chat", 2)
    rig.lose_the_store()
    rig.wait(1)
    assert starting(rig) == []


def test_a_lease_waits_for_a_hung_start_until_the_bound_and_then_ignores_its_share():
    rig = Rig(unleased_start_seconds=10)
    rig.engine("hung", 0.5, fraction=0.9)
    lease = rig.ask("lease", 20)
    rig.wait(9.5)
    assert states(lease) == "queued"
    assert "hung (pid" in lease.reason.sentence
    rig.wait(0.6)
    assert (states(lease), starting(rig)) == ("starting", ["lease", "hung"])


def test_a_chain_of_unleased_starts_holds_a_lease_up_for_one_bound_only():
    rig = Rig(unleased_start_seconds=10)
    rig.engine("first", 0.5, fraction=0.1)
    lease = rig.ask("lease", 4)
    rig.wait(8)
    rig.engine("second", 0.5, fraction=0.1)
    rig.wait(2.1)
    assert states(lease) == "starting"


def test_a_share_never_refuses_a_lease_however_long_that_has_queued():
    rig = Rig(unleased_start_seconds=5)
    first, lease = rig.ask("first", 2), rig.ask("lease", 8)
    rig.wait(6)
    rig.engine("a", 0.5, fraction=0.9)
    rig.ready(first)
    rig.wait(3)
    assert states(lease) == "queued"
    rig.engine("b", 0.5, fraction=0.9)
    rig.wait(2.1)
    assert states(lease) == "starting"


@pytest.mark.parametrize(("port", "left"), [(None, []), (8000, ["chat"])])
def test_stillness_ends_a_start_only_if_its_port_is_not_known(port, left):
    rig = Rig()
    rig.engine("chat", 2, port=port)
    rig.wait(61)
    assert starting(rig) == left


@pytest.mark.parametrize(("ticks", "found"), [(2, ["start_raced"]), (200, [])])
def test_engines_that_are_first_listed_together_raced_if_they_were_launched_together(ticks, found):
    rig = Rig()
    for name, gib, start_ticks in (("a", 11, 1), ("b", 2, ticks)):
        root = rig.process().id._replace(start_ticks=start_ticks)
        engine = KnownEngine(root, "vllm", name, fraction=0.35, port=1, measures_card=True)
        rig.listed["0"][replace(rig.process(root), engine=engine)] = gib * GIB
    rig.wait()
    assert list(rig.findings()) == found
    assert all(finding.bytes is None for finding in rig.ledger.findings)


def test_a_missing_process_list_does_not_end_a_start():
    rig = Rig()
    rig.engine("chat", 2)
    rig.lists = False
    rig.wait(1)
    assert ended(rig) == {}


def test_an_engine_that_may_be_a_starting_leases_own_is_not_counted_twice():
    rig = Rig()
    rig.ask("chat", 11, holder=None)
    rig.engine("chat", 0.5)
    assert rig.available() == 20.5


def test_an_engine_whose_wrapper_registers_late_does_not_wait_for_itself():
    rig = Rig()
    engine = rig.engine("chat", 2)
    lease = rig.ask("chat", 10, holder=engine.engine.root, adopt=True)
    rig.wait(2)
    assert (states(lease), ended(rig), rig.available()) == ("starting", {}, 22)


def test_processes_with_no_lease_are_grouped_by_engine_then_container_then_process():
    rig = Rig()
    engine = rig.engine("chat", 11)
    rig.hold(replace(engine, id=rig.process().id, container="docker 1"), 1)
    for _ in range(2):
        rig.hold(replace(rig.process(), container="docker 1"), 2)
        rig.outsider(1, name="job")
    rows = [(t.name, t.engine, t.used_bytes / GIB) for t in tenants.of_gpu(rig.ledger.cards["0"])]
    assert rows == [("chat", "vllm", 12), ("docker 1", None, 4), ("job", None, 1), ("job", None, 1)]


def test_a_leases_use_of_a_gpu_that_it_did_not_claim_is_its_own_and_is_found():
    rig = Rig(gpus=2)
    lease, _ = rig.running("chat", 10, used=10)
    stray = rig.worker(lease, 3, gpu="1")
    rig.wait(6)
    [row] = tenants.of_gpu(rig.ledger.cards["1"])
    assert (row.kind, row.name, row.used_bytes, row.claimed_bytes) == ("lease", "chat", 3 * GIB, 0)
    finding = rig.findings()["outside_claim"]
    assert (finding.lease, finding.gpu, finding.severity) == ("chat", "1", "warning")
    assert rig.available("1") == 29
    rig.kill(stray, "1")
    rig.wait(31)
    assert rig.findings() == {}


@pytest.mark.parametrize(("used", "severity"), [(10, "info"), (20, "warning")])
def test_use_far_over_a_claim_is_a_warning_even_on_an_empty_card(used, severity):
    rig = Rig()
    rig.running("job", 8, used=used)
    rig.wait(6)
    assert rig.findings()["over_claim"].severity == severity
