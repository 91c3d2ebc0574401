"""The two-engine race and its control, staged in the same way on every platform.

The model engine waits at a gate after it has noted the card's free memory. The gate opens once
each engine is either there or queued, so the two starts overlap unless gpuledger keeps them apart.
"""

import contextlib
import re
from abc import ABC, abstractmethod
from typing import NamedTuple

from gpuledger.units import GIB
from tests.platforms.node import CARD
from tests.platforms.processes import eventually

NAMES = ("chat", "coder")
AT_THE_GATE = "waiting at the gate"
QUEUED = "to finish starting"
SERVING = "Starting vLLM server"
_DEAD = "Engine core initialization failed"


class Start(NamedTuple):
    """How an engine's first start ended, by its own log."""

    serving: bool
    cache_gib: float | None

    def __str__(self):
        return f"{self.cache_gib:.2f} GiB" if self.serving else "died"


class Platform(ABC):
    """The engines `chat` and `coder`, deployed from the shipped files beside a daemon."""

    def __init__(self, node):
        self.node = node

    @abstractmethod
    def start(self, *names, protected=True):
        """Start engines together, without waiting. Unprotected, they get GPULEDGER_DISABLE=1."""

    @abstractmethod
    def stop(self):
        """Stop every engine, wait for that, and forget their logs."""

    @abstractmethod
    def log(self, name):
        """What an engine and its wrapper have written since `start`."""

    @abstractmethod
    def status(self):
        """The daemon's `gpuledger status --json`."""

    def open_gate(self):
        self.node.run(f"touch {CARD}/gate")

    @contextlib.contextmanager
    def gate_closed(self):
        self.node.run(f"rm -f {CARD}/gate")
        try:
            yield
        finally:
            self.open_gate()

    def says(self, name, *texts):
        """Wait for any of these in an engine's log, and return the log up to there."""
        pattern = re.compile(f".*?({'|'.join(texts)})", re.DOTALL)
        return eventually(lambda: pattern.match(self.log(name)))[0]

    def first_start(self, name):
        log = self.says(name, SERVING, _DEAD)
        cache = re.search(r"Available KV cache memory: (\S+) GiB", log)
        return Start(log.endswith(SERVING), cache and float(cache[1]))

    def leases(self):
        """By engine. In Kubernetes a lease's name begins with its namespace."""
        return {lease["name"].rpartition("/")[2]: lease for lease in self.status()["leases"]}

    def release_reservations(self):
        """Kept room too, which an engine leaves behind when it stops."""
        for reservation in self.status()["reservations"]:
            self.gpuledger(f"release {reservation['id']}")

    def check_reservation(self, selector, other):
        """What `selector` matches holds 3 GiB. It counts inside 10 GiB for it, not for `other`."""
        self.running()
        self.release_reservations()
        eventually(lambda: self.status()["gpus"][0]["unleased_bytes"] == 3 * GIB)
        available = {}
        for each in (other, selector):
            self.gpuledger(f"reserve bursty 10GiB --for {each}")
            (gpu,) = self.status()["gpus"]
            available[each] = gpu["available_bytes"]
        assert available[selector] - available[other] == 3 * GIB
        rows = [(row["kind"], row["name"], row["used_bytes"]) for row in gpu["tenants"]]
        assert rows == [("reservation", "bursty", 3 * GIB)]

    def running(self, *names):
        """Wait until these leases, and no others, are running. Returns them."""

        def settled():
            leases = self.leases()
            states = {name: lease["state"] for name, lease in leases.items()}
            return states == dict.fromkeys(names, "running") and [leases]

        return eventually(settled)[0]

    def serving(self, *names):
        """Start engines, wait until they serve, and return their leases."""
        self.start(*names)
        for name in names:
            self.says(name, SERVING)
        return self.running(*names)

    def together(self, *, protected):
        with self.gate_closed():
            self.start(*NAMES, protected=protected)
            for name in NAMES:
                self.says(name, AT_THE_GATE, QUEUED)
        return {name: self.first_start(name) for name in NAMES}

    def alone(self, name):
        self.start(name, protected=False)
        start = self.first_start(name)
        self.stop()
        return start


def check(platform, report):
    """Run each engine alone, both without gpuledger, and both with it."""
    alone = {name: platform.alone(name) for name in NAMES}
    control = platform.together(protected=False)
    platform.stop()
    protected = platform.together(protected=True)
    verdicts = {name: lease["verdict"] for name, lease in platform.running(*NAMES).items()}

    rows = [("KV cache", "alone", "both at once", "with gpuledger", "verdict")]
    rows += [(x, alone[x], control[x], protected[x], verdicts[x]) for x in NAMES]
    report += ["".join(f"{cell!s:16}" for cell in row).rstrip() for row in rows]
    for name in NAMES:
        report += [f"{name}: {x}" for x in re.findall("gpuledger: (.*)", platform.log(name))]

    assert all(start.serving for start in alone.values())
    assert any(not x.serving or x.cache_gib < alone[name].cache_gib for name, x in control.items())
    assert protected == alone
    assert verdicts == dict.fromkeys(NAMES, "clean")


def identities(leases):
    """What stays the same for as long as an engine runs on and keeps its lease."""
    return {name: (x["id"], x["holder_pid"], x["claimed_bytes"]) for name, x in leases.items()}
