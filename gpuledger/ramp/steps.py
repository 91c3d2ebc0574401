"""What a step of the ramp showed, and how large the next one may be."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpuledger.ramp.card import CardFigures
from gpuledger.units import format_size

StopCode = Literal["memory", "preemption", "queue", "error", "unwatched", "limit", "interrupted"]


class RampStop(NamedTuple):
    code: StopCode
    sentence: str


@dataclass(frozen=True)
class RampStep:
    """None means that a figure is not known. Each of the others is the step's worst."""

    concurrency: int
    card: CardFigures | None = None
    median_seconds: float | None = None
    slowest_seconds: float | None = None
    tokens_per_second: float | None = None
    prompt_tokens: int | None = None
    cache_use: float | None = None
    preemptions: int | None = None
    most_running: int | None = None
    has_queued: bool = False
    stop: RampStop | None = None  # why it was cut short, or is not safe

    @property
    def proven(self) -> int:
        """How many requests it showed to be safe at once."""
        if self.stop:
            return 0
        return (
            min(self.concurrency, self.most_running or 0) if self.has_queued else self.concurrency
        )


def next_concurrency(
    idle: CardFigures | None, steps: Sequence[RampStep], most: int, kept_bytes: int
) -> int | RampStop:
    """Double the last step, but go no further than is expected to leave `kept_bytes` free."""
    if not steps:
        return 1
    last = steps[-1]
    if last.stop:
        return last.stop
    if last.proven < last.concurrency:
        ran = f"the engine ran {last.proven} of {last.concurrency} requests at once"
        return RampStop("queue", f"{ran} and queued the rest, by its own limit or its cache")
    if last.concurrency >= most:
        return RampStop("limit", f"--max-concurrency is {most}; the engine's limit may be higher")
    wanted = min(2 * last.concurrency, most)
    if idle is None or last.card is None:
        return wanted
    before = steps[-2] if len(steps) > 1 else RampStep(0, idle)
    fall_bytes = (before.card or idle).headroom_bytes - last.card.headroom_bytes
    request_bytes = fall_bytes / (last.concurrency - before.concurrency)
    more: float = wanted - last.concurrency
    spare_bytes = last.card.headroom_bytes - kept_bytes
    if request_bytes > 0:
        more = min(more, spare_bytes // request_bytes)
    # torch keeps the memory of earlier load, so a step can look free until that is used up. At
    # worst it is used up now, and all that the engine holds beyond its claim is these requests'.
    if hidden_bytes := last.card.beyond_claim_bytes / last.concurrency:
        more = min(more, max(1, spare_bytes // hidden_bytes))
    if more < 1:
        each = f"each request takes about {format_size(request_bytes)}"
        return RampStop(
            "memory", f"{each}, so one more would leave under {format_size(kept_bytes)}"
        )
    return last.concurrency + int(more)


def recommended(steps: Sequence[RampStep]) -> int | None:
    return max((step.proven for step in steps), default=0) or None
