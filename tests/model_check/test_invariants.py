"""The core keeps its invariants under faults, and the simulation notices when a rule is broken."""

from collections import Counter
from dataclasses import replace

import pytest

from gpuledger.api.codes import Code, State
from gpuledger.core import admission, claims, scheduler, transitions
from gpuledger.core.adoption import AdoptionWindow
from gpuledger.core.lease import Phase, Reason
from gpuledger.core.memory.accounts import MemoryAccounts
from gpuledger.core.memory.audit import WatchedTurn
from gpuledger.core.memory.membership import LeaseIndex
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.polling import Poller
from gpuledger.core.table import LeaseTable
from tests.model_check import chaos
from tests.model_check.controls import require_caught, returns

SEEDS = (2, 4, 6, 7, 8, 32, 35, 38, 40, 52, 59)  # short ones, which have all the rare events
_FOR_ROOM = Reason(Code.WAITING_FOR_ROOM, "waiting for room")


def test_every_invariant_holds_through_everything_that_can_happen():
    tally = sum(map(chaos.run, SEEDS), Counter())
    rare = {"ttl_expired", "gpu_unreadable", "never_fits", "no_room", "turn_released", "passed"}
    assert rare | {"overlapped", "corrected", "disturbed", "exact sums"} <= tally.keys()
    assert tally["forgotten starts"]
    rooms = {"not reserved", "inside a reservation", "handed room taken", "kept room expired"}
    assert rooms | {"kept room taken", "spread on 2", "pack on 2"} <= tally.keys()


@pytest.mark.parametrize("seed", [2, 59])
def test_a_seed_replays_exactly(seed):
    assert chaos.run(seed) == chaos.run(seed)


# Each mutation stands in for one function of the core, and is given the real one first.


def _not_blocked_by(code):
    def busy(real, cards, *, shared):
        reason = real(cards, shared=shared)
        return None if reason and reason.code is code else reason

    return busy


def _takes_what_gpus_it_can(real, card, lease, reserve_bytes):
    fit = real(card, lease, reserve_bytes)
    short = fit.claim_bytes is None and card.gpu.uuid != lease.gpus[0]
    return replace(fit, claim_bytes=0) if short else fit


def _keeps_dead_waiters(real, table, lease, reason, now, *, gone):
    if lease.phase is not Phase.NEW or reason.code is not Code.HOLDER_GONE:
        real(table, lease, reason, now, gone=gone)


def _overlap_jumps_the_queue(real, lease, cards, ahead, *rest):
    decision = real(lease, cards, scheduler.Ahead(), *rest)
    shared = isinstance(decision, scheduler.Grant) and decision.shared
    return decision if shared else real(lease, cards, ahead, *rest)


def _settles_when_passed_on(real, table, lease, *rest):
    real(table, lease, *rest)
    if lease.phase is Phase.RUNNING:
        claims.settle(table, lease, final=True)


def _sets_every_claim(real, card, lease, reserve_bytes):
    fit, size = real(card, lease, reserve_bytes), lease.asked.want.bytes
    sets = lease.phase is Phase.REQUEUED and size and fit.claim_bytes
    return replace(fit, claim_bytes=size) if sets else fit


def _keeps_the_turn_watched(real, table, lease, want, now):
    real(table, lease, want, now)
    if lease.phase is Phase.STARTING:
        lease.turn.gap = None
    return lease


def _adopts_with_nothing(real, card, lease, reserve_bytes):
    fit = real(card, lease, reserve_bytes)
    return replace(fit, claim_bytes=0) if lease.adopting else fit


def _forgets_the_peaks(real, table, lease):
    for watch in lease.turn.watches.values():
        watch.own_peak_bytes = 0


def _impatient(real, lease, *rest):
    asked = replace(lease.asked, want=replace(lease.asked.want, wait_seconds=0))
    return real(replace(lease, asked=asked), *rest)


def _forgets_the_queue(real, table, accounts, leases, *rest):
    real(table, accounts, [x for x in leases if x.state is not State.QUEUED], *rest)


