"""Records the production reader's readings while a process starts and is killed."""

import asyncio
import time

from gpuledger.core.polling import Ask, Poll
from gpuledger.core.readings import Reading
from gpuledger.core.rules import Rules
from gpuledger.core.sampling import ListWhen
from gpuledger.daemon.reader.readings import Reader
from gpuledger.linux.proc import identify
from gpuledger.units import GIB, STILL_BYTES

CLAIM_BYTES = 3 * GIB
# A context, the weights, the activations there and back, and the cache.
STEPS = {
    "context": ("open",),
    "weights": ("allocate", GIB),
    "activations": ("allocate", GIB // 2),
    "free": ("free", GIB // 2),
    "cache": ("allocate", GIB),
}

_PERIOD_SECONDS = 0.01
_TAIL_SECONDS = 0.3  # after each step, so that a figure that comes late is in the recording


class Recorder:
    """Names of processes are left out: a recording is for publishing, and they may be others'."""

    def __init__(self, uuid, trust_pids):
        self._uuid, self._reader = uuid, Reader(trust_pids=trust_pids)
        self._began = time.monotonic()
        self._events, self._readings = {}, []

    async def record(self, tenant):
        holder = identify(tenant.pid)
        try:
            await self._reader.start()
            await self._watch(lambda: True)
            empty_bytes = self._readings[-1]["used_bytes"] + STILL_BYTES
            await self._watch_from("asked", lambda: True, Rules.quiet_seconds + _TAIL_SECONDS)
            for name, call in STEPS.items():
                self._events[name] = self._now()
                tenant.tell(*call)
                await self._watch(tenant.answers)
            self._events["ready"] = self._now()
            await self._watch(lambda: True)
            tenant.kill()
            await self._watch_from("kill", lambda: identify(tenant.pid) is None, 0)
            await self._watch_from("gone", lambda: self._readings[-1]["used_bytes"] <= empty_bytes)
        finally:
            await self._reader.close()
        return {
            "holder": list(holder),
            "claim_bytes": CLAIM_BYTES,
            "events": self._events,
            "readings": self._readings,
        }

    async def _watch_from(self, event, condition, tail_seconds=_TAIL_SECONDS):
        self._events[event] = self._now()
        await self._watch(condition, tail_seconds)

    async def _watch(self, condition, tail_seconds=_TAIL_SECONDS):
        """Read until the condition holds or the longest drain is over, and for a tail."""
        deadline = self._now() + Rules.drain_limit_seconds
        while not condition() and self._now() < deadline:
            await self._read()
        end = self._now() + tail_seconds
        while not self._readings or self._readings[-1]["asked_at"] < end:
            await self._read()

    async def _read(self):
        await asyncio.sleep(_PERIOD_SECONDS)
        asked_at = self._now()
        (reading,) = await self._reader.read(Poll([Ask(self._uuid, ListWhen.ALWAYS)]))
        assert isinstance(reading, Reading), reading
        listed = reading.processes
        self._readings.append(
            {
                "asked_at": asked_at,
                "at": self._now(),
                "used_bytes": reading.used_bytes,
                "torn_bytes": reading.torn_bytes,
                "processes": None if listed is None else [[*p.id, p.used_bytes] for p in listed],
            }
        )

    def _now(self):
        return round(time.monotonic() - self._began, 5)


def timings(start):
    """For each step, how soon the total and the list showed it, and how long they disagreed."""
    events, readings = start["events"], start["readings"]
    spans = zip([*STEPS, "kill"], [*list(STEPS)[1:], "ready", None], strict=True)
    return {
        name: _timing(readings, events[name], events[end] if end else float("inf"))
        for name, end in spans
    }


def _timing(readings, began, ended):
    steady = [reading for reading in readings if not reading["torn_bytes"]]
    before = [reading for reading in steady if reading["at"] <= began][-1]
    during = [reading for reading in steady if began < reading["at"] <= ended]

    def apart(figure, other):
        """When the figure was not as in that other reading."""
        return [r["at"] - began for r in during if abs(figure(r) - figure(other)) > STILL_BYTES]

    def first(times):
        return round(times[0], 5) if times else None

    unlike_the_last = apart(_total, during[-1])
    timing = {
        "total_moved_seconds": first(apart(_total, before)),
        "total_settled_seconds": first(
            [r["at"] - began for r in during if r["at"] - began > max(unlike_the_last, default=0)]
        ),
    }
    if before["processes"] is not None:
        unlisted = apart(lambda reading: _total(reading) - _listed(reading), before)
        timing["list_moved_seconds"] = first(apart(_listed, before))
        timing["disagreeing_readings"] = len(unlisted)
        timing["disagreed_seconds"] = round(unlisted[-1] - unlisted[0], 5) if unlisted else 0
    return timing


def _total(reading):
    return reading["used_bytes"]


def _listed(reading):
    return sum(size or 0 for *_, size in reading["processes"] or ())
