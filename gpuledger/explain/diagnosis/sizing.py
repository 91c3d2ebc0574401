"""Diagnoses the failures that an engine reports itself, while it sizes its memory."""

import math

from gpuledger.engines.messages import SGLANG
from gpuledger.explain.diagnosis import cards, levers
from gpuledger.explain.diagnosis.evidence import Evidence, movements
from gpuledger.explain.diagnosis.neighbours import NEIGHBOUR, weigh
from gpuledger.explain.report import Diagnosis, Row, gib
from gpuledger.units import GIB

_LIKELY_ACTIVATION_BYTES = 3 * GIB  # where the log does not give the peak
_BLOCK_SIZES = [1 << power for power in range(11)]


def no_kv_memory(case: Evidence) -> Diagnosis:
    figures = case.figures
    cache, weights, budget = map(figures.get, ("kv_cache_bytes", "weights_bytes", "budget_bytes"))
    short = -cache if cache is not None and cache < 0 else None
    facts = "Nothing was left for the KV cache."
    if short:
        figures["short_bytes"] = short
        facts = f"It was {gib(short)} short before any KV cache."
    memory, cause = "weights and activations", [facts, case.fullest_sentence()]
    smaller = _smaller_model(case, short)
    if weights and budget and weights >= budget:
        memory, smaller = "weights, which exceed the budget", [levers.quantization(case)]
        cause.append(f"The weights alone take {gib(weights)}, of a budget of {gib(budget)}.")
    if case.start.engine == SGLANG:
        higher = _higher_static_fraction(case)
        advice = [higher, levers.quantization(case)]
    else:
        higher, advice = _room_for_a_cache(case, short, smaller)
        cause.append(_budget_sentence(case))
    cause.append("" if higher else "The card has no room for a large enough fraction.")
    advice.append(levers.more_gpus(case))
    return weigh(case, Diagnosis(memory, case.clean, cause, advice, case.budget_rows()), short)


def _room_for_a_cache(
    case: Evidence, short_bytes: float | None, others: list[str]
) -> tuple[str, list[str]]:
    """Return the advice to raise the fraction, and all the advice in order."""
    margin = cards.margin_bytes(case.figures.get("total_bytes"))

    def leaving(cache_bytes: float) -> str:
        purpose = f"to leave {gib(cache_bytes)} for the cache"
        return levers.higher_fraction(case, short_bytes and short_bytes + cache_bytes, purpose)

    if higher := leaving(margin):
        return higher, _in_order(case, higher, short_bytes and short_bytes + margin, others)
    higher = leaving(margin / 4)  # so small a cache may not hold one request
    return higher, [*others, higher]


def _in_order(
    case: Evidence, higher: str, more_bytes: float | None, others: list[str]
) -> list[str]:
    """Put a higher fraction first only if the card is known or seems to have room for it."""
    figures = case.figures
    is_checked = "budget_bytes" in figures or (
        "total_bytes" in figures and cards.inferred_budget_bytes(case)
    )
    leads = (more_bytes and is_checked) or cards.could_grow(case, more_bytes)
    return [higher, *others] if leads else [*others, higher]


def _smaller_model(case: Evidence, short_bytes: float | None) -> list[str]:
    """Return the ways to shrink the model, with those first that can save enough on their own."""
    figures, short = case.figures, short_bytes or 0
    activations = figures.get("activation_bytes", _LIKELY_ACTIVATION_BYTES)
    savings = {
        levers.smaller_steps(case): activations / 2,
        # Only versions that estimate the graphs take them out of the budget.
        levers.eager(case): figures.get("graph_bytes", 0),
        levers.quantization(case): math.inf,
        levers.multimodal(case): 0,
    }
    return sorted(savings, key=lambda lever: savings[lever] <= short)


def _budget_sentence(case: Evidence) -> str:
    if {"budget_bytes", "total_bytes"} & case.figures.keys():
        return ""
    budget, card = cards.inferred_budget_bytes(case), cards.inferred_card_bytes(case)
    if not budget or not card:
        return "Its budget is not in the log."
    fraction = "its fraction" if "fraction" in case.figures else "the default fraction"
    return (
        f"Its weights and cache put its budget at about {gib(budget)} or more. At {fraction}, that"
        f" is a card of about {card / GIB:.0f} GiB or more: `gpuledger explain --card SIZE` gives"
        " exact advice."
    )


