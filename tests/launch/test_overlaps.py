"""No two engines load at once, and none waits needlessly, whatever happens to a wrapper."""

import http.client
import signal
import socketserver
import threading

import pytest

from gpuledger.linux.folder_lock import FolderLock
from gpuledger.units import GIB
from tests.harness import until
from tests.launch.driving import python

pytestmark = pytest.mark.fresh_clients

SMALL = ("--claim", "1GiB")

DEFERS_SIGTERM = """
signal.signal(signal.SIGTERM, lambda *_: print("deferred"))
print("started")
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
"""


def test_a_waiter_that_was_stopped_through_its_turn_queues_again(bench):
    bench.serve()
    blocker = bench.client.create("blocker", bench.gpus, bytes=GIB)
    paused = bench.gated("paused", *SMALL)
    paused.sees("waiting for blocker")
    paused.send_signal(signal.SIGSTOP)
    bench.client.ready(blocker["id"])
    bench.client.release_turn(bench.lease("paused", state="starting")["id"])
    bench.gated("next", *SMALL).sees("started")
    paused.send_signal(signal.SIGCONT)
    paused.sees("waiting for next|started")
    assert paused.out == ""
    bench.open("next")
    paused.sees("started")


def test_an_engine_that_defers_sigterm_while_it_loads_keeps_its_turn(bench):
    bench.serve()
    command = python(DEFERS_SIGTERM, bench.gate("slow"))
    slow = bench.run("--name", "slow", *SMALL, "--ready-log", "^never$", "--", *command)
    slow.sees("started")
    slow.send_signal(signal.SIGTERM)
    slow.sees("deferred")
    waiter = bench.gated("waiter", *SMALL)
    waiter.sees("waiting for slow to finish starting|started")
    assert (waiter.out, bench.lease("slow")["state"]) == ("", "starting")
    bench.open("slow")
    waiter.sees("started")


def test_the_start_lock_ends_with_a_turn_that_timed_out(bench):
    daemon = bench.serve("--turn-timeout", "1s")
    typo = bench.run("--name", "typo", *SMALL, "--ready-log", "^never$", "--", "sleep", "600")
    bench.lease("typo", reason_code="turn_overdue")
    lock = FolderLock(str(bench.run_folder))
    until(lambda: lock.take(shared=False), seconds=20)
    lock.release()
    daemon.destroy()
    late = bench.alone(*SMALL, "--", "echo", "started")
    assert (late.wait(), late.out, typo.poll()) == (0, "started\n", None)


class LosesReplies(socketserver.StreamRequestHandler):
    """Passes a request on to the daemon. While `is_lossy`, the reply to a POST is dropped."""

    def handle(self):
        method, path, _ = self.rfile.readline().decode().split()
        headers = dict(http.client.parse_headers(self.rfile))
        body = self.rfile.read(int(headers.get("Content-Length", 0)))
        is_lost = self.server.is_lossy and method == "POST"
        status, _, reply = self.server.host.request(method, path, body or None, headers)
        if not is_lost:
            self.wfile.write(b"HTTP/1.0 %d -\r\n\r\n%s" % (status, reply))


def test_a_start_that_gave_up_on_its_request_is_never_called_clean(bench):
    bench.serve()
    path = str(bench.folder / "lossy.sock")
    with socketserver.ThreadingUnixStreamServer(path, LosesReplies) as proxy:
        proxy.host, proxy.is_lossy, proxy.daemon_threads = bench, True, True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        job = bench.gated("job", *SMALL, "--socket", path, "--connect-timeout", "0")
        job.sees("started")
        assert "WITHOUT a lease" in job.err
        proxy.is_lossy = False
        bench.open("job")
        verdict = bench.lease("job", state="running")["verdict"]
        proxy.shutdown()
    turns = until(lambda: bench.client.history(kind="turn")["entries"])
    assert (verdict, len(bench.ledger())) == ("unknown", 1)
    assert [(turn["outcome"], turn["verdict"]) for turn in turns] == [("ready", "unknown")]
