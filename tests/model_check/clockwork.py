"""Simulated time. An actor is a generator that yields how long to sleep, or a Signal's `wait`."""

import heapq
from itertools import count


class Task:
    def __init__(self, actor):
        self.actor = actor
        self.alarm = None  # the one alarm that may still wake it

    def cancel(self):
        self.alarm = self.actor = None


class Signal:
    def __init__(self, clockwork):
        self._clockwork = clockwork
        self.waiters = []

    def wait(self, seconds):
        return self, seconds

    def fire(self):
        waiters, self.waiters = self.waiters, []
        for task, alarm in waiters:
            if task.alarm == alarm:
                self._clockwork.wake(task, 0)


class Clockwork:
    def __init__(self):
        self.now = 0.0
        self._alarms = []
        self._numbers = count()

    def start(self, actor):
        task = Task(actor)
        self.wake(task, 0)
        return task

    def wake(self, task, seconds):
        task.alarm = next(self._numbers)
        heapq.heappush(self._alarms, (self.now + max(seconds, 1e-6), task.alarm, task))

    def run_until(self, done):
        while not done():
            self.now, alarm, task = heapq.heappop(self._alarms)
            if task.alarm == alarm:
                self._resume(task)

    def finish(self, actor):
        task = self.start(actor)
        self.run_until(lambda: task.actor is None)

    def _resume(self, task):
        asked = next(task.actor, None)
        if asked is None or task.actor is None:
            task.cancel()
        elif isinstance(asked, tuple):
            signal, seconds = asked
            self.wake(task, seconds)
            signal.waiters.append((task, task.alarm))
        else:
            self.wake(task, asked)
