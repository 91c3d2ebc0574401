"""Another turn of a running lease, for `Lease.turn` and `gpuledger turn` alike.

The claim never understates what the engine may hold. A higher one applies from the grant, and a
lower one only once the work has succeeded. After a failure the higher of the two stands.
"""

from gpuledger.api.errors import ApiError, DaemonUnavailable, Refused
from gpuledger.client.http import Document, new_key
from gpuledger.client.waiting import QueueWait, turned_away
from gpuledger.units import Size


class LaterTurn:
    """Call `take`; then `end` if the work was begun, or else `withdraw`. Both may be repeated."""

    def __init__(
        self,
        wait: QueueWait,
        lease_id: str,
        token: str | None,
        size: Size | None,
        wait_seconds: float,
    ) -> None:
        self._wait, self._client = wait, wait.client
        self._id, self._token = lease_id, token
        self._size, self._wait_seconds = size, wait_seconds
        self._key = new_key()
        self._claim_bytes: int | None = None
        self._raise_to_bytes: int | None = None
        self._before: Document | None = None  # the lease as it was, while a request may be open
        self._number: int | None = None  # the turn's, once the daemon has acknowledged it

    def take(self) -> Document:
        """Wait for the turn, and return the lease as granted."""
        while True:
            before = self._wait.until_running(self._id)
            self._plan(before)
            try:
                lease = self._wait.call(self._ask)
            except ApiError as error:
                self._before = None
                if isinstance(error, Refused):
                    turned_away(error.lease)
                if error.code != "wrong_state":  # which says that another caller came first
                    raise
                continue
            if self._number == before["turn"] + 1:
                break
            # A whole turn has passed since the look, so the claim may be another by now.
            self._wait.call(self._pass_on)
        lease = self._wait.while_queued(lease)
        if lease["turn"] == before["turn"] or lease["state"] not in ("starting", "running"):
            self._before = None
            turned_away(lease)
        return lease

    def end(self, *, succeeded: bool) -> Document:
        if not succeeded:
            return self._pass_on()
        return self._client.ready(self._id, self._token, turn=self._number, bytes=self._claim_bytes)

    def withdraw(self) -> Document | None:
        """Leave the lease as it was, even if the grant has come in the meantime."""
        if self._before is None:
            return None
        if self._number is None:
            self._ask()  # the request may have arrived, and its key finds it
        lease = self._pass_on()
        if self._raise_to_bytes is None or lease["turn"] != self._number:
            return lease
        old_bytes = min(self._raise_to_bytes, max(self._before["claimed_bytes"].values()))
        return self._client.ready(self._id, self._token, turn=self._number, bytes=old_bytes)

    def _plan(self, before: Document) -> None:
        size, claim_bytes = self._size, None
        if size is not None:
            claim_bytes = size.on(self._capacity_bytes(before)) if size.fraction else size.bytes
        raises = claim_bytes is not None and claim_bytes > min(before["claimed_bytes"].values())
        self._claim_bytes, self._raise_to_bytes = claim_bytes, claim_bytes if raises else None
        self._key, self._before, self._number = new_key(), before, None

    def _capacity_bytes(self, lease: Document) -> int:
        cards = list(lease["rooms"].values()) or [
            gpu
            for gpu in self._wait.call(self._client.status)["gpus"]
            if gpu["uuid"] in lease["gpus"]
        ]
        capacity_bytes: int = min((card["capacity_bytes"] or 0 for card in cards), default=0)
        if not capacity_bytes:
            raise DaemonUnavailable(f"the daemon cannot read the GPUs of {lease['name']}")
        return capacity_bytes

    def _ask(self) -> Document:
        lease = self._client.turn(
            self._id,
            self._token,
            bytes=self._raise_to_bytes,
            wait_seconds=self._wait_seconds,
            bound=True,
            key=self._key,
        )
        if lease["state"] in ("queued", "starting"):
            self._number = lease["turn"] + (lease["state"] == "queued")
        elif self._before:  # a repeat of a request that has had its answer
            self._number = self._before["turn"] + 1
        return lease

    def _pass_on(self) -> Document:
        """Give up this turn and no other: it may have run out, and a later one be under way."""
        lease = self._client.get(self._id)
        open_number = {"queued": lease["turn"] + 1, "starting": lease["turn"]}.get(lease["state"])
        if open_number == self._number:
            return self._client.release_turn(self._id, self._token)
        return lease
