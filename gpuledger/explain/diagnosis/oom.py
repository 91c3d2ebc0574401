"""Diagnoses a failed allocation. The error is always the same, but the fix depends on the stage."""

import math
from typing import NamedTuple

from gpuledger.engines.messages import (
    OLLAMA,
    SGLANG,
    TENSORRT,
    TGI,
    VLLM,
    StartStage,
    libraries,
    unknown,
)
from gpuledger.explain.diagnosis import cards, levers
from gpuledger.explain.diagnosis.evidence import Evidence, listed, movements, names
from gpuledger.explain.report import Diagnosis, Row, gib
from gpuledger.units import GIB, format_size

# A process holds a context and its libraries' buffers beyond what PyTorch accounts for.
_MOST_OVERHEAD_BYTES = 4 * GIB
_HUGE_BYTES = 16 * GIB  # one allocation of this size points to a setting, more than to a neighbour
_TOO_LARGE = "weights, which exceed the budget"


class _Situation(NamedTuple):
    """What the engine was doing when the allocation failed, and what helps at that stage."""

    memory: str
    when: str
    remark: str
    advice: list[str]


class _Holders(NamedTuple):
    """Who held the card. `others_bytes` is None where the log does not say."""

    others_bytes: float | None
    sentence: str
    rows: list[Row]
    guessed: bool = False


def out_of_memory(case: Evidence) -> Diagnosis:
    figures = case.figures
    if figures.get("tried_bytes", -math.inf) > figures.get("total_bytes", math.inf):
        return _larger_than_the_card(case)
    situation, holders = _situation(case), _holders(case)
    facts = f"{case.gpu} ran out of memory{situation.when}"
    if "tried_bytes" in figures:
        facts += f": {format_size(figures['tried_bytes'], 2)} more was asked for"
        if "free_bytes" in figures:
            facts += f", with {format_size(figures['free_bytes'], 2)} free"
    cause = [f"{facts}.", _source(case), holders.sentence, situation.remark]
    memory, advice = situation.memory, [levers.defragment(case), *situation.advice]
    observed = holders.others_bytes is not None and not holders.guessed and bool(situation.when)
    serving = case.start.stopped_at is StartStage.SERVING
    # A lower bound on the bytes that the failed allocation lacked.
    short = max(0, figures.get("tried_bytes", 0) - figures.get("free_bytes", math.inf))
    held, taken = holders.others_bytes or 0, 0
    if not serving and (takers := case.audit.takers):
        taken = figures["neighbour_bytes"] = case.audit.taken_bytes
        cause.insert(1, f"During its last turn {movements(takers)}.")
    if taken and taken >= short:
        memory, observed = f"a neighbour's, leaving too little for {memory}", True
        advice.insert(0, "Stop, shrink or move that neighbour, then start again.")
    elif held > GIB and held >= short:
        memory = f"a neighbour's, leaving too little for {memory}"
        advice.insert(0, f"{levers.find_neighbours(case)}, and stop, shrink or move the neighbour.")
    elif holders.others_bytes is None:
        # Ollama has already allowed for what its neighbours held when it began.
        is_own = memory == _TOO_LARGE or figures.get("tried_bytes", 0) > _HUGE_BYTES
        advice = list(filter(None, advice))
        at = 1 if is_own or case.start.engine == OLLAMA else 0
        advice.insert(at, f"{levers.find_neighbours(case)}: this log does not say.")
    elif (taken or held > GIB) and (still := short - max(taken, held)) > 0:
        cause.insert(-1, f"That is secondary: alone on the card it would be {gib(still)} short.")
    if givers := case.audit.givers:
        cause.append(f"During its start {movements(givers)}, which can make the cache too large.")
    elif case.clean and case.start.stopped_at < StartStage.SERVING:
        cause.append(case.audit_sentence())
    elif case.rivals and not serving and not case.audit.takers:
        cause.append(f"Its start-up overlaps that of {names(case.rivals)} in this log.")
    return Diagnosis(memory, observed, cause, advice, holders.rows)


def _source(case: Evidence) -> str:
    """Say what else the error itself shows."""
    error, figures = case.start.error, case.figures
    if error and error.message is unknown.SUSPECT:
        return f"This message is not one that gpuledger knows: `{error.quote}`"
    if "free_before_bytes" in figures and "total_bytes" in figures:
        free, total = gib(figures["free_before_bytes"]), gib(figures["total_bytes"])
        return f"Before that step, {free} of {total} was free."
    if error and error.message.library == libraries.NCCL:
        return "The allocation was NCCL's."
    return case.fullest_sentence()


