"""Names the memory that is short, and works out what each of explain's levers would save."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from gpuledger.engines.parsing.shares import spell
from gpuledger.engines.vllm import Vllm
from gpuledger.explain.diagnosis import levers
from gpuledger.explain.diagnosis.evidence import Evidence, LedgerEvidence
from gpuledger.explain.log.starts import LoggedStart, Mark
from gpuledger.explain.report import gib
from gpuledger.planning.candidate import fraction_up, step_up
from gpuledger.planning.vllm.footprint import Footprint, estimate_footprint
from gpuledger.planning.vllm.weights import is_quantized, stage_weights
from gpuledger.units import MIB

FEWER_GPUS = "Lower its parallel sizes, or plan for more cards with --card."
TRY_IT = "Start it once with a generous size, and read the maximum concurrency in its log."

_WORTH_BYTES = 32 * MIB  # a lever that saves less is left out
_FEW_SEQUENCES = 32
_SHORT_TOKENS = 4096  # a context that is cut along with other levers is cut to this
_MOST_GPUS = 16


class _Lever(NamedTuple):
    sentence: str
    flags: str
    settings: dict[str, Any]


def shortage(footprint: Footprint, requests: int, budget_bytes: int) -> str | None:
    """Say which memory a budget lacks, or return None if it holds all, with the margin."""
    blocks, fixed_blocks = footprint.blocks_for(requests), footprint.fixed_blocks
    if fixed_blocks is not None and fixed_blocks < blocks:
        _, lacking_bytes = footprint.tightest(blocks - fixed_blocks)
        wanted = load(footprint, requests)
        return f"The KV cache that its flags fix is {gib(lacking_bytes)} short of {wanted}."
    stage, cache_bytes = footprint.tightest(max(blocks, fixed_blocks or 0))
    within = f"in a budget of {gib(budget_bytes)}"
    if stage.weights_bytes > budget_bytes:
        return f"The weights, {gib(stage.weights_bytes)}, do not fit {within}."
    if (short_bytes := stage.fixed_bytes - budget_bytes) > 0:
        return f"Activations and other overhead are {gib(short_bytes)} short {within}."
    if (short_bytes := short_bytes + cache_bytes) > 0:
        return f"The KV cache is {gib(short_bytes)} short of {load(footprint, requests)}, {within}."
    if short_bytes + footprint.margin_bytes > 0:
        return (
            f"The margin is short: it may start {within}, but with only {gib(-short_bytes)} to"
            f" spare, and the figures may be {gib(footprint.margin_bytes)} off."
        )
    return None


def load(footprint: Footprint, requests: int) -> str:
    """Describe what the cache is to hold: `4 requests of 8,192 tokens`."""
    tokens, layout = footprint.deployment.context_tokens, footprint.layout
    words = f"{requests:,} request{'s' * (requests != 1)} of {tokens:,} tokens"
    if layout and layout.sequence_blocks == layout.blocks_for(requests) > 0:
        return f"{words} and a block for each of {layout.sequence_blocks} sequences"
    return words


def levers_for(
    footprint: Footprint, requests: int, budget_bytes: int, room_bytes: int
) -> list[str]:
    """Return the ways to fit a budget, cheapest first. `room_bytes` is the most it could be."""
    if (blocks := footprint.fixed_blocks) is not None and blocks < footprint.blocks_for(requests):
        return ["Remove --kv-cache-memory-bytes or --num-gpu-blocks-override, or raise it."]
    needed_bytes, card = footprint.needed_bytes(requests), footprint.deployment.card
    steps = []
    if step_up(needed_bytes, card) <= room_bytes and not footprint.unknown:
        fraction = spell(fraction_up(needed_bytes, card))
        steps.append(f"Raise to {Vllm.flag} {fraction} ({gib(needed_bytes)}): the card has room.")
    if fewer := footprint.requests_in(budget_bytes):
        steps.append(f"Accept {load(footprint, fewer)} at once. More wait in the queue.")
    if tokens := longest_context(footprint, requests, budget_bytes):
        steps.append(levers.shorter_context(_evidence(), tokens))
    useful = []
    for lever in _levers(footprint, requests):
        lower_bytes = _changed(footprint, **lever.settings).needed_bytes(requests)
        if lower_bytes < needed_bytes - _WORTH_BYTES:
            useful.append(lever)
            result = _result(footprint, lower_bytes, budget_bytes)
            then = "Then" if lever.flags in lever.sentence else f"With {lever.flags},"
            steps.append(f"{lever.sentence} {then} {result}.")
    steps.append(_together(footprint, requests, budget_bytes, useful))
    steps.append(_more_gpus(footprint, requests, budget_bytes))
    return list(filter(None, steps)) or ["Use a larger card, or make room on this one."]


def longest_context(footprint: Footprint, requests: int, budget_bytes: int) -> int:
    """Return the longest context whose need, with the margin, is within a budget. 0 if none is."""
    if footprint.unknown or not footprint.blocks_for(1):
        return 0

    def is_too_long(tokens: int) -> bool:
        return _changed(footprint, context_tokens=tokens).needed_bytes(requests) > budget_bytes

    return bisect_left(range(1, footprint.deployment.context_tokens + 1), True, key=is_too_long)


def fitted_context(footprint: Footprint, requests: int, budget_bytes: int) -> Footprint | None:
    """Return the footprint at the context to which `--max-model-len auto` would cut it."""
    if not footprint.deployment.settings.fits_context:
        return None
    tokens = longest_context(footprint, requests, budget_bytes)
    if not 0 < tokens < footprint.deployment.context_tokens:
        return None
    return _changed(footprint, context_tokens=tokens)


def _levers(footprint: Footprint, requests: int) -> Iterator[_Lever]:
    deployment = footprint.deployment
    if not deployment.cache_dtype:
        yield _Lever(levers.fp8_cache(_evidence()), "--kv-cache-dtype fp8", {"cache_dtype": "fp8"})
    if (few := max(requests, _FEW_SEQUENCES)) < deployment.sequences:
        sentence = levers.fewer_sequences(_evidence())
        yield _Lever(sentence, f"--max-num-seqs {few}", {"sequences": few})
    if not deployment.settings.is_eager:
        yield _Lever(levers.eager(_evidence()), "--enforce-eager", {"is_eager": True})
    if deployment.keys.get("vision_config") and deployment.has_encoder:
        sentence = "If clients send only text, leave out the image encoder."
        yield _Lever(sentence, "--language-model-only", {"is_text_only": True})
    if not is_quantized(deployment):
        before, after = (
            max(stage_weights(deployment.changed(quantization=q))) for q in (None, "fp8")
        )
        # The sentence halves its figure, and the embedding tables are not quantized.
        sentence = levers.quantization(_evidence(weights_bytes=2 * (before - after)))
        yield _Lever(sentence, "--quantization fp8", {"quantization": "fp8"})


def _together(footprint: Footprint, requests: int, budget_bytes: int, useful: list[_Lever]) -> str:
    """Find the cheapest levers that fit together, where none is enough alone."""

    def needed_bytes(chosen: list[_Lever]) -> int:
        settings = {name: value for lever in chosen for name, value in lever.settings.items()}
        return _changed(footprint, **settings).needed_bytes(requests)

    if footprint.deployment.context_tokens > _SHORT_TOKENS:
        flags = f"--max-model-len {_SHORT_TOKENS}"
        useful = [_Lever("", flags, {"context_tokens": _SHORT_TOKENS}), *useful]
    is_one_enough = any(needed_bytes([lever]) <= budget_bytes for lever in useful)
    if is_one_enough or not useful or needed_bytes(useful) > budget_bytes:
        return ""
    for lever in reversed(useful):  # drop the costliest first, wherever the rest will do
        if needed_bytes(rest := [other for other in useful if other is not lever]) <= budget_bytes:
            useful = rest
    result = _result(footprint, needed_bytes(useful), budget_bytes)
    return f"Or combine them. With {' '.join(lever.flags for lever in useful)}, {result}."


def _more_gpus(footprint: Footprint, requests: int, budget_bytes: int) -> str:
    """Find the least tensor parallelism that fits, given as much room on each card."""
    gpus = footprint.deployment.settings.tensor_parallel
    while (gpus := gpus * 2) <= _MOST_GPUS and footprint.deployment.splits_over(gpus):
        spread = _changed(footprint, tensor_parallel=gpus)
        left_bytes = budget_bytes - (spread.outside_bytes - footprint.outside_bytes)
        if (needed_bytes := spread.needed_bytes(requests)) <= left_bytes:
            sentence = levers.more_gpus(_evidence(tensor_parallel_size=gpus // 2))
            return f"{sentence} On each, {_result(footprint, needed_bytes, left_bytes)}."
    return ""


def _result(footprint: Footprint, needed_bytes: int, budget_bytes: int) -> str:
    if footprint.unknown:
        return f"it needs {gib(needed_bytes)} before any cache"
    short_bytes = needed_bytes - budget_bytes
    fits = f"which is still {gib(short_bytes)} too much" if short_bytes > 0 else "which fits"
    return f"it needs {gib(needed_bytes)}, {fits}"


def _changed(footprint: Footprint, **settings: Any) -> Footprint:
    """Estimate with other settings. Costs that past starts revealed are carried over."""
    other = estimate_footprint(footprint.deployment.changed(**settings))
    if footprint.is_cache_costlier:  # by a rule that is not known, so no saving is promised
        other = replace(other, layout=footprint.layout, unknown=None)
    return other.shifted(0, max(0, footprint.excess_bytes))


def _evidence(**figures: float) -> Evidence:
    """Present figures to the levers as if a log had shown them."""
    start = LoggedStart("", Mark(0, None), Mark(0, None), engine=Vllm.title, figures=figures)
    return Evidence(start, [], LedgerEvidence())