def _higher_static_fraction(case: Evidence) -> str:
    figures = case.figures
    least = figures.get("least_fraction")
    if least is None and figures.get("free_bytes") and "free_after_bytes" in figures:
        least = 1 - figures["free_after_bytes"] / figures["free_bytes"]
    cost = "Leaves less for activations and CUDA graphs."
    if levers.at_its_highest(case):
        return ""
    if least is None or least < figures.get("fraction", 0):
        return f"Raise --mem-fraction-static. {cost}"
    if least >= 0.95:
        return ""
    fraction = min(cards.HIGHEST_FRACTION, levers.round_up(least + 0.05))
    figures["suggested_fraction"] = fraction
    return f"Raise to --mem-fraction-static {fraction:.2f}: the weights take {least:.2f}. {cost}"


def kv_cache_too_small(case: Evidence) -> Diagnosis:
    figures = case.figures
    if "mamba_blocks" in figures:
        return _too_few_mamba_blocks(case)
    needed, cache = figures.get("needed_bytes"), figures.get("kv_cache_bytes")
    length, longest = figures.get("max_model_len"), figures.get("longest_tokens")
    if not needed and cache and length and longest:
        needed = figures["needed_bytes"] = round(cache * length / longest)
    request = f"one request of {length:,} tokens" if length else "one request of full length"
    facts, short, rows = f"The KV cache cannot hold {request}.", None, case.budget_rows()
    if needed and cache is not None and needed > cache:
        short = figures["short_bytes"] = needed - cache
        facts = f"The KV cache is {gib(short)} short of {request}."
        rows.append(("needed for one request", needed))
    shorter = levers.shorter_context(case, longest)
    higher = levers.higher_fraction(case, short, "to hold one such request")
    others = [shorter, levers.fp8_cache(case)]
    if not shorter or figures.get("weights_bytes", 0) > (cache or 0):
        # The cache gets what the model leaves, and the model left little.
        others += [levers.eager(case), levers.multimodal(case), levers.quantization(case)]
    advice = _in_order(case, higher, short, others) if short else [*others, higher]
    advice.append(levers.more_gpus(case))
    cause = [facts, case.fullest_sentence()]
    return weigh(case, Diagnosis("KV cache", True, cause, advice, rows), short)


def _too_few_mamba_blocks(case: Evidence) -> Diagnosis:
    figures = case.figures
    blocks, sequences = figures["mamba_blocks"], figures["max_num_seqs"]
    if not blocks:
        return no_kv_memory(case)
    cause = [
        f"The cache has {blocks:,} Mamba blocks, and each of {sequences:,} sequences needs its own."
    ]
    # The number of blocks varies a little between starts.
    most = figures["suggested_max_num_seqs"] = max(1, int(blocks * 0.97))
    cache = figures.get("kv_cache_bytes")
    more_bytes = cache * (sequences / blocks - 1) if cache and blocks < sequences else None
    advice = [
        f"Set --max-num-seqs {most}, a little under the {blocks} that fit. Requests beyond that"
        " wait in the queue.",
        levers.higher_fraction(case, more_bytes, "to have a block for each sequence"),
    ]
    return Diagnosis("KV cache (Mamba blocks)", True, cause, advice, case.budget_rows())


def not_enough_free(case: Evidence) -> Diagnosis:
    figures = case.figures
    free, total, budget = map(figures.get, ("free_bytes", "total_bytes", "budget_bytes"))
    evict = f"{levers.FIND_NEIGHBOURS}, and stop what is not needed, such as an earlier engine."
    if free is None or not total or not budget or not free <= min(total, budget):
        cause = ["Less memory was free at launch than the engine's fraction asks for."]
        return Diagnosis(NEIGHBOUR, True, cause, ["Lower --gpu-memory-utilization.", evict])
    used = figures["in_use_bytes"] = total - free
    short = figures["short_bytes"] = budget - free
    cause = [
        f"{gib(used)} was already in use at launch, counting the engine's own CUDA context, so"
        f" its budget was {gib(short)} more than was free.",
        case.fullest_sentence(),
    ]
    if takers := case.audit.takers:
        cause.append(f"During this start {movements(takers)}.")
    elif case.clean:
        cause.append("gpuledger saw nothing else move during this start: it was there before.")
    # The CUDA context already exists when vLLM checks, so subtract only the margin.
    fraction = levers.round_down((free - cards.margin_bytes(total)) / total)
    lower = ""
    if fraction * total < max(budget / 10, GIB):
        cause.append(f"With {gib(free)} free, a fraction that fits is unlikely to hold the model.")
        evict += " Or use another GPU."
    else:
        figures["suggested_fraction"] = fraction
        lower = (
            f"Lower to --gpu-memory-utilization {fraction:.2f} ({gib(fraction * total)}), which"
            " leaves a margin. Costs KV cache, and the weights must still fit."
        )
    rows = [("on the card", total), ("already in use", used), ("free", free), ("budget", budget)]
    advice = [evict, lower] if fraction * total < budget / 2 else [lower, evict]
    memory = NEIGHBOUR if used > GIB else "the CUDA context, which is outside the budget"
    return Diagnosis(memory, True, cause, advice if used > GIB else [lower or evict], rows)


