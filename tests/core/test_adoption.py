import pytest

from gpuledger.core.effects import Rejected
from gpuledger.units import GIB
from tests.core.rig import Rig, states


@pytest.mark.parametrize("lists", [True, False])
def test_a_new_daemon_waits_for_adoptions_only_on_a_gpu_that_is_in_use(lists):
    rig = Rig(gpus=2, lists=lists)
    rig.outsider(4)
    rig.lose_the_store()
    held, free = rig.ask("held", 4), rig.ask("free", 4, "1")
    rig.wait(2.5)
    assert states(held, free) == "queued starting"
    assert held.reason.sentence == "waiting for running engines to register with a new daemon"
    rig.wait(0.5)
    assert states(held) == "starting"


def test_the_hosts_use_of_unified_memory_is_no_sign_of_an_engine():
    rig = Rig(unified=True)
    rig.hidden["0"] = 8 * GIB
    rig.lose_the_store()
    assert states(rig.ask("first", 4)) == "starting"


def test_a_client_with_a_lease_that_a_new_daemon_does_not_know_is_a_sign_of_others():
    rig = Rig()
    with pytest.raises(Rejected):
        rig.ledger.find("from before")
    assert states(rig.ask("waiter", 4)) == "queued"


def test_adoptions_go_first_so_a_waiter_takes_no_part_of_a_running_engines_claim():
    rig = Rig()
    asleep, _ = rig.running("asleep", 16, used=1)
    loading = rig.ask("loading", 8)
    rig.worker(loading, 2)
    rig.lose_the_store()
    waiter = rig.ask("waiter", 12, wait=600)
    loading = rig.ask("loading", 8, holder=loading.request.holder, adopt=True)
    asleep = rig.ask("asleep", 16, holder=asleep.request.holder, adopt=True)
    rig.wait(10)
    assert states(loading, asleep, waiter) == "starting queued queued"
    rig.ready(loading)
    rig.ready(asleep)
    assert (asleep.claim.by_gpu["0"], waiter.reason.code) == (16 * GIB, "waiting_for_room")


@pytest.mark.parametrize("state", ["starting", "queued", "refused"])
def test_an_adoption_with_the_key_of_an_ordinary_request_is_never_clean_or_learned(state):
    rig = Rig()
    _, worker = rig.running("hog", 1, used=1 if state == "starting" else 30)
    fields = {"holder": rig.process().id, "key": "k", "config_key": "model"}
    first = rig.ask("a", 10, wait=60 * (state == "queued"), **fields)
    assert states(first) == state
    lease = rig.ask("a", 10, adopt=True, **fields)
    rig.ready(lease, kv_cache_bytes=GIB)
    assert (lease is first) == (state != "refused")
    assert (lease.turn.audit.verdict, rig.ledger.usual) == ("unknown", {})
    rig.kill(worker)
    rig.now += 600
    assert rig.ask("a", 10, adopt=True, **fields) is lease
    assert rig.ask("a", 10, adopt=True, **fields) is lease  # the refused one is now forgotten


@pytest.mark.parametrize("paused_seconds", [29, 31])
def test_an_adoption_gets_a_whole_turn_however_much_of_the_first_has_gone(paused_seconds):
    rig = Rig(turn_seconds=30)
    fields = {"holder": rig.process().id, "key": "k"}
    lease = rig.ask("a", 10, **fields)
    rig.wait(paused_seconds)
    rig.worker(lease, 2)
    assert rig.ask("a", 10, adopt=True, **fields) is lease
    waiter = rig.ask("waiter", 4)
    rig.wait(20)
    assert (states(lease, waiter), lease.turns_granted) == ("starting queued", 1)
    assert (rig.used(lease), rig.findings()) == (2, {})


@pytest.mark.parametrize("lists", [True, False])
def test_an_adoption_that_waits_for_its_turn_again_keeps_its_claim_and_its_memory(lists):
    rig = Rig(lists=lists, turn_seconds=30)
    fields = {"holder": rig.process().id, "key": "k"}
    lease = rig.ask("a", 20, **fields)
    rig.worker(lease, 6)
    rig.wait(31)
    other = rig.ask("other", 4)
    rig.worker(other, 4)
    rival = rig.ask("rival", 20, adopt=True)
    rig.ask("a", 20, adopt=True, **fields)
    rig.wait(20)
    assert (states(lease), rig.findings()) == ("queued", {})
    for each in (other, lease, rival):
        rig.wait(2)
        rig.ready(each)
    assert (lease.claim.by_gpu["0"], rival.claim.by_gpu["0"]) == (20 * GIB, 8 * GIB)
    assert rig.used(lease) == 6
