"""The second part of the chaos run: no kill or stop may leave a script's engine paused.

Wrappers on one card run restart loops of an engine that fails to load, so one is nearly always
paused. The victim of a fault stays dead or stopped until each engine that it held up has resumed.
"""

import contextlib
import random
import signal
import time
from collections import Counter

import psutil

from tests.faults.evidence import Broken
from tests.harness import GPULEDGER

_BOTH = "wrapper and keeper"
TARGETS = ("wrapper", "keeper", _BOTH, "daemon")
_WRAPPERS = 3
_MARK = "CHAOS_WRAPPER"
# In a session of its own, an engine is not resumed by the kernel's rule on orphaned groups.
_LOOP = (
    "while :; do setsid vllm serve $CHAOS_WRAPPER --port 0"
    " --gpu-memory-utilization 0.2 --sim-load-seconds 0.7 --sim-weights 9GiB; done"
)


class PauseChaos:
    def __init__(self, host, seed, *, run=(GPULEDGER, "run"), targets=TARGETS, resume_seconds=180):
        self._host, self._rng, self._run = host, random.Random(seed), run
        self._targets, self._resume_seconds = targets, resume_seconds
        self._wrappers = {}
        self.tally = Counter()

    def run(self, rounds):
        self._host.serve(fresh=True)
        try:
            faults = [(target, is_kill) for target in self._targets for is_kill in (True, False)]
            faults.remove((_BOTH, False))  # with both stopped, nobody is left to act
            self._rng.shuffle(faults)
            for number in range(rounds):
                self._round(*faults[number % len(faults)])
        finally:
            for wrapper in self._wrappers.values():
                wrapper.destroy()
            self._kill_strays()
        return self.tally

    def _round(self, target, is_kill):
        rng = self._rng
        while len(self._wrappers) < _WRAPPERS:
            self.tally["wrappers of loops"] += 1
            name = f"{self._host.folder.name}-{self.tally['wrappers of loops']}"
            run = *self._run, "--wait", "1m", "--", "sh", "-c", _LOOP
            self._wrappers[name] = self._host.spawn(*run, env={_MARK: name}, fresh=True)
        name = self._choose(is_aimed=rng.random() < 0.7)
        wrapper = self._wrappers[name]
        names = list(self._wrappers) if target == "daemon" else [name]
        victims = self._victims(target, psutil.Process(wrapper.pid))
        for number in (signal.SIGSTOP, signal.SIGKILL)[: 1 + is_kill]:
            for victim in victims:
                victim.send_signal(number)
        fault = f"{'SIGKILL' if is_kill else 'SIGSTOP'} to the {target} of a loop"
        paused = {p for name in names for p in self._paused(name)} - set(victims)
        self.tally[fault] += 1
        self.tally["engines that were paused at a fault, and resumed"] += len(paused)
        self._wait(lambda: self._drop_resumed(paused), f"paused: {fault}", self._resume_seconds)
        if is_kill and target == "daemon":
            self._host.serve(fresh=True)
        elif is_kill:
            wrapper.wait()
            self._wait(lambda: not self._paused(name), f"paused: {fault}", self._resume_seconds)
            del self._wrappers[name]
            self._kill_strays(name)
        else:
            victims[0].resume()

    def _choose(self, *, is_aimed):
        """A wrapper whose engine is paused, or else any wrapper at any moment."""
        time.sleep(self._rng.uniform(0.5, 1.5))
        if not is_aimed:
            return self._rng.choice(list(self._wrappers))
        return self._wait(lambda: next(filter(self._paused, self._wrappers), None), "never paused")

    def _victims(self, target, wrapper):
        if target == "daemon":
            return [psutil.Process(self._host.daemon.pid)]
        keeper = self._wait(wrapper.children, "no keeper")[0]
        return [wrapper] * ("wrapper" in target) + [keeper] * ("keeper" in target)

    def _marked(self, name):
        """By the environment, which also finds a process that has lost its parents."""
        found = psutil.process_iter(["environ"])
        marks = ((p, (p.info["environ"] or {}).get(_MARK, "")) for p in found)
        prefix = f"{self._host.folder.name}-"
        return [p for p, mark in marks if (mark == name if name else mark.startswith(prefix))]

    def _paused(self, name):
        return list(filter(_is_stopped, self._marked(name)))

    def _drop_resumed(self, paused):
        paused.intersection_update(list(filter(_is_stopped, paused)))
        return not paused

    def _kill_strays(self, name=None):
        for process in self._marked(name):
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _wait(self, condition, what, seconds=180):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            if time.monotonic() >= deadline:
                raise Broken(f"{what}, for {seconds} s")
            time.sleep(0.05)
        return result


def _is_stopped(process):
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False
