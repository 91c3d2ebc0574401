"""What must hold after every step, judged by the world's truth and by what clients were told.

Some memory cannot be traced by any reader: that of the dead, the invisible and the strayed. So the
truth about what is available is a range, which is one figure on a card that has none of those.
"""

from collections import Counter, deque
from dataclasses import dataclass, field

from gpuledger.api.codes import Code, State
from gpuledger.core import admission
from gpuledger.core.effects import Amended, Moved, TurnEnded
from gpuledger.core.lease import Request, Want
from gpuledger.units import GIB
from tests.model_check.world import Kind

_REST_BYTES = 3 * GIB // 2


class Broken(AssertionError):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


def require(holds, invariant, *details):
    if not holds:
        raise Broken(invariant, " ".join(map(str, details)))


@dataclass
class Told:
    """A lease, as its client knows it."""

    id: str
    request: Request = field(repr=False)
    claims: dict
    state: State = State.QUEUED
    since: float = 0
    want: Want = field(default_factory=Want)
    turns: int = 0
    shared: bool = False
    unwatched: bool = False  # the daemon was away for some of its turn
    adopted: bool = False  # its engine started before it had a turn
    granted_at: float = 0
    unsized: bool = False  # its claim is all that was available, and has yet to be fixed
    idle_seconds: float = 0  # how long it has been queued with nothing in its way


