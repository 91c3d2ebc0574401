"""A simulated card: one file that separate processes allocate on, with no server.

A node is a folder (`$GPULEDGER_SIM_DIR`) of `gpu0.card`, `gpu1.card`, ... with no gaps. Each is
8320 bytes, in the machine's byte order, and never changes size:

    struct card {
        char     magic[8];          /* "GPUSIM1\\0" */
        uint64_t capacity_bytes;
        char     uuid[48];          /* NUL-padded, like name */
        char     name[64];
        struct record {             /* one per open context, from offset 128 */
            uint64_t held_bytes;
            uint64_t lag_ns;        /* how long the memory outlives its owner */
            uint64_t seen_ns;       /* CLOCK_MONOTONIC when the owner was last known alive */
            uint64_t spare;
        } records[256];
    };

A record's owner holds a POSIX write lock on the record's first byte, which the kernel drops when
the owner dies. To read a card, map it shared (each field is written by one aligned store, so none
is torn) and, for each record whose `held_bytes` is not 0, ask `F_OFD_GETLK` about that byte:

    locked, l_pid > 0     in the total, and in the list under l_pid (add up a PID's records)
    locked, l_pid <= 0    in the total only: the owner is outside the reader's PID namespace
    unlocked              in the total only, and only while 0 <= now - seen_ns < lag_ns

Load the fields again after asking, as the record may have changed hands, and read the clock last.
Readers take no lock and write nothing. Allocators exclude each other with a lock on byte 0.

`F_OFD_GETLK`, unlike `F_GETLK`, shows a process its own locks. Closing any descriptor of the file
drops them all, so a reader that may run inside an allocating process keeps its descriptor open.
"""

import fcntl
import mmap
import os
import struct
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar
from weakref import WeakValueDictionary, finalize

from gpuledger.units import GIB

_MAGIC = b"GPUSIM1\0"
_HEADER = struct.Struct("=8sQ48s64s")
_RECORD_BYTES = 32
_FILE_BYTES = _HEADER.size + 256 * _RECORD_BYTES
_HELD, _LAG, _SEEN = range(3)
_FLOCK = struct.Struct("hhqqi4x")
_HEARTBEAT_SECONDS = 0.01


class OutOfMemory(MemoryError):
    """The card has less free than was asked for."""

    def __init__(self, wanted_bytes: int, free_bytes: int, capacity_bytes: int) -> None:
        super().__init__(
            f"CUDA out of memory. Tried to allocate {wanted_bytes / GIB:.2f} GiB. GPU 0 has a"
            f" total capacity of {capacity_bytes / GIB:.2f} GiB of which"
            f" {free_bytes / GIB:.2f} GiB is free."
        )


