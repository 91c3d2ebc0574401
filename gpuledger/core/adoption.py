"""Holds back grants after the daemon starts, while engines that it does not know of register.

The store may have been lost, or an engine may have started while no daemon answered. Its wrapper
then asks for a lease with `adopt`. A grant made before that could overlap the engine's start, or
take part of its claim. So for a few seconds from the first reading, only adoptions are granted.

The pause needs evidence of such an engine, so that a first start on an idle node is not delayed.
"""

from collections.abc import Mapping

from gpuledger.api.codes import Code
from gpuledger.core.lease import LeaseEntry, Reason
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.rules import UNLISTED_RISE_BYTES
from gpuledger.units import STILL_BYTES

_PAUSED = Reason(Code.WAITING_FOR_TURN, "waiting for running engines to register with a new daemon")


class AdoptionWindow:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._opened_at: float | None = None
        self._suspect_gpus: set[str] = set()
        # Evidence that names no GPU: the start lock is held, or a client has an unknown lease.
        self.suspect_all = False

    def open(self, cards: Mapping[str, TrackedGpu], now: float) -> None:
        """Start the window at the first reading, and note the GPUs that have unexplained memory."""
        if self._opened_at is None and any(card.reading for card in cards.values()):
            self._opened_at = now
            self._suspect_gpus = {uuid for uuid, card in cards.items() if _has_strangers(card)}

    def pause(self, lease: LeaseEntry, now: float) -> Reason | None:
        """Why the lease may not be granted yet, if that is so."""
        if lease.adopting or self._opened_at is None or now - self._opened_at >= self._seconds:
            return None
        return _PAUSED if self.suspect_all or self._suspect_gpus.intersection(lease.gpus) else None


def _has_strangers(card: TrackedGpu) -> bool:
    usage = card.usage
    if usage.unleased_bytes > STILL_BYTES or any(holding.unsized for holding in usage.unleased):
        return True
    is_the_hosts = card.gpu.unified and usage.per_process
    return usage.unattributed_bytes > UNLISTED_RISE_BYTES and not is_the_hosts
