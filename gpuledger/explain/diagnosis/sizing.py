"""Diagnoses the failures that an engine reports itself, while it sizes its memory."""

import math
from dataclasses import replace

from gpuledger.explain.diagnosis import levers
from gpuledger.explain.diagnosis.evidence import Evidence, LedgerEvidence, movements, names
from gpuledger.explain.log.messages import SGLANG, Stage
from gpuledger.explain.log.starts import LoggedStart
from gpuledger.explain.report import Diagnosis, gib
from gpuledger.units import GIB, MARGIN_BYTES

_NEIGHBOUR = "a neighbour's"
_CHARGED = "The engine counts what others allocate while it starts as its own."
_BLOCK_SIZES = [1 << power for power in range(11)]
# What an engine may hold beyond its logged weights and cache: context, activations and graphs.
_UNLOGGED_BYTES = 3 * GIB


def no_kv_memory(case: Evidence) -> Diagnosis:
    cache = case.figures.get("kv_cache_bytes")
    short = -cache if cache is not None and cache < 0 else None
    facts = "Nothing was left for the KV cache."
    if short:
        case.figures["short_bytes"] = short
        facts = f"It was {gib(short)} short before any KV cache."
    if case.start.engine == SGLANG:
        fraction = _higher_static_fraction(case)
    else:
        more_bytes = short and short + GIB
        fraction = levers.higher_fraction(case, more_bytes, "to leave 1 GiB for the cache")
    advice = [
        fraction,
        levers.eager(case) if case.start.engine != SGLANG else "",
        levers.multimodal(case),
        levers.quantization(case),
        levers.more_gpus(case),
    ]
    cause = [facts, "" if fraction else "The card has no room for a large enough fraction."]
    if "budget_bytes" not in case.figures and case.start.engine != SGLANG:
        cause.append("Its budget is not in the log.")
    alone = Diagnosis("weights and activations", case.clean, cause, advice, case.budget_rows())
    return _weigh_race(case, alone, short)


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
    fraction = min(levers.HIGHEST_FRACTION, levers.round_up(least + 0.05))
    figures["suggested_fraction"] = fraction
    return f"Raise to --mem-fraction-static {fraction:.2f}: the weights take {least:.2f}. {cost}"


def kv_cache_too_small(case: Evidence) -> Diagnosis:
    figures = case.figures
    needed, cache = figures.get("needed_bytes"), figures.get("kv_cache_bytes")
    length, longest = figures.get("max_model_len"), figures.get("longest_tokens")
    request = f"one request of {length:,} tokens" if length else "one request of full length"
    facts, short, rows = f"The KV cache cannot hold {request}.", None, case.budget_rows()
    if needed and cache is not None and needed > cache:
        short = figures["short_bytes"] = needed - cache
        facts = f"The KV cache is {gib(short)} short of {request}."
        rows.append(("needed for one request", needed))
    shorter = levers.shorter_context(case, longest)
    higher = levers.higher_fraction(case, short, "to hold one such request")
    advice = [higher, shorter, levers.fp8_cache(case)]
    if not shorter or figures.get("weights_bytes", 0) > (cache or 0):
        # The cache gets what the model leaves, and the model left little.
        advice += [levers.eager(case), levers.multimodal(case), levers.quantization(case)]
    advice.append(levers.more_gpus(case))
    return _weigh_race(case, Diagnosis("KV cache", True, [facts], advice, rows), short)


def _weigh_race(case: Evidence, alone: Diagnosis, short_bytes: float | None) -> Diagnosis:
    """Decide whether a neighbour caused the shortfall. `alone` is the diagnosis if none did."""
    if takers := case.audit.takers:
        taken = case.figures["neighbour_bytes"] = case.audit.taken_bytes
        cause = [alone.cause[0], f"During this start {movements(takers)}.", _CHARGED]
        if short_bytes and taken <= short_bytes:
            cause.append(f"Even without that it would be {gib(short_bytes - taken)} short.")
            return replace(alone, observed=True, cause=cause)
        advice = [levers.RETRY]
        if not all(taker["lease"] for taker in takers):
            advice.append("Start the neighbour with `gpuledger run --` too, so that it waits.")
        return Diagnosis(_NEIGHBOUR, True, cause, advice, alone.rows)
    if case.audit.verdict in ("clean", "corrected", "disturbed"):
        return replace(alone, observed=True, cause=[*alone.cause, case.audit_sentence()])
    if case.rivals:
        return _race_in_the_log(case, alone, short_bytes)
    cause = [
        *alone.cause,
        case.audit_sentence() or "The log shows no sign of a neighbour.",
        "The alternative is a race with another process that allocated during the start. If the"
        " same settings sometimes work, suspect that, and start engines with `gpuledger run`.",
    ]
    return replace(alone, cause=cause)