class SimulatedCard:
    """A card's file, mapped. Use `SimulatedCard.at`, which shares it within the process."""

    _mapped: ClassVar["WeakValueDictionary[tuple[int, int], SimulatedCard]"] = WeakValueDictionary()
    _mapping = threading.Lock()

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_RDWR)
        finalize(self, os.close, self._fd).atexit = False
        header = os.pread(self._fd, _HEADER.size, 0)
        if not header.startswith(_MAGIC) or os.fstat(self._fd).st_size != _FILE_BYTES:
            raise ValueError(f"{path} is not a simulated card: remove it, or use another folder")
        _, capacity_bytes, card_uuid, name = _HEADER.unpack(header)
        self.capacity_bytes: int = capacity_bytes
        self.uuid: str = card_uuid.rstrip(b"\0").decode()
        self.name: str = name.rstrip(b"\0").decode()
        words = memoryview(mmap.mmap(self._fd, _FILE_BYTES)).cast("Q")
        self._records = {
            offset: words[offset // 8 : (offset + _RECORD_BYTES) // 8]
            for offset in range(_HEADER.size, _FILE_BYTES, _RECORD_BYTES)
        }
        self._threads = threading.Lock()

    @classmethod
    def at(cls, path: Path) -> "SimulatedCard":
        """Return this process's only mapping of the file. Closing a second would drop its locks."""
        with cls._mapping:
            status = path.stat()
            key = status.st_dev, status.st_ino
            card = cls._mapped.get(key)
            if card is None:
                card = cls._mapped[key] = cls(path)
            return card

    @staticmethod
    def blank(capacity_bytes: int) -> bytes:
        """The file of a new, empty card."""
        name = f"Simulated GPU {capacity_bytes / GIB:.0f}GiB"
        header = _HEADER.pack(_MAGIC, capacity_bytes, f"GPU-{uuid.uuid4()}".encode(), name.encode())
        return header.ljust(_FILE_BYTES, b"\0")

    def used_bytes(self) -> int:
        # Records are read one by one, so memory that changes owner can be counted twice.
        return min(self.capacity_bytes, sum(held for _, held in self._holdings()))

    def processes(self) -> dict[int, int]:
        by_pid: dict[int, int] = {}
        for pid, held in self._holdings():
            if pid > 0:
                by_pid[pid] = by_pid.get(pid, 0) + held
        return by_pid

    def _holdings(self) -> Iterator[tuple[int, int]]:
        """(PID, bytes) for all memory in use. The PID is 0 where the owner is unseen or dead."""
        for offset, record in self._records.items():
            if record[_HELD]:
                pid = self._owner(offset)
                if (pid is not None or _lingers(record)) and (held := record[_HELD]):
                    yield pid or 0, held

    def _owner(self, offset: int) -> int | None:
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
        kind, _, _, _, pid = _FLOCK.unpack(fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, question))
        return None if kind == fcntl.F_UNLCK else int(pid)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Lock out other allocators. Readers are not blocked."""
        with self._threads:
            fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, 0)
            try:
                yield
            finally:
                self.unlock(0)

    def take_record(self) -> tuple[int, memoryview]:
        """Clear and lock an unused record. Returns its offset and its fields."""
        with self.exclusive():
            for offset, record in self._records.items():
                if self._owner(offset) is None and not _lingers(record):
                    record[_HELD] = record[_LAG] = 0
                    fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, offset)
                    return offset, record
        raise OSError(f"a simulated card takes {len(self._records)} contexts at most: close some")

    def unlock(self, offset: int) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, offset)


def _lingers(record: memoryview) -> bool:
    seen_ns = record[_SEEN]
    return 0 <= time.monotonic_ns() - seen_ns < record[_LAG]


class Context:
    """The calling process's memory on one card, until it closes this or dies.

    Like a CUDA context, it does not survive a fork: a child opens its own.
    """

    # Keeps open contexts alive: garbage collection would close the file, and free their memory.
    _open: ClassVar[set["Context"]] = set()

    def __init__(self, card: SimulatedCard, lag_seconds: float = 0) -> None:
        if not 0 <= lag_seconds <= 86400:
            raise ValueError(f"a lag of {lag_seconds} s is not between 0 and a day")
        self._card = card
        self._offset, self._record = card.take_record()
        self._closed = threading.Event()
        self._record[_SEEN] = time.monotonic_ns()
        self._record[_LAG] = int(lag_seconds * 1e9)
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        if lag_seconds:
            self._heartbeat.start()
        self._open.add(self)

    @property
    def uuid(self) -> str:
        return self._card.uuid

    @property
    def held_bytes(self) -> int:
        return 0 if self._closed.is_set() else self._record[_HELD]

    def allocate(self, size_bytes: int) -> None:
        """Allocate this many more bytes, or raise OutOfMemory and allocate nothing."""
        with self._card.exclusive():
            self._check(size_bytes)
            free_bytes, capacity_bytes = self.mem_get_info()
            if size_bytes > free_bytes:
                raise OutOfMemory(size_bytes, free_bytes, capacity_bytes)
            self._record[_HELD] += size_bytes

    def free(self, size_bytes: int) -> None:
        """Free this many bytes at once, with no lag."""
        with self._card.exclusive():
            self._check(size_bytes)
            if size_bytes > self.held_bytes:
                raise ValueError(f"cannot free {size_bytes} bytes: {self.held_bytes} are held")
            self._record[_HELD] -= size_bytes

    def mem_get_info(self) -> tuple[int, int]:
        """(free, total) for the whole card, as `torch.cuda.mem_get_info` gives them."""
        return self._card.capacity_bytes - self._card.used_bytes(), self._card.capacity_bytes

    def close(self) -> None:
        """Free all of the memory after the lag, as if the process had died."""
        if self._closed.is_set():
            return
        self._closed.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join()
        self._record[_SEEN] = time.monotonic_ns()
        self._card.unlock(self._offset)
        self._open.discard(self)

    def _check(self, size_bytes: int) -> None:
        if self._closed.is_set():
            raise ValueError("this context is closed")
        if size_bytes < 0:
            raise ValueError(f"{size_bytes} is not a number of bytes")

    def _beat(self) -> None:
        # A killed process cannot record when it died, so a heartbeat records that it is alive.
        while not self._closed.wait(_HEARTBEAT_SECONDS):
            self._record[_SEEN] = time.monotonic_ns()
