"""Decides when a draining lease has ended."""

from collections.abc import Sequence

from gpuledger.core.lease import LeaseEntry
from gpuledger.core.memory.tracked_gpu import TrackedGpu
from gpuledger.core.rules import Rules
from gpuledger.units import MIB, format_duration


def ending(lease: LeaseEntry, cards: Sequence[TrackedGpu], rules: Rules, now: float) -> str | None:
    """Follow the lease's memory down, and say why the drain is over if it is."""
    drain = lease.drain
    assert drain
    held = sum(card.share(lease).used_bytes for card in cards)
    if held <= drain.held_bytes - MIB:
        drain.fell_at = now
    drain.held_bytes = held

    unlisted = [card for card in cards if card.list_asked_at < drain.began_at]
    for card in unlisted:  # asked at each step, because a list may have been in flight
        card.wants_list = True
    if not unlisted and all(card.holds_nothing(lease) and not card.stale(now) for card in cards):
        return "its memory is free"
    grace = rules.drain_grace_seconds
    falling = drain.fell_at is not None and now - drain.fell_at < grace / 2
    abandoned = drain.gone_at is not None and now - drain.gone_at >= grace and not falling
    if abandoned or now - drain.began_at >= rules.drain_limit_seconds:
        return f"its memory was not seen to go within {format_duration(now - drain.began_at)}"
    return None
