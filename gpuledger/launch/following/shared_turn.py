"""A further turn of the wrapper's lease, for an engine that starts under that lease."""

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from gpuledger.api.documents import LeaseState
from gpuledger.api.errors import LedgerError
from gpuledger.client.runner import Driver, Runner
from gpuledger.client.session import Session
from gpuledger.client.turn import LaterTurn
from gpuledger.client.waiting import ABSENCE_SECONDS, Cancelled, Flow

_NOTICE_SECONDS = 3  # by then the wrapper knows of a grant to another of its engines


class SharedTurn:
    """It has a thread of its own, so that its wait holds up none of the session's polls."""

    def __init__(self, driver: Driver, session: Session, say: Callable[[str], None]) -> None:
        self.session, self._driver, self._say = session, driver, say
        self._runner = Runner(driver)
        self._turn: LaterTurn | None = None
        self.number = 0  # once it has been granted
        self.is_watched = True  # false if the engine was on the GPU before the turn
        self.is_alone = True  # false if the lease's cache size is another engine's

    def take(self, is_cancelled: Callable[[], bool]) -> Future[None]:
        """If there is no turn to be had, the engine goes ahead without one."""
        return self._runner.submit(self._take(is_cancelled))

    def is_overtaken(self, own_number: int) -> bool:
        """Whether someone else has a turn of the lease. The wrapper's latest was `own_number`."""
        lease, turn = self.session.lease, self._turn
        if not lease or lease["state"] != "starting" or lease["turn"] <= own_number:
            return False
        if turn and lease["turn"] == turn.number:
            return False
        return (lease["turn_seconds"] or 0) > _NOTICE_SECONDS

    def end_turn(
        self, kv_cache_bytes: int | None, corrections: Mapping[str, int]
    ) -> Future[LeaseState | None]:
        return self._runner.submit(self._end(kv_cache_bytes))

    def close(self) -> None:
        self._runner.submit(self._withdraw())
        self._runner.close()

    def _take(self, is_cancelled: Callable[[], bool]) -> Flow[None]:
        ticket = self.session.ticket
        if not (ticket and ticket.id):
            return self._say("WARNING: there is no lease, so it starts WITHOUT a turn")
        waiter = self._driver.waiter(is_cancelled, self._say)
        self._turn = LaterTurn(waiter, ticket.id, ticket.token, None, 0)
        try:
            self.number = (yield from self._turn.take())["turn"]
        except LedgerError as error:
            self._say(f"WARNING: {error}. It starts WITHOUT a turn")
            yield from self._withdraw()

    def _end(self, kv_cache_bytes: int | None) -> Flow[LeaseState | None]:
        turn, self._turn = self._turn, None
        if turn is None:
            return None

        def end() -> Flow[LeaseState]:
            if not self.is_watched:
                yield from turn.end(succeeded=False)  # so that its verdict is not `clean`
            figure = kv_cache_bytes if self.is_alone else None
            return (yield from turn.end(succeeded=True, kv_cache_bytes=figure))

        lease = yield from self._deliver(end)
        return lease | {"usual_kv_cache_bytes": None} if lease and not self.is_alone else lease

    def _withdraw(self) -> Flow[None]:
        turn, self._turn = self._turn, None
        if turn:
            yield from self._deliver(turn.withdraw)

    def _deliver(self, attempt: Callable[[], Flow[LeaseState | None]]) -> Flow[LeaseState | None]:
        waiter = self._driver.waiter(lambda: False, lambda _: None)
        with contextlib.suppress(LedgerError, Cancelled):
            return (yield from waiter.retry(attempt, ABSENCE_SECONDS))
        return None
