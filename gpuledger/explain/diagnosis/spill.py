"""Layers that llama.cpp or Ollama left on the CPU. Nothing fails, but every answer is slower."""

from gpuledger.explain.diagnosis import levers
from gpuledger.explain.diagnosis.evidence import Evidence
from gpuledger.explain.diagnosis.settings import settings_of
from gpuledger.explain.report import gib


def warning(case: Evidence) -> str:
    """Say how much of the model is on the CPU, and why. Empty if none of it is."""
    figures = case.figures
    if not case.start.has_spilled:
        return ""
    on_gpu, layers = figures["gpu_layers"], figures["model_layers"]
    what = f"Only {on_gpu} of {layers} layers are on the GPU, and the rest run slowly on the CPU"
    if on_gpu >= layers:
        what = f"Parts of {figures['split_layers']} of {layers} layers run slowly on the CPU"
    if _is_by_choice(case):
        return f"{what}, as {settings_of(case.start.engine).layers} is {on_gpu}."
    sizes = []
    if "required_bytes" in figures:
        sizes.append(f"it needed {gib(figures['required_bytes'])}")
    if "available_bytes" in figures:
        of_card = f" of {gib(figures['capacity_bytes'])}" if "capacity_bytes" in figures else ""
        sizes.append(f"{gib(figures['available_bytes'])} was free{of_card}")
    return f"{what}: {', and '.join(sizes)}." if sizes else f"{what}."


def advice(case: Evidence) -> list[str]:
    """Say how to get the whole model onto the GPU, cheapest first."""
    figures = case.figures
    if not case.start.has_spilled:
        return []
    required, available = figures.get("required_bytes"), figures.get("available_bytes")
    unset = f"If {settings_of(case.start.engine).layers} is set, raise or remove it."
    evict = f"{levers.FIND_NEIGHBOURS}, and stop what is not needed. Then load the model again."
    shrink = [levers.shorter_context(case, None), levers.fp8_cache(case), levers.quantization(case)]
    if required is None or available is None:
        unseen = "" if figures["gpu_layers"] else "Check that the engine sees the GPU at all."
        return [step for step in (unseen, unset, evict, *shrink) if step]
    if required <= available and _is_by_choice(case):
        return [unset]
    would_fit_alone = required <= figures.get("capacity_bytes", required)
    return [step for step in (evict if would_fit_alone else "", *shrink) if step]


def _is_by_choice(case: Evidence) -> bool:
    return case.figures.get("asked_layers") == case.figures["gpu_layers"]