def _larger_than_the_card(case: Evidence) -> Diagnosis:
    tried, total = gib(case.figures["tried_bytes"]), gib(case.figures["total_bytes"])
    cause = [f"One allocation asked for {tried}, on a card of {total}. No neighbour is to blame."]
    advice = [
        "Find the input or setting that sizes it, in the traceback's last frames: a very long"
        " prompt, a large image or a large batch. The fraction will not help."
    ]
    return Diagnosis("a single tensor", True, cause, advice)


def cache_exhausted(case: Evidence) -> Diagnosis:
    """Diagnose SGLang's "out of memory" in its own pool. The fix is a higher fraction."""
    cause = ["SGLang's KV cache had no room for the next batch. The card itself did not run out."]
    advice = [levers.fewer_sequences(case), levers.smaller_steps(case)]
    if not levers.at_its_highest(case):
        advice.append(
            "Raise --mem-fraction-static a little. Leaves less for activations and CUDA graphs."
        )
    return Diagnosis("KV cache", True, cause, advice)


def _situation(case: Evidence) -> _Situation:
    stage = case.start.stopped_at
    if stage is StartStage.ASLEEP:
        return _waking(case)
    if case.start.kind == "oom_loading":
        situation = _loading(case)
    elif stage is StartStage.CACHING and case.start.runs_on_ggml:
        advice = [levers.shorter_context(case, None), levers.fp8_cache(case)]
        advice += [levers.more_overhead(case), levers.fewer_layers(case), levers.more_gpus(case)]
        situation = _Situation("KV cache", " while allocating the KV cache", "", advice)
    elif stage is StartStage.PROFILING:
        advice = [levers.smaller_steps(case), levers.multimodal(case), levers.fewer_sequences(case)]
        advice += [levers.quantization(case), levers.more_gpus(case)]
        remark = "There was no cache yet, so the fraction will not help."
        situation = _Situation("activations", " in the profiling run", remark, advice)
    else:
        situation = _after_sizing(case)
    if smaller := levers.smaller_nccl_buffers(case):
        situation.advice.insert(1, smaller)
        situation = situation._replace(memory="NCCL's buffers")
    return _weights_too_large(case, situation.when) or situation


def _loading(case: Evidence) -> _Situation:
    advice = [levers.more_overhead(case), levers.fewer_layers(case), levers.quantization(case)]
    if case.start.stopped_at is StartStage.LOADING:
        remark = "The fraction and cache settings will not help: they act only after loading."
        remark = "" if case.start.engine == OLLAMA else remark
        return _Situation(
            "weights", " while loading weights", remark, [*advice, levers.more_gpus(case)]
        )
    advice += [levers.shorter_context(case, None), levers.more_gpus(case)]
    if case.start.engine == TENSORRT:
        advice = [levers.fewer_sequences(case), levers.smaller_steps(case), *advice]
        remark = "The log does not show at which step. It sets buffers aside for its largest batch."
        return _Situation("weights or buffers", " during start-up", remark, advice)
    remark = "The log does not show at which step; weights come first."
    return _Situation("weights", " during start-up", remark, advice)


def _after_sizing(case: Evidence) -> _Situation:
    stage = case.start.stopped_at
    lower = levers.lower_fraction(case) or levers.more_overhead(case)
    fewer, steps = levers.fewer_sequences(case), levers.smaller_steps(case)
    if stage is StartStage.CACHING:
        return _Situation("KV cache", " while allocating the KV cache", "", [lower or fewer])
    if stage is StartStage.CAPTURING:
        advice = [lower, fewer, levers.eager(case)]
        return _Situation("CUDA graphs", " while capturing CUDA graphs", "", advice)
    advice = [lower, fewer, steps]
    if stage is StartStage.WARMING and case.start.engine == TGI:
        # It sizes its cache only after this warm-up.
        advice = [steps, levers.quantization(case), levers.more_gpus(case)]
    elif case.start.runs_on_ggml:
        advice = [
            lower,
            steps,
            levers.shorter_context(case, None),
            fewer,
            levers.fewer_layers(case),
            "" if stage is StartStage.UNKNOWN else levers.more_gpus(case),
        ]
    if stage is StartStage.UNKNOWN:
        remark = (
            "The stage is unknown: the log does not show whether it was starting or serving."
            " Include earlier lines."
        )
        advice.append(levers.quantization(case))
        return _Situation("memory of an unknown kind", "", remark, advice)
    when = " while serving" if stage is StartStage.SERVING else " during warm-up"
    return _Situation("activations", when, "", advice)


