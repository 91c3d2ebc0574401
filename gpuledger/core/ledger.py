"""The ledger: everything that can happen to it, each with the time at which it happens.

Requests and readings only record facts. Whatever follows from them (grants, refusals, timeouts,
the end of a drain, findings) is decided in `advance`, which also hands over the effects.
"""

from collections.abc import Iterable

from gpuledger.api.codes import Code, Outcome, State
from gpuledger.core import drains, lifecycle, scheduler
from gpuledger.core.effects import Effect, Found, Measured, Rejected, TurnEnded
from gpuledger.core.findings.board import Board
from gpuledger.core.findings.conditions import current_conditions
from gpuledger.core.lease import LeaseEntry, Reason, Request, Want
from gpuledger.core.memory import membership, watching
from gpuledger.core.memory.accounts import MemoryAccounts
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.readings import Reading, Unreadable, UnseenGpu
from gpuledger.core.rules import MAX_JOINED, Rules
from gpuledger.core.table import LeaseTable
from gpuledger.linux.identity import ProcessId
from gpuledger.units import format_duration, format_size


class Ledger(LeaseTable):
    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self.findings = Board()
        self.store_problem: str | None = None
        self.unseen: list[UnseenGpu] = []
        self._served_revisions: dict[str, int] = {}

    # What the node reports.

    def observe(self, results: Iterable[Reading | Unreadable], asked_at: float, now: float) -> None:
        """Take readings that were asked for at `asked_at`, so show all that came before."""
        lineage = membership.Lineage([card.books for card in self.cards.values()])
        for result in results:
            if isinstance(result, Reading):
                if result.gpu.uuid not in self.cards:
                    self.cards[result.gpu.uuid] = TrackedGpu(MemoryAccounts(result.gpu), now)
                card = self.cards[result.gpu.uuid]
                revision = card.revision
                watching.check_gap(card, result, self.rules, now)
                card.observe(result, lineage, asked_at, now)
                if card.revision != revision:
                    watching.see_processes(card)
                watching.see_hidden(card, result, self.rules, now)
            elif result.uuid in self.cards:
                self.cards[result.uuid].fail(result.why)

    def report_faulty(self, cards: Iterable[UnseenGpu]) -> None:
        """Take the cards that the driver cannot read. Those that were read before are known."""
        known = {card.gpu.index for card in self.cards.values()}
        self.unseen = [card for card in cards if card.number not in known]
        if known:  # each of them reports a driver that is down
            self.unseen = [card for card in self.unseen if card.number is not None]

    def retire(self, uuid: str) -> None:
        """The node no longer has this GPU. It is kept for as long as a lease names it."""
        self.cards[uuid].fail("NVML no longer lists it")
        if not self.cards[uuid].leases:
            del self.cards[uuid]

    def interrupt(self, now: float) -> None:
        """The daemon was not running for a time, which `now` leaves out."""
        for card in self.cards.values():
            card.fail("it has not been read since the daemon resumed", gap="the daemon was away")
            card.read_at = now

    def holder_gone(self, holder: ProcessId, now: float) -> None:
        """A process has gone that held leases, or had a turn bound to it."""
        reason = Reason(Code.HOLDER_GONE, f"its holder, pid {holder.pid}, has gone")
        rooted: dict[str, LeaseEntry] = {}
        for card in self.cards.values():
            rooted |= card.by_root.get(holder, {})
        for lease in rooted.values():
            if lease.request.holder == holder:
                lifecycle.let_go(self, lease, reason, now, gone=True)
        for lease in [x for x in self.leases.values() if x.turn_caller == holder]:
            if lease.state in (State.QUEUED, State.STARTING):
                self.release_turn(lease, f"the exit of pid {holder.pid}", now)

    # What clients ask.

    def create(self, lease_id: str, request: Request, want: Want, now: float) -> LeaseEntry:
        if repeat := self.repeat_of(request):
            return repeat
        if unknown := [uuid for uuid in request.gpus if uuid not in self.cards]:
            known = ", ".join(self.cards) or "none"
            raise Rejected(
                "unknown_gpu", f"no GPU here has the UUID {unknown[0]!r}; it has {known}"
            )
        self._check_count(request.uid)
        claims = dict.fromkeys(request.gpus, 0)
        lease = LeaseEntry(
            lease_id, request, scheduler.UNREAD, changed_at=now, renewed_at=now, claims=claims
        )
        lease.want = want
        self.add(lease)
        return lease

    def ready(
        self,
        lease: LeaseEntry,
        now: float,
        *,
        turn: int | None = None,
        kv_cache_bytes: int | None = None,
        claim_bytes: int | None = None,
    ) -> None:
        """End the turn. On a running lease, only take the figures: its turn ended otherwise."""
        if turn is not None and turn > lease.turn_number:
            raise Rejected("wrong_state", f"turn {turn} has not been granted: wait for it")
        in_time = lease.state in (State.STARTING, State.RUNNING)
        if turn and not (in_time and turn == lease.turn_number):
            return
        _require(lease, "be ready", State.STARTING, State.RUNNING)
        if claim_bytes is not None:
            self._lower(lease, claim_bytes)
        first_figure = lease.kv_cache_bytes is None and kv_cache_bytes is not None
        if kv_cache_bytes is not None:
            lease.kv_cache_bytes = kv_cache_bytes
        if lease.state is State.STARTING:
            self._run(lease, Outcome.READY, Code.READY, "it was ready", now)
        elif lease.overdue:
            lease.overdue = False
            lease.reason = Reason(Code.READY, "it was ready after its turn had been passed on")
        elif first_figure:
            lifecycle.learn(self, lease, None, kv_cache_bytes)
            self.effects.append(Measured(lease))
        self.amend(lease)

    def allocated(
        self, lease: LeaseEntry, gpu: str, corrected_bytes: int | None, now: float
    ) -> None:
        """One rank has finished allocating. The last one ends the turn."""
        if gpu not in lease.gpus:
            raise Rejected("unknown_gpu", f"the lease's GPUs are {', '.join(lease.gpus)}")
        if not lease.request.exact:
            raise Rejected("wrong_state", "only a lease that was asked for as exact reports ranks")
        if lease.state is State.STARTING and lease.turn:
            lease.turn.corrections[gpu] = corrected_bytes
            self.amend(lease)
            if len(lease.turn.corrections) == len(lease.gpus):
                self._run(lease, Outcome.READY, Code.READY, "its last rank had allocated", now)

    def ask_turn(
        self,
        lease: LeaseEntry,
        want: Want,
        key: str | None,
        now: float,
        caller: ProcessId | None = None,
    ) -> None:
        if key is None or key != lease.turn_key:
            _require(lease, "ask for another turn", State.RUNNING)
            lease.want, lease.turn_key, lease.refusal = want, key, None
            lease.turn_caller, lease.provisional = caller, False
            self.move(lease, State.QUEUED, scheduler.UNREAD, now)

    def release_turn(self, lease: LeaseEntry, who: str, now: float) -> None:
        if lease.state is State.STARTING:
            self._run(lease, Outcome.RELEASED, Code.TURN_RELEASED, f"{who} passed its turn on", now)
        elif lease.state is State.QUEUED and lease.turn_number:
            reason = Reason(Code.TURN_RELEASED, f"{who} withdrew its request for a turn")
            self.move(lease, State.RUNNING, reason, now)
        else:
            _require(lease, "give up a turn", State.RUNNING)

    def join(self, lease: LeaseEntry, process: ProcessId | None) -> None:
        """A process that the daemon cannot identify may join too, to no effect."""
        _require(lease, "be joined", State.QUEUED, State.STARTING, State.RUNNING)
        if process and process not in lease.roots:
            if len(lease.joined) >= MAX_JOINED:
                detail = f"{MAX_JOINED} processes have joined this lease: join their parent instead"
                raise Rejected("too_many_members", detail)
            lease.joined.append(process)
            for card in self.cards_of(lease):
                card.enrol(lease)
            self.amend(lease)

    def renew(self, lease: LeaseEntry, now: float) -> None:
        _require(lease, "be renewed", State.QUEUED, State.STARTING, State.RUNNING, State.DRAINING)
        if lease.request.holder is None:
            lease.renewed_at = now
            self.amend(lease)

    def release(self, lease: LeaseEntry, who: str, now: float, *, freed: bool = False) -> None:
        lifecycle.let_go(self, lease, Reason(Code.RELEASED, f"{who} released it"), now, gone=freed)

    # What follows.

    def advance(self, now: float) -> list[Effect]:
        """Decide all that is due, and return every effect since the last call."""
        for lease in [x for x in self.leases.values() if x.turn_number or not x.request.holder]:
            self._check_timers(lease, now)
        if any(isinstance(effect, TurnEnded) for effect in self.effects):
            self._review(now)  # a failed start is reported even if its lease ends in this step
        for lease in [x for x in self.leases.values() if x.drain]:
            if why := drains.ending(lease, self.cards_of(lease), self.rules, now):
                reason = Reason(lease.reason.code, f"{lease.reason.sentence}, and {why}")
                self.move(lease, State.ENDED, reason, now)
        self._serve_queue(now)
        self._review(now)
        self.forget_finished(now)
        effects, self.effects = self.effects, []
        return effects

    def _serve_queue(self, now: float) -> None:
        ahead: dict[str, LeaseEntry] = {}
        standstill = scheduler.SkipUnchanged(self.cards, self._served_revisions, now)
        self._served_revisions = {uuid: card.revision for uuid, card in self.cards.items()}
        for lease in list(self.queue.values()):
            if standstill.holds(lease):
                continue
            known = standstill.new_wait(lease)
            match known or scheduler.decide(lease, self.cards_of(lease), ahead, self.rules, now):
                case scheduler.Grant() as decision:
                    lifecycle.grant(self, lease, decision, now)
                    standstill.forget()
                case scheduler.Refuse() as decision:
                    lifecycle.refuse(self, lease, decision, now)
                case scheduler.Wait() as decision:
                    lifecycle.keep_waiting(self, lease, decision, now)
                    for uuid in lease.gpus if decision.holds_place else ():
                        ahead.setdefault(uuid, lease)

    def _check_timers(self, lease: LeaseEntry, now: float) -> None:
        rules = self.rules
        if lease.request.holder is None and now - lease.renewed_at >= rules.ttl_seconds:
            sentence = f"it was not renewed for {format_duration(rules.ttl_seconds)}"
            lifecycle.let_go(self, lease, Reason(Code.TTL_EXPIRED, sentence), now, gone=True)
        elif lease.state is State.STARTING and now - lease.changed_at >= rules.turn_seconds:
            lease.overdue = True
            self._run(lease, Outcome.OVERDUE, Code.TURN_OVERDUE, "its turn ran out", now)
        elif lease.state is State.RUNNING and not lease.overdue:
            lifecycle.settle_claim(self, lease, now)

    def _review(self, now: float) -> None:
        holding = current_conditions(self, self.findings, self.unseen, self.store_problem, now)
        blind = [uuid for uuid, card in self.cards.items() if card.stale(now)]
        self.effects += [Found(*change) for change in self.findings.review(holding, blind, now)]

    def _run(self, lease: LeaseEntry, outcome: Outcome, code: Code, what: str, now: float) -> None:
        after = format_duration(now - lease.changed_at)
        audit = lifecycle.end_turn(self, lease, outcome, now)
        self.move(lease, State.RUNNING, Reason(code, f"{what} after {after}; {audit}"), now)

    def _lower(self, lease: LeaseEntry, claim_bytes: int) -> None:
        if claim_bytes > (claim := max(lease.claims.values())):
            raise Rejected(
                "invalid_request",
                f"bytes can only lower the claim, which is {claim} ({format_size(claim)}):"
                " ask for another turn to raise it",
            )
        lease.claims = {uuid: min(held, claim_bytes) for uuid, held in lease.claims.items()}
        lease.provisional = False

    def _check_count(self, uid: int) -> None:
        if len(self.leases) < min(self.rules.max_leases_per_user, self.rules.max_leases):
            return
        own = sum(lease.request.uid == uid for lease in self.leases.values())
        if own >= self.rules.max_leases_per_user:
            detail = f"user {uid} has {own} leases: release some, or raise --max-leases-per-user"
            raise Rejected("too_many_leases", detail)
        if len(self.leases) >= self.rules.max_leases:
            raise Rejected(
                "too_many_leases", f"the node has {len(self.leases)} leases: release some"
            )


def _require(lease: LeaseEntry, action: str, *states: State) -> None:
    if lease.state not in states:
        raise Rejected(
            "wrong_state",
            f"{lease.name} is {lease.state.value}, so it cannot {action}: {lease.reason.sentence}",
        )
