"""The referee's own record of the reservations, and of the room that is kept or handed.

It follows from what clients asked. The ledger's word is taken only for a size that rests on a
measurement, and then within bounds.
"""

from collections import Counter
from dataclasses import dataclass, field

from gpuledger.api.codes import Code, State
from tests.model_check.invariants import require

_HANDED_SECONDS = 60


@dataclass(eq=False)
class Room:
    kind: str  # "operator", "kept" or "handed"
    name: str
    uid: int
    sizes: dict
    selectors: dict = field(default_factory=dict)  # the values, by kind
    root: object = None
    ends_at: float = float("inf")  # by the world's clock
    frozen_seconds: float = 0  # the daemon's, when it was made
    overdue_steps: int = 0

    def admits(self, name, uid):
        if self.kind != "operator":
            return (name, uid) == (self.name, self.uid)
        users = ("0", *self.selectors.get("user", ()))
        return name in self.selectors.get("lease", ()) and str(uid) in users

    def rank(self, proc):
        """How specifically it matches a process; less is more. None for no match."""
        facts = {"unit": proc.unit, "process": proc.name, "user": str(proc.uid)}  # best first
        matches = [value in self.selectors.get(kind, ()) for kind, value in facts.items()]
        return next((n for n, x in enumerate([self.root in proc.line, *matches]) if x), None)


class Rooms:
    def __init__(self, world, daemon, told, tally):
        self._world, self._daemon, self._told, self._tally = world, daemon, told, tally
        self.by_id = {}  # oldest first

    def on(self, uuid):
        return [room for room in self.by_id.values() if uuid in room.sizes]

    def home(self, uuid, name, uid):
        """The operator's reservation inside which a lease counts."""
        return next(
            (x for x in self.on(uuid) if x.kind == "operator" and x.admits(name, uid)), None
        )

    def process_home(self, uuid, proc):
        ranks = {x: rank for x in self.on(uuid) if (rank := x.rank(proc)) is not None}
        return min(ranks, key=ranks.get, default=None)

    def set_aside_for(self, uuid, told):
        """The kept and handed room that a waiter may take."""
        rooms = [x for x in self.on(uuid) if x.admits(told.request.name, told.request.uid)]
        kept = [] if told.has_claim else [x for x in rooms if x.kind == "kept"][:1]
        handed = [x for x in rooms if x.kind == "handed"]
        return kept + handed if told.state is State.QUEUED else []

    def promised(self, uuid, use, own=None):
        """The bytes that leases and rooms take, each once, apart from what `own` may claim.

        `use` has the bytes of each lease by its id, and of each room's processes by the room.
        """
        own_rooms = self.set_aside_for(uuid, own) if own else ()
        inside = Counter()
        for told in self._told.values():
            if told is not own:
                home = self.home(uuid, told.request.name, told.request.uid)
                inside[home] += max(told.claims.get(uuid, 0), use[told.id])
        for room in self.on(uuid):
            if room.kind == "operator":
                inside[room] += use[room]
            elif room not in own_rooms:
                inside[self.home(uuid, room.name, room.uid)] += room.sizes[uuid]
        exempt = None, own and self.home(uuid, own.request.name, own.request.uid)
        return sum(n if x in exempt else max(n, x.sizes[uuid]) for x, n in inside.items())

    def reserved(self, entry, seconds):
        selectors = {}
        for kind, value in entry.selectors:
            selectors.setdefault(kind, []).append(value)
        same = (
            key for key, x in self.by_id.items() if (x.kind, x.name) == ("operator", entry.name)
        )
        self.by_id.pop(next(same, None), None)
        room = Room("operator", entry.name, entry.uid, entry.by_gpu, selectors, entry.root)
        self._add(entry.id, room, seconds)

    def handed(self, told, name, claim_bytes, entries):
        freed = {uuid: max(0, n - claim_bytes) for uuid, n in told.claims.items()}
        uid, least = told.request.uid, dict(freed)
        for uuid in freed:
            home = self.home(uuid, told.request.name, uid)
            if home and home is not self.home(uuid, name, uid):  # that part is the operator's
                inside = min(claim_bytes, told.claims[uuid])
                least[uuid] = max(0, freed[uuid] - max(0, home.sizes[uuid] - inside))
        self._set_aside(told, Room("handed", name, uid, freed), least, _HANDED_SECONDS, entries)

    def drained(self, told, entries):
        if seconds := told.request.keep_room_seconds:
            room = Room("kept", told.request.name, told.request.uid, told.claims)
            self._set_aside(told, room, {} if told.unsized else told.claims, seconds, entries)

    def granted(self, told, uuids):
        """The room that a grant has turned into a claim is gone. The rest of it is the newest."""
        taken = {uuid: self.set_aside_for(uuid, told) for uuid in uuids}
        for room in dict.fromkeys(room for rooms in taken.values() for room in rooms):
            key = next(key for key, other in self.by_id.items() if other is room)
            room.sizes = {u: n for u, n in room.sizes.items() if room not in taken.get(u, ())}
            del self.by_id[key]
            self.by_id |= {key: room} if room.sizes else {}
            self._tally[f"{room.kind} room taken"] += 1

    def expired(self, entry_id, surely_fits):
        room = self.by_id[entry_id]
        require(self._world.now >= room.ends_at - 1e-3, "room freed early", room)
        for told in self._successors(room):
            waits = told.code is not Code.WAITING_FOR_ROOM and told.id in self._daemon.ledger.leases
            require(not (waits and surely_fits(told)), "room freed early", room, told)
        del self.by_id[entry_id]
        self._tally[f"{room.kind} room expired"] += 1

    def drop_those_of_the_dead(self):
        for key, room in list(self.by_id.items()):
            if room.root and not self._world.lives(room.root):
                del self.by_id[key]

    def check(self):
        """The ledger has just these rooms, and none beyond its time with nobody waiting for it."""
        entries = self._daemon.ledger.reservations
        known = {key: (x.origin.value, x.name, x.uid, x.by_gpu) for key, x in entries.items()}
        own = {key: (x.kind, x.name, x.uid, x.sizes) for key, x in self.by_id.items()}
        require(known == own, "wrong rooms", known, own)
        if self._daemon.ledger.requests or self._daemon.ledger.heard:
            return  # a successor may have come, and had its answer, within this step
        for room in self.by_id.values():
            late = self._world.now - (self._daemon.frozen_seconds - room.frozen_seconds)
            is_overdue = late > room.ends_at + 1e-3 and not any(
                told.code is not Code.WAITING_FOR_ROOM for told in self._successors(room)
            )
            room.overdue_steps = room.overdue_steps + 1 if is_overdue else 0
            require(room.overdue_steps < 2, "room outlives its time", room)

    def _successors(self, room):
        return [
            told
            for told in self._told.values()
            if any(room in self.set_aside_for(uuid, told) for uuid in told.request.gpus)
        ]

    def _set_aside(self, told, room, least, seconds, entries):
        """`entries` are those that the ledger has made in this step."""
        entry = next((x for x in entries if x.id.startswith(f"{told.id}-{room.kind}")), None)
        sizes = entry.by_gpu if entry else {}
        for uuid in (*room.sizes, *sizes):
            right = least.get(uuid, 0) <= sizes.get(uuid, 0) <= room.sizes.get(uuid, 0)
            require(right, "wrong rooms", sizes, room)
        if entry:
            room.sizes = dict(sizes)
            self._add(entry.id, room, seconds)

    def _add(self, key, room, seconds):
        room.ends_at = self._world.now + seconds if seconds else room.ends_at
        room.frozen_seconds, self.by_id[key] = self._daemon.frozen_seconds, room
