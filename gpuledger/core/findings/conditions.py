"""Gathers every condition that holds now, those about the daemon's own health among them."""

from collections.abc import Iterator

from gpuledger.api.codes import FindingCode, Severity
from gpuledger.core.findings import memory, starts
from gpuledger.core.findings.board import Board, Condition
from gpuledger.core.readings import UnseenGpu
from gpuledger.core.table import LeaseTable


def current_conditions(table: LeaseTable, board: Board, now: float) -> Iterator[Condition]:
    for card in table.cards.values():
        if why := card.stale(now):
            severity = Severity.CRITICAL if card.leases else Severity.WARNING
            message = _unreadable(card.gpu.label, why)
            yield Condition(FindingCode.GPU_UNREADABLE, severity, message, card.gpu.uuid)
        elif card.healthy_revision != card.revision:
            found = list(memory.conditions(card, board, now))
            card.healthy_revision = None if found else card.revision
            yield from found
    for uuid in {card.uuid for card in table.unseen}:  # cards with no UUID share one finding
        message = "; ".join(_never_read(card) for card in table.unseen if card.uuid == uuid)
        yield Condition(FindingCode.GPU_UNREADABLE, Severity.WARNING, message, uuid)
    for lease in table.leases.values():
        if lease.phase.has_claim:
            yield from starts.conditions(lease, table.rules)
    for name, (gpu, lease_id, sentence, times, _) in table.failures.items():
        message = sentence + (f". It has now failed {times} times" if times > 1 else "")
        yield Condition(FindingCode.ENGINE_FAILED, Severity.WARNING, message, gpu, name, lease_id)
    if table.unmade:
        each = "; ".join(f"{name}: {why}" for name, why in table.unmade.items())
        message = f"the config file has reservations that were not made. {each}"
        yield Condition(FindingCode.RESERVATION_NOT_MADE, Severity.WARNING, message)
    if why := table.store_problem:
        message = f"the store cannot be written, so a restart would lose changes: {why}"
        yield Condition(FindingCode.STORE_FAILING, Severity.WARNING, message)


def _never_read(card: UnseenGpu) -> str:
    return _unreadable("the driver" if card.number is None else f"GPU {card.number}", card.why)


def _unreadable(label: str, why: str) -> str:
    return f"{label} cannot be read, so nothing is granted on it: {why}"
