"""Reads the node's GPUs within a deadline, whatever the driver does.

NVML is not fork-safe, and can hang where SIGKILL does not reach. So it runs in an exec'd child.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpuledger.core.polling import Poll
from gpuledger.core.readings import Process, Reading, Unreadable, UnseenGpu
from gpuledger.core.sampling import DriverSample
from gpuledger.daemon.reader.engine_finder import EngineFinder
from gpuledger.daemon.reader.host_memory import HostMemory
from gpuledger.daemon.reader.link import NVML_CHILD
from gpuledger.daemon.reader.messages import SampleList
from gpuledger.daemon.reader.process_cache import ProcessCache
from gpuledger.daemon.reader.supervisor import ChildSupervisor
from gpuledger.gpus.backend import Discovery, PhysicalCard, Sizes
from gpuledger.gpus.model import Gpu
from gpuledger.gpus.nvidia.driver import MIG_FIX

_NO_INSTANCES = f"it is in MIG mode, with no instances visible here ({MIG_FIX})"


class NoDriver(Exception):
    """No GPU can be read. The message says what is missing, and the fix."""


class Reader:
    """Turns polls into readings. Calls must not overlap.

    Process lists are read only with `trust_pids`, which says that the driver's PIDs are valid in
    this PID namespace.
    """

    def __init__(
        self, argv: Sequence[str] = NVML_CHILD, *, trust_pids: bool, deadline_seconds: float = 5
    ) -> None:
        self._supervisor = ChildSupervisor(
            argv, lists=trust_pids, deadline_seconds=deadline_seconds
        )
        self.seconds = self._supervisor.seconds  # spent in the driver so far, by kind of call
        self._deadline_seconds = deadline_seconds
        self._processes = ProcessCache()
        self._engines = EngineFinder()
        self._host_memory = HostMemory()
        self._lists: dict[str, tuple[Sizes, tuple[Process, ...]]] = {}
        self._asking: asyncio.Task[SampleList] | None = None

    @property
    def discovery(self) -> Discovery:
        """What the driver listed most recently."""
        return self._supervisor.discovery

    @property
    def down(self) -> str | None:
        """Why the driver as a whole is unavailable, or None if it works."""
        return self._supervisor.down

    @property
    def cards(self) -> list[PhysicalCard]:
        """The physical cards, including those that failed before they gave a UUID."""
        cards = {card.number: card for card in self.discovery.cards}
        cards |= {n: PhysicalCard(n, why=why) for n, why in self._supervisor.quarantine.items()}
        return [cards[index] for index in sorted(cards)]

    @property
    def faulty(self) -> list[UnseenGpu]:
        """The cards that cannot be read. If the driver is down, one entry stands for them all."""
        if self.down:
            return [UnseenGpu(None, None, self.down)]
        return [UnseenGpu(card.number, card.uuid, card.why) for card in self.cards if card.why]

    async def start(self) -> list[Gpu]:
        """Discover the GPUs, or raise NoDriver. After NoDriver, `read` keeps retrying.

        The timeout for a hung driver is START_DEADLINES times the deadline.
        """
        await self._supervisor.sample(Poll())
        if self.down:
            raise NoDriver(self.down)
        if not self.discovery.gpus:
            whys = (f"GPU {card.number}: {card.why or _NO_INSTANCES}" for card in self.cards)
            raise NoDriver(f"no GPU can be read; {'; '.join(whys)}")
        return list(self.discovery.gpus)

    async def read(self, poll: Poll | None) -> list[Reading | Unreadable]:
        """Read the GPUs that the poll asks for. A sweep covers every known GPU, lost ones too.

        None means a sweep. A MIG instance that has been destroyed is no longer known.
        """
        poll = poll or Poll(sweep=True)
        samples = await self._ask(poll)
        known = self._supervisor.indices
        gpus = {gpu.uuid: gpu for gpu in self.discovery.gpus}
        host_bytes = self._host_memory.measure(poll.host_roots)
        entries = [
            Unreadable(uuid, s) if isinstance(s, str) else self._reading(gpus[uuid], s, host_bytes)
            for uuid, s in samples or ()
        ]
        answered = {uuid for uuid, _ in samples or ()}
        for uuid in known if poll.sweep else dict.fromkeys(ask.uuid for ask in poll.asks):
            if samples is None:
                entries.append(Unreadable(uuid, self.down or "the driver is too slow to answer"))
            elif uuid not in answered:
                entries.append(Unreadable(uuid, self._supervisor.why_not(uuid)))
        if any(isinstance(entry, Reading) and entry.listed for entry in entries):
            self._prune_caches()
            await self._engines.examine(self._listed())
        self._engines.check_ports(poll.starting)
        return list(map(self._with_engines, entries))

    async def close(self) -> None:
        self._engines.close()
        if self._asking:
            self._asking.cancel()
            await asyncio.wait([self._asking])
        await self._supervisor.close()

    async def _ask(self, poll: Poll) -> SampleList | None:
        """Sample the GPUs, or return None at the deadline.

        A late request is left to finish, and its reply is discarded as too old.
        """
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._supervisor.sample(poll))
            await asyncio.wait([self._asking], timeout=self._deadline_seconds)
            if self._asking.done():
                return self._asking.result()
        return None

    def _reading(self, gpu: Gpu, sample: DriverSample, host_bytes: Mapping[str, int]) -> Reading:
        sizes, processes = self._lists.get(gpu.uuid, (None, None))
        if sample.sizes is None:
            processes = None
        elif sample.listed or sample.sizes != sizes:
            processes = self._processes.describe(sample.sizes)
            self._lists[gpu.uuid] = sample.sizes, processes
        return sample.reading(gpu, processes, host_bytes if gpu.unified else {})

    def _prune_caches(self) -> None:
        for uuid in self._lists.keys() - self._supervisor.indices.keys():
            del self._lists[uuid]
        self._processes.keep_only(self._listed())
        self._engines.keep_only(self._listed())

    def _listed(self) -> list[Process]:
        return [process for _, listed in self._lists.values() for process in listed]

    def _with_engines(self, entry: Reading | Unreadable) -> Reading | Unreadable:
        if isinstance(entry, Unreadable) or not entry.processes:
            return entry
        named = tuple(map(self._engines.named, entry.processes))
        return entry if named == entry.processes else replace(entry, processes=named)
