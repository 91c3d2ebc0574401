"""Real sessions keep their promises under faults, and the simulation notices when they do not."""

import contextlib
from collections import Counter

import pytest

from gpuledger.api.errors import LedgerError
from gpuledger.client import session as session_module
from gpuledger.client.session import Session
from gpuledger.client.ticket import Ticket
from gpuledger.client.turn import LaterTurn
from gpuledger.core.adoption import AdoptionWindow
from tests.model_check.invariants import Broken
from tests.model_check.sessions import chaos
from tests.model_check.sessions.lock import Flock

SEEDS = range(12)


def test_every_invariant_holds_through_every_fault():
    tally = sum(map(chaos.run, SEEDS), Counter())
    faults = {"restart", "lost store", "stall", "lost replies", "pause", "SIGTERM", "crash", "kill"}
    rare = {
        "went without a daemon",
        "gave no sign of readiness",
        "its turn was passed on before it could start, so it queues again",
        "later turn",
        "lease: ttl_expired",
        "lease: turn_overdue",
        "verdict: clean",
    }
    assert faults | rare <= tally.keys()


def test_a_seed_replays_exactly():
    assert chaos.run(0) == chaos.run(0)


# Each mutation stands in for one function, and is given the real one first.


def _takes_running_for_a_grant(real, ticket, *rest):
    lease = yield from real(ticket, *rest)
    if lease and lease["reason_code"] in ("turn_overdue", "turn_released"):
        lease = ticket.lease = lease | {"state": "starting"}
    return lease


def _releases_on_the_signal(real, session):
    if session.lease:
        with contextlib.suppress(LedgerError):
            yield from session.ticket.release(freed=False)
    yield from real(session)


def _adopts_as_a_new_start(real, ticket):
    ticket.fields = ticket.fields | {"adopt": False}
    return real(ticket)


def _forgets_the_claim(real, session):
    session.claims = {}
    return real(session)


def _asks_for_the_least(real, claims, capacities):
    return {"bytes": max(1, min(claims.values())), "fraction": None}


def _waits_for_ever(real, session, fields):
    lease = yield from real(session, fields)
    while lease["state"] == "refused" or lease["reason_code"] == "turn_overdue":
        yield 1
    return lease


def _keeps_the_lock(real, session):
    was_held = session._lock.is_held
    yield from real(session)
    if was_held and not session._lock.is_held:
        session._lock.take(shared=True)


def _does_nothing(*_, **__):
    yield from ()


def _returns(value):
    return lambda *_, **__: value


# The last figure is a seed that catches the mutation, where the search begins.
MUTATIONS = {
    "running is taken for a grant": (
        Ticket, "refresh", _takes_running_for_a_grant, "two loading", 35
    ),
    "SIGTERM releases a start": (Session, "stop", _releases_on_the_signal, "two loading", 18),
    "a new daemon grants at once": (AdoptionWindow, "pause", _returns(None), "two loading", 3),
    "the lock excludes nobody": (Flock, "take", _returns(True), "two loading", 1),
    "a turn that was missed is waited for": (Session, "_queue", _waits_for_ever, "endless wait", 1),
    "an adoption passes for a new start": (Ticket, "send", _adopts_as_a_new_start, "unwatched", 0),
    "an adoption forgets a wake": (Session, "_adopt", _forgets_the_claim, "claim fell", 11),
    "an adoption asks for its smallest claim": (
        session_module, "size_covering", _asks_for_the_least, "claim fell", 11
    ),
    "nobody registers again": (Session, "_adopt", _does_nothing, "claim fell", 0),
    "the lock outlives the turn": (Session, "poll", _keeps_the_lock, "left held", 1),
    "a lease is never released": (Ticket, "release", _does_nothing, "left held", 2),
    "a later turn is never withdrawn": (LaterTurn, "withdraw", _does_nothing, "left held", 1),
}  # fmt: skip


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_broken_rule_is_caught_with_the_seed_that_replays_it(monkeypatch, mutation):
    owner, name, stand_in, invariant, first_seed = MUTATIONS[mutation]
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: stand_in(real, *args, **kwargs))
    for seed in range(first_seed, first_seed + 200):
        try:
            chaos.run(seed)
        except Broken as broken:
            failure = broken
            if failure.invariant == invariant:
                break
    else:
        pytest.fail(f"no seed broke {invariant!r}")
    assert str(failure).endswith(f"replay: python -m tests.model_check.sessions --seed {seed}")
