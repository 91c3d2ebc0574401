from gpuledger.client.waiting import Waiter


def test_a_waiter_says_at_once_that_the_lease_ahead_has_begun_to_start():
    told = []
    waiter = Waiter(lambda: 0, "socket", 10, lambda: False, told.append)

    def report(reason, state, turn_seconds=None):
        blocker = {"id": "a", "state": state, "turn_seconds": turn_seconds, "usual_seconds": None}
        lease = {"state": "queued", "reason_code": "waiting_for_turn", "blocked_by": blocker}
        waiter.report_queued(lease | {"reason": reason})

    report("waiting behind chat", "queued")
    for seconds in (1, 2):
        report("waiting for chat to finish starting", "starting", seconds)
    assert told == ["waiting behind chat", "waiting for chat to finish starting (1 s so far)"]
