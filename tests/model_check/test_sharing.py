"""The simulation notices when a rule of reservations, priorities or placement is broken."""

from dataclasses import replace

import pytest

from gpuledger.core import admission, placement, reserving, scheduler
from gpuledger.core.memory.usage import Usage
from gpuledger.core.reservation import ReservationEntry
from gpuledger.core.table import LeaseTable
from gpuledger.daemon.store.file import Saved
from tests.model_check.controls import require_caught, returns


def _reserves_nothing(real, usage):
    real(usage)
    for room in usage.reserved.values():
        room.reserved_bytes = 0


def _kept_beside_reserved(real, usage):
    real(usage)
    for room in usage.reserved.values():
        room.counted_bytes *= room.entry.origin.is_for_one_grant


def _least_specific(real, entry, process):
    rank = real(entry, process)
    return rank and (-rank[0], rank[1])


def _takes_it_on_every_gpu(real, table, lease):
    before = dict(table.reservations)
    real(table, lease)
    for entry in [x for x in table.reservations.values() if x is not before[x.id]]:
        table.end_reservation(entry, "it was taken")


def _of_any_model(real, lease, cards, *rest):
    count = lease.request.gpu_count
    ranked = sorted(cards, key=lambda card: placement._rank(card, lease, *rest))
    return ranked[:count] if count else cards


def _ranks(change):
    """The rank is: stale, short, without room of its own, busy, and then the room."""
    return lambda real, *given: change(*real(*given))


def _wakes_to_nothing(real, card, lease):
    want = replace(lease.asked.want, wake=False)
    return real(card, replace(lease, asked=replace(lease.asked, want=want)))


# What is replaced, its stand-in, the invariant that breaks, and where that was last caught.
MUTATIONS = {
    "reserved room is available": (
        Usage, "_fill_with_leases", _reserves_nothing, "every byte once", 59
    ),
    "a process counts beside its reservation": (
        ReservationEntry, "rank_for", returns(None), "every byte once", 59
    ),
    "a lease counts beside its reservation": (
        Usage, "_fill_with_leases", returns(None), "every byte once", 35
    ),
    "kept room counts beside its reservation": (
        Usage, "_fill_with_leases", _kept_beside_reserved, "every byte once", 54
    ),
    "the least specific selector wins": (
        ReservationEntry, "rank_for", _least_specific, "every byte once", 85
    ),
    "any reservation is admitted": (
        reserving, "_check_fit", returns(None), "reserved beyond available", 59
    ),
    "a reservation outlives its process": (
        reserving, "process_gone", returns(None), "wrong rooms", 59
    ),
    "a restart forgets the rooms": (Saved, "reservations_at", returns(()), "wrong rooms", 59),
    "a name is enough to take room": (
        ReservationEntry, "admits", lambda _, x, name, uid: name in x.lease_names, "wrong rooms", 32
    ),
    "no room is kept": (reserving, "keep_room", returns(None), "wrong rooms", 59),
    "no room is handed over": (reserving, "hand_over", returns(None), "wrong rooms", 38),
    "a grant leaves its room kept": (reserving, "take", returns(None), "wrong rooms", 59),
    "a grant takes room on other GPUs": (
        reserving, "take", _takes_it_on_every_gpu, "wrong rooms", 32
    ),
    "room never expires": (reserving, "expire", returns(None), "room outlives its time", 59),
    "room expires under its successor": (
        reserving, "_is_awaited", returns(False), "room freed early", 59
    ),
    "a wake forgets the full claim": (admission, "_size", _wakes_to_nothing, "partial grant", 32),
    "the queue is in order of arrival": (
        LeaseTable, "_sort_queue", returns(None), "passed by a lower priority", 59
    ),
    "a waiter holds no room": (
        scheduler.Ahead, "note_room_held_against", returns(None), "passed by a lower priority", 59
    ),
    "a waiter for a turn may be passed": (
        scheduler.Ahead, "outranking", returns({}), "passed by a lower priority", 59
    ),
    "a waiter holds GPUs that are too small": (
        placement, "candidates", returns([]), "needless hold", 52
    ),
    "models are mixed": (placement, "choose", _of_any_model, "wrong choice", 53),
    "spread and pack are swapped": (
        placement, "_rank", _ranks(lambda *rank: (*rank[:4], -rank[4])), "wrong choice", 38
    ),
    "the choice ignores kept room": (
        placement, "_rank", _ranks(lambda *rank: (*rank[:2], *rank[3:])), "wrong choice", 35
    ),
    "spread waits for a busy GPU": (
        placement, "_rank", _ranks(lambda *rank: (*rank[:3], rank[4])), "needless wait", 69
    ),
    "a refusal waits for no turn": (scheduler, "_is_lost", returns(True), "wrong refusal", 59),
}  # fmt: skip


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_broken_rule_is_caught(monkeypatch, mutation):
    require_caught(monkeypatch, *MUTATIONS[mutation])
