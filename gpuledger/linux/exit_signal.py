"""Has the kernel signal another process when this one exits, however it does."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator

_F_SETSIG = 10


@contextlib.contextmanager
def on_exit(pid: int, number: int) -> Iterator[None]:
    """Send the signal at the end of the block, or when this process dies within it.

    Closing one end of a socket pair raises an I/O signal on the other, and fcntl(2) chooses that
    signal and its receiver. Both ends are set up, as either may be closed first.
    """
    ends = socket.socketpair()
    with ends[0], ends[1]:
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, pid)
            fcntl.fcntl(end, _F_SETSIG, number)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        yield
