"""Plays one busy node through the API, so that a daemon shows all that it can say and store.

Each part has a card to itself. Every step waits for the state that it needs, so the scene ends the
same way on any version and under any load.
"""

import contextlib
import itertools
import json
import socket
import sys
import threading

from tests.harness import UNSHARE, Child, until
from tests.released.versions import GIB, HERE, call

CARDS = [32 * GIB] * 8
FLAGS = ("--reserve", "1GiB")
_HOUR_SECONDS = 3600


class Tenant(Child):
    def hold(self, gpu, size_bytes, lag_seconds=0):
        self._evaluate(f"hold({gpu}, {size_bytes}, {lag_seconds})")
        return self

    def post(self, path, body, key):
        return self._evaluate(f"post({path!r}, {body!r}, {key!r})")

    def _evaluate(self, expression):
        answered = self.output.count("\n")
        self.stdin.write(f"{expression}\n".encode())
        self.stdin.flush()
        return json.loads(self.says("\n", answered + 1).output.splitlines()[answered])


class Scene:
    """`leases` has the latest lease of each name as it was created; `events`, all that was sent."""

    def __init__(self, host, version):
        self.host, self.leases, self.events = host, {}, []
        self._keys = itertools.count()
        self.idle, self.stranger, self.engine = (self._tenant() for _ in range(3))
        ghost = self._tenant()  # its memory outlives it, so no daemon ever sees whose that is
        for gpu in range(3):
            ghost.hold(gpu, 2 * GIB, _HOUR_SECONDS)
        ghost.destroy()

        version.serve(host, "--ttl", "0.6s", "--turn-timeout", "0.1s", prefix=UNSHARE)
        with self._recording():
            self._time_out(gpu=0)
        version.serve(host, *FLAGS)
        with self._recording():
            self._end_turns(gpu=7)
            self._estimate(gpu=1)
            self._disturb_and_refuse(gpu=2)
            self._drain(gpu=5)
            self._linger(gpu=6)
            self._stop_in_mid_turn(gpus=(3, 4))

    def ask(self, tenant, name, *gpus, key=None, **fields):
        body = {"name": name, "gpus": [self.host.gpus[gpu] for gpu in gpus], **fields}
        reply = tenant.post("/v1/leases", body, key or str(next(self._keys)))
        self.leases[name] = reply.get("lease", reply)

    def get(self, name):
        return call(self.host, "GET", self._path(name))

    def change(self, method, name, action="", **body):
        token = {"Authorization": f"Bearer {self.leases[name]['token']}"}
        return call(self.host, method, self._path(name) + action, body or None, token)

    def wait(self, name, **expected):
        def reached():
            return expected.items() <= self.get(name).items()

        try:
            until(reached, 30)
        except AssertionError:
            raise AssertionError(f"{name} never had {expected}: {self.get(name)}") from None

    def start(self, tenant, name, *gpus, **fields):
        self.ask(tenant, name, *gpus, **fields)
        self.wait(name, state="starting")

    def _time_out(self, gpu):
        """This daemon cannot see the holder. The lease's estimate never comes back."""
        self.ask(self.idle, "expired", gpu, bytes=2 * GIB, adopt=True)
        until(lambda: self.change("POST", "expired", "/renew")["reason_code"] == "turn_overdue")
        self.wait("expired", reason_code="ttl_expired")

    def _end_turns(self, gpu):
        self.start(self.idle, "passed-on", gpu, bytes=GIB)
        self.change("DELETE", "passed-on", "/turn")
        self.start(dying := self._tenant(), "failed", gpu, bytes=GIB)
        dying.destroy()
        self.start(self.idle, "corrected", gpu, bytes=GIB, exact=True)
        self.change("POST", "corrected", "/allocated", gpu=self.host.gpus[gpu], corrected_bytes=GIB)
        self.start(orphan := self._tenant(), "orphaned", gpu, bytes=28 * GIB)  # a tight fit
        orphan.hold(gpu, 2 * GIB)
        self.change("POST", "orphaned", "/ready")
        self.change("DELETE", "orphaned", "?freed=true")

    def _estimate(self, gpu):
        self.start(self.idle, "estimated", gpu, bytes=3 * GIB, adopt=True)
        self.change("POST", "estimated", "/ready")

    def _disturb_and_refuse(self, gpu):
        def start_cleanly():  # a loaded machine can leave a gap in the readings
            self.start(self.engine, "usual", gpu, bytes=4 * GIB, config_key="model")
            self.engine.hold(gpu, 4 * GIB)
            verdict = self.change("POST", "usual", "/ready", kv_cache_bytes=3 * GIB)["verdict"]
            self.change("DELETE", "usual")
            self.engine.hold(gpu, 0)
            self.wait("usual", state="ended")
            return verdict == "clean"

        until(start_cleanly)
        fields = {"fraction": 0.25, "config_key": "model", "labels": {"team": "speech"}}
        self.start(self.engine, "disturbed", gpu, key="once", **fields)
        self.engine.hold(gpu, 4 * GIB)
        self.stranger.hold(gpu, 2 * GIB)
        self.change("POST", "disturbed", "/ready", kv_cache_bytes=GIB)
        self.ask(self.idle, "too-large", gpu, bytes=40 * GIB)
        self.ask(self.idle, "refused", gpu, bytes=30 * GIB)
        self.wait("refused", reason_code="no_room")
        self.ask(self.idle, "patient", gpu, bytes=30 * GIB, wait_seconds=_HOUR_SECONDS)
        self.wait("patient", reason_code="waiting_for_room")

    def _drain(self, gpu):
        self.start(self.engine, "draining", gpu, bytes=4 * GIB)
        self.engine.hold(gpu, 4 * GIB)
        self.change("POST", "draining", "/ready")
        self.change("DELETE", "draining")
        self.engine.hold(gpu, 3 * GIB)
        self.ask(self.idle, "successor", gpu, bytes=GIB)
        self.wait("successor", reason_code="waiting_for_drain")

    def _linger(self, gpu):
        self.start(self.idle, "lingering", gpu, bytes=4 * GIB)
        worker = self._tenant()
        worker.post(self._path("lingering") + "/join", {}, "")
        worker.hold(gpu, 3 * GIB, _HOUR_SECONDS)
        self.change("POST", "lingering", "/ready")
        worker.destroy()
        until(lambda: not self.host.gpu(gpu)["processes"])
        self.ask(self.idle, "hasty", gpu, bytes=GIB)
        self.wait("hasty", reason_code="waiting_for_quiet")
        self.change("DELETE", "hasty")

    def _stop_in_mid_turn(self, gpus):
        """Only the turn's own record shows that the neighbour took 3 GiB and gave 2 back."""
        gpu, neighbour = gpus[0], self._tenant()
        self.start(neighbour, "neighbour", gpu, bytes=4 * GIB)
        neighbour.hold(gpu, GIB)
        self.change("POST", "neighbour", "/ready")
        fields = {"free_fraction": 0.25, "min_bytes": GIB, "overlap": True}
        self.start(self.engine, "starting", *gpus, **fields)
        self.engine.hold(gpu, 2 * GIB)
        for size_bytes in (4 * GIB, 2 * GIB):
            neighbour.hold(gpu, size_bytes)
            self.wait("neighbour", used_bytes={self.host.gpus[gpu]: size_bytes})
        self.change("POST", "starting", "/allocated", gpu=self.host.gpus[gpu], corrected_bytes=GIB)
        neighbour.post(self._path("neighbour") + "/turn", {"bytes": 5 * GIB, "bound": True}, "wake")
        self.wait("neighbour", reason_code="waiting_for_turn")

    def _path(self, name):
        return f"/v1/leases/{self.leases[name]['id']}"

    def _tenant(self):
        return self.host.spawn(sys.executable, HERE / "_tenant.py", kind=Tenant)

    @contextlib.contextmanager
    def _recording(self):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self.host.socket)
            connection.sendall(b"GET /v1/events HTTP/1.0\r\n\r\n")
            with connection.makefile() as stream:
                assert " 200 " in stream.readline()
                reader = threading.Thread(target=self._record, args=(stream,))
                reader.start()
                try:
                    yield
                finally:
                    connection.shutdown(socket.SHUT_RD)
                    reader.join()

    def _record(self, stream):
        for line in stream:
            field, _, value = line.partition(": ")
            if field == "event":
                kind = value.strip()
            elif field == "data" and value.endswith("\n"):
                self.events.append((kind, json.loads(value)))
