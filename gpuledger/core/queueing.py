"""Serves the queue: asks the scheduler about each waiter in order, and acts on its answers."""

from dataclasses import replace

from gpuledger.core import scheduler, transitions
from gpuledger.core.table import LeaseTable


class QueueServer:
    def __init__(self, table: LeaseTable) -> None:
        self._table = table
        self._served_revisions: dict[str, int] = {}
        self.has_served = False  # until then, a restored waiter's reason is out of date

    def serve(self, now: float) -> None:
        is_done = False
        while not is_done:
            revisions = {uuid: card.revision for uuid, card in self._table.cards.items()}
            is_done = self._pass(now)
        self._served_revisions = revisions  # a pass that is cut short has not served everybody
        self.has_served = True

    def _pass(self, now: float) -> bool:
        """Go through the queue. Return False at a grant that frees room for earlier waiters."""
        table, ahead, served = self._table, scheduler.Ahead(), self._served_revisions
        skip = scheduler.SkipUnchanged(table.cards, served, now)
        for lease in list(table.queue.values()):
            ahead.note_room_held_against(lease)
            if reason := skip.known_wait(lease, ahead):
                if reason != lease.reason:
                    transitions.keep_waiting(table, lease, scheduler.Wait(reason), now)
                ahead.add(lease, ())
                continue
            pause = table.adoptions.pause(lease, now)
            match scheduler.decide(lease, table.cards_of(lease), ahead, pause, table.rules, now):
                case scheduler.Grant() as decision:
                    claims, reservations = lease.claim.by_gpu, dict(table.reservations)
                    transitions.grant(table, lease, decision, now)
                    is_lower = any(n < claims[uuid] for uuid, n in lease.claim.by_gpu.items())
                    if is_lower or table.reservations != reservations:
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
