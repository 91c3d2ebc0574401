"""Feeds a readings file through the production ledger, and checks the verdict and the drain."""

from gpuledger.api.codes import State, Verdict
from gpuledger.core.lease import Request, Want
from gpuledger.core.ledger import Ledger
from gpuledger.core.polling import WATCH_SECONDS
from gpuledger.core.readings import Process, Reading
from gpuledger.core.rules import Rules
from gpuledger.gpus.model import Gpu
from gpuledger.linux.identity import ProcessId
from gpuledger.units import STILL_BYTES

FORMAT = 2

# A recording is denser than the daemon's polls during a turn, so each phase of those is tried.
_PHASES = 3
# A pause in a recording is the recorder's. The suite checks the daemon's own pauses apart.
# A replay stands for a daemon that has long been running, so it waits for no adoptions.
_RULES = Rules(max_gap_seconds=60, adoption_seconds=0)


def shortfalls(figures):
    """Each way in which the ledger misjudges the recorded start, which nothing disturbed."""
    assert figures["format"] == FORMAT
    found = (sentence for phase in range(_PHASES) for sentence in _judge(figures, phase))
    return list(dict.fromkeys(found))


def replay(figures, phase=0):
    """The lease after the last reading, and the reading at which it entered each state."""
    start, gpu = figures["start"], Gpu("GPU-recorded", 0, **figures["gpu"])
    ledger, holder = Ledger(_RULES), ProcessId(*start["holder"])
    due = {name: start["events"][name] for name in ("asked", "ready", "gone")}
    lease, entered = None, {}
    for entry in _thinned(start["readings"], phase):
        for name, at in list(due.items()):
            if at <= entry["asked_at"] and ledger.cards:
                del due[name]
                if name == "asked":
                    request = Request("recorded", (gpu.uuid,), holder=holder)
                    lease = ledger.create("1", request, Want(start["claim_bytes"]), at)
                elif name == "gone":
                    ledger.holder_gone(holder, at)
                elif lease.state is State.STARTING:
                    ledger.ready(lease, at)
        ledger.observe([_reading(gpu, entry)], entry["asked_at"], entry["at"])
        ledger.advance(entry["at"])
        if lease:
            entered.setdefault(lease.state, entry)
    return lease, entered


def _judge(figures, phase):
    lease, entered = replay(figures, phase)
    if State.STARTING not in entered:
        yield f"it was never granted: {lease.reason.sentence}"
        return
    expected = Verdict.CLEAN if figures["pids"]["regime"] == "own" else Verdict.UNKNOWN
    if lease.turn.audit.verdict is not expected:
        yield f"the verdict is {lease.turn.audit.verdict.value}: {lease.turn.audit.sentence}"
    if lease.state is not State.ENDED:
        yield f"the drain never ended: it is {lease.state.value}"
    elif entered[State.ENDED]["used_bytes"] > entered[State.STARTING]["used_bytes"] + STILL_BYTES:
        yield f"the drain ended before the memory was back: {lease.reason.sentence}"
    elif "its memory is free" not in lease.reason.sentence:
        yield f"the drain missed the memory's return: {lease.reason.sentence}"


def _thinned(readings, phase):
    """The first reading in each of the daemon's periods, and the last of all."""
    periods = {}
    for entry in readings[:-1]:
        periods.setdefault(int(entry["asked_at"] / WATCH_SECONDS + phase / _PHASES), entry)
    return [*periods.values(), readings[-1]]


def _reading(gpu, entry):
    listed = entry["processes"]
    if listed is not None:
        listed = tuple(Process(ProcessId(pid, ticks), size) for pid, ticks, size in listed)
    return Reading(gpu, entry["used_bytes"], listed, entry["torn_bytes"])
