"""Another turn of a running lease, for `Lease.turn` and `gpuledger turn` alike.

The claim never understates what the engine may hold. A higher claim applies from the grant. A lower
claim applies only once the work has succeeded. After a failure, the higher of the two stands.
"""

from gpuledger import sizing
from gpuledger.api.documents import LeaseState
from gpuledger.api.errors import ApiError, CannotServe, LeaseGone, LedgerError, Refused
from gpuledger.client.http import new_key
from gpuledger.client.waiting import LONG_POLL_SECONDS, OVER, Flow, Waiter, call, turned_away
from gpuledger.units import Size


class LaterTurn:
    """Run `take`; then `end` if the work was begun, or else `withdraw`. Both may be repeated."""

    def __init__(
        self,
        waiter: Waiter,
        lease_id: str,
        token: str | None,
        size: Size | None,
        wait: float,
        *,
        wake: bool = False,
        hand_to: str | None = None,
    ) -> None:
        self._wake, self._hand_to = wake, hand_to
        self._waiter, self._id, self._token = waiter, lease_id, token
        self._size, self._wait_seconds = size, wait
        self._key = new_key()
        self._claim_bytes: int | None = None
        self._raise_to_bytes: int | None = None
        self._before: LeaseState | None = None  # the lease as it was, while a request may be open
        self.number: int | None = None  # the turn's, once the daemon has acknowledged it

    def take(self) -> Flow[LeaseState]:
        """Wait for the turn, and return the lease as granted."""
        while True:
            before = yield from self._until_running()
            yield from self._plan(before)
            try:
                lease = yield from self._waiter.retry(self._ask)
            except ApiError as error:
                self._before = None
                if isinstance(error, Refused):
                    turned_away(error.lease)
                if error.code != "wrong_state":  # which means that another caller came first
                    raise
                continue
            if self.number != before["turn"] + 1:
                # A whole turn has passed since the lease was read, so its claim may have changed.
                yield from self._waiter.retry(self._pass_on)
                continue
            while lease["state"] == "queued":
                lease = yield from self._waiter.in_queue(lambda: self._read(LONG_POLL_SECONDS))
                self._waiter.report_queued(lease)
            # Read it again: the grant is old if this process was stopped as the reply came.
            lease = yield from self._waiter.in_queue(self._read)
            if (lease["turn"], lease["state"]) == (self.number, "starting"):
                return lease
            if lease["turn"] == before["turn"] or lease["state"] in OVER:
                self._before = None
                turned_away(lease)
            yield from self._waiter.retry(self.withdraw)  # the turn was passed on, so ask again

    def end(self, *, succeeded: bool, kv_cache_bytes: int | None = None) -> Flow[LeaseState]:
        if not succeeded:
            return self._pass_on()
        return self._ready(self._claim_bytes, self._hand_to, kv_cache_bytes)

    def withdraw(self) -> Flow[LeaseState | None]:
        """Take the request back, and the raise of the claim if it has been granted meanwhile."""
        if (before := self._before) is None:
            return None
        if self.number is None:
            yield from self._ask()  # the request may have arrived, and its key finds it
        lease = yield from self._pass_on()
        if (self._raise_to_bytes is None and not self._wake) or lease["turn"] != self.number:
            return lease
        largest_claims = (max(x["claimed_bytes"].values()) for x in (before, lease))
        return (yield from self._ready(min(largest_claims)))

    def _until_running(self) -> Flow[LeaseState]:
        """A lease has one turn at a time, so wait for one in progress to end."""
        lease = yield from self._waiter.retry(self._read)
        while lease["state"] != "running":
            if lease["state"] in OVER:
                raise LeaseGone(f"{lease['name']} is {lease['state']}: {lease['reason']}")
            self._waiter.report("own", f"waiting for {lease['name']} to finish its earlier turn")
            yield from self._waiter.pause(LONG_POLL_SECONDS)
            lease = yield from self._waiter.in_queue(self._read)
        return lease

    def _plan(self, before: LeaseState) -> Flow[None]:
        if (self._wake or self._hand_to) and "asleep" not in before:
            raise LedgerError("this daemon is too old to wake or hand over: upgrade it")
        claim_bytes = self._size.bytes if self._size else None
        if self._size and self._size.fraction:
            capacities = [gpu.capacity_bytes for gpu in sizing.gpus_of(before)]
            if not capacities:
                gpus = (yield from self._waiter.ask(lambda api: api.status()))["gpus"]
                capacities = [g["capacity_bytes"] for g in gpus if g["uuid"] in before["gpus"]]
            if not capacities:
                raise CannotServe(f"the daemon cannot read the GPUs of {before['name']}")
            claim_bytes = self._size.on(min(capacities))
        raises = claim_bytes is not None and claim_bytes > min(before["claimed_bytes"].values())
        self._claim_bytes, self._raise_to_bytes = claim_bytes, claim_bytes if raises else None
        self._key, self._before, self.number = new_key(), before, None

    def _ask(self) -> Flow[LeaseState]:
        lease = yield from call(
            lambda api: api.turn(
                self._id,
                self._token,
                bytes=self._raise_to_bytes,
                wait_seconds=self._wait_seconds,
                bound=True,
                wake=self._wake,
                key=self._key,
            )
        )
        self.number = _open_turn(lease)
        if self.number is None and self._before:  # a repeat of a request that has had its answer
            self.number = self._before["turn"] + 1
        return lease

    def _read(self, wait_seconds: float = 0) -> Flow[LeaseState]:
        try:
            return (yield from call(lambda api: api.get(self._id, wait_seconds=wait_seconds)))
        except ApiError as error:
            raise LeaseGone(str(error)) if error.code == "unknown_lease" else error from None

    def _ready(
        self, claim_bytes: int | None, hand_to: str | None = None, kv_cache_bytes: int | None = None
    ) -> Flow[LeaseState]:
        lease_id, token, number = self._id, self._token, self.number
        return call(
            lambda api: api.ready(
                lease_id,
                token,
                turn=number,
                bytes=claim_bytes,
                hand_to=hand_to,
                kv_cache_bytes=kv_cache_bytes,
            )
        )

    def _pass_on(self) -> Flow[LeaseState]:
        """Give up this turn and no other: it may have run out, and a later one be under way."""
        lease = yield from self._read()
        if _open_turn(lease) == self.number:
            return (yield from call(lambda api: api.release_turn(self._id, self._token)))
        return lease


def _open_turn(lease: LeaseState) -> int | None:
    """The number of the turn that the lease has, or waits for."""
    return {"queued": lease["turn"] + 1, "starting": lease["turn"]}.get(lease["state"])
