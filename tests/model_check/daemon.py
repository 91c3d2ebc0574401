"""Drives the production ledger, poller and store in simulated time."""

import contextlib
from concurrent.futures import Future
from dataclasses import replace

from gpuledger.api.codes import State
from gpuledger.core.effects import Rejected
from gpuledger.core.ledger import Ledger
from gpuledger.core.polling import Poller
from gpuledger.core.readings import Reading
from gpuledger.daemon.store.snapshot import Store
from tests.model_check.clockwork import Signal
from tests.model_check.nvml import Nvml


class InlineWorker:
    """The store's worker with no thread, so that a step's time does not depend on the scheduler."""

    def submit(self, call):
        future = Future()
        future.set_result(call())
        return future

    def wait(self, *_, **__):
        return True

    def stop(self):
        pass


class TappedLedger(Ledger):
    """Notes what clients ask, so that the referee need not take the ledger's word for it."""

    def __init__(self, rules):
        super().__init__(rules)
        self.heard = []  # (what, lease id, bytes), since the last step
        self.requests = {}  # by lease id, since the last step
        self.about_rooms = []  # (what, its details), since the last step

    def create(self, lease_id, request, want, now):
        lease = super().create(lease_id, request, want, now)
        self.requests[lease.id] = request
        self.heard += [("adopt", lease.id, want.bytes)] if request.adopt else []
        return lease

    def ready(self, lease, now, **said):
        is_current = said.get("turn") == lease.turns_granted
        if is_current and said.get("hand_to") and lease.state in (State.STARTING, State.RUNNING):
            self.about_rooms.append(("hand", (lease.id, said["hand_to"], said["claim_bytes"])))
        super().ready(lease, now, **said)
        self.heard.append(("ready", lease.id, said.get("claim_bytes")))

    def ask_turn(self, lease, want, *rest):
        super().ask_turn(lease, want, *rest)
        self.heard.append(("turn", lease.id, want.bytes))


