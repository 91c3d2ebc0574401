"""What the referee knows, from the world's truth and what clients were told, and its own sums.

Some memory cannot be traced by any reader: that of the dead, the invisible and the strayed. So the
truth about what is available is a range, which is one figure on a card that has none of those.
"""

from collections import Counter
from dataclasses import dataclass, field

from gpuledger.api.codes import Code, State
from gpuledger.core.lease import Request, Want
from gpuledger.units import GIB
from tests.model_check.rooms import Rooms
from tests.model_check.world import Kind

_REST_BYTES = 3 * GIB // 2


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
    code: Code | None = None  # of its reason, after the last step
    has_claim: bool = False
    full_claims: dict = field(default_factory=dict)

    @property
    def count(self):
        """How many of its GPUs it needs."""
        return self.request.gpu_count or len(self.request.gpus)


class Records:
    def __init__(self, world, daemon):
        self.world, self.daemon = world, daemon
        self.told = {}  # in the order of their latest change, so waiters are in arrival order
        self.tally = Counter()
        self.rooms = Rooms(world, daemon, self.told, self.tally)

    def _choices(self, told, uuids):
        """The sets among these GPUs from which a request could be served."""
        by_model = {}
        for uuid in uuids:
            model = self.world.cards[uuid].gpu.name if told.request.gpu_count else None
            by_model.setdefault(model, []).append(uuid)
        return [group for group in by_model.values() if len(group) >= told.count]

    def _open_to(self, told):
        """Its GPUs on which it surely fits, with no turn, no drain and no other waiter."""
        others = (x for x in self.told.values() if x is not told and x.state is not State.RUNNING)
        closed = {uuid for x in others for uuid in x.request.gpus}
        return [u for u in told.request.gpus if u not in closed and self._surely_fits_on(u, told)]

    def _has_rooms(self, uuid, told):
        home = self.rooms.home(uuid, told.request.name, told.request.uid)
        return bool(home or self.rooms.set_aside_for(uuid, told))

    def _higher(self, told, uuid):
        """The waiters of a higher priority on a GPU."""
        return not self._adopts(told) and [
            x
            for x in self.told.values()
            if x.state is State.QUEUED
            and x.request.priority > told.request.priority
            and uuid in x.request.gpus
        ]

    def _adopts(self, told):
        return told.adopted and not told.turns

    def _is_ahead(self, other, told, earlier):
        """Whether a waiter is entitled to go before `told`, if it fits."""
        ranks = [(self._adopts(x), x.request.priority) for x in (other, told)]
        if ranks[0] != ranks[1] or self._adopts(told):
            return ranks[0] > ranks[1] or (ranks[0] == ranks[1] and earlier)
        now, gpus = self.daemon.now(), set(other.request.gpus)
        held_up = other.count > 1 and any(
            now - x.since > max(self.daemon.rules.place_seconds, x.since - other.since)
            for x in self.told.values()
            if x.state is State.STARTING and not gpus.isdisjoint(x.request.gpus)
        )
        return earlier and not held_up

    def _needs(self, told, uuid):
        """The least and the most that would answer a request."""
        want, capacity = told.want, self.world.cards[uuid].gpu.capacity_bytes
        size = want.bytes
        if want.wake:
            return (told.full_claims[uuid],) * 2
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

    def _could_ever_fit(self, told, uuid):
        most = self.world.cards[uuid].gpu.capacity_bytes - self.daemon.rules.reserve_bytes
        return told.want.free_fraction or self._needs(told, uuid)[0] <= most

    def _is_readable(self, uuid):
        return self.daemon.now() - self.daemon.read_at.get(uuid, -99) <= 5

    def _surely_fits(self, told):
        return self._choices(told, [u for u in told.request.gpus if self._surely_fits_on(u, told)])

    def _surely_fits_on(self, uuid, told):
        return self._is_readable(uuid) and self._needs(told, uuid)[0] <= max(
            told.claims.get(uuid, 0), self._room(uuid, told)[0]
        )

    def _room(self, uuid, told):
        """What is available to a lease, less what a higher priority may hold against it."""
        least, most = self._available(uuid, told)
        if self._higher(told, uuid):
            least = min(least, self._own_bytes(uuid, told)[0])
        return least, most

    def _own_bytes(self, uuid, told):
        """The least and the most that a lease holds or has had set aside."""
        use, doubtful = self._use(uuid)
        own = self.rooms.promised(uuid, use) - self.rooms.promised(uuid, use, told)
        return own - doubtful, own + doubtful

    def _use(self, uuid):
        """The traceable bytes of each lease, each room and no lease (None), and those in doubt."""
        sight, card, use = self.daemon.sights[uuid], self.world.cards[uuid], Counter()
        # An adopted engine that NVML does not show may be given the card's resting memory.
        plain = card.kind is Kind.PLAIN and not any(told.adopted for told in self.told.values())
        plain &= not self.rooms.on(uuid)  # so may a process that has died inside a room
        doubtful = sight.used_bytes - (card.base_bytes if plain else 0)
        for proc, size in sight.shown.items():
            # What an ended lease left behind goes to its holder's next lease, if there is one.
            if not proc.stray and (proc.lease_id is None or proc.lease_id in self.told):
                use[proc.lease_id] += size
                doubtful -= size
                if proc.lease_id is None and (home := self.rooms.process_home(uuid, proc)):
                    use[home] += size
        return use, doubtful if sight.exact and sight.steady else sight.used_bytes

    def _available(self, uuid, own=None):
        """The design's sum, with the memory in doubt counted against and then for `own`."""
        use, doubtful = self._use(uuid)
        inside = sum(n for key, n in use.items() if key is not None)
        rest = self.daemon.sights[uuid].used_bytes - inside
        room = self.world.cards[uuid].gpu.capacity_bytes - self.daemon.rules.reserve_bytes
        taken = self.rooms.promised(uuid, use, own)
        least = room - taken - rest
        most = least + (doubtful if own else min(doubtful, taken - inside))
        return least, min(most, room - self.rooms.promised(uuid, Counter(), own))
