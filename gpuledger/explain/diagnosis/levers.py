"""The levers: the settings that reduce or enlarge each kind of memory, and what they cost.

Each function returns one piece of advice, with the flags of the engine that failed. It returns an
empty string if the engine has no such setting, if the log shows that it is already in use, or if
the figures show that it cannot help.
"""

import math

from gpuledger.engines.messages import OLLAMA, TENSORRT, VLLM, libraries
from gpuledger.explain.diagnosis import cards
from gpuledger.explain.diagnosis.evidence import Evidence
from gpuledger.explain.diagnosis.settings import MemorySettings, settings_of
from gpuledger.explain.report import gib
from gpuledger.units import GIB, HEADROOM_BYTES

IN_TURN = (
    "Start one engine at a time, with the same settings: put `gpuledger run --` before each"
    " command. Costs only the wait."
)
RETRY = "Start it again while nothing else on the card is starting or stopping. Change no setting."
FIND_NEIGHBOURS = "See who else is on the card (`gpuledger status`, or nvidia-smi)"
_FOUR_BITS = "a 4-bit checkpoint, such as AWQ or GPTQ"


def round_down(fraction: float) -> float:
    return math.floor(fraction * 100 + 1e-6) / 100


def round_up(fraction: float) -> float:
    return math.ceil(fraction * 100 - 1e-6) / 100


def _settings(case: Evidence) -> MemorySettings:
    return settings_of(case.start.engine)


def _library(case: Evidence) -> str:
    return case.start.error.message.library if case.start.error else ""


def find_neighbours(case: Evidence) -> str:
    is_amd = _library(case) == libraries.ROCM
    return "See who else is on the card (rocm-smi --showpids)" if is_amd else FIND_NEIGHBOURS


def at_its_highest(case: Evidence) -> bool:
    return case.figures.get("fraction", 0) >= cards.HIGHEST_FRACTION


def higher_fraction(case: Evidence, more_bytes: float | None, purpose: str) -> str:
    """Advise raising vLLM's budget by `more_bytes`, unless the card has no room for that."""
    flag, figures = settings_of(VLLM).fraction, case.figures
    cost = "Costs memory that neighbours could use."
    budget, total = figures.get("budget_bytes"), figures.get("total_bytes")
    if total and not budget and more_bytes:
        budget = cards.inferred_budget_bytes(case)
    if at_its_highest(case) and not (budget and total and more_bytes):
        return ""
    if more_bytes is None:
        return f"Raise {flag}, if the card has room. {cost}"
    if not budget:
        return f"{_higher_on_an_unknown_card(case, more_bytes, purpose)} {cost}"
    wanted = budget + more_bytes
    room = case.audit.room_bytes or (cards.largest_budget_bytes(total) if total else None)
    if room and wanted > room:
        return ""
    if not total:
        return f"Raise {flag} to a budget of {gib(wanted)}, if that is free, {purpose}. {cost}"
    if "budget_bytes" not in figures:
        return f"Raise {flag} by {round_up(more_bytes / total):.2f}, {purpose}. {cost}"
    fraction = figures["suggested_fraction"] = round_up(wanted / total)
    return f"Raise to {flag} {fraction:.2f} ({gib(fraction * total)}), {purpose}. {cost}"


def _higher_on_an_unknown_card(case: Evidence, more_bytes: float, purpose: str) -> str:
    flag, now = settings_of(VLLM).fraction, case.figures.get("fraction")
    if not now:
        more = gib(more_bytes)
        return f"If the card has {more} more to give, raise {flag} by that share of it, {purpose}."
    card = cards.inferred_card_bytes(case)
    if card and now * card + more_bytes <= cards.largest_budget_bytes(card):
        fraction = case.figures["suggested_fraction"] = round_up(now + more_bytes / card)
        return (
            f"Raise to {flag} {fraction:.2f}, {purpose}. By the log's figures, the card has at"
            f" least {card / GIB:.0f} GiB."
        )
    least_card = gib((more_bytes + HEADROOM_BYTES) / (1 - now))
    return (
        f"On a card of {least_card} or more, raise {flag} from {now:g}, by {gib(more_bytes)} as a"
        f" share of the card, {purpose}."
    )


