"""Publishes the ledger's effects to the log, the event streams and long polls."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator

import msgspec
import structlog

from gpuledger.api.codes import Code, Severity, State
from gpuledger.core.effects import (
    Effect,
    Exited,
    Found,
    Moved,
    Rejected,
    Reserved,
    TurnEnded,
    UnleasedStartEnded,
    Waiting,
)
from gpuledger.core.lease import LeaseEntry
from gpuledger.core.ledger import Ledger
from gpuledger.daemon import views
from gpuledger.daemon.store.history import entries

MAX_STREAMS = 64
_BACKLOG = 4096

Stream = asyncio.Queue[tuple[str, object] | None]  # None ends the stream

log = structlog.get_logger()


class Events:
    def __init__(self) -> None:
        self._streams: set[Stream] = set()
        self._polls: dict[str, asyncio.Event] = {}
        self._waits_logged: dict[str, set[Code]] = {}

    def publish(self, ledger: Ledger, effects: Iterable[Effect], now: float) -> None:
        changed: dict[str, LeaseEntry] = {}
        for effect in effects:
            if self._should_log(effect):
                _log(effect)
            match effect:
                case Moved(lease=lease) | Waiting(lease=lease):
                    changed[lease.id] = lease
                case Found(finding=finding) if self._streams:
                    self._send("finding", msgspec.to_builtins(finding) | {"open": effect.open})
                case Reserved(entry=room, ended_because=why) if self._streams:
                    document = views.reservation(ledger, room, now)
                    self._send("reservation", {**document, "ended_because": why})
                case _ if self._streams and (entry := entries.of(effect, time.time())):
                    self._send("entry", msgspec.to_builtins(entry))
        for lease in changed.values():
            if lease.state is not State.QUEUED and lease.id in self._polls:
                self._polls.pop(lease.id).set()
            if self._streams:
                self._send("lease", views.lease(ledger, lease, now))

    async def dequeued(self, lease: LeaseEntry, seconds: float) -> None:
        """Return once the lease is no longer queued, or after `seconds`."""
        if lease.state is State.QUEUED and seconds > 0:
            event = self._polls.setdefault(lease.id, asyncio.Event())
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(event.wait(), seconds)

    @contextlib.contextmanager
    def stream(self) -> Iterator[Stream]:
        if len(self._streams) >= MAX_STREAMS:
            raise Rejected("too_many_streams", f"{MAX_STREAMS} event streams are open: close one")
        stream: Stream = asyncio.Queue()
        self._streams.add(stream)
        try:
            yield stream
        finally:
            self._streams.discard(stream)

    def close(self) -> None:
        for stream in self._streams:
            stream.put_nowait(None)
        for event in self._polls.values():
            event.set()

    def _should_log(self, effect: Effect) -> bool:
        """Return whether to log an effect.

        Every waiter's reason changes at every drain, so a waiter logs each reason code only once.
        """
        if isinstance(effect, Moved):
            self._waits_logged.pop(effect.lease.id, None)
        elif isinstance(effect, Waiting):
            logged = self._waits_logged.setdefault(effect.lease.id, set())
            if effect.reason.code in logged:
                return False
            logged.add(effect.reason.code)
        return True

    def _send(self, kind: str, document: object) -> None:
        for stream in list(self._streams):
            if stream.qsize() < _BACKLOG:
                stream.put_nowait((kind, document))
            else:  # the reader is too far behind, and must reconnect and read the status
                stream.put_nowait(None)
                self._streams.discard(stream)


def _log(effect: Effect) -> None:
    match effect:
        case Moved(lease=lease, reason=reason) | Waiting(lease=lease, reason=reason):
            event = effect.state.value if isinstance(effect, Moved) else "waiting"
            code = reason.code.value
            log.info(event, lease=lease.name, id=lease.id, code=code, reason=reason.sentence)
        case TurnEnded(lease=lease, audit=audit):
            fields = {"outcome": audit.outcome.value, "verdict": audit.verdict.value}
            log.info("turn_ended", lease=lease.name, id=lease.id, **fields, audit=audit.sentence)
        case UnleasedStartEnded(engine=engine, audit=audit):
            fields = {"outcome": audit.outcome.value, "verdict": audit.verdict.value}
            log.info("unleased_start_ended", tenant=engine.name, **fields, audit=audit.sentence)
        case Exited(lease=lease, report=report, sentence=sentence):
            outcome = report.outcome.value
            log.info("exited", lease=lease.name, id=lease.id, outcome=outcome, exit=sentence)
        case Reserved(entry=entry, ended_because=None):
            origin = entry.origin.value
            log.info("reserved", reservation=entry.name, origin=origin, bytes=entry.by_gpu)
        case Reserved(entry=entry, ended_because=why):
            log.info("reservation_ended", reservation=entry.name, why=why)
        case Found(finding=finding):
            say = log.warning if effect.open and finding.severity is not Severity.INFO else log.info
            known = {k: v for k, v in msgspec.to_builtins(finding).items() if v is not None}
            say("finding_opened" if effect.open else "finding_cleared", **known)