def _stays_healthy(real, card, *rest):
    real(card, *rest)
    card.healthy_revision = card.revision


MUTATIONS = {
    "a turn does not exclude another": (
        scheduler, "_busy", _not_blocked_by(Code.WAITING_FOR_TURN), "two turns"
    ),
    "a shared turn joins an ordinary one": (
        scheduler, "_busy",
        lambda real, cards, shared: None if shared else real(cards, shared=False),
        "shared turn",
    ),
    "a drain is not waited for": (
        scheduler, "_busy", _not_blocked_by(Code.WAITING_FOR_DRAIN), "grant while draining"
    ),
    "a lease gets some of its GPUs": (admission, "fit", _takes_what_gpus_it_can, "partial grant"),
    "the reserve is granted": (
        admission, "fit", lambda real, card, lease, _: real(card, lease, 0), "beyond available"
    ),
    "a dead waiter stays queued": (transitions, "let_go", _keeps_dead_waiters, "dead holder"),
    "an old list will do": (TrackedGpu, "fresh", returns(True), "stale reading"),
    "members count as unleased too": (LeaseIndex, "owners", returns({}), "every byte once"),
    "a known process is taken for a newcomer": (
        MemoryAccounts, "enter",
        lambda real, accounts, *rest: accounts.holdings.clear() or real(accounts, *rest),
        "every byte once",
    ),
    "a changed GPU is not reviewed": (TrackedGpu, "observe", _stays_healthy, "skipped finding"),
    "nobody holds a place": (scheduler, "_behind", returns(None), "overtaken"),
    "shared turns jump the queue": (
        scheduler, "decide", _overlap_jumps_the_queue, "starved by shared turns"
    ),
    "wait_seconds is ignored": (scheduler, "_without_room", _impatient, "wrong refusal"),
    "nobody is refused": (
        scheduler, "_without_room", returns(scheduler.Wait(_FOR_ROOM, False)), "needless wait"
    ),
    "a drain never ends": (transitions, "check_drain", returns(None), "endless wait"),
    "a restart forgets the queue": (LeaseTable, "restore", _forgets_the_queue, "lost lease"),
    "a restart is not a gap": (WatchedTurn, "miss", returns(None), "gap"),
    "a turn that is passed on fixes the rest": (
        transitions, "check_timers", _settles_when_passed_on, "claim fell"
    ),
    "a turn that raises one claim lowers another": (
        admission, "fit", _sets_every_claim, "claim fell"
    ),
    "an adoption claims nothing": (admission, "fit", _adopts_with_nothing, "partial grant"),
    "the rest settles at nothing": (claims, "track_peaks", _forgets_the_peaks, "claim below use"),
    "a place is held for ever": (scheduler, "_is_held_up", returns(False), "needless wait"),
    "an adoption passes for a retry": (transitions, "adopt", _keeps_the_turn_watched, "unwatched"),
    "a new daemon grants at once": (AdoptionWindow, "pause", returns(None), "two loading"),
    "a poll is always due": (Poller, "due_at", returns(0), "busy loop"),
    "ended leases are kept": (LeaseTable, "forget_finished", returns(None), "growth"),
}  # fmt: skip


# Where each rare mutation was last caught. The search for it begins there.
FIRST_SEEDS = {
    "a turn does not exclude another": 1,
    "the reserve is granted": 5,
    "a known process is taken for a newcomer": 38,
    "wait_seconds is ignored": 2,
    "nobody is refused": 59,
    "a restart forgets the queue": 6,
    "a restart is not a gap": 59,
    "a turn that is passed on fixes the rest": 3,
    "a turn that raises one claim lowers another": 11,
    "a place is held for ever": 11,
    "an adoption passes for a retry": 30,
    "ended leases are kept": 2,
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_broken_rule_is_caught_with_the_seed_that_replays_it(monkeypatch, mutation):
    require_caught(monkeypatch, *MUTATIONS[mutation], FIRST_SEEDS.get(mutation, 0))
