"""The levers: the settings that reduce or enlarge each kind of memory, and what they cost.

Each function returns one piece of advice, with the flags of the engine that failed. It returns an
empty string if the engine has no such setting, if the log shows that it is already in use, or if
the figures show that it cannot help.
"""

import math

from gpuledger.explain.diagnosis.evidence import Evidence
from gpuledger.explain.log.messages import LLAMA, SGLANG, VLLM
from gpuledger.explain.report import gib
from gpuledger.units import GIB, HEADROOM_BYTES, MARGIN_BYTES

IN_TURN = (
    "Start one engine at a time, with the same settings: put `gpuledger run --` before each"
    " command. Costs only the wait."
)
RETRY = "Start it again while nothing else on the card is starting or stopping. Change no setting."
FIND_NEIGHBOURS = "See who else is on the card (`gpuledger status`, or nvidia-smi)"

_FRACTION_FLAGS = {VLLM: "--gpu-memory-utilization", SGLANG: "--mem-fraction-static"}
# Above this, most cards have no room left for the CUDA context and the engine's margin.
HIGHEST_FRACTION = 0.97


def round_down(fraction: float) -> float:
    return math.floor(fraction * 100 + 1e-6) / 100


def round_up(fraction: float) -> float:
    return math.ceil(fraction * 100 - 1e-6) / 100


def _for(case: Evidence, vllm: str = "", sglang: str = "", llama: str = "", other: str = "") -> str:
    return {VLLM: vllm, SGLANG: sglang, LLAMA: llama}.get(case.start.engine, other)


def at_its_highest(case: Evidence) -> bool:
    return case.figures.get("fraction", 0) >= HIGHEST_FRACTION


def higher_fraction(case: Evidence, more_bytes: float | None, purpose: str) -> str:
    """Advise raising vLLM's budget by `more_bytes`, unless the card has no room for that."""
    flag, figures = _FRACTION_FLAGS[VLLM], case.figures
    cost = "Costs memory that neighbours could use."
    budget, total, now = map(figures.get, ("budget_bytes", "total_bytes", "fraction"))
    if at_its_highest(case) and not (budget and total and more_bytes):
        return ""
    if more_bytes is None:
        return f"Raise {flag}, if the card has room. {cost}"
    if not budget and now:
        least_card_bytes = (more_bytes + HEADROOM_BYTES) / (1 - now)
        return (
            f"Raise {flag} from {now:g}, by {gib(more_bytes)} as a share of the card, {purpose}."
            f" That fits only on a card of {gib(least_card_bytes)} or more. {cost}"
        )
    if not budget:
        return (
            f"If the card has {gib(more_bytes)} more to give, raise {flag} by that share of the"
            f" card, {purpose}. {cost}"
        )
    wanted = budget + more_bytes
    room = case.audit.room_bytes or (total - HEADROOM_BYTES if total else None)
    if room and wanted > room:
        return ""
    if not total:
        return f"Raise {flag} to a budget of {gib(wanted)}, if that is free, {purpose}. {cost}"
    fraction = figures["suggested_fraction"] = round_up(wanted / total)
    return f"Raise to {flag} {fraction:.2f} ({gib(fraction * total)}), {purpose}. {cost}"


def lower_fraction(case: Evidence) -> str:
    """Advise lowering the fraction by the size of the failed allocation, plus a margin."""
    flag, figures = _FRACTION_FLAGS.get(case.start.engine), case.figures
    if not flag:
        return ""
    total, fraction = figures.get("total_bytes"), figures.get("fraction")
    cost = "Do not raise it: this memory comes from outside the cache. Costs some KV cache."
    if not total:
        return f"Lower {flag} a few hundredths at a time. {cost}"
    step = round_up((figures.get("tried_bytes", 0) + MARGIN_BYTES) / total)
    if step >= (fraction or 1) or step * total >= figures.get("kv_cache_bytes", total):
        return ""
    if not fraction:
        return f"Lower {flag} by {step:.2f}, which frees {gib(step * total)}. {cost}"
    lower = figures["suggested_fraction"] = round_down(fraction - step)
    return f"Lower the fraction from {fraction:g}: {flag} {lower:.2f}. {cost}"


