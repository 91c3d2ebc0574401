"""The daemon's end of one reader child: sends requests, and detects a hang or a crash."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gpuledger.daemon.reader.messages import NO_CARD, Discover, TakeSamples
from gpuledger.units import format_duration

NVML_CHILD = (sys.executable, "-m", "gpuledger.daemon.reader")

# The timeout is five missed polls, not elapsed time, so a suspend does not look like a hung GPU.
_MAX_MISSED_POLLS = 5
_EXIT_SECONDS = 0.5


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
                self._connection = Connection(os.dup(ours.fileno()))
                self._process = subprocess.Popen(
                    argv,
                    stdin=theirs.fileno(),
                    stdout=subprocess.PIPE,
                    bufsize=0,
                    cwd=directory,
                    start_new_session=True,  # Ctrl-C is the parent's to handle
                )
                self._socket = socket.socket(fileno=ours.detach())
        except OSError as error:
            why = f"the process that reads the GPUs could not start ({error})"
            raise ChildFailed(why) from None
        assert self._process.stdout
        self._progress = self._process.stdout
        os.set_blocking(self._progress.fileno(), False)
        self._card: int | None = None
        self._exchanging = threading.Lock()

    async def ask(self, request: Discover | TakeSamples, timeout_seconds: float) -> Any:
        """Return the child's reply. The timeout restarts whenever the child reports progress."""
        self._card, missed_polls = None, 0
        # `recv` blocks if the child stops in mid-reply, so it runs in a thread.
        reply = asyncio.get_running_loop().run_in_executor(None, self._exchange, request)
        try:
            while missed_polls < _MAX_MISSED_POLLS:
                await asyncio.wait([reply], timeout=timeout_seconds / _MAX_MISSED_POLLS)
                missed_polls = 0 if self._read_progress() else missed_polls + 1
                if reply.done():
                    return reply.result()
        except (EOFError, OSError):
            await self._wait_for_exit()
            raise ChildFailed(self._describe_exit(), self._card) from None
        except (pickle.PickleError, ImportError, AttributeError, TypeError):
            raise ChildFailed("gpuledger was upgraded while it ran, and needs a restart") from None
        finally:
            reply.cancel()
        why = f"the driver gave no answer in {format_duration(timeout_seconds)}"
        raise ChildFailed(why, self._card, hung=True)

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        """Send SIGKILL, and do not wait: a process inside the driver may survive it."""
        self._disconnect()
        self._progress.close()
        self._process.kill()

    async def close(self) -> None:
        """Give the child a moment to shut NVML down, then kill it."""
        try:
            self._disconnect()
            await self._wait_for_exit()
        finally:
            self.kill()
        await self._wait_for_exit()

    def _exchange(self, request: Discover | TakeSamples) -> Any:
        with self._exchanging:
            self._connection.send(request)
            return self._connection.recv()

    def _disconnect(self) -> None:
        # The shutdown wakes a thread in `_exchange` at once, whatever state the child is in.
        with suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
        with self._exchanging:
            self._connection.close()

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
