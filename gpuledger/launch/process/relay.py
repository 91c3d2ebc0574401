"""Passes the command's output on byte for byte, and shows it to a listener on the way."""

import contextlib
import fcntl
import os
import select
import termios
import threading
import time
from collections.abc import Callable

from gpuledger.launch.console import Stream

_CHUNK_BYTES = 1 << 16
_MAX_LINE_BYTES = 1 << 14
_SETTLE_SECONDS = 0.5

# Takes whole lines, and the unfinished line after them. The unfinished line is passed again later.
Listener = Callable[[bytes, bytes], None]


class Relay:
    """The stdout and stderr of one start of the command."""

    def __init__(self, stderr: Stream, listener: Listener) -> None:
        # Streams that end in one place share a channel, which keeps their lines in order.
        streams = [stderr] if os.path.sameopenfile(1, 2) else [Stream(1), stderr]
        self._channels = [_Channel(stream, listener) for stream in streams]
        self.child_fds = self._channels[0].inlet, self._channels[-1].inlet

    def begin(self) -> None:
        """Call once the keeper has `child_fds`."""
        for channel in self._channels:
            os.close(channel.inlet)
            threading.Thread(target=channel.pump, daemon=True).start()

    def resize(self) -> None:
        for channel in self._channels:
            channel.resize()

    def settle(self) -> None:
        """Wait, briefly, until the listener has had all that the command has written so far."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while time.monotonic() < deadline and not all(c.idle() for c in self._channels):
            time.sleep(0.005)

    def finish(self) -> list[threading.Event]:
        """Call once the command has gone. The events are set when all its output is passed on."""
        for channel in self._channels:
            channel.closing = True
        return [channel.done for channel in self._channels]


class _Channel:
    def __init__(self, stream: Stream, listener: Listener) -> None:
        self._stream = stream
        self._listener = listener
        self._unfinished = b""
        self._busy = False
        self.closing = False
        self.done = threading.Event()
        self._outlet, self.inlet = _open_like(stream.fd)
        self._outlet_lock = threading.Lock()
        self.resize()

    def resize(self) -> None:
        with self._outlet_lock, contextlib.suppress(OSError):
            if not self.done.is_set():
                size = fcntl.ioctl(self._stream.fd, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self._outlet, termios.TIOCSWINSZ, size)

    def idle(self) -> bool:
        with self._outlet_lock:
            return self.done.is_set() or not (self._readable(0) or self._busy)

    def pump(self) -> None:
        try:
            # A terminal's end of output is EIO. And when our reader has gone, closing the outlet
            # gives the command the broken pipe that it would have had without us.
            with contextlib.suppress(OSError):
                while self._pass_on():
                    self._busy = False
            self._listener(self._unfinished + b"\n" * bool(self._unfinished), b"")
        finally:
            with self._outlet_lock:
                os.close(self._outlet)
                self.done.set()

    def _pass_on(self) -> bool:
        closing = self.closing
        if not self._readable(1000):
            return not closing  # if closing, some other program still holds the inlet open
        self._busy = True
        data = os.read(self._outlet, _CHUNK_BYTES)
        if not data:
            return False
        self._stream.write(data)
        data = self._unfinished + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._unfinished = data[end:][-_MAX_LINE_BYTES:]
        # A fault in reading the output must not break the pipe under a running engine.
        with contextlib.suppress(Exception):
            self._listener(data[:end], self._unfinished)
        return True

    def _readable(self, timeout_ms: int) -> bool:
        poller = select.poll()
        poller.register(self._outlet, select.POLLIN)
        return bool(poller.poll(timeout_ms))


def _open_like(fd: int) -> tuple[int, int]:
    """Return (outlet, inlet): a terminal if `fd` is a terminal, so that colours stay on."""
    with contextlib.suppress(OSError, termios.error):
        modes = termios.tcgetattr(fd)
        modes[1] &= ~termios.OPOST  # the real terminal turns "\n" into "\r\n", once
        outlet, inlet = os.openpty()
        termios.tcsetattr(inlet, termios.TCSANOW, modes)
        return outlet, inlet
    return os.pipe()