def lower_fraction(case: Evidence) -> str:
    """Advise lowering the fraction by the size of the failed allocation, plus a margin."""
    flag, figures = _settings(case).fraction, case.figures
    if not flag:
        return ""
    total, fraction = figures.get("total_bytes"), figures.get("fraction")
    cost = "Do not raise it: this memory comes from outside the cache. Costs some KV cache."
    if case.start.engine == TENSORRT:  # its fraction is of what the weights leave
        return f"Lower {flag} (0.9 by default) a tenth at a time. Costs some KV cache."
    if not total or total < 0:
        return f"Lower {flag} a few hundredths at a time. {cost}"
    step = round_up((figures.get("tried_bytes", 0) + cards.margin_bytes(total)) / total)
    if step >= (fraction or 1) or step * total >= figures.get("kv_cache_bytes", total):
        return ""
    if not fraction:
        return f"Lower {flag} by {step:.2f}, which frees {gib(step * total)}. {cost}"
    lower = figures["suggested_fraction"] = round_down(fraction - step)
    return f"Lower the fraction from {fraction:g}: {flag} {lower:.2f}. {cost}"


def more_overhead(case: Evidence) -> str:
    """Advise Ollama's reserve. It has no fraction, and places layers by an estimate."""
    if case.start.engine != OLLAMA:
        return ""
    return (
        f"Ollama's estimate was too low: set OLLAMA_GPU_OVERHEAD={2 * GIB} (bytes) or more, so that"
        " it leaves that much free on each GPU. Some layers may move to the CPU."
    )


def smaller_nccl_buffers(case: Evidence) -> str:
    if _library(case) != libraries.NCCL:
        return ""
    return (
        "NCCL's buffers are outside the engine's budget. NCCL_MAX_NCHANNELS=4 and"
        " NCCL_NVLS_ENABLE=0 shrink them. May slow the traffic between GPUs."
    )


def defragment(case: Evidence) -> str:
    idle, tried = case.figures.get("idle_bytes", 0), case.figures.get("tried_bytes", 0)
    if idle < max(2 * tried, GIB):
        return ""
    platform = "HIP" if _library(case) == libraries.ROCM else "CUDA"
    return (
        f"PyTorch held {gib(idle)} in pieces too small to use: set"
        f" PYTORCH_{platform}_ALLOC_CONF=expandable_segments:True (not with vLLM's sleep mode)."
    )


def eager(case: Evidence) -> str:
    flag = _settings(case).eager
    if not flag or "eager" in case.start.words:
        return ""
    graphs = case.figures.get("graph_bytes")
    saving = f"the {gib(graphs)}" if graphs else "the memory"
    return f"{flag} saves {saving} of CUDA graphs. Costs decoding speed."


def multimodal(case: Evidence) -> str:
    if case.start.engine != VLLM:
        return ""
    return (
        """For a multimodal model, --limit-mm-per-prompt '{"image":1,"video":0}' shrinks the"""
        " activation peak. Clients can then send no more than that."
    )


def fewer_sequences(case: Evidence) -> str:
    flag = _settings(case).sequences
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
    flag, tokens = _settings(case).step, case.figures.get("step_tokens")
    if "v0" in case.start.words:
        return (
            f"Lower {_settings(case).context}, which sets the activation peak in this version."
            " Clients are affected: longer requests are refused."
        )
    if tokens:
        return (
            f"Set {flag} {int(tokens) // 2} (it was {tokens}), and --max-input-tokens no higher."
            " Clients are affected: longer prompts are refused."
        )
    return flag and f"Halve {flag}, which sets the activation peak. Long prompts start later."


def fp8_cache(case: Evidence) -> str:
    flag = _settings(case).small_cache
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
    flag = _settings(case).context
    if not flag:
        return ""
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
    if case.start.runs_on_ggml:
        return "Use a smaller quantization of the model (Q4_K_M, say). Costs some accuracy."
    if method := case.start.words.get("quantization"):
        four_bits = f"Quantize further ({_FOUR_BITS}): saves up to half. Costs some accuracy."
        return four_bits if method.lower().endswith(("fp8", "int8", "eetq")) else ""
    weights, short = case.figures.get("weights_bytes", 0), case.figures.get("short_bytes", 0)
    if 0 < weights * 0.75 < short:
        return ""  # it would be short even with 4-bit weights
    how, saving = _settings(case).small_weights, "about half"
    if 0 < weights / 2 < short:
        how = f"{_FOUR_BITS}, as 8 bits save too little"
        saving = f"up to {gib(weights * 0.75)}"
    elif weights >= GIB:
        saving = f"about {gib(weights / 2)}"
    return f"Quantize the weights ({how}): saves {saving} if they are 16-bit. Costs some accuracy."


def fewer_layers(case: Evidence) -> str:
    flag, layers = _settings(case).layers, case.figures.get("gpu_layers")
    below = f" below {layers}" if layers else ""
    return flag and f"Lower {flag}{below}: the rest run on the CPU, more slowly."


def more_gpus(case: Evidence) -> str:
    flag = _settings(case).split.format(int(case.figures.get("tensor_parallel_size", 1)) * 2)
    cost = "Takes those GPUs from other work."
    return flag and f"Split the model over more GPUs: {flag}. {cost}"