class Referee:
    def __init__(self, world, daemon):
        self.world, self.daemon = world, daemon
        self.told = {}  # in the order of their latest change, so waiters are in arrival order
        self.forgotten = set()  # engines that were loading in their turn when the store was lost
        self.tally = Counter()
        self._checked = {}
        self._stepped_at = deque([float("-inf")], maxlen=300)

    def after_step(self, effects):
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
        for effect in effects:
            match effect:
                case Moved():
                    self._moved(effect)
                case Amended(lease=lease) if lease.id in self.told:
                    if lease.state is self.told[lease.id].state:
                        self.told[lease.id].claims = dict(lease.claim.by_gpu)
                case TurnEnded(lease=lease, audit=audit):
                    told, clean = self.told[lease.id], audit.verdict.value == "clean"
                    self.tally[audit.verdict.value] += 1
                    require(not (clean and told.unwatched), "gap", told)
                    require(not (clean and told.adopted and told.turns == 1), "unwatched", told)
        self._nothing_is_lost()
        self._no_wait_is_needless(min(0.1, self.world.now - self._stepped_at[-1]))
        self._stepped_at.append(self.world.now)
        require(self.world.now - self._stepped_at[0] > 0.1, "busy loop")
        self._no_wait_is_endless()
        for uuid in self.daemon.read_at:
            self._every_byte_counts_once(uuid)

    def daemon_went_away(self):
        for told in self.told.values():
            told.unwatched = True

    def store_was_lost(self, stopped):
        """A `stopped` wrapper cannot register again in time, so it is owed nothing."""
        starting = {told.id for told in self.told.values() if told.state is State.STARTING}
        self.forgotten |= (starting & self.world.loading.keys()) - stopped
        self.tally["forgotten starts"] += len(self.forgotten)
        self.told.clear()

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
            require(all(claims[uuid] >= n for uuid, n in least.items()), "claim fell", claims, told)
        elif not said:
            for uuid, size in lease.claim.by_gpu.items():
                sight = self.daemon.sights.get(uuid)
                if size < least[uuid] and sight and sight.exact and sight.steady:
                    require(size >= self._use(uuid)[0][told.id], "claim below use", uuid, told)

    def _moved(self, effect):
        lease, state = effect.lease, effect.state
        told = self.told.get(lease.id) or Told(
            lease.id, lease.request, dict.fromkeys(lease.gpus, 0), adopted=lease.request.adopt
        )
        self.tally[effect.reason.code.value] += 1
        if state is State.STARTING:
            told.shared, told.unwatched = lease.turn.shared, False
            self._check_grant(told, lease.claim.by_gpu)
            sizes = told.want.bytes, told.want.fraction, told.want.free_fraction
            told.unsized, told.granted_at = not told.turns and not any(sizes), self.daemon.now()
            told.turns += 1
        elif effect.reason.code is Code.NO_ROOM:
            self._check_refusal(told)
        if state is State.QUEUED:
            told.want = lease.asked.want
        if told.turns:
            told.claims = dict(lease.claim.by_gpu)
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
            require(least <= claims.get(uuid, -1) <= most, "partial grant", uuid, claims, told)
            if claims[uuid] > told.claims.get(uuid, 0) and not self._adopts(told):
                available = self._available(uuid, told)[1]
                require(claims[uuid] <= available, "beyond available", claims, available, told)
        for lease_id in () if self._adopts(told) else self.forgotten:
            shared = set(self.world.loading.get(lease_id, ())) & set(told.request.gpus)
            other = self.told.get(lease_id)
            require(not shared or (other and other.shared), "two loading", lease_id, told)
        may_share = told.request.overlap and not told.turns
        require(may_share or not told.shared, "shared turn", "not an overlapping start:", told)
        self._check_neighbours(told)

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
                require(not self._surely_fits(other), invariant, other, "by", told)
                self.tally["passed"] += 1

    def _check_refusal(self, told):
        waited = self.daemon.now() - told.since >= told.want.wait_seconds
        busy = any(
            other.state in (State.STARTING, State.DRAINING)
            and set(other.request.gpus) & set(told.request.gpus)
            for other in self.told.values()
        )
        require(waited and not busy and not self._surely_fits(told), "wrong refusal", told)

    def _adopts(self, told):
        return told.adopted and not told.turns

    def _is_ahead(self, other, told, earlier):
        """Whether a waiter is entitled to go before `told`, if it fits."""
        if self._adopts(other) or self._adopts(told):
            return self._adopts(other) and (earlier or not self._adopts(told))
        now, gpus = self.daemon.now(), set(other.request.gpus)
        held_up = len(gpus) > 1 and any(
            now - x.since > max(self.daemon.rules.place_seconds, x.since - other.since)
            for x in self.told.values()
            if x.state is State.STARTING and not gpus.isdisjoint(x.request.gpus)
        )
        return earlier and not held_up

    def _needs(self, told, uuid):
        """The least and the most that would answer a request."""
        want, capacity = told.want, self.world.cards[uuid].gpu.capacity_bytes
        size = want.bytes
        if told.turns:
            lowers = size is not None and size < min(told.claims.values())
            return (size if lowers else max(size or 0, told.claims[uuid]),) * 2
        if want.fraction:
            size = int(want.fraction * capacity)
        elif want.free_fraction:
            free = capacity - self.daemon.sights[uuid].used_bytes
            size = max(_REST_BYTES, int(want.free_fraction * free))
        least = want.min_bytes or size or _REST_BYTES
        if self._adopts(told):
            least = min(least, max(0, self._available(uuid, told)[0]))
        return least, size or capacity

    def _surely_fits(self, told):
        for uuid in told.request.gpus:
            if self.daemon.now() - self.daemon.read_at.get(uuid, -99) > 5:
                return False
            least = self._needs(told, uuid)[0]
            room = max(told.claims.get(uuid, 0), self._available(uuid, told)[0])
            if least > room:
                return False
        return True

    def _use(self, uuid):
        """Each lease's traceable bytes (None: no lease's), and the bytes that are in doubt."""
        sight, card, use = self.daemon.sights[uuid], self.world.cards[uuid], Counter()
        # An adopted engine that NVML does not show may be given the card's resting memory.
        plain = card.kind is Kind.PLAIN and not any(told.adopted for told in self.told.values())
        doubtful = sight.used_bytes - (card.base_bytes if plain else 0)
        for proc, size in sight.shown.items():
            # What an ended lease left behind goes to its holder's next lease, if there is one.
            if not proc.stray and (proc.lease_id is None or proc.lease_id in self.told):
                use[proc.lease_id] += size
                doubtful -= size
        return use, doubtful if sight.exact and sight.steady else sight.used_bytes

    def _available(self, uuid, own=None):
        """The design's sum, with the memory in doubt counted against and then for `own`."""
        use, doubtful = self._use(uuid)
        claims = {t.id: t.claims.get(uuid, 0) for t in self.told.values() if t is not own}
        taken = sum(max(claim, use[lease_id]) for lease_id, claim in claims.items())
        rest = self.daemon.sights[uuid].used_bytes - sum(use[lease_id] for lease_id in claims)
        rest -= use[own.id] if own else 0
        room = self.world.cards[uuid].gpu.capacity_bytes - self.daemon.rules.reserve_bytes
        least = room - taken - rest
        unused = sum(max(0, claim - use[lease_id]) for lease_id, claim in claims.items())
        most = least + (doubtful if own else min(doubtful, unused))
        return least, min(most, room - sum(claims.values()))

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
        booked = {lease_id: share.used_bytes for lease_id, share in account.shares.items()}
        booked[None] = account.unleased_bytes
        total = sum(booked.values()) + account.unattributed_bytes
        require(total == sight.used_bytes, "every byte once", uuid, total, sight.used_bytes)
        for owner in (*use, *booked):
            right = use[owner] <= booked.get(owner, 0) <= use[owner] + doubtful
            require(right, "every byte once", uuid, owner, booked, use, doubtful)
        least, most = self._available(uuid)
        available = admission.available_bytes(card, self.daemon.rules.reserve_bytes)
        require(least <= available <= most, "every byte once", uuid, least, available, most)
        self.tally["exact sums" if least == most else "bounded sums"] += 1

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
            gpus, code = set(told.request.gpus), daemon.ledger.leases[told.id].reason.code
            excused = (
                is_paused
                or not gpus <= free
                or (self._awaits_the_rest(told) and not self._surely_fits(told))
                or (code is Code.WAITING_FOR_ROOM and now - told.since < told.want.wait_seconds)
                or any(
                    m != n and gpus & set(other.request.gpus) and self._is_ahead(other, told, m < n)
                    for m, other in enumerate(waiters)
                )
            )
            told.idle_seconds = 0 if excused else told.idle_seconds + seconds
            require(told.idle_seconds < rules.quiet_limit_seconds + 0.5, "needless wait", told)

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


def require_nothing_kept(thing, path="ledger"):
    """A ledger whose node has long been empty holds nothing but its cards and what is usual."""
    if path == "ledger.cards":
        parts = thing
    elif isinstance(thing, dict | list | set):
        kept = [key for key in thing if key and not str(key).startswith("GPU-")]
        require(not kept or path == "ledger.usual", "growth", path, thing)
        return
    else:
        is_ours = path == "ledger" or type(thing).__module__.startswith("gpuledger")
        parts = vars(thing) if is_ours else {}
    for name, part in parts.items():
        if hasattr(part, "__dict__") or isinstance(part, dict | list | set):
            require_nothing_kept(part, f"{path}.{name}")
