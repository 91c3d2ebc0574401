"""What must hold after every step. `records.py` has the facts by which it is judged."""

from collections import deque
from dataclasses import replace

from gpuledger.api.codes import Code, PlacementPolicy, State
from gpuledger.core import admission
from gpuledger.core.effects import Amended, Moved, Reserved, TurnEnded
from gpuledger.core.findings import memory
from tests.model_check.invariants import require
from tests.model_check.records import Records, Told


class Referee(Records):
    def __init__(self, world, daemon):
        super().__init__(world, daemon)
        self.forgotten = set()  # engines that were loading in their turn when the store was lost
        self._checked = {}
        self._stepped_at = deque([float("-inf")], maxlen=300)

    def after_step(self, effects):
        made = [e.entry for e in effects if isinstance(e, Reserved) and not e.ended_because]
        self._hear_about_rooms(made)
        self._hear_about_leases(effects)
        for effect in effects:
            match effect:
                case Moved():
                    self._moved(effect, made)
                case Reserved(entry=entry, ended_because="its time is up"):
                    self.rooms.expired(entry.id, self._surely_fits)
                case Amended(lease=lease) if lease.id in self.told:
                    if lease.state is self.told[lease.id].state:
                        self.told[lease.id].claims = dict(lease.claim.by_gpu)
                case TurnEnded(lease=lease, audit=audit):
                    told, clean = self.told[lease.id], audit.verdict.value == "clean"
                    self.tally[audit.verdict.value] += 1
                    require(not (clean and told.unwatched), "gap", told)
                    require(not (clean and told.adopted and told.turns == 1), "unwatched", told)
        self._nothing_is_lost()
        for told in self.told.values():
            told.code = self.daemon.ledger.leases[told.id].reason.code
        self.rooms.check()
        self._no_wait_is_needless(min(0.1, self.world.now - self._stepped_at[-1]))
        self._stepped_at.append(self.world.now)
        require(self.world.now - self._stepped_at[0] > 0.1, "busy loop")
        self._no_wait_is_endless()
        for uuid in self.daemon.read_at:
            self._every_byte_counts_once(uuid)
        self._no_finding_is_skipped()

    def daemon_went_away(self):
        for told in self.told.values():
            told.unwatched = True

    def store_was_lost(self, stopped):
        """A `stopped` wrapper cannot register again in time, so it is owed nothing."""
        starting = {told.id for told in self.told.values() if told.state is State.STARTING}
        self.forgotten |= (starting & self.world.loading.keys()) - stopped
        self.tally["forgotten starts"] += len(self.forgotten)
        self.told.clear()
        self.rooms.by_id.clear()

    def _hear_about_leases(self, effects):
        heard = self.daemon.ledger.heard
        adopted = {lease_id for what, lease_id, _ in heard if what == "adopt"}
        for lease in (e.lease for e in effects if isinstance(e, Moved | Amended)):
            if told := self.told.get(lease.id):
                self._claim_falls_only_if_asked(told, lease, heard)
                if lease.id in adopted and not told.adopted:  # its start begins anew
                    told.adopted = True
                    if told.state is State.STARTING:
                        told.since = told.granted_at = self.daemon.now()
                    else:
                        told.want, told.turns = lease.asked.want, 0

    def _hear_about_rooms(self, made):
        for what, said in self.daemon.ledger.about_rooms:
            if what == "hand":
                self.rooms.handed(self.told[said[0]], *said[1:], made)
            elif what == "release":
                del self.rooms.by_id[said]
            elif what in ("reserve", "no_room"):
                self._check_reservation(*said, is_made=what == "reserve")
        self.rooms.drop_those_of_the_dead()

    def _check_reservation(self, entry, seconds, *, is_made):
        rooms, uuids = dict(self.rooms.by_id), entry.by_gpu.keys() & self.daemon.sights.keys()
        before = {uuid: self._available(uuid)[0] for uuid in uuids}
        self.rooms.reserved(entry, seconds)
        after = {uuid: self._available(uuid) for uuid in uuids}
        if is_made:
            fits = all(most >= min(0, before[uuid]) for uuid, (_, most) in after.items())
            require(fits, "reserved beyond available", entry, after)
        else:
            require(any(least < 0 for least, _ in after.values()), "wrong refusal", entry, after)
            self.rooms.by_id = rooms
        self.tally["reserved" if is_made else "not reserved"] += 1

    def _claim_falls_only_if_asked(self, told, lease, heard):
        if lease.finished:
            return
        least, said = dict(told.claims), [(what, n) for what, key, n in heard if key == told.id]
        for what, size in said:
            if what == "ready" and size is not None:
                least = {uuid: min(n, size) for uuid, n in least.items()}
        size = told.want.bytes
        if told.state is State.QUEUED and size is not None and size < min(told.claims.values()):
            least = dict.fromkeys(least, size)
        # To ask for the rest is to ask for the peak use, once the start is over or overdue.
        over = lease.reason.code is Code.READY or any(what != "adopt" for what, _ in said)
        overdue = self.daemon.now() - told.granted_at >= self.daemon.rules.turn_seconds
        if not (told.unsized and (over or overdue)):
            claims = lease.claim.by_gpu
            require(
                all(claims.get(uuid, 0) >= n for uuid, n in least.items()),
                "claim fell",
                claims,
                told,
            )
        elif not said:
            for uuid, size in lease.claim.by_gpu.items():
                sight = self.daemon.sights.get(uuid)
                if size < least[uuid] and sight and sight.exact and sight.steady:
                    require(size >= self._use(uuid)[0][told.id], "claim below use", uuid, told)

    def _new(self, lease):
        request, want = self.daemon.ledger.requests[lease.id], lease.asked.want
        told = Told(lease.id, request, {}, want=want, adopted=request.adopt)
        if request.gpu_count:
            large = [uuid for uuid in request.gpus if self._could_ever_fit(told, uuid)]
            usable = {uuid for group in self._choices(told, large) for uuid in group}
            gpus = tuple(uuid for uuid in request.gpus if uuid in usable)
            told.request = replace(request, gpus=gpus or request.gpus)
            is_narrowed = not lease.request.gpu_count
            require(is_narrowed or lease.gpus == told.request.gpus, "needless hold", told)
        told.claims = dict.fromkeys(told.request.gpus, 0)
        return told

    def _moved(self, effect, made):
        lease, state = effect.lease, effect.state
        told = self.told.get(lease.id) or self._new(lease)
        self.tally[effect.reason.code.value] += 1
        if state is State.STARTING:
            if told.request.gpu_count:
                self._check_choice(told, lease.gpus)
                told.request = replace(told.request, gpus=lease.gpus, gpu_count=None)
            told.shared, told.unwatched = lease.turn.shared, False
            self._check_grant(told, lease.claim.by_gpu)
            if not told.turns or any(n > told.claims[u] for u, n in lease.claim.by_gpu.items()):
                self.rooms.granted(told, lease.gpus)
            told.has_claim = True
            sizes = told.want.bytes, told.want.fraction, told.want.free_fraction
            told.unsized, told.granted_at = not told.turns and not any(sizes), self.daemon.now()
            told.turns += 1
        elif effect.reason.code is Code.NO_ROOM:
            self._check_refusal(told)
        elif state is State.ENDED and told.state is State.DRAINING:
            self.rooms.drained(told, made)
        if told.turns:
            told.claims = dict(lease.claim.by_gpu)
        if state is State.QUEUED:
            told.want, told.code, full = lease.asked.want, None, told.full_claims
            full |= {u: max(n, full.get(u, 0)) for u, n in told.claims.items() if told.turns}
        if state is not State.QUEUED and state is not State.STARTING:
            self.forgotten.discard(told.id)
        told.state, told.since, told.idle_seconds = state, self.daemon.now(), 0
        self.told.pop(told.id, None)
        if state not in (State.ENDED, State.REFUSED):
            self.told[told.id] = told

    def _check_grant(self, told, claims):
        daemon, holder = self.daemon, told.request.holder
        require(holder is None or self.world.lives(holder), "dead holder", told)
        for uuid in told.request.gpus:
            asked_at, came_at = daemon.listed.get(uuid, (-1, -1))
            fresh = asked_at >= told.since and daemon.now() - came_at <= 0.1
            require(fresh and uuid in daemon.read_at, "stale reading", uuid, told)
            least, most = self._needs(told, uuid)
            if self._adopts(told):  # it keeps any claim that it has
                most = max(most, told.claims.get(uuid, 0))
            require(least <= claims.get(uuid, -1) <= most, "partial grant", uuid, claims, told)
            if claims[uuid] > told.claims.get(uuid, 0) and not self._adopts(told):
                available = self._available(uuid, told)[1]
                require(claims[uuid] <= available, "beyond available", claims, available, told)
                if higher := self._higher(told, uuid):
                    own = self._own_bytes(uuid, told)[1]
                    require(claims[uuid] <= own, "passed by a lower priority", higher, told)
                    self.tally["own room past a higher priority"] += 1
        for lease_id in () if self._adopts(told) else self.forgotten:
            shared = set(self.world.loading.get(lease_id, ())) & set(told.request.gpus)
            other = self.told.get(lease_id)
            require(not shared or (other and other.shared), "two loading", lease_id, told)
        may_share = told.request.overlap and not told.turns
        require(may_share or not told.shared, "shared turn", "not an overlapping start:", told)
        self._check_neighbours(told)

    def _check_choice(self, told, gpus):
        """The GPUs are of one model, and none that was surely open to it was surely better."""
        right = len(gpus) == told.count and set(gpus) <= set(told.request.gpus)
        require(right and self._choices(told, gpus), "wrong choice", gpus, told)
        self.tally[f"{told.request.placement.value} on {told.count}"] += 1
        for uuid in gpus:
            least, most = self._room(uuid, told)
            for other in set(self._open_to(told)) - set(gpus):
                if not self._choices(told, [other, *set(gpus) - {uuid}]):
                    continue
                other_least, other_most = self._room(other, told)
                own, other_own = self._has_rooms(uuid, told), self._has_rooms(other, told)
                packs = told.request.placement is PlacementPolicy.PACK
                is_better = other_most < least if packs else other_least > most
                is_better = is_better if own == other_own else other_own
                require(not is_better, "wrong choice", uuid, "and not", other, told)

    def _check_neighbours(self, told):
        earlier = True
        for other in self.told.values():
            earlier &= other is not told
            if other is told or not set(other.request.gpus) & set(told.request.gpus):
                continue
            if other.state is State.STARTING:
                invariant = "shared turn" if told.shared or other.shared else "two turns"
                require(told.shared and other.shared, invariant, told, other)
                self.tally["overlapped"] += 1
            require(other.state is not State.DRAINING, "grant while draining", told, other)
            if other.state is State.QUEUED and self._is_ahead(other, told, earlier):
                invariant = "starved by shared turns" if told.shared else "overtaken"
                if other.request.priority > told.request.priority:
                    invariant = "passed by a lower priority"
                elif self._choices(other, set(other.request.gpus) - set(told.request.gpus)):
                    continue  # it may have chosen others
                require(not self._surely_fits(other), invariant, other, "by", told)
                self.tally["passed"] += 1

    def _check_refusal(self, told):
        waited = self.daemon.now() - told.since >= told.want.wait_seconds
        gpus = {uuid for uuid in told.request.gpus if self._is_readable(uuid)}
        busy = any(
            other.state in (State.STARTING, State.DRAINING)
            and gpus & set(other.request.gpus)
            and not self._came_too_late(other, told)
            for other in self.told.values()
        )
        require(waited and not busy and not self._surely_fits(told), "wrong refusal", told)

    def _came_too_late(self, other, told):
        """Whether a turn began after the wait of a request that leaves the choice was over."""
        is_late = other.since >= told.since + told.want.wait_seconds
        return told.request.gpu_count and other.state is State.STARTING and is_late

    def _every_byte_counts_once(self, uuid):
        card, sight = self.daemon.ledger.cards[uuid], self.daemon.sights[uuid]
        if not (sight.exact and sight.steady):
            return
        # With the same list, leases and sums, this check would only repeat itself.
        claims = [(told.id, told.claims.get(uuid), told.adopted) for told in self.told.values()]
        if self._checked.get(uuid) == (inputs := (sight, card.usage, claims)):
            return
        self._checked[uuid] = inputs
        (use, doubtful), account = self._use(uuid), card.usage
        booked = {key: share.used_bytes for key, share in (account.shares | account.strays).items()}
        booked[None] = account.unleased_bytes
        total = sum(booked.values()) + account.unattributed_bytes
        require(total == sight.used_bytes, "every byte once", uuid, total, sight.used_bytes)
        for key, share in account.reserved.items():
            booked[self.rooms.by_id[key]] = share.own_bytes
        for owner in (None, *self.told, *booked):
            right = use[owner] <= booked.get(owner, 0) <= use[owner] + doubtful
            require(right, "every byte once", uuid, owner, booked, use, doubtful)
        least, most = self._available(uuid)
        available = admission.available_bytes(card, self.daemon.rules.reserve_bytes)
        require(least <= available <= most, "every byte once", uuid, least, available, most)
        named = admission.tenants(account, None, self.daemon.rules.reserve_bytes)
        total = available + sum(tenant["bytes"] for tenant in named)
        require(total == self.world.cards[uuid].gpu.capacity_bytes, "every byte once", uuid, named)
        self.tally["inside a reservation"] += any(x in use for x in self.rooms.on(uuid))
        self.tally["exact sums" if least == most else "bounded sums"] += 1

    def _no_finding_is_skipped(self):
        ledger, now = self.daemon.ledger, self.daemon.now()
        for card in ledger.cards.values():
            if card.healthy_revision == card.revision:
                found = list(memory.conditions(card, ledger.findings, now))
                require(not found, "skipped finding", found)

    def _nothing_is_lost(self):
        ledger = self.daemon.ledger
        known = {x.id: (x.state, x.claim.by_gpu) for x in ledger.leases.values()}
        told = {t.id: (t.state, t.claims) for t in self.told.values()}
        require(known == told, "lost lease", known, told)

    def _no_wait_is_needless(self, seconds):
        """A waiter with nothing in its way is answered once it has waited for quiet."""
        daemon, rules, now = self.daemon, self.daemon.rules, self.daemon.now()
        is_new = now - (daemon.first_read_at or now) <= rules.adoption_seconds
        is_paused = is_new or self.world.now < daemon.hangs_until
        busy = (x for x in self.told.values() if x.state in (State.STARTING, State.DRAINING))
        free = daemon.read_at.keys() - {uuid for x in busy for uuid in x.request.gpus}
        waiters = [told for told in self.told.values() if told.state is State.QUEUED]
        for n, told in enumerate(waiters):
            gpus, code = set(told.request.gpus), told.code
            excused = (
                is_paused
                or not (gpus <= free or self._may_spread(told))
                or (self._awaits_the_rest(told) and not self._surely_fits(told))
                or (code is Code.WAITING_FOR_ROOM and now - told.since < told.want.wait_seconds)
                or any(
                    m != n and gpus & set(other.request.gpus) and self._is_ahead(other, told, m < n)
                    for m, other in enumerate(waiters)
                )
            )
            told.idle_seconds = 0 if excused else told.idle_seconds + seconds
            require(told.idle_seconds < rules.quiet_limit_seconds + 0.5, "needless wait", told)

    def _may_spread(self, told):
        """Whether a request has GPUs to go to, so that it need not wait for its others."""
        request = told.request
        return (
            request.gpu_count
            and request.placement is PlacementPolicy.SPREAD
            and not any(self._has_rooms(uuid, told) for uuid in request.gpus)
            and self._choices(told, self._open_to(told))
        )

    def _awaits_the_rest(self, told):
        """Whether a neighbour claims all the rest, and is neither ready nor overdue."""
        now, limit = self.daemon.now(), self.daemon.rules.turn_seconds
        return any(
            other.unsized
            and self.daemon.ledger.leases[other.id].claim.provisional
            and now - other.granted_at <= limit
            and set(other.request.gpus) & set(told.request.gpus)
            for other in self.told.values()
        )

    def _no_wait_is_endless(self):
        rules = self.daemon.rules
        limits = {State.STARTING: rules.turn_seconds, State.DRAINING: rules.drain_limit_seconds}
        for told in self.told.values():
            if told.state in limits:
                require(self.daemon.now() - told.since <= limits[told.state], "endless wait", told)
