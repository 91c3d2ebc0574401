"""Records the end of a lease that had a turn: how it ended, and what its neighbours had done."""

import signal
from collections.abc import Iterator

from gpuledger.api.codes import Code, ExitOutcome
from gpuledger.core.effects import Exited
from gpuledger.core.lease import Drain, ExitReport, LeaseEntry
from gpuledger.core.memory.audit import MAX_REPORTED, Mover, in_words
from gpuledger.core.table import LeaseTable, RecentFailure
from gpuledger.units import STILL_BYTES, format_size

LOOP_SECONDS = 900  # three times Kubernetes' longest restart back-off
MAX_FAILURES = 256

_BEFORE_SECONDS = 60
_JUST_BEFORE_SECONDS = 3
_AFTER_SECONDS = 2  # a neighbour's last move may be listed only after the exit


def record(table: LeaseTable, lease: LeaseEntry, drain: Drain, now: float) -> None:
    """Call it as the lease finishes draining, while it still has its claim."""
    report = lease.exit or ExitReport(ExitOutcome.UNKNOWN)
    found = sorted(_neighbours(table, lease, drain.began_at), key=lambda m: -m.peak_bytes)
    movers = tuple(found[:MAX_REPORTED])
    sentence = f"{lease.name} {describe(lease)}"
    if lease.peak_bytes:
        sentence += f"; its peak use was {format_size(max(lease.peak_bytes.values()))}"
    # A neighbour that gave its memory back well before the exit is in the record, and not blamed.
    late = {
        m.party.process for m in _neighbours(table, lease, drain.began_at, _JUST_BEFORE_SECONDS)
    }
    grown = tuple(
        mover
        for mover in movers
        if mover.net_bytes > STILL_BYTES or (mover.peak_bytes > 0 and mover.party.process in late)
    )
    if grown and report.outcome is not ExitOutcome.STOPPED:
        sentence += f". In the minute before, {in_words(grown)}"
    seconds_ago = now - drain.began_at
    table.effects.append(Exited(lease, report, sentence, lease.claim.by_gpu, movers, seconds_ago))
    if report.outcome is ExitOutcome.FAILED:
        _note_failure(table, lease, sentence, grown[0].gpu if grown else lease.gpus[0], now)


def describe(lease: LeaseEntry) -> str:
    """Say how a lease's engine ended, after its name: "failed with status 1"."""
    report = lease.exit
    if report is None:
        how = "was released" if lease.reason.code is Code.RELEASED else "went away"
        return f"{how}, and did not say how it ended"
    words = report.outcome.value if report.outcome is not ExitOutcome.UNKNOWN else "ended"
    if report.signal:
        words += f" on {_signal_name(report.signal)}"
    elif report.status:
        words += f" with status {report.status}"
    return words + (f" ({report.failure})" if report.failure else "")


def forget_old(table: LeaseTable, now: float) -> None:
    failures = table.failures
    while failures:
        name, oldest = next(iter(failures.items()))
        if now - oldest.at < LOOP_SECONDS and len(failures) <= MAX_FAILURES:
            return
        del failures[name]


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _note_failure(
    table: LeaseTable, lease: LeaseEntry, sentence: str, gpu: str, now: float
) -> None:
    """Count the failure under the lease's name. A crash loop stays on the GPU where it began."""
    before = table.failures.pop(lease.name, RecentFailure(gpu, "", "", 0, now))
    table.failures[lease.name] = RecentFailure(
        before.gpu, lease.id, sentence, before.times + 1, now
    )


def _neighbours(
    table: LeaseTable, lease: LeaseEntry, at: float, seconds: float = _BEFORE_SECONDS
) -> Iterator[Mover]:
    for card in table.cards_of(lease):
        movers: dict[object, Mover] = {}
        for moved_at, party, change_bytes in card.motion.recent:
            # Its own name on a lease that has ended is an earlier round of a crash loop.
            is_own = party.lease_id == lease.id or (
                party.lease == lease.name and party.lease_id not in table.leases
            )
            if not is_own and -seconds <= moved_at - at <= _AFTER_SECONDS:
                mover = movers.setdefault(party.process, Mover(card.gpu.uuid, party))
                mover.net_bytes += change_bytes
                mover.peak_bytes = max(mover.peak_bytes, mover.net_bytes, key=abs)
        yield from (mover for mover in movers.values() if abs(mover.peak_bytes) > STILL_BYTES)
