"""systemd's notify protocol, which the daemon and the wrapper both speak."""

import contextlib
import socket


def notify(address: str | None, *assignments: str) -> None:
    """Send `READY=1` and the like to `$NOTIFY_SOCKET`'s address. Never blocks and never fails."""
    if not address:
        return
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.setblocking(False)
        target = "\0" + address[1:] if address.startswith("@") else address
        sock.sendto("\n".join(assignments).encode(), target)
