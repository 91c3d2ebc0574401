"""What must hold between wrappers, judged by what their engines really do.

two loading    No two engines load on one GPU at once. A sleep or a wake counts as loading.
endless wait   While a wrapper waits, some start or turn on the node begins or ends, in a bounded
               time. Once the faults stop, every wrapper finishes.
unwatched      A start is never `clean` if it began with no lease, or the daemon was away in it.
claim fell     An engine keeps the claim that it asked for, and has a lease soon after any outage.
               An adoption may get less only where the card has less room. A claim for the rest
               follows the engine's use, and the core's referee checks that.
left held      A turn, a lease or the start lock is given up soon after its use is over.

The product permits two engines to load at once in these cases, and no other is excused:

- The earlier turn is overdue, or the earlier start has lasted as long as a turn may.
- An operator has released the lease or the turn of one of them while it loaded.
- One of them has waited for the start lock for as long as a turn may last, and gone ahead.
- One is a later turn, which takes no start lock, and no daemon knows of both. Either the other
  began with no lease, or the turn was in a store that was lost.
"""

from collections import Counter
from dataclasses import dataclass

from gpuledger.api.codes import Code, State, Verdict
from gpuledger.core.effects import Granted, Moved, TurnEnded
from gpuledger.core.lease import Phase
from tests.model_check.invariants import require

_SETTLE_SECONDS = 5  # two polls of a running lease, and their calls


@dataclass
class Load:
    """An engine that is moving memory: its start, which is turn 1, or a sleep or a wake."""

    turn: int
    lease_id: str | None
    began_at: float
    excuse: str | None = None


