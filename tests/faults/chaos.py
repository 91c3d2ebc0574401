"""Kills and stops a real daemon, real wrappers and model engines at random, on simulated cards.

The seed fixes the faults and the pauses between them. What each one interrupts is up to the
scheduler, so a failure keeps its logs.
"""

import argparse
import contextlib
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter

import psutil

from gpuledger.client import Client, DaemonUnavailable
from gpuledger.units import GIB
from tests import fake_nvml
from tests.faults import evidence
from tests.faults.evidence import Broken
from tests.faults.pauses import PauseChaos
from tests.harness import GPULEDGER, Host, free_port

CAPACITIES = (32 * GIB, 32 * GIB, GIB)  # the last is the clerk's
_WRAPPERS = 4
_ROUNDS_PER_AUDIT = 25
_TARGETS = ("daemon", "daemon", "wrapper", "engine", "worker")


class Chaos:
    def __init__(self, host, seed, *, serve=(GPULEDGER, "serve"), patience_seconds=90):
        self._host, self._seed, self._serve = host, seed, serve
        self._patience_seconds = patience_seconds
        self._log = host.folder / "engines.log"
        self._log.touch()
        self._client = Client(host.socket, patience_seconds=0, timeout_seconds=1)
        self._wrappers = {}  # by engine name
        self._due = {}  # a process that is stopped, or None for a dead daemon: when that ends
        self._daemons = []
        self._granted = set()
        self.tally = Counter()

    def run(self, rounds):
        self._start_daemon()
        clerk = evidence.Clerk(self._host.socket, self._host.gpus[-1])
        clerk.start()
        try:
            for number in range(1, rounds + 1):
                self._round(random.Random(f"{self._seed}/{number}"))
                if clerk.failure:
                    raise clerk.failure
                if number % _ROUNDS_PER_AUDIT == 0 or number == rounds:
                    self._audit()
        finally:
            clerk.dismissed.set()
        self._wait("stuck: the clerk is not served", clerk.is_alive)
        if clerk.failure:
            raise clerk.failure
        self._empty()
        self.tally["leases granted to wrappers, and checked"] = len(self._granted)
        self.tally["states acknowledged to the clerk, and checked"] = clerk.acknowledged
        self.tally["starts finished"] = len(evidence.finished_starts(self._log.read_text()))
        return self.tally

    def _round(self, rng):
        target, kill = rng.choice(_TARGETS), rng.random() < 0.5
        # Past 4 s the daemon takes itself to have been away.
        pause, outage = rng.uniform(0, 1.5), rng.choice([0.05, 0.2, 0.5, 1, 2, 4.5])
        while len(self._wrappers) < _WRAPPERS:
            self._start_wrapper(rng)
        strike_at = time.monotonic() + pause
        while time.monotonic() < strike_at:
            self._watch()
        self._check_leases()
        deadline = time.monotonic() + self._patience_seconds
        while not (victims := self._find(target)):
            if time.monotonic() >= deadline:
                raise Broken(f"stuck: no {target} has appeared")
            if not self._wrappers:
                self._start_wrapper(rng)
            self._watch()
        victim = rng.choice(victims)
        self.tally[f"{'SIGKILL' if kill else 'SIGSTOP'} to {target}s"] += 1
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(signal.SIGKILL if kill else signal.SIGSTOP)
        if not kill:
            self._due[victim] = time.monotonic() + outage
        elif target == "daemon":
            self._daemons[-1].wait()
            self._due[None] = time.monotonic() + min(outage, 1)

    def _find(self, target):
        if target == "daemon":
            return [] if None in self._due else [psutil.Process(self._daemons[-1].pid)]
        depth = {"wrapper": 0, "engine": 2, "worker": 3}[target]  # the keeper is at 1
        found = [p for wrapper in self._wrappers.values() for p in _generation(wrapper, depth)]
        return [process for process in found if not (depth and _reads_nvml(process))]

    def _start_daemon(self):
        flags = "--state-dir", self._host.state_dir, "--listen", "off", "--pids", "trust"
        self._daemons.append(self._host.spawn(*self._serve, *flags, fresh=True))

    def _start_wrapper(self, rng):
        self.tally["wrappers"] += 1
        gpus = rng.choice([[0], [0], [1], [0, 1]])
        name = evidence.engine_name(self.tally["wrappers"], gpus)
        command = (
            f"exec vllm serve {name} --gpu-memory-utilization {rng.choice([0.15, 0.25, 0.4])}"
            f" -tp {len(gpus)} --port {free_port()} --sim-load-seconds 0.4"
            f" --sim-lag-seconds {rng.choice([0, 0, 0.3])} >> {self._log}"
        )
        # With no retry, a name is one start.
        flags = "--name", name, "--wait", "1s", "--retries", "0", "--connect-timeout", "2m"
        where = "--gpus", ",".join(map(str, gpus))
        run = GPULEDGER, "run", *flags, *where, "--", "sh", "-c", command
        self._wrappers[name] = self._host.spawn(*run, fresh=True)

    def _watch(self):
        """Let a moment pass, end the outages that are due, and look for an overlap."""
        time.sleep(0.02)
        for victim in [v for v, due in self._due.items() if due <= time.monotonic()]:
            self._end(victim)
        evidence.check_cards(self._host.node, self._log)
        if None not in self._due and self._daemons[-1].poll() is not None:
            raise Broken(f"the daemon died by itself: see {self._daemons[-1].log}")
        for name, wrapper in list(self._wrappers.items()):
            if wrapper.poll() is not None:
                self.tally[f"wrappers that exited with {wrapper.returncode}"] += 1
                del self._wrappers[name]
                if "Traceback" in wrapper.output or "WITHOUT a lease" in wrapper.output:
                    raise Broken(f"the wrapper of {name} went wrong: see {wrapper.log}")

    def _end(self, victim):
        del self._due[victim]
        if victim is None:
            self._start_daemon()
        else:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.resume()

    def _status(self):
        with contextlib.suppress(DaemonUnavailable):
            return self._client.status()
        return None

    def _check_leases(self):
        """An engine's environment has the lease that its wrapper was granted. It must be held."""
        granted = {}
        for name, wrapper in self._wrappers.items():
            for engine in _generation(wrapper, 2):
                with contextlib.suppress(psutil.Error, KeyError):
                    granted[engine.environ()["GPULEDGER_LEASE"]] = name, wrapper, engine
        if any(d in self._due for d in self._find("daemon")) or not (status := self._status()):
            return
        held = {x["id"] for x in status["leases"] if x["state"] in ("starting", "running")}
        self._granted |= granted.keys()
        for lease_id in granted.keys() - held:
            name, wrapper, engine = granted[lease_id]
            if engine in _generation(wrapper, 2):
                raise Broken(f"lost: {name} runs under lease {lease_id}, which is not held")

    def _audit(self):
        """With no more faults, each wrapper gets to run or is refused, and the books are true."""
        for victim in list(self._due):
            self._end(victim)
        self._wait("leaked or stuck", self._discrepancy)
        self._check_leases()
        self.tally["audits"] += 1

    def _discrepancy(self):
        if not (status := self._status()):
            return "no daemon answers"
        leases = [x for x in status["leases"] if x["name"] != "clerk"]
        found = sorted((x["name"], x["state"]) for x in leases)
        if found != [(name, "running") for name in sorted(self._wrappers)]:
            return f"the ledger has {found}, and the wrappers are {sorted(self._wrappers)}"
        for gpu in status["gpus"][:-1]:
            on_card = self._host.node.used_bytes(gpu["uuid"])
            leased = sum(x["used_bytes"].get(gpu["uuid"]) or 0 for x in leases)
            if leased != on_card:
                return f"{gpu['label']} holds {on_card} bytes, and its leases {leased}"
        return None

    def _empty(self):
        """Once everybody has been killed, all of every card can be had again."""

        def left():
            status = self._status()
            if not status or status["leases"]:
                return status["leases"] if status else "no daemon answers"
            return [g for g in status["gpus"] if g["available_bytes"] != g["capacity_bytes"]]

        for wrapper in self._wrappers.values():
            wrapper.kill()
        self._wait("leaked", left)
        for daemon in self._daemons:
            if "Traceback" in daemon.output or '"level": "error"' in daemon.output:
                raise Broken(f"the daemon logged an error: see {daemon.log}")

    def _wait(self, what, wrong):
        deadline = time.monotonic() + self._patience_seconds
        while found := wrong():
            if time.monotonic() >= deadline:
                raise Broken(f"{what}: {found}")
            for _ in range(5):
                self._watch()


