"""The parent's end of one child: asks it questions, and gives up on it when it is stuck."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuledger.daemon.reader.wire import LENGTH, NO_CARD, Discover, TakeSamples, frame
from gpuledger.units import format_duration

NVML_CHILD = (sys.executable, "-m", "gpuledger.daemon.reader.nvml")

# Silence is counted in looks, not by the clock, so a node that was suspended blames no card.
_LOOKS = 5
_GOODBYE_SECONDS = 0.5


class Broken(Exception):
    """The child hung or died, on the card with this index if there is one."""

    def __init__(self, why: str, card: int | None = None, *, hung: bool = False) -> None:
        super().__init__(why)
        self.why, self.card, self.hung = why, card, hung


class Link:
    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = tuple(argv)
        self._process: subprocess.Popen[bytes] | None = None
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._card: int | None = None

    async def ask(self, question: Discover | TakeSamples, patience_seconds: float) -> Any:
        """The answer. Raises Broken if the child dies, or spends `patience_seconds` on one step."""
        answers, questions = self._streams or await self._spawn()
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def look(silent_looks: int) -> None:
            nonlocal timer
            silent_looks = 0 if self._follow_trail() else silent_looks + 1
            if silent_looks < _LOOKS:
                timer = loop.call_later(patience_seconds / _LOOKS, look, silent_looks)
                return
            why = f"the driver gave no answer in {format_duration(patience_seconds)}"
            answers.set_exception(Broken(why, self._card, hung=True))

        self._card = None
        timer = loop.call_later(patience_seconds / _LOOKS, look, 0)
        try:
            questions.write(frame(question))
            (length,) = LENGTH.unpack(await answers.readexactly(LENGTH.size))
            return pickle.loads(await answers.readexactly(length))
        except (EOFError, OSError):
            self._follow_trail()
            await self._wait()
            raise Broken(self._obituary(), self._card) from None
        except (pickle.PickleError, ImportError, AttributeError, TypeError):
            raise Broken("gpuledger was upgraded while it ran, and needs a restart") from None
        finally:
            timer.cancel()
            self._follow_trail()

    def has_gone(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def kill(self) -> None:
        """Never waits: a process inside the driver may outlast SIGKILL."""
        if self._streams:
            self._streams[1].close()
        if self._process and self._process.stdout:
            self._process.stdout.close()
            self._process.kill()

    async def close(self) -> None:
        """Give the child a moment to shut NVML down, then kill it."""
        try:
            if self._streams:
                self._streams[1].close()
            await self._wait()
        finally:
            self.kill()
        await self._wait()

    async def _spawn(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        environment = dict(os.environ)
        environment.pop("NVML_MPS_DEVICE_ENUMERATION", None)  # it changes what a device is
        # `python -m` imports from its working directory, which may be anybody's.
        directory = Path(__file__).parents[3] if self._argv == NVML_CHILD else None
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                self._process = subprocess.Popen(  # noqa: ASYNC220 (asyncio's own waits for exits)
                    self._argv,
                    stdin=theirs.fileno(),
                    stdout=subprocess.PIPE,
                    cwd=directory,
                    env=environment,
                    start_new_session=True,  # Ctrl-C is the parent's to handle
                )
                assert self._process.stdout
                os.set_blocking(self._process.stdout.fileno(), False)
                self._streams = await asyncio.open_unix_connection(sock=ours.dup())
        except OSError as error:
            raise Broken(f"the process that reads the GPUs could not start ({error})") from None
        return self._streams

    def _follow_trail(self) -> bool:
        """Whether the child has taken a step since the last call."""
        trail = b""
        if self._process and self._process.stdout and not self._process.stdout.closed:
            with suppress(BlockingIOError):
                trail = os.read(self._process.stdout.fileno(), 4096)
        if trail:
            self._card = None if trail[-1] == NO_CARD else trail[-1]
        return bool(trail)

    async def _wait(self) -> None:
        for _ in range(100):
            if self.has_gone():
                return
            await asyncio.sleep(_GOODBYE_SECONDS / 100)

    def _obituary(self) -> str:
        status = self._process and self._process.returncode
        if status and status < 0:
            return f"the process that reads it crashed ({signal.strsignal(-status)})"
        return "the process that reads it ended" + (f" with status {status}" if status else "")
