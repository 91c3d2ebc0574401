"""Findings about who holds a GPU's memory now."""

from collections.abc import Iterator
from dataclasses import replace

from gpuledger.api.codes import Code, FindingCode, Severity, State
from gpuledger.core.findings.board import Board, Condition
from gpuledger.core.memory.tracked_gpu import Share, TrackedGpu
from gpuledger.core.rules import UNLISTED_RISE_BYTES
from gpuledger.units import CONTEXT_BYTES, GIB, HOST_BYTES, MIB, STILL_BYTES, format_size

_LOW_BYTES = 512 * MIB


def conditions(card: TrackedGpu, board: Board, now: float) -> Iterator[Condition]:
    # An estimate is too rough to accuse anyone with.
    shares = [
        share
        for share in card.account.shares.values()
        if share.attributed and share.lease.turn_number and share.lease.state is not State.DRAINING
    ]
    short_bytes = sum(share.unused_bytes for share in shares) - card.account.free_bytes
    short_bytes -= _own_unlisted_bytes(card)
    low = list(_low_headroom(card, board, now))
    found = [
        *low,
        *(finding for share in shares for finding in _claim(card, board, share, short_bytes)),
        *_unleased(card, board),
        *_orphans(card, board),
    ]
    waiting = (lease.reason.code is Code.WAITING_FOR_ROOM for lease in card.leases.values())
    harm = found and (low or short_bytes > CONTEXT_BYTES or any(waiting))
    for finding in found:
        cause = finding.code is not FindingCode.CLAIM_SQUEEZED
        yield replace(finding, severity=Severity.WARNING) if harm and cause else finding


def _own_unlisted_bytes(card: TrackedGpu) -> int:
    """As much of the unattributed memory as may be the leases' own."""
    most_bytes = UNLISTED_RISE_BYTES + (HOST_BYTES if card.gpu.unified else 0)
    return min(card.account.unattributed_bytes, most_bytes)


def _claim(card: TrackedGpu, board: Board, share: Share, short_bytes: int) -> Iterator[Condition]:
    lease, gpu = share.lease, card.gpu

    def about(code: FindingCode, severity: Severity, message: str, size: int) -> Condition:
        return Condition(code, severity, message, gpu.uuid, lease.name, lease.id, bytes=size)

    over = share.used_bytes - share.claimed_bytes
    # NCCL's buffers are outside the budget too.
    allowed = 2 * GIB if len(lease.gpus) > 1 else GIB
    allowed -= board.easing_bytes(FindingCode.OVER_CLAIM, gpu.uuid, lease.id)
    if over > allowed and not lease.provisional:
        message = (
            f"{lease.name} uses {format_size(share.used_bytes)} on {gpu.label},"
            f" {format_size(over)} more than its claim"
        )
        yield about(FindingCode.OVER_CLAIM, Severity.INFO, message, over)
    taken = min(short_bytes, share.unused_bytes)
    if taken > STILL_BYTES - board.easing_bytes(FindingCode.CLAIM_SQUEEZED, gpu.uuid, lease.id):
        message = (
            f"others have taken up to {format_size(taken)} on {gpu.label} that {lease.name} has"
            " claimed and not yet used"
        )
        severity = Severity.WARNING if taken > CONTEXT_BYTES else Severity.INFO
        yield about(FindingCode.CLAIM_SQUEEZED, severity, message, taken)


def _unleased(card: TrackedGpu, board: Board) -> Iterator[Condition]:
    code, gpu = FindingCode.UNLEASED_USE, card.gpu
    for holding in card.account.unleased if card.leases else ():
        pid, size = holding.process.id.pid, holding.listed_bytes
        if size > GIB - board.easing_bytes(code, gpu.uuid, pid=pid) and not holding.orphan_of:
            message = (
                f"{card.party(holding)} holds {format_size(size)} on {gpu.label} with no lease"
            )
            yield Condition(code, Severity.INFO, message, gpu.uuid, pid=pid, bytes=size)


def _orphans(card: TrackedGpu, board: Board) -> Iterator[Condition]:
    code, gpu = FindingCode.ORPHANED_MEMORY, card.gpu
    for pid, holding in card.books.holdings.items():
        if not holding.orphan_of:
            continue
        (lease_id, name), size = holding.orphan_of, None if holding.unsized else holding.held_bytes
        if size is None or size > STILL_BYTES - board.easing_bytes(code, gpu.uuid, lease_id, pid):
            amount = "memory" if size is None else format_size(size)
            fate = "still holds" if holding.listed else "has gone, but the driver still holds its"
            message = f"{name} has ended, and {card.party(holding)} {fate} {amount} on {gpu.label}"
            severity = Severity.WARNING if (size or 0) > GIB else Severity.INFO
            yield Condition(code, severity, message, gpu.uuid, name, lease_id, pid, size)
    if left := card.books.leftover:
        message = (
            f"{left.lease} has ended, and the estimated {format_size(left.bytes)} that it used on"
            f" {gpu.label} has not come back"
        )
        yield Condition(
            code, Severity.INFO, message, gpu.uuid, left.lease, left.lease_id, bytes=left.bytes
        )


def _low_headroom(card: TrackedGpu, board: Board, now: float) -> Iterator[Condition]:
    code, account = FindingCode.LOW_HEADROOM, card.account
    easing = board.easing_bytes(code, card.gpu.uuid)
    others_bytes = account.unleased_bytes + account.unattributed_bytes - _own_unlisted_bytes(card)
    others = others_bytes > STILL_BYTES - easing
    shared = len(account.shares) > 1 or (account.shares and others)
    if shared and account.free_bytes < _LOW_BYTES + easing:
        message = f"only {format_size(account.free_bytes)} is free on {card.gpu.label}"
        top = max(card.books.holdings.values(), key=lambda h: h.growth(now), default=None)
        pid = None
        if top and top.growth(now):
            message += f"; {card.party(top)} grew most lately, by {format_size(top.growth(now))}"
            pid = top.process.id.pid
        free = account.free_bytes
        yield Condition(code, Severity.WARNING, message, card.gpu.uuid, pid=pid, bytes=free)
