"""Writes a ramp's steps and its result, for a terminal and as JSON."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from gpuledger.ramp.steps import RampStep, RampStop, recommended
from gpuledger.units import GIB

T = TypeVar("T")

_LINE = "{:>8} {:>9} {:>9} {:>9} {:>9} {:>9} {:>6} {:>11}"
HEADING = _LINE.format(
    "requests", "peak GiB", "headroom", "median s", "slowest s", "tokens/s", "cache", "pre-empted"
)


def row(step: RampStep) -> str:
    """A dash stands for a figure that is not known."""
    card = step.card
    return _LINE.format(
        step.concurrency,
        _cell(card.used_bytes if card else None, lambda n: f"{n / GIB:.2f}"),
        _cell(card.headroom_bytes if card else None, lambda n: f"{n / GIB:.2f}"),
        _cell(step.median_seconds, "{:.2f}".format),
        _cell(step.slowest_seconds, "{:.2f}".format),
        _cell(step.tokens_per_second, "{:,.0f}".format),
        _cell(step.cache_use, "{:.0%}".format),
        _cell(step.preemptions, str),
    )


def _cell(figure: T | None, spell: Callable[[T], str]) -> str:
    return "-" if figure is None else spell(figure)


def notes(steps: Sequence[RampStep], other_requests: int) -> Iterator[str]:
    """Say what the ramp could not see."""
    if other_requests:
        yield f"The engine already had {other_requests} requests, which count in its figures."
    if not recommended(steps):
        return
    if not any(step.card for step in steps):
        yield "The card's memory was not watched: give the lease's name for that."
    if all(step.preemptions is None for step in steps):
        yield "The engine has no metric for pre-emptions, so none could be seen."
    if all(step.most_running is None for step in steps):
        yield "The engine did not show how many requests ran, so some may have been queued."


def conclusion(steps: Sequence[RampStep], stop: RampStop, flag: str, lengths: str) -> list[str]:
    safe = recommended(steps)
    advice = f"Recommended: {flag} {safe}, for {lengths}." if safe else "No step was safe."
    return [f"Stopped: {stop.sentence}.", advice]


def step_fields(step: RampStep) -> dict[str, float | None]:
    return {
        "concurrency": step.concurrency,
        "peak_bytes": step.card.used_bytes if step.card else None,
        "headroom_bytes": step.card.headroom_bytes if step.card else None,
        "median_seconds": step.median_seconds,
        "slowest_seconds": step.slowest_seconds,
        "tokens_per_second": step.tokens_per_second,
        "prompt_tokens": step.prompt_tokens,
        "cache_use": step.cache_use,
        "preemptions": step.preemptions,
        "running": step.most_running,
    }
