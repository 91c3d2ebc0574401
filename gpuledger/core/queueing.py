"""Serves the queue: asks the scheduler about each waiter in order, and acts on its answers."""

from dataclasses import replace

from gpuledger.core import scheduler, transitions
from gpuledger.core.table import LeaseTable


class QueueServer:
    def __init__(self, table: LeaseTable) -> None:
        self._table = table
        self._served_revisions: dict[str, int] = {}

    def serve(self, now: float) -> None:
        while not self._pass(now):
            pass

    def _pass(self, now: float) -> bool:
        """Go through the queue. Return False at a grant that frees room for earlier waiters."""
        table, ahead, served = self._table, scheduler.Ahead(), self._served_revisions
        self._served_revisions = {uuid: card.revision for uuid, card in table.cards.items()}
        skip = scheduler.SkipUnchanged(table.cards, served, now)
        for lease in list(table.queue.values()):
            ahead.note_room_held_against(lease)
            if not ahead.outranking(lease, lease.gpus) and (reason := skip.known_wait(lease)):
                if reason != lease.reason:
                    transitions.keep_waiting(table, lease, scheduler.Wait(reason), now)
                ahead.add(lease, ())
                continue
            pause = table.adoptions.pause(lease, now)
            match scheduler.decide(lease, table.cards_of(lease), ahead, pause, table.rules, now):
                case scheduler.Grant() as decision:
                    claims, reservations = lease.claim.by_gpu, len(table.reservations)
                    transitions.grant(table, lease, decision, now)
                    is_lower = any(n < claims[uuid] for uuid, n in lease.claim.by_gpu.items())
                    if is_lower or len(table.reservations) < reservations:
                        return False
                    skip = scheduler.SkipUnchanged(table.cards, served, now)
                case scheduler.Refuse() as decision:
                    transitions.refuse(table, lease, decision, now)
                case scheduler.Wait() as decision:
                    if lease.adopting:
                        decision = replace(decision, holds_place=True)
                    transitions.keep_waiting(table, lease, decision, now)
                    ahead.add(lease, decision.gpus or lease.gpus if decision.holds_place else ())
        return True
