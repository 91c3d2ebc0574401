"""Readings of the node's GPUs, within a deadline, whatever the driver does.

NVML can hang beyond the reach of SIGKILL and is not fork-safe, so it runs in an exec'd child.
"""

import asyncio
from collections.abc import Mapping, Sequence

from gpuledger.core.polling import Poll
from gpuledger.core.readings import Process, Reading, Unreadable, UnseenGpu
from gpuledger.core.sampling import DriverSample, Sizes
from gpuledger.daemon.reader.host_memory import HostMemory
from gpuledger.daemon.reader.link import NVML_CHILD
from gpuledger.daemon.reader.process_cache import ProcessCache
from gpuledger.daemon.reader.supervisor import START_DEADLINES, Driver
from gpuledger.daemon.reader.wire import PhysicalCard
from gpuledger.gpus.model import Gpu

__all__ = ["MIG_FIX", "NVML_CHILD", "START_DEADLINES", "NoDriver", "Reader"]

MIG_FIX = (
    "if `nvidia-smi -L` on the host shows instances, re-create this container with them; if not,"
    " create some with `nvidia-smi mig -cgi PROFILE -C`, or turn MIG off with `nvidia-smi -mig 0`"
)
_NO_INSTANCES = f"it is in MIG mode, with no instances visible here ({MIG_FIX})"


class NoDriver(Exception):
    """No GPU can be read. The message says what is missing, and the fix."""


class Reader:
    """`trust_pids` says that the driver's PIDs are this namespace's. Calls must not overlap."""

    def __init__(
        self, argv: Sequence[str] = NVML_CHILD, *, trust_pids: bool, deadline_seconds: float = 5
    ) -> None:
        self._driver = Driver(argv, lists=trust_pids, deadline_seconds=deadline_seconds)
        self._deadline_seconds = deadline_seconds
        self._roster = ProcessCache()
        self._host_memory = HostMemory()
        self._lists: dict[str, tuple[Sizes, tuple[Process, ...]]] = {}
        self._asking: asyncio.Task[Sequence[tuple[str, DriverSample | str]]] | None = None

    @property
    def driver_version(self) -> str | None:
        return self._driver.survey.driver_version

    @property
    def down(self) -> str | None:
        """Why the driver as a whole cannot be asked, if it cannot."""
        return self._driver.down

    @property
    def too_old_for_lists(self) -> bool:
        return self._driver.survey.too_old_for_lists

    @property
    def gpus(self) -> list[Gpu]:
        return list(self._driver.survey.gpus)

    @property
    def cards(self) -> list[PhysicalCard]:
        """The physical cards, with those that failed before they gave a UUID."""
        cards = {card.number: card for card in self._driver.survey.cards}
        cards |= {
            index: PhysicalCard(index, why=why) for index, why in self._driver.quarantine.items()
        }
        return [cards[index] for index in sorted(cards)]

    @property
    def faulty(self) -> list[UnseenGpu]:
        """The cards that cannot be read or, if it is down, the driver."""
        if self.down:
            return [UnseenGpu(None, None, self.down)]
        return [UnseenGpu(card.number, card.uuid, card.why) for card in self.cards if card.why]

    @property
    def seconds(self) -> Mapping[str, float]:
        """The time spent in the driver so far, by kind of call."""
        return self._driver.seconds

    async def start(self) -> list[Gpu]:
        """The GPUs. A driver that hangs is given START_DEADLINES. `read` may follow NoDriver."""
        await self._driver.sample(Poll())
        if self._driver.down:
            raise NoDriver(self._driver.down)
        if not self._driver.survey.gpus:
            whys = (f"GPU {card.number}: {card.why or _NO_INSTANCES}" for card in self.cards)
            raise NoDriver(f"no GPU can be read; {'; '.join(whys)}")
        return self.gpus

    async def read(self, poll: Poll | None) -> list[Reading | Unreadable]:
        """Entries for the poll's asks or, in a sweep, for every known GPU, lost ones too.

        With None, it is a sweep alone. A MIG instance that has been destroyed is no longer known.
        """
        poll = poll or Poll(sweep=True)
        samples = await self._ask(poll)
        cards = self._driver.cards
        gpus = {gpu.uuid: gpu for gpu in self._driver.survey.gpus}
        host_bytes = self._host_memory.measure(poll.host_roots)
        entries = [
            Unreadable(uuid, s) if isinstance(s, str) else self._reading(gpus[uuid], s, host_bytes)
            for uuid, s in samples or ()
        ]
        answered = {uuid for uuid, _ in samples or ()}
        for uuid in cards if poll.sweep else dict.fromkeys(ask.uuid for ask in poll.asks):
            if samples is None:
                entries.append(Unreadable(uuid, self.down or "the driver is too slow to answer"))
            elif uuid not in answered:
                entries.append(Unreadable(uuid, self._driver.why_not(uuid)))
        if any(isinstance(entry, Reading) and entry.listed for entry in entries):
            self._forget_the_unlisted()
        return entries

    async def close(self) -> None:
        if self._asking:
            self._asking.cancel()
            await asyncio.wait([self._asking])
        await self._driver.close()

    async def _ask(self, poll: Poll) -> Sequence[tuple[str, DriverSample | str]] | None:
        """A question that outlives its deadline runs on, and its answer is too old to use."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._driver.sample(poll))
            await asyncio.wait([self._asking], timeout=self._deadline_seconds)
            if self._asking.done():
                return self._asking.result()
        return None

    def _reading(self, gpu: Gpu, sample: DriverSample, host_bytes: Mapping[str, int]) -> Reading:
        sizes, processes = self._lists.get(gpu.uuid, (None, None))
        if sample.sizes is None:
            processes = None
        elif sample.listed or sample.sizes != sizes:
            processes = self._roster.describe(sample.sizes)
            self._lists[gpu.uuid] = sample.sizes, processes
        return sample.reading(gpu, processes, host_bytes if gpu.unified else {})

    def _forget_the_unlisted(self) -> None:
        for uuid in self._lists.keys() - self._driver.cards.keys():
            del self._lists[uuid]
        self._roster.keep_only(p for _, listed in self._lists.values() for p in listed)