def _reads_nvml(process):
    """Whether it is a keeper's fork. Without its look at NVML a wrapper starts with no lease."""
    with contextlib.suppress(psutil.Error):
        return GPULEDGER in process.cmdline()
    return True


def _generation(wrapper, depth):
    """The living processes that many steps below a wrapper, if it is alive itself."""
    with contextlib.suppress(psutil.Error):
        found = [psutil.Process(wrapper.pid)] if wrapper.poll() is None else []
        for _ in range(depth):
            found = [child for parent in found for child in parent.children()]
        return [process for process in found if process.status() != psutil.STATUS_ZOMBIE]
    return []


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.chaos", description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help="one fault each (default 200)")
    parser.add_argument("--loop-rounds", type=int, default=21, help="on restart loops (default 21)")
    parser.add_argument("--seed", type=int, default=0, help="(default 0)")
    arguments = parser.parse_args()
    began, folder = time.monotonic(), tempfile.mkdtemp(prefix="gl-")
    library, seed = fake_nvml.build(folder), arguments.seed
    try:
        with contextlib.closing(Host(folder, library, CAPACITIES)) as host:
            tally = Chaos(host, seed).run(arguments.rounds) if arguments.rounds else Counter()
        with contextlib.closing(Host(f"{folder}-loops", library, CAPACITIES[:1])) as host:
            tally += PauseChaos(host, seed).run(arguments.loop_rounds)
    except Broken as error:
        sys.exit(f"seed {seed}: {error}\nthe logs are in {folder}*")
    shutil.rmtree(host.folder)
    shutil.rmtree(folder)
    for what, count in sorted(tally.items()):
        print(f"{count:>7,} {what}")
    seconds = time.monotonic() - began
    rounds = f"{arguments.rounds} + {arguments.loop_rounds}"
    print(f"{rounds} rounds of seed {seed} held, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