def _weights_too_large(case: Evidence, when: str) -> _Situation | None:
    """Blame weights that exceed the budget. Curing the failed step would only delay the failure."""
    figures, start = case.figures, case.start
    weights, total = figures.get("weights_bytes"), figures.get("total_bytes")
    had_room = figures.get("kv_cache_bytes", 0) > 0 or start.is_ready
    if start.engine not in (VLLM, SGLANG) or had_room or not weights or not total or total < 0:
        return None
    budget = figures.get("budget_bytes") or total * cards.known_fraction(case)
    if weights < (budget or cards.largest_budget_bytes(total)):
        return None
    limit = (
        f"the whole budget of {gib(budget)}" if budget else "any budget that the card has room for"
    )
    remark = (
        f"The weights alone take {gib(weights)}, which is {weights / total:.0%} of the card and"
        f" more than {limit}. No batch or cache setting can make up for that."
    )
    figures["short_bytes"] = weights - (budget or cards.largest_budget_bytes(total))
    advice = [levers.quantization(case), levers.more_gpus(case)]
    if start.engine == VLLM and budget:
        more_bytes = weights - budget + figures.get("tried_bytes", 0) + cards.margin_bytes(total)
        advice.insert(1, levers.higher_fraction(case, more_bytes, "to hold the weights"))
    return _Situation(_TOO_LARGE, when, remark, advice)


def _waking(case: Evidence) -> _Situation:
    slept = case.figures.get("slept_bytes")
    remark = (
        f"The engine needs back the {gib(slept) if slept else 'memory'} that it freed to sleep, and"
        " something has probably taken part of that since."
    )
    advice = [
        "Put the other engine to sleep first, and wake this one inside `gpuledger turn NAME"
        " --claim SIZE -- COMMAND`, which checks for room. Restart it if it stays half awake.",
        "If both must be awake at once, restart them with fractions that fit together. Costs KV"
        " cache.",
    ]
    return _Situation("weights and KV cache", " while waking", remark, advice)


def _holders(case: Evidence) -> _Holders:
    """Work out from PyTorch's message how much the engine and its neighbours held."""
    figures, others = case.figures, dict(case.start.processes)
    own, sentence = figures.get("own_bytes"), ""
    guess = _own_pid(case) if own is None else None
    if guess is not None:
        own = others.pop(guess)
        figures["own_pid"], figures["own_bytes"] = guess, own
        sentence = f"Process {guess} is probably the engine itself, under its host PID. "
    total, free = figures.get("total_bytes"), figures.get("free_bytes")
    if own is None and total and free is not None and not others and "torch_bytes" in figures:
        # ROCm and older versions give only PyTorch's own part, which may still fill the card.
        least = figures["torch_bytes"] + figures.get("idle_bytes", 0)
        own = least if total - free - least <= GIB else None
    if own is None or not total or free is None:
        return _Holders(None, "", [])
    ranked = sorted(others.items(), key=lambda process: -process[1])
    rest = figures["others_bytes"] = max(total - free - own, sum(others.values()))
    if rest <= GIB:
        spike = ": this was its own spike" if case.start.stopped_at is StartStage.SERVING else ""
        sentence += (
            f"The engine held {own / total:.1%} of the card{spike}. No neighbour is to blame."
        )
    elif ranked:
        named = [f"process {pid} with {gib(size)}" for pid, size in ranked]
        sentence += f"Its neighbour{'s were' if len(named) > 1 else ' was'} {listed(named)}."
    else:
        sentence += f"Processes that it could not see held {gib(rest)}."
    rows = [("on the card", total), ("the engine", own), ("everything else", rest), ("free", free)]
    return _Holders(rest, sentence, rows, guess is not None)


def _own_pid(case: Evidence) -> int | None:
    """Guess which listed process is the engine.

    In a container PyTorch does not know its host PID, so it lists itself among the other processes.
    """
    if "torch_bytes" not in case.figures:
        return None
    least = case.figures["torch_bytes"] + case.figures.get("idle_bytes", 0)
    above = [(size - least, pid) for pid, size in case.start.processes.items() if size >= least]
    overhead, pid = min(above, default=(0, None))
    return pid if overhead <= _MOST_OVERHEAD_BYTES else None
