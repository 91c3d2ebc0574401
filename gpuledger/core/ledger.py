"""The core's entry point: facts and the time go in, and effects come out.

A request changes its own lease at once, and a reading only records facts. `advance` decides what
follows from them (grants, refusals, timeouts, the end of a drain, findings), and returns effects.
"""

from collections.abc import Iterable
from dataclasses import replace

from gpuledger.api.codes import Code, ExitOutcome
from gpuledger.core import exits, placement, races, reserving, scheduler, transitions
from gpuledger.core.effects import Effect, Forgotten, Found, Rejected, TurnEnded
from gpuledger.core.findings.board import Board
from gpuledger.core.findings.conditions import current_conditions
from gpuledger.core.lease import ByPidfd, ByTtl, Claim, LeaseEntry, Phase, Reason, Request, Want
from gpuledger.core.memory import membership, watching
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.queueing import QueueServer
from gpuledger.core.readings import Reading, Unreadable, UnseenGpu
from gpuledger.core.rules import Rules
from gpuledger.core.table import LeaseTable
from gpuledger.linux.identity import ProcessId


class Ledger(LeaseTable):
    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self.findings = Board()
        self._queue_server = QueueServer(self)

    # What the node reports.

    def observe(self, results: Iterable[Reading | Unreadable], asked_at: float, now: float) -> None:
        """Take the results of a poll. They show everything that happened before `asked_at`."""
        lineage = membership.Lineage([card.accounts for card in self.cards.values()])
        for result in results:
            if isinstance(result, Reading):
                card = self.track(result.gpu, now)
                revision = card.revision
                watching.check_gap(card, result, self.rules, now)
                card.observe(result, lineage, asked_at, now)
                self._find_strays(card)
                if card.revision != revision:
                    watching.see_processes(card)
                watching.see_hidden(card, result, self.rules, now)
                races.see(card, result, now)
            elif result.uuid in self.cards:
                self.cards[result.uuid].fail(result.why)

    def report_faulty(self, cards: Iterable[UnseenGpu]) -> None:
        """Record the cards that the driver cannot read, if they have never given a reading."""
        known = {card.gpu.index for card in self.cards.values()}
        self.unseen = [card for card in cards if card.number not in known]
        if known:  # if the whole driver is down, each known card reports that itself
            self.unseen = [card for card in self.unseen if card.number is not None]

    def retire(self, uuid: str) -> None:
        """Drop a GPU that the node no longer has, once no lease names it."""
        self.cards[uuid].fail("NVML no longer lists it")
        if not self.cards[uuid].leases:
            del self.cards[uuid]

    def interrupt(self, now: float) -> None:
        """Distrust every reading, because the daemon was paused. `now` leaves the pause out."""
        for card in self.cards.values():
            card.fail("it has not been read since the daemon resumed", gap="the daemon was away")
            card.freshness.read_at = now

    def holder_gone(self, process: ProcessId, now: float) -> None:
        """Let go of the leases that an exited process held, and of the turns bound to it."""
        reason = Reason(Code.HOLDER_GONE, f"its holder, pid {process.pid}, has gone")
        reserving.process_gone(self, process)
        rooted: dict[str, LeaseEntry] = {}
        for card in self.cards.values():
            rooted |= card.index.by_root.get(process, {})
        for lease in rooted.values():
            if isinstance(lease.liveness, ByPidfd) and lease.liveness.holder == process:
                transitions.let_go(self, lease, reason, now, gone=True)
        for lease in [x for x in self.leases.values() if x.asked.turn_caller == process]:
            if lease.phase in (Phase.REQUEUED, Phase.STARTING):
                self.release_turn(lease, f"the exit of pid {process.pid}", now)

    # What clients ask.

    def create(self, lease_id: str, request: Request, want: Want, now: float) -> LeaseEntry:
        """Queue a new lease, or return the one that has the request's idempotency key."""
        if repeat := self.repeat_of(request):
            if repeat.request.adopt or not request.adopt:
                return repeat
            may_adopt = repeat.phase in transitions.TRANSITIONS[transitions.Event.ADOPT]
            if may_adopt and repeat.gpus == request.gpus:
                self.narrow(repeat, request.gpus, now)
                return transitions.adopt(self, repeat, want, now)
        self.check_gpus(request.gpus)
        cards, count = [self.cards[uuid] for uuid in request.gpus], request.gpu_count
        if count and not placement.groups(cards, count):
            detail = f"it needs {count} GPUs of one model, and those given have no such set"
            raise Rejected("invalid_request", detail)
        self._check_count(request.uid)
        if repeat:  # its engine started on other GPUs, so no room is kept on these
            self.release(repeat, "its holder", now, freed=True, keeps_room=False)
        liveness = ByPidfd(request.holder, now) if request.holder else ByTtl(now)
        claim, asked = Claim(dict.fromkeys(request.gpus, 0)), self.queue_entry(want)
        lease = LeaseEntry(lease_id, request, liveness, claim, asked, scheduler.UNREAD, now)
        if count and (uuids := placement.candidates(lease, cards, count, self.rules)):
            lease.request = replace(request, gpus=tuple(uuids))
            lease.claim = Claim(dict.fromkeys(uuids, 0))
        self.add(lease)
        return lease

    ready = transitions.ready
    allocated = transitions.allocated
    ask_turn = transitions.ask_turn
    release_turn = transitions.release_turn
    join = transitions.join
    renew = transitions.renew
    report_exit = transitions.report_exit
    record_exit = transitions.record_exit
    report_start = transitions.report_start
    reserve = reserving.reserve

    def vacate_id(self, lease: LeaseEntry, spare_id: str) -> str:
        """File a finished lease under `spare_id`, and return its own id for its replacement."""
        lease_id, lease.id = lease.id, spare_id
        del self.finished[lease_id]
        self.effects.append(Forgotten(lease_id))
        self.amend(lease)
        return lease_id

    def recall_full_claims(self, lease: LeaseEntry, by_gpu: dict[str, int]) -> None:
        """Take what an adopted engine claimed before it slept, which a lost store forgot."""
        if not lease.finished:
            lease.largest_claims = {uuid: by_gpu.get(uuid, 0) for uuid in lease.gpus}
            self.amend(lease)

    def release(
        self,
        lease: LeaseEntry,
        who: str,
        now: float,
        *,
        freed: bool = False,
        keeps_room: bool = True,
    ) -> None:
        if not keeps_room and lease.request.keep_room_seconds and not lease.finished:
            lease.request = replace(lease.request, keep_room_seconds=0)
            self.amend(lease)
        has_failed = lease.exit and lease.exit.outcome is ExitOutcome.FAILED
        sentence = f"it {exits.describe(lease)}" if has_failed else f"{who} released it"
        reason = Reason(Code.RELEASED, sentence)
        transitions.let_go(self, lease, reason, now, gone=freed)

    # What follows.

    def advance(self, now: float) -> list[Effect]:
        """Decide all that is due, and return every effect since the last call."""
        for lease in list(self.leases.values()):
            if lease.phase.has_claim or isinstance(lease.liveness, ByTtl):
                transitions.check_timers(self, lease, now)
        if any(isinstance(effect, TurnEnded) for effect in self.effects):
            self._review(now)  # a failed start is reported even if its lease ends in this step
        for lease in list(self.leases.values()):
            if lease.drain:
                transitions.check_drain(self, lease, lease.drain, now)
        for card in self.cards.values():
            races.check(self, card, now)
        exits.forget_old(self, now)
        if self._queue_server.has_served:
            reserving.expire(self, now)
        self.adoptions.open(self.cards, now)
        self._queue_server.serve(now)
        self._review(now)
        self.forget_finished(now)
        effects, self.effects = self.effects, []
        return effects

    def _find_strays(self, card: TrackedGpu) -> None:
        """Find the leases whose processes use this GPU, though they claim only others."""
        holdings = card.accounts.holdings.items()
        owners = self.index.owners(h for pid, h in holdings if pid not in card.usage.owners)
        card.index.note_strays({pid: x for pid, x in owners.items() if x.phase.has_claim})

    def _review(self, now: float) -> None:
        holding = current_conditions(self, self.findings, now)
        blind = [uuid for uuid, card in self.cards.items() if card.stale(now)]
        self.effects += [Found(*change) for change in self.findings.review(holding, blind, now)]

    def _check_count(self, uid: int) -> None:
        total, most_each = len(self.leases), self.rules.max_leases_per_user
        own = sum(x.request.uid == uid for x in self.leases.values()) if total >= most_each else 0
        if own >= most_each:
            detail = f"user {uid} has {own} leases: release some, or raise --max-leases-per-user"
            raise Rejected("too_many_leases", detail)
        if total >= self.rules.max_leases:
            raise Rejected("too_many_leases", f"the node has {total} leases: release some")