def _logged_bytes(rival: LoggedStart) -> float:
    """Return a start's weights and cache, or infinity if its log does not bound them."""
    figures = Evidence(rival, [], LedgerEvidence()).figures
    weights = figures.get("consumed_bytes", figures.get("weights_bytes", math.inf))
    cache = figures.get("kv_cache_bytes", math.inf if rival.stage >= Stage.CACHING else 0)
    return weights + max(cache, 0) + figures.get("activation_bytes", 0)


def _race_in_the_log(case: Evidence, alone: Diagnosis, short_bytes: float | None) -> Diagnosis:
    """Decide whether an overlapping start caused the shortfall, with no audit to go by."""
    overlap = f"Its start-up overlaps that of {names(case.rivals)} in this log"
    logged = sum(map(_logged_bytes, case.rivals))
    if short_bytes and short_bytes > logged + _UNLOGGED_BYTES * len(case.rivals):
        too_little = f"the {gib(logged)} logged there is too little to explain this"
        aside = f"{overlap}, but that is secondary: {too_little}."
        return replace(alone, cause=[*alone.cause, aside])
    cause = [alone.cause[0], f"{overlap}, so on a shared GPU a race is the likely cause.", _CHARGED]
    advice = [levers.IN_TURN]
    if survivors := [rival for rival in case.rivals if not rival.kind]:
        who = names(survivors, "the other")
        cache = survivors[0].figures.get("kv_cache_bytes") if len(survivors) == 1 else None
        got = f" (it got {gib(cache)})" if cache else ""
        cause.append(f"With no error, {who} probably lost cache too{got}.")
        advice.append(f"Restart {who} in turn as well, to get that cache back.")
    advice.append("If it also fails when started alone, explain that log: the cause is another.")
    return Diagnosis(_NEIGHBOUR, False, cause, advice, alone.rows)


def not_enough_free(case: Evidence) -> Diagnosis:
    figures = case.figures
    free, total, budget = map(figures.get, ("free_bytes", "total_bytes", "budget_bytes"))
    evict = f"{levers.FIND_NEIGHBOURS}, and stop what is not needed, such as an earlier engine."
    if free is None or not total or not budget or not free <= min(total, budget):
        cause = ["Less memory was free at launch than the engine's fraction asks for."]
        return Diagnosis(_NEIGHBOUR, True, cause, ["Lower --gpu-memory-utilization.", evict])
    used = figures["in_use_bytes"] = total - free
    short = figures["short_bytes"] = budget - free
    cause = [
        f"{gib(used)} was already in use at launch, counting the engine's own CUDA context, so"
        f" its budget was {gib(short)} more than was free."
    ]
    if takers := case.audit.takers:
        cause.append(f"During this start {movements(takers)}.")
    elif case.clean:
        cause.append("gpuledger saw nothing else move during this start: it was there before.")
    # The CUDA context already exists when vLLM checks, so subtract only the margin.
    fraction = levers.round_down((free - MARGIN_BYTES) / total)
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
    memory = _NEIGHBOUR if used > GIB else "the CUDA context, which is outside the budget"
    return Diagnosis(memory, True, cause, advice if used > GIB else [lower or evict], rows)


def profiling_assertion(case: Evidence) -> Diagnosis:
    figures = case.figures
    freed, rows = 0.0, []
    if "free_before_bytes" in figures:
        before, after = figures["free_before_bytes"], figures["free_after_bytes"]
        freed, rows = after - before, [("free before loading", before), ("free after it", after)]
    elif "used_before_bytes" in figures:
        freed = figures["used_before_bytes"] - figures["used_after_bytes"]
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
    return Diagnosis(_NEIGHBOUR, case.audit.verdict != "clean", cause, advice, rows)


def unbalanced_gpus(case: Evidence) -> Diagnosis:
    cause = ["One of its GPUs had under 90% of the free memory of another, which SGLang refuses."]
    if takers := case.audit.takers:
        cause.append(f"During this start {movements(takers)}.")
    else:
        guess = "Either a neighbour holds memory on one GPU, or the cards are of unequal size."
        cause += [guess, case.audit_sentence()]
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
