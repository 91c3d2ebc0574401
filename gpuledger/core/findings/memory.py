"""Findings about who holds a GPU's memory now."""

from collections.abc import Iterator
from dataclasses import replace

from gpuledger.api.codes import Code, FindingCode, Severity
from gpuledger.core.findings.board import Board, Condition
from gpuledger.core.lease import Phase
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.memory.usage import Share
from gpuledger.core.rules import UNLISTED_RISE_BYTES
from gpuledger.sizing import is_far_over
from gpuledger.units import CONTEXT_BYTES, GIB, HOST_BYTES, MIB, STILL_BYTES, format_size

_LOW_BYTES = 512 * MIB
_ACTIVE = (Phase.STARTING, Phase.RUNNING, Phase.REQUEUED)


def conditions(card: TrackedGpu, board: Board, now: float) -> Iterator[Condition]:
    # An estimate is too rough to base a finding on.
    shares = [x for x in card.usage.shares.values() if x.attributed and x.lease.phase in _ACTIVE]
    short_bytes = sum(share.unused_bytes for share in shares) - card.usage.free_bytes
    short_bytes -= _own_unlisted_bytes(card)
    low = list(_low_headroom(card, board, now))
    found = [
        *low,
        *(finding for share in shares for finding in _claim(card, board, share, short_bytes)),
        *_reservations(card, board),
        *_strays(card, board),
        *_unleased(card, board),
        *_orphans(card, board),
    ]
    waiting = (lease.reason.code is Code.WAITING_FOR_ROOM for lease in card.leases.values())
    harm = found and (low or short_bytes > CONTEXT_BYTES or any(waiting))
    for finding in found:
        cause = finding.code is not FindingCode.CLAIM_SQUEEZED
        yield replace(finding, severity=Severity.WARNING) if harm and cause else finding
    yield from _races(card)


def _own_unlisted_bytes(card: TrackedGpu) -> int:
    """The part of the unattributed memory that may be the leases' own."""
    most_bytes = UNLISTED_RISE_BYTES + (HOST_BYTES if card.gpu.unified else 0)
    return min(card.usage.unattributed_bytes, most_bytes)


def _claim(card: TrackedGpu, board: Board, share: Share, short_bytes: int) -> Iterator[Condition]:
    lease, gpu = share.lease, card.gpu

    def about(code: FindingCode, severity: Severity, message: str, size: int) -> Condition:
        return Condition(code, severity, message, gpu.uuid, lease.name, lease.id, bytes=size)

    over = share.used_bytes - share.claimed_bytes
    # NCCL's buffers are outside the budget too.
    allowed = 2 * GIB if len(lease.gpus) > 1 else GIB
    allowed -= board.easing_bytes(FindingCode.OVER_CLAIM, gpu.uuid, lease.id)
    if over > allowed and not lease.claim.provisional:
        message = (
            f"{lease.name} uses {format_size(share.used_bytes)} on {gpu.label},"
            f" {format_size(over)} more than its claim"
        )
        is_far = is_far_over(share.claimed_bytes, share.used_bytes)
        severity = Severity.WARNING if is_far else Severity.INFO
        yield about(FindingCode.OVER_CLAIM, severity, message, over)
    taken = min(short_bytes, share.unused_bytes)
    if taken > STILL_BYTES - board.easing_bytes(FindingCode.CLAIM_SQUEEZED, gpu.uuid, lease.id):
        message = (
            f"others have taken up to {format_size(taken)} on {gpu.label} that {lease.name} has"
            " claimed and not yet used"
        )
        severity = Severity.WARNING if taken > CONTEXT_BYTES else Severity.INFO
        yield about(FindingCode.CLAIM_SQUEEZED, severity, message, taken)


def _reservations(card: TrackedGpu, board: Board) -> Iterator[Condition]:
    code, gpu = FindingCode.OVER_RESERVATION, card.gpu
    for room in card.usage.reserved.values():
        entry, leases = room.entry, [share for share in room.leases if share.attributed]
        used_bytes = room.own_bytes + sum(share.used_bytes for share in leases)
        over = used_bytes - room.reserved_bytes
        allowed = STILL_BYTES + GIB * len(leases)  # a lease's context is outside its claim
        if over > allowed - board.easing_bytes(code, gpu.uuid, entry.name):
            message = (
                f"{entry.name} uses {format_size(used_bytes)} on {gpu.label},"
                f" {format_size(over)} more than is reserved for it"
            )
            yield Condition(code, Severity.WARNING, message, gpu.uuid, entry.name, bytes=over)