def profiling_assertion(case: Evidence) -> Diagnosis:
    figures = case.figures
    freed, rows = 0.0, []
    if "free_before_bytes" in figures:
        before, after = figures["free_before_bytes"], figures["free_after_bytes"]
        freed, rows = after - before, [("free before loading", before), ("free after it", after)]
    elif "used_before_bytes" in figures:
        freed = figures["used_before_bytes"] - figures["used_after_bytes"]
    if freed == 0 and {"free_before_bytes", "used_before_bytes"} & figures.keys():
        return _broken_meter(rows)
    if freed > 0:
        figures["freed_bytes"] = freed
    amount = f"at least {gib(freed)}" if freed > 0 else "memory"
    cause = [
        f"Nothing was short. Something freed {amount} during the start, which spoiled the"
        " engine's measurement of its own use."
    ]
    if givers := case.audit.givers:
        cause.append(f"gpuledger saw it: {movements(givers)}.")
    elif case.audit.verdict == "clean":
        cause.append(
            "But gpuledger saw nothing outside the lease move: look for a process that the same"
            " command started."
        )
    wrap = "Start it with `gpuledger run --`, which waits until a stopped engine's memory is gone."
    advice = [levers.RETRY, "" if case.audit.verdict else wrap]
    return Diagnosis(NEIGHBOUR, case.audit.verdict != "clean", cause, advice, rows)


def _broken_meter(rows: list[Row]) -> Diagnosis:
    cause = [
        "The free memory that the driver reports did not move at all while the weights loaded, so"
        " that figure is wrong. This happens under a vGPU or GPU-sharing layer, and on some"
        " platforms other than CUDA. It is not a neighbour, and a second start will fail alike."
    ]
    advice = [
        "Give the cache a fixed size with --kv-cache-memory-bytes, which skips the measurement.",
        "Upgrade or remove whatever stands between the engine and the driver, so that"
        " torch.cuda.mem_get_info() follows allocations.",
    ]
    return Diagnosis("none: the memory meter is broken", False, cause, advice, rows)


def unbalanced_gpus(case: Evidence) -> Diagnosis:
    cause = ["One of its GPUs had under 90% of the free memory of another, which SGLang refuses."]
    if takers := case.audit.takers:
        cause.append(f"During this start {movements(takers)}.")
    else:
        guess = "Either a neighbour holds memory on one GPU, or the cards are of unequal size."
        cause += [guess, case.fullest_sentence(), case.audit_sentence()]
    advice = [
        f"{levers.FIND_NEIGHBOURS}. Stop or move a neighbour, or choose equal, equally free GPUs"
        " with CUDA_VISIBLE_DEVICES.",
        "If the imbalance is intended, set SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK=0. Every GPU"
        " then gets only the cache that the fullest has room for.",
    ]
    return Diagnosis("a neighbour's, or a smaller card's", bool(takers), cause, advice)


def block_override_too_small(case: Evidence) -> Diagnosis:
    figures = case.figures
    blocks, length = figures["blocks"], figures.get("max_model_len")
    tokens = figures.get("kv_cache_tokens")
    outcome = "The engine stopped" if case.start.error else "The engine started"
    holds = f" ({tokens:,} tokens)" if tokens is not None else ""
    cause = [
        f"{outcome}, and cannot serve one full request: --num-gpu-blocks-override {blocks} fixes"
        f" the size of its cache{holds}."
    ]
    advice = ["Remove --num-gpu-blocks-override, so that the cache fills the budget."]
    if tokens and blocks and length and tokens / blocks in _BLOCK_SIZES:
        needed = math.ceil(length * blocks / tokens)
        figures["needed_blocks"] = needed
        figures["suggested_blocks"] = needed + 1
        cause.append(f"{length:,} tokens take {needed:,} blocks, plus the null block.")
        advice.append(f"Or set --num-gpu-blocks-override {needed + 1} or more, for one at a time.")
    cause.append("No neighbour is involved.")
    return Diagnosis("KV cache", True, cause, advice)
