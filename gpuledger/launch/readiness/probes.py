"""Asks a server whether it is up, and makes sure that the answer is not a neighbour's."""

import contextlib
import http.client
import socket
import struct
from collections.abc import Callable

from gpuledger.engines import Probe
from gpuledger.linux import sockets
from gpuledger.linux.proc import Stat

_TIMEOUT_SECONDS = 5
# On a port that is shared through SO_REUSEPORT, each connection goes to any one of the listeners.
_SHARED_PORT_PROBES = 24


class Prober:
    """Probes one address until the command's own server answers there.

    If the probe has no path, a port that accepts a connection is enough.
    If the server's owner is hidden, an answer counts only after the address has once been down.
    With no `descendants`, the address is known to be the command's.
    """

    def __init__(self, probe: Probe, descendants: Callable[[], list[Stat]] | None) -> None:
        self._probe, self._descendants = probe, descendants
        self._was_down = False
        self._ours: set[str] = set()  # a cache of the sockets that the command has open
        self.is_foreign = False  # the latest connection reached a server that does not count
        self.is_loading = False  # the command's own server has just answered 503

    def answers(self) -> bool:
        self.is_foreign = self.is_loading = False
        try:
            with self._connect() as connection:
                ours, others = self._owners(connection)
                if not ours and others:
                    self.is_foreign = True
                    return False
                up = self._ask(connection)
            for _ in range(_SHARED_PORT_PROBES if ours and others else 0):
                with self._connect() as connection:
                    up = up and self._ask(connection)
        except (OSError, UnicodeError, ImportError, http.client.HTTPException):
            up = False
        if not up:
            self._was_down = True
            return False
        self.is_foreign = not (ours or self._was_down)
        return not self.is_foreign

    def _connect(self) -> socket.socket:
        if self._probe.unix_path is None:
            return socket.create_connection((self._probe.host, self._probe.port), _TIMEOUT_SECONDS)
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(_TIMEOUT_SECONDS)
            connection.connect(self._probe.unix_path)
        except OSError:
            connection.close()
            raise
        return connection

    def _ask(self, connection: socket.socket) -> bool:
        if not self._probe.path:
            return True
        exchange = http.client.HTTPConnection(self._probe.host, self._probe.port)
        with contextlib.closing(exchange):
            exchange.sock = _encrypted(connection) if self._probe.tls else connection
            exchange.request("GET", self._probe.path, headers={"Connection": "close"})
            with exchange.getresponse() as response:
                self.is_loading = response.status == http.HTTPStatus.SERVICE_UNAVAILABLE
                return 200 <= response.status < 300

    def _owners(self, connection: socket.socket) -> tuple[bool, bool]:
        """Whether (the command, another process) listens there. Both are False if unknown."""
        if self._descendants is None:
            return True, False
        if connection.family == socket.AF_UNIX:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            ours = struct.unpack("3i", credentials)[0] in {p.id.pid for p in self._descendants()}
            return ours, not ours
        host, port = connection.getpeername()[:2]
        if not host.startswith("127.") and host != connection.getsockname()[0]:
            return False, False  # another machine's
        listeners = sockets.listeners(port)
        if listeners and not listeners <= self._ours:
            self._ours, hidden = sockets.open_files(p.id.pid for p in self._descendants())
            if hidden and not listeners & self._ours:
                return False, False
        return bool(listeners & self._ours), bool(listeners - self._ours)


def _encrypted(connection: socket.socket) -> socket.socket:
    import ssl  # raises ImportError in a Python that was built without TLS

    # The certificate names the service, not the address probed, and only a status is read.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(connection)
