"""Lists this container's GPUs for the wrapper, through a child process that may hang or crash.

The wrapper has threads, so it cannot fork safely. It passes a pipe to its subreaper, which forks
the child. The child answers on that pipe, so a hung driver never blocks the subreaper.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe

from gpuledger.gpus.backend import Backend, CardError
from gpuledger.gpus.model import Gpu
from gpuledger.linux import prctl

CHILD_NAME = "gpuledger-nvml"
_TIMEOUT_SECONDS = 15
_RETRY_SECONDS = 5

LocalGpus = dict[Gpu, int] | str  # each GPU's free bytes, or why no GPU can be read


class GpuFinder:
    """The wrapper's end. Any thread may call `find`. At most one child runs at a time.

    `start_child` must have `fork_child` called with the descriptor that it is given.
    The first child starts at once, so that its answer is ready when it is needed.
    """

    def __init__(self, start_child: Callable[[int], None]) -> None:
        self._start_child = start_child
        self._lock = threading.Lock()
        self._failure, self._retry_at = "", 0.0
        self._start()

    def find(self) -> LocalGpus:
        """Ask NVML. A failure is cached for a few seconds, and a success is never cached."""
        with self._lock:
            if time.monotonic() < self._retry_at:
                return self._failure
            if self._pipe.closed:
                self._start()
            found = self._receive()
            if isinstance(found, str):
                self._failure, self._retry_at = found, time.monotonic() + _RETRY_SECONDS
            return found

    def _start(self) -> None:
        self._deadline = time.monotonic() + _TIMEOUT_SECONDS
        self._pipe, theirs = Pipe(duplex=False)
        with theirs:
            self._start_child(theirs.fileno())

    def _receive(self) -> LocalGpus:
        # After a timeout the pipe stays open, so no new child starts until the stuck one has died.
        if self._pipe.poll(max(0, self._deadline - time.monotonic())):
            with self._pipe, contextlib.suppress(EOFError, OSError):
                found: LocalGpus = self._pipe.recv()
                return found
            if time.monotonic() < self._deadline:
                return "NVML crashed"
        return f"NVML gave no answer in {_TIMEOUT_SECONDS} s"


def fork_child(fd: int) -> None:
    """Start a child that sends LocalGpus on `fd`, and close `fd`. The caller reaps the child."""
    with Connection(fd) as pipe:
        try:
            pid = os.fork()
        except OSError as error:
            pipe.send(f"no process could be started to ask NVML ({error.strerror})")
            return
        if pid == 0:
            try:
                pipe.send(_run_child(fd))
            finally:
                os._exit(0)


def _run_child(fd: int) -> LocalGpus:
    prctl.set_name(CHILD_NAME)
    prctl.die_with_parent()
    signal.set_wakeup_fd(-1)  # the parent's, which is about to be closed
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
    signal.alarm(_TIMEOUT_SECONDS)
    try:
        # This comes before the files are closed, as the launcher imports through an open file.
        from gpuledger.gpus.nvidia import nvml

        nvml.prepare_process()
        _close_files_except(fd)
        with contextlib.closing(nvml.NvmlBackend()) as backend:
            return _read(backend)
    except Exception as error:  # such as a Python without ctypes: the command must still start
        return f"NVML: {error}"


def _read(backend: Backend) -> LocalGpus:
    """A card that cannot be read is left out. The others keep their indices."""
    found = backend.discover(frozenset(), lambda index: None)
    if found.missing:
        return found.missing.partition(": ")[0]
    free_bytes = {}
    for gpu in found.gpus:
        with contextlib.suppress(CardError):
            free_bytes[gpu] = gpu.capacity_bytes - backend.used_bytes(gpu.uuid)
    whys = (f"GPU {card.number}: {card.why}" for card in found.cards if card.why)
    return free_bytes or "; ".join(whys) or "NVML shows no GPU"


def _close_files_except(fd: int) -> None:
    """Close every inherited file, so that a child stuck in the driver holds no one's pipe open."""
    # A container's limit can be 2**30, and without close_range(2) `os.closerange` tries them all.
    try:
        numbers = set(map(int, os.listdir("/proc/self/fd")))
    except OSError:
        numbers = set(range(4096))
    for number in numbers - {fd}:
        with contextlib.suppress(OSError):
            os.close(number)
    for _ in range(3):
        os.open(os.devnull, os.O_RDWR)  # the standard streams
