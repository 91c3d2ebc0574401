"""The daemon's end of one reader child: sends requests, and detects a hang or a crash."""

import asyncio
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gpuledger.daemon.reader.messages import NO_CARD, Discover, TakeSamples
from gpuledger.units import format_duration

NVML_CHILD = (sys.executable, "-m", "gpuledger.daemon.reader")

# The timeout is five missed polls, not elapsed time, so a suspend does not look like a hung GPU.
_MAX_MISSED_POLLS = 5
_EXIT_SECONDS = 0.5
# A reply is written at once. If the child stops in the middle, `recv` blocks the loop this long.
_MID_REPLY_TIMEOUT = struct.pack("ll", 1, 0)  # a timeval: one second


class ChildFailed(Exception):
    """The child hung or died. `card` is the index of the card that it was reading, if any."""

    def __init__(self, why: str, card: int | None = None, *, hung: bool = False) -> None:
        super().__init__(why)
        self.why, self.card, self.hung = why, card, hung


class Link:
    """Starts a child, or raises ChildFailed. After any later ChildFailed, call `kill`."""

    def __init__(self, argv: Sequence[str]) -> None:
        # `python -m` imports from its working directory, which another user may be able to write.
        directory = Path(__file__).parents[3] if tuple(argv) == NVML_CHILD else None
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _MID_REPLY_TIMEOUT)
                self._process = subprocess.Popen(
                    argv,
                    stdin=theirs.fileno(),
                    stdout=subprocess.PIPE,
                    bufsize=0,
                    cwd=directory,
                    start_new_session=True,  # Ctrl-C is the parent's to handle
                )
                self._connection = Connection(ours.detach())
        except OSError as error:
            why = f"the process that reads the GPUs could not start ({error})"
            raise ChildFailed(why) from None
        assert self._process.stdout
        self._progress = self._process.stdout
        os.set_blocking(self._progress.fileno(), False)
        self._card: int | None = None

    async def ask(self, request: Discover | TakeSamples, timeout_seconds: float) -> Any:
        """Return the child's reply. The timeout restarts whenever the child reports progress."""
        self._card, missed_polls = None, 0
        try:
            self._connection.send(request)
            while missed_polls < _MAX_MISSED_POLLS:
                has_reply = await self._wait_for_reply(timeout_seconds / _MAX_MISSED_POLLS)
                missed_polls = 0 if self._read_progress() else missed_polls + 1
                if has_reply:
                    return self._connection.recv()
        except BlockingIOError:
            raise ChildFailed("the process that reads it stopped in mid-reply", hung=True) from None
        except (EOFError, OSError):
            self._read_progress()  # it may have died between requests, as it polled a card
            await self._wait_for_exit()
            raise ChildFailed(self._describe_exit(), self._card) from None
        except (pickle.PickleError, ImportError, AttributeError, TypeError):
            raise ChildFailed("gpuledger was upgraded while it ran, and needs a restart") from None
        why = f"the driver gave no answer in {format_duration(timeout_seconds)}"
        raise ChildFailed(why, self._card, hung=True)

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        """Send SIGKILL, and do not wait: a process inside the driver may survive it."""
        self._connection.close()
        self._progress.close()
        self._process.kill()

    async def close(self) -> None:
        """Give the child a moment to shut NVML down, then kill it."""
        try:
            self._connection.close()
            await self._wait_for_exit()
        finally:
            self.kill()
        await self._wait_for_exit()

    async def _wait_for_reply(self, seconds: float) -> bool:
        loop, descriptor = asyncio.get_running_loop(), self._connection.fileno()
        wakes: asyncio.Queue[bool] = asyncio.Queue()
        loop.add_reader(descriptor, wakes.put_nowait, True)
        timer = loop.call_later(seconds, wakes.put_nowait, False)
        try:
            return await wakes.get()
        finally:
            timer.cancel()
            loop.remove_reader(descriptor)

    def _read_progress(self) -> bool:
        """Note which card the child is on. Returns whether it has reported since the last call."""
        if indices := self._progress.read():
            self._card = None if indices[-1] == NO_CARD else indices[-1]
        return bool(indices)

    async def _wait_for_exit(self) -> None:
        for _ in range(100):
            if self.has_exited():
                return
            await asyncio.sleep(_EXIT_SECONDS / 100)

    def _describe_exit(self) -> str:
        status = self._process.returncode
        if status and status < 0:
            return f"the process that reads it crashed ({signal.strsignal(-status)})"
        return "the process that reads it ended" + (f" with status {status}" if status else "")
