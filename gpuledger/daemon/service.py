"""The one loop that joins the ledger to the node, the store and the clients.

Everything runs on one thread. Whatever changes the ledger is followed by `step`, with no `await`
between them, so nobody ever sees a change that has not been stored.
"""

import asyncio
import contextlib
import hmac
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import structlog

from gpuledger import __version__
from gpuledger.api.documents import Daemon
from gpuledger.core.effects import Effect, Moved, Reserved
from gpuledger.core.lease import ByPidfd, LeaseEntry
from gpuledger.core.ledger import Ledger
from gpuledger.core.polling import Poller
from gpuledger.core.reservation import ReservationEntry
from gpuledger.core.rules import Rules
from gpuledger.daemon import reservations
from gpuledger.daemon.clock import Clock
from gpuledger.daemon.events import Events
from gpuledger.daemon.metrics import Metrics
from gpuledger.daemon.reader.readings import NoDriver, Reader
from gpuledger.daemon.store.history.reader import HistoryReader
from gpuledger.daemon.store.snapshot import Store
from gpuledger.linux.folder_lock import FolderLock
from gpuledger.linux.identity import ProcessId
from gpuledger.linux.pidfd import ExitWatch
from gpuledger.linux.proc import in_host_pid_namespace

_READING_PATIENCE_SECONDS = 2

log = structlog.get_logger()


class Service:
    def __init__(self, rules: Rules, store: Store, reader: Reader, simulated: str | None) -> None:
        self.store, self._reader = store, reader
        self._host_pids, self._simulated = in_host_pid_namespace(), simulated
        saved = store.load()
        self._secret = saved.secret
        self.now = Clock(saved.clock, self._after_pause).now
        self.ledger = Ledger(rules)
        self.ledger.restore(saved.books, saved.leases, saved.usual, saved.clock)
        for entry in saved.reservations_at(saved.clock):
            self.ledger.add_reservation(entry)
        self.events = Events()
        self.history = HistoryReader(store.path, store.shorten_log)
        self.started = asyncio.Event()  # until then, a client would take "no such GPU" as final
        self.metrics = Metrics(self.ledger, self.now, self.about, reader.seconds)
        self.subscribers: list[Callable[[list[Effect]], None]] = [self.metrics.count]
        self._configured: Sequence[reservations.Configured] = ()  # until a GPU has been read
        self._exits = ExitWatch()
        self._wake = asyncio.Event()
        self._poller = Poller(self.ledger)
        self._next_reading = asyncio.Event()

    def about(self) -> Daemon:
        return Daemon(
            version=__version__,
            driver_version=self._reader.discovery.driver_version,
            host_pids=self._host_pids,
            simulated=self._simulated,
            node=os.environ.get("NODE_NAME") or os.uname().nodename,
        )

    def token(self, lease: LeaseEntry) -> str:
        """Derive the lease's token. It is never stored, so it cannot leak into a listing."""
        return hmac.digest(self._secret, lease.id.encode(), "sha256")[:20].hex()

    async def start(
        self, socket_folder: Path, configured: Sequence[reservations.Configured]
    ) -> None:
        """Start NVML, check the restored leases, and take the first reading. Raises NoDriver."""
        try:
            await self._reader.start()
        except NoDriver:
            if not self.ledger.leases:  # a daemon that has leases waits for the driver
                raise
        for lease in self.ledger.finish_restoring(self._reader.discovery.gpus, self.now()):
            why = "its GPU's row was lost, and NVML does not list that GPU"
            log.error("lease_not_restored", id=lease.id, why=why)
        start_lock = FolderLock(str(socket_folder))  # a wrapper holds it while its engine loads
        with contextlib.suppress(OSError):
            self.ledger.adoptions.suspect_all |= not start_lock.take(shared=False)
        start_lock.release()
        for lease in list(self.ledger.leases.values()):
            self.watch(lease)
        for entry in list(self.ledger.reservations.values()):
            self.watch_reservation(entry)
        self._configured = configured
        asyncio.get_running_loop().add_reader(self._exits.fileno(), self.step)
        await self._read()
        self.started.set()

    async def poll(self) -> None:
        while True:
            self._wake.clear()
            due_at = self._poller.due_at()
            if (wait_seconds := due_at - self.now()) > 0:
                timer = asyncio.get_running_loop().call_later(wait_seconds, self._wake.set)
                await self._wake.wait()
                timer.cancel()
            if self.now() >= due_at:
                await self._read()

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._exits.fileno())
        self._exits.close()
        if self.started.is_set():
            self.store.save_last(self.ledger, self.now())
        self.history.close()

    @contextlib.contextmanager
    def change(self) -> Iterator[float]:
        """Wrap a change to the ledger: yield the time, and call `step` afterwards."""
        yield self.now()
        self.step()

    def step(self) -> None:
        """Decide what follows from the latest changes, then store and publish it."""
        self._advance()
        self._wake.set()  # the next poll may now be due sooner

    def watch(self, lease: LeaseEntry) -> None:
        """Watch for the exit of the lease's holder, and of the caller of a bound turn."""
        for process in _watched(lease):
            if not lease.finished and not self._exits.add(process):
                self.ledger.holder_gone(process, self.now())

    def watch_reservation(self, entry: ReservationEntry) -> None:
        if entry.root and not self._exits.add(entry.root):
            self.ledger.holder_gone(entry.root, self.now())

    async def read_afresh(self, uuids: Collection[str]) -> None:
        """Return once these GPUs have been read again, or NVML has taken too long."""
        self._poller.request(uuids)
        self._wake.set()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._next_reading.wait(), _READING_PATIENCE_SECONDS)

    def _after_pause(self, now: float) -> None:
        self._poller.interrupt(now)
        self._wake.set()

    async def _read(self) -> None:
        reading, self._next_reading = self._next_reading, asyncio.Event()
        poll = self._poller.begin(self.now())
        results = await self._reader.read(poll)
        self._poller.finish(poll, results, self._reader.down, self.now())
        self.ledger.report_faulty(self._reader.faulty)
        if self._configured and any(card.reading for card in self.ledger.cards.values()):
            reservations.apply_config(self.ledger, self._configured, os.geteuid(), self.now())
            self._configured = ()
        self._advance()
        reading.set()

    def _advance(self) -> None:
        ledger, now = self.ledger, self.now()
        for holder in self._exits.exited():  # so that nothing is granted to the dead
            ledger.holder_gone(holder, now)
        ledger.store_problem = self.store.problem
        effects = ledger.advance(now)
        self.store.recorder.record(ledger, effects, now)
        self.store.save(ledger, effects, now)
        for subscriber in self.subscribers:
            subscriber(effects)
        self.events.publish(ledger, effects, now)
        self._unwatch(effects)

    def _unwatch(self, effects: list[Effect]) -> None:
        moved = (effect.lease for effect in effects if isinstance(effect, Moved))
        done = {process for lease in moved if lease.finished for process in _watched(lease)}
        done |= {e.entry.root for e in effects if isinstance(e, Reserved) and e.entry.root}
        if done:
            done.difference_update(entry.root for entry in self.ledger.reservations.values())
            for process in done.difference(*map(_watched, self.ledger.leases.values())):
                self._exits.discard(process)


def _watched(lease: LeaseEntry) -> list[ProcessId]:
    """The processes whose exit the ledger must hear of."""
    holder = lease.liveness.holder if isinstance(lease.liveness, ByPidfd) else None
    return [process for process in (holder, lease.asked.turn_caller) if process]
