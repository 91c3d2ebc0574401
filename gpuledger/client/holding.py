"""Gets a lease for this process, or joins the wrapper's, and keeps it. Every call here blocks."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable

from gpuledger.api import environment
from gpuledger.api.errors import ApiError, DaemonUnavailable, LeaseGone, LedgerError, Refused
from gpuledger.client import gpus
from gpuledger.client.arguments import Terms
from gpuledger.client.http import Document, new_key
from gpuledger.client.waiting import OVER, QueueWait, impatient_client, persist, turned_away
from gpuledger.text import plain
from gpuledger.units import Size, format_size

log = logging.getLogger("gpuledger")

_QUIET_SECONDS = 25  # a longer wait is logged as a warning, which shows with no logging set up


class HeldLease:
    """`lease` is the daemon's latest word, or None. `budget` is what the process may allocate."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.client = impatient_client(terms.socket, terms.connect_seconds)
        self.id: str | None = None
        self.token: str | None = None
        self.lease: Document | None = None
        self.gpus: tuple[str, ...] = ()
        self.budget = terms.size
        self.joined = False
        self._capacities_bytes: list[int] = []
        self._request: Document | None = None  # while the daemon may have a lease of our own
        self._closed = threading.Event()

    def wait(self, cancelled: Callable[[], object]) -> QueueWait:
        began = time.monotonic()

        def tell(lease: Document) -> None:
            level = logging.INFO if time.monotonic() - began < _QUIET_SECONDS else logging.WARNING
            log.log(level, "gpuledger: %s is %s", self.terms.name, plain(lease["reason"]))

        return QueueWait(self.client, self.terms.connect_seconds, cancelled, tell)

    def acquire(self, cancelled: Callable[[], object]) -> None:
        wait, wrapper = self.wait(cancelled), environment.wrapper()
        if wrapper and self._join(wait, wrapper):
            return
        while not self._queue(wait):
            log.info("gpuledger: %s has lost its place, and asks again", self.terms.name)

    def go_without(self, error: LedgerError, what: str) -> None:
        """The ledger cannot serve this request, which stops it only if the user chose so."""
        if self.terms.require_daemon:
            raise error
        log.warning(
            "gpuledger: %s. %s of %s goes on uncoordinated, and nothing checks that it fits",
            plain(str(error)),
            what,
            self.terms.name,
        )

    def deliver(self, call: Callable[[], Document | None]) -> Document | None:
        """Make a call that others are waiting on, however long the daemon is away."""
        try:
            lease = persist(call, math.inf, lambda: False)
        except Refused:
            return None
        except LedgerError as error:
            log.warning("gpuledger: %s: %s", self.terms.name, plain(str(error)))
            return None
        if lease:
            self.note(lease)
        return lease

    def note(self, lease: Document, size: Size | None = None) -> None:
        """Take the daemon's word. The budget follows the claim down, and up to a new `size`."""
        if self.lease and lease["turn"] < self.lease["turn"]:
            return
        self.lease, self.gpus = lease, tuple(lease["gpus"])
        if lease["state"] in OVER or not lease["turn"]:
            return
        rooms = lease["rooms"].values()
        self._capacities_bytes = [r["capacity_bytes"] for r in rooms] or self._capacities_bytes
        claim_bytes = min(lease["claimed_bytes"].values())
        asked_bytes = size.on(min(self._capacities_bytes, default=0)) if size else None
        budget_bytes = claim_bytes
        if self.budget.bytes is not None:
            budget_bytes = min(claim_bytes, max(self.budget.bytes, asked_bytes or 0))
        if size or budget_bytes != self.budget.bytes:
            self._set_budget(budget_bytes, size)

    def ready(self, kv_cache_bytes: int | None) -> None:
        if lease_id := self.id:
            self.deliver(
                lambda: self.client.ready(
                    lease_id, self.token, turn=1, kv_cache_bytes=kv_cache_bytes
                )
            )

    def release(self) -> None:
        """Let go of a lease of our own, even one whose creation was never acknowledged."""
        self._closed.set()
        request, lease_id, token = self._request, self.id, self.token
        if request is None:
            return
        self._request = self.id = None

        def call() -> Document:
            if lease_id:
                return self.client.release(lease_id, token, freed=True)
            lease = self.client.create(**request)
            return self.client.release(lease["id"], lease["token"], freed=True)

        self.deliver(call)

    def _join(self, wait: QueueWait, wrapper: environment.OuterWrapper) -> bool:
        """To ask for a second lease inside the wrapper's turn would be to wait for oneself."""
        lease_id = wrapper.lease_id
        try:
            if lease_id is None:
                raise DaemonUnavailable("the wrapper started this process without a lease")
            try:
                lease = wait.call(lambda: self.client.join(lease_id, wrapper.token))
            except ApiError as error:
                if error.code == "too_many_members":
                    lease = wait.look(lease_id)
                elif environment.is_supervised():
                    wrapper = wrapper._replace(lease_id=None, token=None)
                    raise DaemonUnavailable("the lease that the wrapper exported is gone") from None
                else:
                    return False
        except DaemonUnavailable:
            self._inherit(wrapper)
            raise
        self._inherit(wrapper)
        self.note(lease)
        asked_bytes = self.terms.size.on(min(self._capacities_bytes, default=0)) or 0
        if self.budget.bytes is not None and asked_bytes > self.budget.bytes:
            log.warning(
                "gpuledger: %s asks for %s, and the wrapper's lease gives it %s: raise --memory",
                self.terms.name,
                format_size(asked_bytes),
                format_size(self.budget.bytes),
            )
        return True

    def _inherit(self, wrapper: environment.OuterWrapper) -> None:
        self.joined, self.id, self.token = True, wrapper.lease_id, wrapper.token
        self.gpus, self.budget = wrapper.gpus, Size(wrapper.bytes, wrapper.fraction)

    def _queue(self, wait: QueueWait) -> bool:
        """Ask, and wait for the grant. False if the daemon has lost the request."""
        request = self._request = self._compose(wait.call(self.client.status))
        try:
            lease = wait.call(lambda: self.client.create(**request))
        except ApiError as error:
            self._request = None
            if isinstance(error, Refused):
                turned_away(error.lease)
            raise
        self.id, self.token = lease["id"], lease["token"]
        if lease["ttl_seconds"]:
            renewal = lease["id"], lease["token"], lease["ttl_seconds"]
            threading.Thread(target=self._renew, args=renewal, daemon=True).start()
        try:
            lease = wait.while_queued(lease)
        except LeaseGone:
            lease = lease | {"state": "ended", "reason_code": "ttl_expired"}
        if lease["state"] in OVER:
            self._request = self.id = None
            if lease["reason_code"] == "ttl_expired":
                return False
            turned_away(lease)
        self._granted(lease)
        return True

    def _compose(self, status: Document) -> Document:
        if not status["gpus"]:
            raise DaemonUnavailable("the daemon cannot read any GPU")
        terms = self.terms
        self.gpus = tuple(gpus.choose(terms.gpus, status, os.environ))
        capacity_bytes = min(
            gpu["capacity_bytes"] or 0 for gpu in status["gpus"] if gpu["uuid"] in self.gpus
        )
        unified = any(gpu["unified"] for gpu in status["gpus"] if gpu["uuid"] in self.gpus)
        fields = terms.fields(capacity_bytes, unified=unified)
        return {"name": terms.name, "gpus": self.gpus, "key": new_key(), **fields}

    def _granted(self, lease: Document) -> None:
        terms = self.terms
        self.note({name: value for name, value in lease.items() if name != "token"}, terms.size)
        if terms.floor or terms.size == Size():
            # Such a claim may be all that there was, and a CUDA context needs room beside it.
            roomy_bytes = min(room["suggested_bytes"] for room in lease["rooms"].values())
            floor_bytes = terms.floor_bytes(min(self._capacities_bytes)) or 0
            budget_bytes = min(max(roomy_bytes, floor_bytes), self.budget.bytes or 0)
            self._set_budget(budget_bytes, terms.size)
        elif lease["warning"]:
            log.warning("gpuledger: %s: %s", terms.name, plain(lease["warning"]))

    def _set_budget(self, size_bytes: int, asked: Size | None) -> None:
        fraction = None
        if capacities := self._capacities_bytes:
            as_asked = asked and asked.fraction and asked.on(min(capacities)) == size_bytes
            fraction = asked.fraction if asked and as_asked else size_bytes / max(capacities)
        self.budget = Size(size_bytes, fraction)

    def _renew(self, lease_id: str, token: str, ttl_seconds: float) -> None:
        while not self._closed.wait(min(ttl_seconds / 6, 10)):
            try:
                state = self.client.renew(lease_id, token)["state"]
            except ApiError:
                state = "ended"
            except LedgerError:
                continue
            if state in OVER:
                if self.lease and self.id == lease_id:
                    log.warning("gpuledger: %s has lost its lease, and runs on", self.terms.name)
                return
