"""Adds one message to what is known about its start."""

import math
from dataclasses import replace

from gpuledger.engines.messages import (
    LLAMA,
    OLLAMA,
    VLLM,
    Role,
    StartStage,
    libraries,
    llama,
    unknown,
    vllm,
)
from gpuledger.explain.log.scanner import Sighting
from gpuledger.explain.log.starts import LoggedStart, Mark

# These add to the latest start, and never show that a new one has begun.
ASIDES = (Role.SIGN, Role.EXCEPTION, Role.SUSPECT, Role.STOPPING, Role.DIED, Role.GAVE_UP)

_MOST_PARTS = 256
_SUMS = ("weights_bytes", "kv_cache_bytes", "state_bytes")


def record(start: LoggedStart, seen: Sighting, mark: Mark) -> None:
    message = seen.message
    _name_engine(start, seen)
    if message.role not in ASIDES:
        if seen.process.startswith("EngineCore"):
            start.core = start.core or seen.process
        if not start.last:
            start.began = start.settled = mark
    match message.role:
        case Role.OPENS | Role.EARLY | Role.PROGRESS:
            _record_progress(start, seen, mark)
        case Role.TRAFFIC if not start.error and start.stage is not StartStage.ASLEEP:
            start.place = StartStage.SERVING
            start.figures |= message.read(seen.text)[0]
        case Role.PLACE if not start.error:
            start.place = message.stage
        case Role.PLACE if message.is_late:
            start.place = max(start.stopped_at, message.stage) if start.is_ready else message.stage
        case Role.ERROR:
            _record_error(start, seen, mark)
        case Role.SUSPECT if not start.error:
            _record_suspect(start, seen, mark)
        case _:
            _record_ending(start, seen)


def _record_ending(start: LoggedStart, seen: Sighting) -> None:
    match seen.message.role:
        case Role.EXCEPTION if not start.exception and "except " not in seen.quote.before:
            start.exception = replace(seen, text="")
        case Role.STOPPING:
            start.is_stopping = True
        case Role.DIED if not start.is_stopping:
            _record_death(start, seen)
        case Role.GAVE_UP:
            start.gave_up = True
            if start.exception and seen.message.is_in(str(start.exception.quote)):
                start.exception = None


def _name_engine(start: LoggedStart, seen: Sighting) -> None:
    """Prefer a message to a sign, as engines import each other's code, and Ollama to llama.cpp."""
    is_guess = seen.message.role is Role.SIGN
    if {start.engine, seen.engine} == {LLAMA, OLLAMA}:
        start.engine, start.is_engine_guessed = OLLAMA, False
    elif seen.engine and (not start.engine or (start.is_engine_guessed and not is_guess)):
        is_ollama = seen.engine == LLAMA and "ollama" in seen.source
        start.engine, start.is_engine_guessed = OLLAMA if is_ollama else seen.engine, is_guess
    elif not start.engine and seen.process.startswith(vllm.PROCESSES):
        start.engine = VLLM


def _record_death(start: LoggedStart, seen: Sighting) -> None:
    stage = seen.message.stage
    if not start.error and stage is StartStage.SERVING:
        start.place = max(start.place, stage)
    elif stage is StartStage.BEGUN:
        start.stage = max(start.stage, stage)
    if not start.death:
        start.death = replace(seen, text="")
        if start.is_ready:
            start.exception = None  # it was a request's, which the engine survived


def _record_suspect(start: LoggedStart, seen: Sighting, mark: Mark) -> None:
    verdict = unknown.judge(*seen.quote)
    if verdict is unknown.Judgement.GPU_FAILURE:
        _record_error(start, seen, mark)
    elif verdict is not unknown.Judgement.NOTHING:
        start.doubt = start.doubt or replace(seen, text="")


def _record_error(start: LoggedStart, seen: Sighting, mark: Mark) -> None:
    message, figures = seen.message, seen.message.read(seen.text)[0]
    if start.error and start.error.message is unknown.SUSPECT:
        start.error = None  # a known message says more
    if start.error and start.error.message.error != message.error:
        return
    if start.error and seen.raised:
        start.error = replace(start.error, raised=True)
    if start.error and not _is_fuller(start, seen, figures):
        return
    if message.error == "oom" and not start.error:
        start.figures.pop("free_bytes", None)  # what was free at launch
    in_sleep_allocator = "cumem_allocator" in seen.text[:200]
    if message.stage > StartStage.BEGUN or start.stopped_at < message.stage:
        start.place = message.stage
    elif in_sleep_allocator and start.stopped_at in (StartStage.UNKNOWN, StartStage.SERVING):
        start.place = StartStage.ASLEEP
    start.figures |= figures
    start.processes = libraries.processes(seen.text) or start.processes
    if not start.error:
        start.error = start.last = replace(seen, text="")
        start.settled = mark
        if start.stage >= StartStage.SERVING:
            start.began = mark  # its start-up ended long ago, and must not overlap later starts