class Daemon:
    """`after_step` is given each step's effects. With no `path`, nothing is stored."""

    def __init__(self, world, rules, after_step, path=None):
        self.world, self.rules, self._after_step, self._path = world, rules, after_step, path
        self.steps = self.stepped_at = self.hangs_until = self.frozen_seconds = 0
        self.up = False
        self.hang_seconds = 0  # how long the driver will take over its next answer
        self._wake, self._read_done = Signal(world), Signal(world)
        world.on_exit = self._exited

    def now(self):
        return self.world.now - self._away_seconds

    def start(self):
        self.ledger, self._store, clock = TappedLedger(self.rules), None, 0
        if self._path:
            self._store = Store(self._path, "boot")
            self._store._worker.stop()
            self._store._worker = InlineWorker()
            saved = self._store.load()
            clock = saved.clock
            self.ledger.restore(saved.books, saved.leases, saved.usual, clock)
            for entry in saved.reservations_at(clock):
                self.ledger.add_reservation(entry)
        self._away_seconds = self.world.now - clock
        self.ledger.adoptions.suspect_all = bool(self.world.loading)  # they hold the start lock
        self.first_read_at = None
        self._nvml, self._poller = Nvml(self.world), Poller(self.ledger)
        self._reads_begun = self._reads_done = 0
        self.sights = {}  # by GPU: the truth behind the ledger's last list
        self.listed = {}  # by GPU: when that list was asked for, and when it came
        self.read_at = {}  # by GPU, while its last answer was a reading
        self._polling = self.world.start(self._poll())

    def kill(self):
        self.up = False
        self._polling.cancel()
        if self._store:
            self._store.close()

    def lose_store(self):
        for file in self._path.parent.glob(f"{self._path.name}*"):
            file.unlink()

    def freeze(self, seconds):
        """SIGSTOP, for long enough that its clock leaves the time out."""
        self.up = False
        self._polling.cancel()
        yield seconds
        self._away_seconds += seconds - 1
        self.frozen_seconds += seconds - 1
        self._poller.interrupt(self.now())
        self.read_at.clear()
        self._nvml = Nvml(self.world)
        self._polling = self.world.start(self._poll())

    def skip(self, seconds):
        """Let idle time pass with no readings, and then read again."""
        self._away_seconds -= seconds
        yield 7
        self._away_seconds -= seconds
        yield 2

    def create(self, lease_id, request, want):
        while not self.up:
            yield 0.1
        lease = self.ledger.create(lease_id, request, want, self.now())
        self.step()
        return lease.id

    def call(self, lease_id, change, *, last_look=False):
        """Apply `change(ledger, lease, now)`, and return the lease, or None if it was rejected."""
        while not self.up:
            yield 0.1
        if last_look and self.state(lease_id) is State.STARTING:
            yield from self._read_afresh(self.ledger.find(lease_id).gpus)
            while not self.up:
                yield 0.1
        try:
            lease = self.ledger.find(lease_id)
            change(self.ledger, lease, self.now())
        except Rejected:
            return None
        self.step()
        return lease

    def reserve(self, entry, seconds):
        while not self.up:
            yield 0.1
        entry = replace(entry, expires_at=seconds and self.now() + seconds)
        try:
            self.ledger.reserve(entry, self.now())
        except Rejected as error:
            self.ledger.about_rooms.append((error.code, (entry, seconds)))
        else:
            self.ledger.about_rooms.append(("reserve", (entry, seconds)))
        self.step()

    def release_reservation(self, entry_id):
        while not self.up:
            yield 0.1
        if entry := self.ledger.reservations.get(entry_id):
            self.ledger.end_reservation(entry, "root released it")
            self.ledger.about_rooms.append(("release", entry_id))
            self.step()

    def ready(self, lease_id, **said):
        return self.call(lease_id, lambda x, y, now: x.ready(y, now, **said), last_look=True)

    def release(self, lease_id, **said):
        return self.call(
            lease_id, lambda x, y, now: x.release(y, "it", now, **said), last_look=True
        )

    def answer(self, lease_id):
        """The lease, once it is no longer queued. None if the daemon has lost it."""
        while not self.up or self.state(lease_id) is State.QUEUED:
            yield 0.05
        return self.state(lease_id) and self.ledger.find(lease_id)

    def state(self, lease_id):
        with contextlib.suppress(Rejected):
            return self.ledger.find(lease_id).state
        return None

    def step(self):
        self._advance()
        self._wake.fire()

    def _exited(self, proc):
        if self.up and proc.id in self._watched():
            self.step()

    def _watched(self):
        holders = [lease.request.holder for lease in self.ledger.leases.values()]
        return holders + [entry.root for entry in self.ledger.reservations.values()]

    def _read_afresh(self, uuids):
        self._poller.request(uuids)
        self._wake.fire()
        wanted, until = self._reads_begun + 1, self.world.now + 2
        while self._reads_done < wanted and self.world.now < until:
            yield self._read_done.wait(until - self.world.now)

    def _poll(self):
        while True:
            if (wait_seconds := self._poller.due_at() - self.now()) > 0:
                yield self._wake.wait(wait_seconds)
            else:
                yield from self._read()

    def _read(self):
        self._reads_begun += 1
        asked_at = self.now()
        poll = self._poller.begin(asked_at)
        if self.hang_seconds:
            seconds, self.hang_seconds = self.hang_seconds, 0
            self.hangs_until = self.world.now + seconds
            yield seconds
        results, sights = yield from self._nvml.read(poll)
        now = self.now()
        self._poller.finish(poll, results, None, now)
        self.sights |= sights
        for proc in (proc for sight in sights.values() for proc in sight.listed):
            proc.first_listed_at = proc.first_listed_at or self.world.now
        for result in results:
            if isinstance(result, Reading):
                self.read_at[result.gpu.uuid] = now
                self.first_read_at = self.first_read_at or now
                if result.listed:
                    self.listed[result.gpu.uuid] = asked_at, now
            else:
                self.read_at.pop(result.uuid, None)
        self.up = True
        self._advance()
        self._reads_done = self._reads_begun
        self._read_done.fire()

    def _advance(self):
        ledger, now = self.ledger, self.now()
        for holder in self._watched():
            if holder and not self.world.lives(holder):
                ledger.holder_gone(holder, now)
        effects = ledger.advance(now)
        if self._store:
            self._store.save(ledger, effects, now)
        self.steps, self.stepped_at = self.steps + 1, self.world.now
        self._after_step(effects)
        ledger.heard, ledger.requests, ledger.about_rooms = [], {}, []
