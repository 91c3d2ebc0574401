"""Keeps a lease in step with a running command.

Every call to the daemon is made on a thread of its own, and whoever waits for one says for how
long. So a daemon that is frozen, gone or new holds nothing up, and nothing here stops the command.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Mapping

from gpuledger.client import ApiError, Client, DaemonUnavailable, Document, LedgerError
from gpuledger.client.http import new_key
from gpuledger.client.waiting import OVER
from gpuledger.launch.console import Console

_STARTING_POLL_SECONDS = 0.25  # a new daemon must hear of this start before it grants another
_RUNNING_POLL_SECONDS = 2
_UNWELCOME_POLL_SECONDS = 30
# Another lease may be granted first, so a start that is under way keeps the start lock exclusive.
_BEHIND_OTHERS = ("waiting_for_turn", "waiting_for_drain")
_SHUTDOWN_SECONDS = 10  # a command that has freed its memory may take this long to exit


class Tenure:
    """One start's lease, from the request on. `lease` is the daemon's latest word on it."""

    def __init__(self, client: Client, console: Console) -> None:
        self._client, self._console = client, console
        self.lease: Document | None = None
        self.token: str | None = None
        self._key = new_key()
        self._former: list[tuple[str, str | None]] = []  # leases that the daemon may still hold
        self._renewed_at = 0.0
        self._drained_at: float | None = None
        self._complaint: str | None = None  # the code of the latest refusal to register it
        self._claimed_bytes: int | None = None
        self._kv_cache_bytes: int | None = None
        self._corrections: Mapping[str, int] = {}
        self._is_ready = self._is_released = self._is_audited = False
        self._answered = threading.Event()  # with the verdict, or with no daemon to give one
        self._news = threading.Event()

    def successor(self) -> "Tenure":
        """The next start's. It asks for nothing until a daemon has acknowledged this release."""
        successor, lease = Tenure(self._client, self._console), self.lease
        successor._former = self._former + ([(lease["id"], self.token)] if lease else [])
        return successor

    def ask(self, fields: Document) -> Document:
        """Ask for a lease. After DaemonUnavailable, asking again gets the same one."""
        self._release_former()
        try:
            lease = self._client.create(**fields, key=self._key)
        except ApiError:
            self.forget()
            raise
        self.token, self.lease = lease["token"], lease
        self._renewed_at = time.monotonic()
        return lease

    def refresh(self, wait_seconds: float = 0) -> Document | None:
        """The lease now, renewed if that is due. None if the daemon has lost it or let it lapse."""
        if self.lease is None:
            return None
        lease_id, ttl_seconds = self.lease["id"], self.lease["ttl_seconds"]
        try:
            lease = self._client.get(lease_id, wait_seconds=self._within_ttl(wait_seconds))
            due = ttl_seconds and time.monotonic() - self._renewed_at > min(ttl_seconds / 6, 10)
            if due and lease["state"] not in OVER:
                with contextlib.suppress(ApiError):  # it has just lapsed: the next look shows that
                    self._client.renew(lease_id, self.token)
                self._renewed_at = time.monotonic()
        except ApiError as error:
            if error.code != "unknown_lease":
                raise
            self.forget()
            return None
        self.lease = lease
        if lease["reason_code"] in ("ttl_expired", "holder_gone"):
            self.forget()
        return self.lease

    def forget(self) -> None:
        self.lease, self.token, self._key = None, None, new_key()

    def attend(self, fields: Callable[[], Document | None], on_heard: Callable[[], None]) -> None:
        """Keep the lease from now on. Whenever there is none, register with `fields()`.

        `on_heard` is called once a daemon will let no other start go first, or cannot help.
        """
        # A place in the queue of a daemon that went away is no turn, and must not pass for one.
        if self.lease and not self.lease["turn"]:
            self._former.append((self.lease["id"], self.token))
            self.forget()
        threading.Thread(target=self._attend, args=(fields, on_heard), daemon=True).start()

    def drain(self) -> None:
        """The command has been told to stop. If it outlives the drain, it is registered again."""
        self._drained_at = time.monotonic()
        self._news.set()

    def ready(
        self, kv_cache_bytes: int | None, corrections: Mapping[str, int], wait_seconds: float
    ) -> Document | None:
        """End the turn, now or as soon as a daemon answers. Returns the verdict if it is soon."""
        self._corrections = corrections
        self._kv_cache_bytes, self._is_ready = kv_cache_bytes, True
        self._news.set()
        if self.lease:
            self._answered.wait(wait_seconds)
        return self.lease if self._is_audited else None

    def release(self, wait_seconds: float, *, freed: bool = False) -> Document | None:
        """Let go. Returns the daemon's reply, if it comes in time."""
        self._is_released = True
        self._news.set()
        lease, token = self.lease, self.token
        if lease is None:
            return None
        replies: queue.SimpleQueue[Document | None] = queue.SimpleQueue()

        def call() -> None:
            reply = None
            with contextlib.suppress(LedgerError):
                reply = self._client.release(lease["id"], token, freed=freed)
            replies.put(reply)

        threading.Thread(target=call, daemon=True).start()
        with contextlib.suppress(queue.Empty):
            return replies.get(timeout=wait_seconds)
        return None

    def _within_ttl(self, seconds: float) -> float:
        ttl_seconds = (self.lease or {}).get("ttl_seconds")
        return min(seconds, ttl_seconds / 6) if ttl_seconds else seconds

    def _release_former(self) -> None:
        while self._former:
            with contextlib.suppress(ApiError):  # this daemon never knew it
                self._client.release(*self._former[0], freed=True)
            self._former = self._former[1:]

    def _attend(self, fields: Callable[[], Document | None], on_heard: Callable[[], None]) -> None:
        while not self._is_released:
            self._news.clear()
            running = self.lease["state"] == "running" if self.lease else self._is_ready
            pause = _RUNNING_POLL_SECONDS if running else _STARTING_POLL_SECONDS
            was_ready = self._is_ready
            try:
                if not self._step(fields):
                    return
                if not self.lease or self.lease["reason_code"] not in _BEHIND_OTHERS:
                    on_heard()
            except DaemonUnavailable:
                if was_ready:
                    self._answered.set()
            except LedgerError as error:
                on_heard()
                if self.lease:
                    pause = _RUNNING_POLL_SECONDS
                elif self._complain(error) != "gpu_unreadable":
                    pause = _UNWELCOME_POLL_SECONDS
            self._news.wait(self._within_ttl(pause))

    def _complain(self, error: LedgerError) -> str:
        """Warn once for each code, and return it. The words may hold a figure that changes."""
        code = error.code if isinstance(error, ApiError) else type(error).__name__
        if code != self._complaint:
            self._console.say(f"warning: the engine runs on, with no lease: {error}")
        self._complaint = code
        return code

    def _step(self, fields: Callable[[], Document | None]) -> bool:
        """Bring the daemon up to date. False once the lease is no longer ours to keep."""
        self._release_former()
        if self._drained_at is not None:
            self._follow_drain(self._drained_at)
            return True
        self._report_ready()
        lease = self.refresh()
        if self._is_released:
            return False
        if lease is None or lease["state"] == "refused":
            self._adopt(fields())
        elif lease["state"] in OVER:
            self._console.say("the lease was released. The engine runs on, with no claim")
            self._answered.set()
            return False
        elif lease["state"] == "running":
            self._claimed_bytes = min(lease["claimed_bytes"].values())
        self._report_ready()
        return True

    def _follow_drain(self, since: float) -> None:
        lease = self.refresh()
        is_draining = lease and lease["state"] == "draining"
        if lease and lease["state"] not in OVER:
            self.lease = self._client.release(lease["id"], self.token)
        elif not is_draining and time.monotonic() - since >= _SHUTDOWN_SECONDS:
            self._drained_at = None
            self.forget()
            self._news.set()

    def _report_ready(self) -> None:
        # The first turn is the start. Any later one belongs to whoever asked for it.
        if self._is_ready and self.lease and self.lease["turn"] and not self._is_audited:
            for gpu, size_bytes in self._corrections.items() if self.lease["turn"] == 1 else ():
                with contextlib.suppress(ApiError):  # a lease that was taken again is not exact
                    self._client.allocated(
                        self.lease["id"], self.token, gpu=gpu, corrected_bytes=size_bytes
                    )
            with contextlib.suppress(ApiError):  # the next look at the lease shows why
                self.lease = self._client.ready(
                    self.lease["id"], self.token, turn=1, kv_cache_bytes=self._kv_cache_bytes
                )
            self._is_audited = True
            self._answered.set()

    def _adopt(self, fields: Document | None) -> None:
        if self.lease:
            self.forget()
        if fields is None or self._is_still_unreadable(fields["gpus"]):
            return
        if self._claimed_bytes is not None:  # it may have gone to sleep since its start
            fields = fields | {"bytes": self._claimed_bytes, "fraction": None}
        if fields["bytes"] == 0:  # a claim can be lowered to nothing, but not asked for as that
            fields = fields | {"bytes": 1}
        self._is_audited = False
        self.ask(fields | {"adopt": True, "exact": False, "overlap": False})
        self._complaint = None
        self._console.say(f"registered {fields['name']} with the daemon")

    def _is_still_unreadable(self, uuids: list[str]) -> bool:
        """To keep asking for a lease would fill the daemon's log and counters with refusals."""
        if self._complaint != "gpu_unreadable":
            return False
        return any(gpu["stale"] for gpu in self._client.status()["gpus"] if gpu["uuid"] in uuids)