class Referee:
    def __init__(self, world, server, stuck_seconds):
        self.world, self.server, self._stuck_seconds = world, server, stuck_seconds
        self.wrappers = {}  # by name
        self.loads = {}  # by wrapper
        self.tally = Counter()
        self.story = []
        self.away_at = 0  # when the daemon was last away
        self._progress_at = 0
        self._granted_at = {}  # by lease id, for its latest turn
        self._turn_over_at = {}  # by engine

    def note(self, wrapper, what, *details):
        self.tally[what] += 1
        name = wrapper.name if wrapper else "daemon"
        self.story.append(" ".join(map(str, (f"{self.world.now:8.3f} {name}:", what, *details))))

    # What engines and wrappers do.

    def load_begins(self, wrapper, turn, lease_id):
        now = self._progress_at = self.world.now
        load = Load(turn, lease_id, now)
        self.note(wrapper, "start" if turn == 1 else "later turn", lease_id, *wrapper.gpus)
        if turn == 1 and now - (wrapper.lock.refused_since or now) >= self._turn_seconds:
            load.excuse = "gave up on the lock"
        for other, earlier in self.loads.items():
            if set(other.gpus) & set(wrapper.gpus):
                excuse = self._excuse_for(earlier, load)
                require(excuse, "two loading", wrapper.name, load, "beside", other.name, earlier)
                self.note(wrapper, f"overlap: {excuse}")
        self.loads[wrapper] = load

    def load_ends(self, wrapper):
        if self.loads.pop(wrapper, None):
            self.note(wrapper, "load ended")
            self._progress_at = self.world.now

    def after_poll(self, wrapper, began_at):
        if (engine := wrapper.engine) and wrapper.lock.is_held:
            was_told = wrapper.troubled_at < self._turn_over_at.get(engine, began_at) < began_at
            is_overdue = began_at - engine.began_at > self._turn_seconds
            require(not was_told and not is_overdue, "left held", "the lock of", wrapper.name)

    def after_turn(self, wrapper, lease_id):
        if lease := self.server.ledger.leases.get(lease_id):
            is_in_turn = lease.phase is Phase.STARTING and not lease.turn.is_start
            is_open = is_in_turn or lease.phase is Phase.REQUEUED
            require(not is_open, "left held", "a later turn of", wrapper.name)

    @property
    def _turn_seconds(self):
        return self.server.rules.turn_seconds

    def _excuse_for(self, earlier, later):
        if later.began_at - earlier.began_at >= self._turn_seconds:
            return "overdue"
        if max(earlier.turn, later.turn) > 1 and None in (earlier.lease_id, later.lease_id):
            return "a later turn takes no lock"
        return earlier.excuse or later.excuse

    def _excuse(self, wrapper, why):
        if load := self.loads.get(wrapper):
            load.excuse = load.excuse or why

    # What the daemon does.

    def store_was_lost(self):
        for wrapper, load in self.loads.items():
            if load.turn > 1:
                self._excuse(wrapper, "a later turn was in the lost store")

    def after_step(self, effects):
        for effect in effects:
            match effect:
                case Moved(lease=lease):
                    self._moved(self.wrappers[lease.name], effect)
                case Granted(lease=lease):
                    self._granted(self.wrappers[lease.name], lease)
                case TurnEnded(lease=lease, audit=audit):
                    self._turn_ended(self.wrappers[lease.name], lease, audit.verdict)
        for lease in self.server.ledger.leases.values():
            engine, claims = self._engine_of(lease), lease.claim.by_gpu
            if engine and lease.phase.has_claim and not lease.drain:
                is_whole = all(claims[uuid] >= size for uuid, size in engine.needs.items())
                require(is_whole, "claim fell", lease.name, claims, "for", engine.needs)

    def _engine_of(self, lease):
        """The engine that runs under a lease. A request that its client has abandoned has none."""
        wrapper = self.wrappers[lease.name]
        ticket = wrapper.session.ticket
        is_current = ticket and ticket.key == lease.request.key
        return wrapper.engine if is_current else None

    def _moved(self, wrapper, moved):
        lease, code = moved.lease, moved.reason.code
        self.note(wrapper, f"lease: {code.value}", lease.id, moved.state.value, lease.claim.by_gpu)
        if not (engine := self._engine_of(lease)):
            return
        if code is Code.TURN_OVERDUE:
            self._excuse(wrapper, "overdue")
        if "an operator" in moved.reason.sentence:
            self._excuse(wrapper, "an operator's release")
            engine.is_released |= code is Code.RELEASED
        if moved.state is State.RUNNING:
            self._turn_over_at.setdefault(engine, self.world.now)

    def _granted(self, wrapper, lease):
        self._granted_at[lease.id] = self._progress_at = self.world.now
        engine = self._engine_of(lease)
        if engine and lease.request.adopt and lease.turn.is_start:
            for uuid, room in lease.answer.rooms.items():
                engine.needs[uuid] = min(engine.needs[uuid], room["available_bytes"])

    def _turn_ended(self, wrapper, lease, verdict):
        self.tally[f"verdict: {verdict.value}"] += 1
        if verdict is Verdict.CLEAN:
            was_watched = self._granted_at[lease.id] >= self.away_at
            require(was_watched, "unwatched", wrapper.name, "while the daemon was away")
            if (engine := self._engine_of(lease)) and lease.turn.is_start:
                require(engine.lease_id == lease.id, "unwatched", wrapper.name, "had no lease")

    # What takes time.

    def watch(self):
        """An actor that checks the limits on waiting and on holding."""
        while True:
            yield 0.25
            now = self.world.now
            if not self.server.up:
                self.away_at = now
            for wrapper in self.wrappers.values():
                if since := wrapper.waiting_since:
                    since = max(since, self._progress_at, wrapper.paused_until)
                    require(now - since < self._stuck_seconds, "endless wait", wrapper.name)
                calm_since = max(wrapper.troubled_at, wrapper.paused_until, self.away_at)
                if now - calm_since > _SETTLE_SECONDS:
                    self._check_settled(wrapper)

    def _check_settled(self, wrapper):
        engine, name = wrapper.engine, wrapper.name
        leases = [x for x in self.server.ledger.leases.values() if x.name == name and not x.drain]
        if wrapper.is_done:
            must_expire = wrapper.has_ttl and not wrapper.proc.alive
            require(must_expire or not leases, "left held", "the lease of", name)
            require(not wrapper.lock.is_held, "left held", "the lock of", name)
        elif engine and not (engine.is_released or engine.is_stopping):
            require(len(leases) == 1, "claim fell", name, "has", len(leases), "leases")
            lease = leases[0]
            if engine.is_ready and lease.phase is Phase.STARTING and lease.turn.is_start:
                seconds = self.server.now() - lease.changed_at
                require(seconds < _SETTLE_SECONDS, "left held", "the turn of", name)
