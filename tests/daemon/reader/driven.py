"""A Reader that a test can call as plain functions, with its loop running in between."""

import asyncio
import threading

import psutil

from gpuledger.core.polling import Ask, Poll
from gpuledger.core.readings import Reading
from gpuledger.core.sampling import ListWhen
from gpuledger.daemon.reader.link import NVML_CHILD
from gpuledger.daemon.reader.readings import Reader
from tests.daemon.reader.waiting import until


def children(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        try:
            if NVML_CHILD[-1] in child.cmdline():
                found.append(child)
        except psutil.Error:
            continue
    return found


class Driven:
    def __init__(self, argv=NVML_CHILD, *, trust_pids=True, deadline_seconds=30):
        self.reader = Reader(argv, trust_pids=trust_pids, deadline_seconds=deadline_seconds)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._run(self.reader.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self):
        return self._run(self.reader.start())

    def read(self, uuids=None, relist=()):
        """Those GPUs or all, each listed if its total has moved or it is in `relist`."""
        known = [gpu.uuid for gpu in self.reader.discovery.gpus] if uuids is None else uuids
        asks = [Ask(u, ListWhen.ALWAYS if u in relist else ListWhen.IF_MOVED) for u in known]
        entries = self.poll(Poll(asks, sweep=uuids is None))
        order = self.reader._supervisor.indices
        return sorted(entries, key=lambda e: order.get(getattr(e, "gpu", e).uuid, -1))

    def poll(self, poll):
        return self._run(self.reader.read(poll))

    def read_until(self, *readable):
        """The first entries in which just these GPUs, in order, are readable."""

        def matching():
            entries = self.read()
            return tuple(isinstance(entry, Reading) for entry in entries) == readable and entries

        return until(matching)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
