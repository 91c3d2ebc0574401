"""What the wrapper itself writes: lines on stderr, and its state for systemd and Kubernetes."""

import contextlib
import os
import queue
import select
import threading
from collections.abc import Mapping, Sequence

from gpuledger.linux import sdnotify
from gpuledger.text import plain

_PREFIX = "gpuledger: "
_LINE_END_SECONDS = 0.2
_TERMINATION_LOG = "/dev/termination-log"


class Stream:
    """One of the wrapper's output streams, which the command and the wrapper may both write."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._turn = threading.Condition()
        self._mid_line = False

    def write(self, data: bytes) -> None:
        """Write all the data, however long the reader takes. Raises only BrokenPipeError."""
        with self._turn:
            rest = memoryview(data)
            while rest:
                try:
                    rest = rest[os.write(self.fd, rest) :]
                except BlockingIOError:
                    select.select([], [self.fd], [])
                except BrokenPipeError:
                    raise
                except OSError:
                    break  # a full disk loses these lines, not the engine
            self._mid_line = not data.endswith(b"\n")
            self._turn.notify()

    def interject(self, lines: bytes) -> None:
        """Write whole lines. If the command is in mid-line, wait briefly for that line to end."""
        with self._turn:
            self._turn.wait_for(lambda: not self._mid_line, _LINE_END_SECONDS)
            self.write(b"\n" * self._mid_line + lines)


class Console:
    """Nothing here blocks: a stalled stderr holds up only the thread that writes to it."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.stderr = Stream(2)
        self.systemd_socket = environ.get("NOTIFY_SOCKET")
        self._termination_log = environ.get("GPULEDGER_TERMINATION_LOG", _TERMINATION_LOG)
        self._pending: queue.SimpleQueue[bytes | threading.Event] = queue.SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()

    def say(self, *lines: str) -> None:
        if lines:
            self._pending.put(_render(lines))

    def notify(self, *assignments: str) -> None:
        sdnotify.notify(self.systemd_socket, *map(plain, assignments))

    def extend_start(self, seconds: float, status: str) -> None:
        """Ask systemd to allow this much longer, from now."""
        self.notify(f"STATUS={status}", f"EXTEND_TIMEOUT_USEC={seconds * 1e6:.0f}")

    def report_failure(self, lines: Sequence[str], *, as_block: bool = False) -> None:
        """Say why the run failed, also where `systemctl status` and `kubectl describe` show it."""
        words = _render(lines, as_block)
        self._pending.put(words)
        self.notify(f"STATUS={lines[0]}")
        flags = os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK
        with contextlib.suppress(OSError), open(os.open(self._termination_log, flags), "wb") as log:
            log.write(words[:4096])  # the kubelet's limit

    def flushed(self) -> threading.Event:
        """An event that is set once all that was said so far has been written."""
        done = threading.Event()
        self._pending.put(done)
        return done

    def _write(self) -> None:
        while True:
            item = self._pending.get()
            if isinstance(item, threading.Event):
                item.set()
            else:
                with contextlib.suppress(BrokenPipeError):
                    self.stderr.interject(item)


def _render(lines: Sequence[str], as_block: bool = False) -> bytes:
    """Put the prefix on every line or, in a block, on the first line only."""
    between = "\n" if as_block else f"\n{_PREFIX}"
    return f"{_PREFIX}{between.join(map(plain, lines))}\n".encode()
