"""The start lock in memory, with the rules of flock."""


class Flock:
    """One process's lock. `holders` is the folder: it says whether each holder's lock is shared."""

    folder = "/run/gpuledger"

    def __init__(self, holders, clock):
        self._holders, self._clock = holders, clock
        self.refused_since = None  # the first of the attempts that have failed in a row

    @property
    def is_held(self):
        return self in self._holders

    def take(self, *, shared):
        self._holders.pop(self, None)
        if self._holders and not (shared and all(self._holders.values())):
            self.refused_since = self.refused_since or self._clock()
            return False
        self._holders[self], self.refused_since = shared, None
        return True

    def share(self):
        if self.is_held:
            self._holders[self] = True

    def release(self):
        self._holders.pop(self, None)
        self.refused_since = None