def eager(case: Evidence) -> str:
    flag = _for(case, "--enforce-eager", "--disable-cuda-graph")
    if not flag or "eager" in case.start.words:
        return ""
    graphs = case.figures.get("graph_bytes")
    saving = f"the {gib(graphs)}" if graphs else "the memory"
    return f"{flag} saves {saving} of CUDA graphs. Costs decoding speed."


def multimodal(case: Evidence) -> str:
    return _for(
        case,
        """For a multimodal model, --limit-mm-per-prompt '{"image":1,"video":0}' shrinks the"""
        " activation peak. Clients can then send no more than that.",
    )


def fewer_sequences(case: Evidence) -> str:
    flag = _for(case, "--max-num-seqs", "--max-running-requests", "--parallel")
    if not flag:
        return "Use smaller batches or shorter inputs. Costs throughput."
    running = case.figures.get("running_requests")
    now = running or case.figures.get("max_num_seqs")
    if now == 1:
        return ""
    cost = "Requests beyond that wait in the queue."
    if not now:
        return f"Run fewer sequences at once, with a lower {flag}. {cost}"
    were = f"{now} were running" if running else f"it was {now}"
    return f"Run fewer sequences at once: {flag} {int(now) // 2} ({were}). {cost}"


def smaller_steps(case: Evidence) -> str:
    flag = _for(case, "--max-num-batched-tokens", "--chunked-prefill-size", "--ubatch-size")
    return flag and f"Halve {flag}, which sets the activation peak. Long prompts start later."


def fp8_cache(case: Evidence) -> str:
    flag = _for(
        case,
        "--kv-cache-dtype fp8",
        llama="--cache-type-k q8_0 --cache-type-v q8_0 --flash-attn on",
    )
    if not flag or "kv_dtype" in case.start.words:
        return ""
    needed, cache = case.figures.get("needed_bytes"), case.figures.get("kv_cache_bytes")
    effect = "about halves the need"
    if needed and cache is not None:
        fits = "which fits" if needed / 2 <= cache else "which is still too much on its own"
        effect = f"halves the need to {gib(needed / 2)}, {fits}"
    return f"An 8-bit KV cache ({flag}) {effect}. May cost a little accuracy."


def shorter_context(case: Evidence, tokens: float | None) -> str:
    """Advise a context a little under `tokens`, as the most that fits varies between starts."""
    flag = _for(case, "--max-model-len", "--context-length", "--ctx-size")
    cost = "Clients are affected: longer requests are refused."
    if tokens is None:
        return f"Set a lower {flag}. {cost}"
    step = 1024 if tokens >= 8192 else 16
    length = int(tokens * 0.97 // step) * step
    if length < 256:
        return ""
    case.figures["suggested_max_model_len"] = length
    return f"Set {flag} {length}, a little under the {tokens:,.0f} tokens that fit. {cost}"


def quantization(case: Evidence) -> str:
    if case.start.engine == LLAMA:
        return "Use a smaller quantization of the model (Q4_K_M, say). Costs some accuracy."
    if "quantization" in case.start.words:
        return ""
    weights = case.figures.get("weights_bytes", 0)
    if 0 < weights < case.figures.get("short_bytes", 0):
        return ""  # it would be short with no weights at all
    saving = f"about {gib(weights / 2)}" if weights >= GIB else "about half"
    how = "--quantization fp8, or a quantized checkpoint" if case.start.engine else "8 bits"
    return f"Quantize the weights ({how}): saves {saving} if they are 16-bit. Costs some accuracy."


def fewer_layers(case: Evidence) -> str:
    layers = case.figures.get("gpu_layers")
    below = f" below {layers}" if layers else ""
    return _for(case, llama=f"Lower --n-gpu-layers{below}: the rest run on the CPU, more slowly.")


def more_gpus(case: Evidence) -> str:
    size = int(case.figures.get("tensor_parallel_size", 1)) * 2
    flag = _for(case, f"--tensor-parallel-size {size}", f"--tp-size {size}", "--tensor-split")
    cost = "Takes those GPUs from other work."
    return flag and f"Last, split the model over more GPUs: {flag}. {cost}"
