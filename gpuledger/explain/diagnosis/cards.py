"""How much of a card an engine can have, and how large the card is when the log does not say."""

from gpuledger.explain.diagnosis.evidence import Evidence
from gpuledger.units import CONTEXT_BYTES, GIB, MARGIN_BYTES

# Above this, most cards have no room left for the CUDA context and the engine's margin.
HIGHEST_FRACTION = 0.97

_DEFAULT_FRACTION = 0.92  # 0.9 in older versions of vLLM, which leaves a little more room
_HIGH_FRACTION = 0.9
_FULL_MARGIN_FROM_BYTES = 16 * GIB
# Few models need less than this beside their weights, so the inferred card errs on the small side.
_LEAST_OVERHEAD_BYTES = GIB // 2
# An engine that is given half of a card or less is sharing it, and smaller cards are not shared.
_SMALLEST_SHARED_BYTES = 8 * GIB


def margin_bytes(total_bytes: float | None) -> float:
    """Return the safety margin for a card. It shrinks in proportion on a small one."""
    return MARGIN_BYTES * min(1, (total_bytes or _FULL_MARGIN_FROM_BYTES) / _FULL_MARGIN_FROM_BYTES)


def largest_budget_bytes(total_bytes: float) -> float:
    """Return the largest budget that an otherwise empty card has room for."""
    return total_bytes - CONTEXT_BYTES - margin_bytes(total_bytes)


def known_fraction(case: Evidence) -> float:
    """Return the fraction in the log, or the default if its arguments set none. Otherwise 0."""
    return case.figures.get("fraction", _DEFAULT_FRACTION if "arguments" in case.start.words else 0)


def inferred_budget_bytes(case: Evidence) -> float | None:
    """Estimate vLLM's budget, which is its weights, overhead and cache.

    Example: 13.4 GiB of weights that left -1.1 GiB for the cache had a budget of about 12.8 GiB. At
    a fraction of 0.87, that is a card of about 14.7 GiB.
    """
    total = case.figures.get("total_bytes")
    if total and known_fraction(case):
        return total * known_fraction(case)
    weights, cache = case.figures.get("weights_bytes"), case.figures.get("kv_cache_bytes")
    if weights is None or cache is None or weights + cache <= 0:
        return None
    return weights + cache + _LEAST_OVERHEAD_BYTES


def inferred_card_bytes(case: Evidence) -> float | None:
    """Return a low estimate of the card's size, from the budget and the fraction."""
    fraction = case.figures.get("fraction") or _DEFAULT_FRACTION
    budget = inferred_budget_bytes(case)
    return budget / fraction if budget else None


def could_grow(case: Evidence, more_bytes: float | None) -> bool:
    """Whether the log suggests that a card of unknown size has room for a larger budget."""
    fraction = case.figures.get("fraction")
    if more_bytes is None:
        return fraction < _HIGH_FRACTION if fraction else "model" not in case.start.words
    fraction = fraction or _DEFAULT_FRACTION
    card = max(inferred_card_bytes(case) or 0, _SMALLEST_SHARED_BYTES if fraction <= 0.5 else 0)
    return fraction * card + more_bytes <= largest_budget_bytes(card)