def _strays(card: TrackedGpu, board: Board) -> Iterator[Condition]:
    code, gpu = FindingCode.OUTSIDE_CLAIM, card.gpu
    for share in card.usage.strays.values():
        lease, size = share.lease, share.used_bytes
        if size > STILL_BYTES - board.easing_bytes(code, gpu.uuid, lease.id):
            message = (
                f"{lease.name} uses {format_size(size)} on {gpu.label}, where it has no claim: add"
                " that GPU to --gpus, or hide it with CUDA_VISIBLE_DEVICES"
            )
            severity = Severity.WARNING if size > GIB else Severity.INFO
            yield Condition(code, severity, message, gpu.uuid, lease.name, lease.id, bytes=size)


def _races(card: TrackedGpu) -> Iterator[Condition]:
    code, uuid = FindingCode.START_RACED, card.gpu.uuid
    for pid, holding in card.accounts.holdings.items():
        if (race := holding.race) and holding.listed:
            severity = Severity.WARNING if race.is_harmful else Severity.INFO
            yield Condition(code, severity, race.sentence, uuid, pid=pid, bytes=race.lost_bytes)


def _unleased(card: TrackedGpu, board: Board) -> Iterator[Condition]:
    code, gpu = FindingCode.UNLEASED_USE, card.gpu
    for holding in card.usage.unreserved if card.leases else ():
        pid, size = holding.process.id.pid, holding.listed_bytes
        if size > GIB - board.easing_bytes(code, gpu.uuid, pid=pid) and not holding.orphan_of:
            party = card.usage.party(holding)
            message = f"{party} holds {format_size(size)} on {gpu.label} with no lease"
            yield Condition(code, Severity.INFO, message, gpu.uuid, pid=pid, bytes=size)


def _orphans(card: TrackedGpu, board: Board) -> Iterator[Condition]:
    code, gpu = FindingCode.ORPHANED_MEMORY, card.gpu
    for pid, holding in card.accounts.holdings.items():
        if not holding.orphan_of:
            continue
        (lease_id, name), size = holding.orphan_of, None if holding.unsized else holding.held_bytes
        if size is None or size > STILL_BYTES - board.easing_bytes(code, gpu.uuid, lease_id, pid):
            amount = "memory" if size is None else format_size(size)
            fate = "still holds" if holding.listed else "has gone, but the driver still holds its"
            party = card.usage.party(holding)
            message = f"{name} has ended, and {party} {fate} {amount} on {gpu.label}"
            severity = Severity.WARNING if (size or 0) > GIB else Severity.INFO
            yield Condition(code, severity, message, gpu.uuid, name, lease_id, pid, size)
    if left := card.accounts.leftover:
        message = (
            f"{left.lease} has ended, and the estimated {format_size(left.bytes)} that it used on"
            f" {gpu.label} has not come back"
        )
        yield Condition(
            code, Severity.INFO, message, gpu.uuid, left.lease, left.lease_id, bytes=left.bytes
        )


def _low_headroom(card: TrackedGpu, board: Board, now: float) -> Iterator[Condition]:
    code, usage = FindingCode.LOW_HEADROOM, card.usage
    easing = board.easing_bytes(code, card.gpu.uuid)
    others_bytes = usage.unleased_bytes + usage.unattributed_bytes - _own_unlisted_bytes(card)
    others = others_bytes > STILL_BYTES - easing
    shared = len(usage.shares) > 1 or (usage.shares and others)
    if shared and usage.free_bytes < _LOW_BYTES + easing:
        message = f"only {format_size(usage.free_bytes)} is free on {card.gpu.label}"
        top = max(card.accounts.holdings.values(), key=lambda h: h.growth(now), default=None)
        pid = None
        if top and top.growth(now):
            pid, growth = top.process.id.pid, format_size(top.growth(now))
            message += f"; {usage.party(top)} grew most lately, by {growth}"
        free = usage.free_bytes
        yield Condition(code, Severity.WARNING, message, card.gpu.uuid, pid=pid, bytes=free)
