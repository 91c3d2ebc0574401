"""Diagnoses a failed allocation. The error is always the same, but the fix depends on the stage."""

import math
from typing import NamedTuple

from gpuledger.explain.diagnosis import levers
from gpuledger.explain.diagnosis.evidence import Evidence, listed, movements, names
from gpuledger.explain.log.messages import LLAMA, Stage
from gpuledger.explain.report import Diagnosis, Row, gib
from gpuledger.units import GIB, format_size

# A process holds a context and its libraries' buffers beyond what PyTorch accounts for.
_MOST_OVERHEAD_BYTES = 4 * GIB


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
    gpu = f"GPU {figures['gpu']}" if "gpu" in figures else "The GPU"
    facts = f"{gpu} ran out of memory{situation.when}"
    if "tried_bytes" in figures:
        facts += f": {format_size(figures['tried_bytes'], 2)} more was asked for"
        if "free_bytes" in figures:
            facts += f", with {format_size(figures['free_bytes'], 2)} free"
    cause = [f"{facts}.", holders.sentence, situation.remark]
    memory, advice = situation.memory, [_defragment(case), *situation.advice]
    observed = holders.others_bytes is not None and not holders.guessed and bool(situation.when)
    serving = case.start.stopped_at is Stage.SERVING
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
        advice.insert(0, f"{levers.FIND_NEIGHBOURS}, and stop, shrink or move the neighbour.")
    elif holders.others_bytes is None:
        advice.insert(0, f"{levers.FIND_NEIGHBOURS}: this log does not say.")
    elif (taken or held > GIB) and (still := short - max(taken, held)) > 0:
        cause.insert(-1, f"That is secondary: alone on the card it would be {gib(still)} short.")
    if givers := case.audit.givers:
        cause.append(f"During its start {movements(givers)}, which can make the cache too large.")
    elif case.clean and case.start.stopped_at < Stage.SERVING:
        cause.append(case.audit_sentence())
    elif case.rivals and not serving and not case.audit.takers:
        cause.append(f"Its start-up overlaps that of {names(case.rivals)} in this log.")
    return Diagnosis(memory, observed, cause, advice, holders.rows)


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
    if case.start.kind == "oom_loading":
        when = " during start-up" if stage is Stage.UNKNOWN else " while loading weights"
        advice = [levers.fewer_layers(case), levers.quantization(case), levers.more_gpus(case)]
        remark = "The fraction and cache settings will not help: they act only after loading."
        if stage is Stage.UNKNOWN:
            remark = "The log does not show at which step; weights come first."
        return _Situation("weights", when, remark, advice)
    if stage is Stage.ASLEEP:
        return _waking(case)
    if stage is Stage.CACHING and case.start.engine == LLAMA:
        advice = [levers.shorter_context(case, None), levers.fp8_cache(case)]
        advice += [levers.fewer_layers(case), levers.more_gpus(case)]
        return _Situation("KV cache", " while allocating the KV cache", "", advice)
    if stage is Stage.PROFILING:
        advice = [levers.smaller_steps(case), levers.multimodal(case), levers.fewer_sequences(case)]
        advice += [levers.quantization(case), levers.more_gpus(case)]
        remark = "There was no cache yet, so the fraction will not help."
        return _Situation("activations", " in the profiling run", remark, advice)
    lower, fewer = levers.lower_fraction(case), levers.fewer_sequences(case)
    if stage is Stage.CACHING:
        return _Situation("KV cache", " while allocating the KV cache", "", [lower or fewer])
    if stage is Stage.CAPTURING:
        advice = [lower, fewer, levers.eager(case)]
        return _Situation("CUDA graphs", " while capturing CUDA graphs", "", advice)
    advice = [lower, fewer, levers.smaller_steps(case), levers.fewer_layers(case)]
    if stage is Stage.UNKNOWN:
        remark = "The log does not show whether it was starting or serving: include earlier lines."
        return _Situation("activations", "", remark, advice)
    when = " while serving" if stage is Stage.SERVING else " during warm-up"
    return _Situation("activations", when, "", advice)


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


def _defragment(case: Evidence) -> str:
    idle, tried = case.figures.get("idle_bytes", 0), case.figures.get("tried_bytes", 0)
    if idle < max(2 * tried, GIB):
        return ""
    return (
        f"PyTorch held {gib(idle)} in pieces too small to use: set"
        " PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (not with vLLM's sleep mode)."
    )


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
    if own is None or not total or free is None:
        return _Holders(None, "", [])
    ranked = sorted(others.items(), key=lambda process: -process[1])
    rest = figures["others_bytes"] = max(total - free - own, sum(others.values()))
    if rest <= GIB:
        spike = ": this was its own spike" if case.start.stopped_at is Stage.SERVING else ""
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