def _is_fuller(start: LoggedStart, seen: Sighting, figures: dict[str, float]) -> bool:
    """Whether a repeat of an error has figures that should replace the earlier ones.

    Each rank reports its own GPU. The one that rules is the GPU that left its rank the least.
    """
    if "free_bytes" not in figures or "free_bytes" not in start.figures:
        return "tried_bytes" not in figures.keys() & start.figures.keys()
    room, earlier = _room(figures), _room(start.figures)
    if figures.get("budget_bytes") and start.figures.get("budget_bytes"):
        # One fraction serves all ranks, whatever their cards' sizes.
        room, earlier = room / figures["budget_bytes"], earlier / start.figures["budget_bytes"]
    is_same_gpu = "gpu" in figures and figures["gpu"] == start.figures.get("gpu")
    if room == earlier or is_same_gpu:
        return False
    if room > earlier:
        start.fullest = start.fullest or (start.error.process if start.error else "")
        return False
    start.fullest, start.processes = seen.process, {}
    start.figures.pop("own_bytes", None)
    return True


def _room(figures: dict[str, float]) -> float:
    return figures["free_bytes"] + figures.get("torch_bytes", 0)


def _record_progress(start: LoggedStart, seen: Sighting, mark: Mark) -> None:
    figures, words = seen.message.read(seen.text)
    stage = seen.message.stage
    goes_on = stage is StartStage.SERVING or seen.message is llama.RETRYING
    if start.error and not start.error.raised and goes_on:
        start.error = None  # it was a warning, or the engine found another way
    if start.error:
        if start.runs_on_ggml:
            start.figures |= figures  # it may go on with fewer layers
        return
    if "model" in words and start.words.get("model", words["model"]) != words["model"]:
        start.figures, start.words = {}, {}  # those were another engine's arguments
    if "asked_layers" in figures and "gpu_layers" in figures:
        figures["gpu_layers"] = figures["asked_layers"]  # Ollama's estimate then does not count
    if "device" in words:
        start.figures |= _over_gpus(start, words.pop("device"), figures)
    elif seen.message.is_pool:
        start.figures |= _over_pools(start, seen, figures)
    elif _rules(start, seen, figures):
        start.figures |= figures
    start.words |= words
    if start.stage < StartStage.SERVING:
        start.settled, start.last = mark, replace(seen, text="")
    if "kv_cache_bytes" in figures:
        start.sizing = start.sizing or start.last
    if stage is StartStage.SERVING:
        start.death = start.doubt = None
    start.stage = stage if stage >= StartStage.SERVING else max(stage, start.stage)
    start.place, start.exception = StartStage.UNKNOWN, None


def _rules(start: LoggedStart, seen: Sighting, figures: dict[str, float]) -> bool:
    """Whether these figures replace the earlier ones."""
    if figures.get("model_layers", math.inf) < start.figures.get("model_layers", 0) - 1:
        return False  # they are a draft model's
    cache, least = figures.get("kv_cache_bytes"), start.figures.get("kv_cache_bytes")
    if cache is None:
        return True
    # Every rank gets the smallest rank's cache size.
    _part(start, seen.process)["kv_cache_bytes"] = cache
    _note_fullest(start, "kv_cache_bytes")
    return least is None or cache <= least


def _note_fullest(start: LoggedStart, name: str) -> None:
    """Note the rank with the least of this figure, if the ranks differ."""
    sizes = {rank: part[name] for rank, part in start.parts.items() if name in part}
    if len(set(sizes.values())) > 1:
        start.fullest = min(sizes, key=sizes.__getitem__)


def _part(start: LoggedStart, name: str) -> dict[str, float]:
    is_kept = name in start.parts or len(start.parts) < _MOST_PARTS
    return start.parts.setdefault(name, {}) if is_kept else {}


def _over_gpus(start: LoggedStart, gpu: str, figures: dict[str, float]) -> dict[str, float]:
    """Add up figures that are logged for each GPU."""
    _part(start, gpu).update(figures)
    return {name: sum(part.get(name, 0) for part in start.parts.values()) for name in figures}


def _over_pools(start: LoggedStart, seen: Sighting, figures: dict[str, float]) -> dict[str, float]:
    """Add up a rank's models and pools, and return the figures of the fullest rank."""
    # vLLM's first rank may have no tag, so its lines add up only where there is no other rank.
    is_alone = "draft" in start.words and start.figures.get("tensor_parallel_size") == 1
    own = _part(start, seen.process)
    for name, value in figures.items():
        if name in _SUMS and (seen.engine != VLLM or is_alone):
            own[name] = own.get(name, 0) + value
        elif name == "free_after_bytes":
            own[name] = value
        else:
            own[name] = max(value, own.get(name, value))
    _note_fullest(start, "free_bytes")
    return {
        name: (max if name == "weights_bytes" else min)(
            part[name] for part in (own, *start.parts.values()) if name in part
        )
        for name in figures
    }
