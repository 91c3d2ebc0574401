"""Describes the starts that did not fail for want of GPU memory: whether they ran, and how well."""

from collections.abc import Sequence

from gpuledger.engines.messages import StartStage, libraries, sglang, unknown, vllm
from gpuledger.explain.diagnosis import levers, spill
from gpuledger.explain.diagnosis.evidence import Evidence, movements, names
from gpuledger.explain.log.starts import LoggedStart
from gpuledger.explain.report import gib, steps, table, wrap

_KILLS = (vllm.WORKER_VANISHED, sglang.CHILD_KILLED, libraries.KILLED)
_LOOK_FOR_A_KILL = "look for a kill by the host's OOM killer (`dmesg`) or by a probe"


def trouble(start: LoggedStart) -> tuple[bool, float | None]:
    """Return what went wrong without a failure: a crash, or the size of a model that spilled."""
    spilled_layers = start.figures["model_layers"] if start.has_spilled else None
    return bool(start.death) and start.is_ready and not start.kind, spilled_layers


def has_news(case: Evidence) -> bool:
    return bool(case.budget_rows()) or case.start.is_ready or case.start.has_spilled


def failed_to_start(start: LoggedStart) -> bool:
    return start.gave_up or (bool(start.death) and not start.is_ready)


def json_fields(case: Evidence) -> dict[str, object]:
    return {
        "source": case.start.name or None,
        "ready": case.start.is_ready,
        "crashed": bool(case.start.death),
        "figures": case.figures,
        "warnings": _warnings(case),
        "advice": _advice(case),
    }


def lines(case: Evidence, width: int) -> list[str]:
    figures = case.figures
    outcome = "started" if case.start.is_ready else "was still starting where its lines end"
    sentences = [f"{case.start.name or 'The engine'} {outcome}."]
    # Tokens over length is not the concurrency of a model with sliding windows or state layers.
    tokens, concurrency, length = map(
        figures.get, ("kv_cache_tokens", "concurrency", "max_model_len")
    )
    holds = [f"{tokens:,} tokens"] if tokens else []
    if concurrency and length:
        holds.append(f"{concurrency:.2f} requests of {length:,}")
    if holds:
        sentences.append(f"Its KV cache holds {': '.join(holds)}.")
    sentences += filter(None, [case.fullest_sentence(), *_warnings(case)])
    return (
        wrap(" ".join(sentences), width) + table(case.budget_rows()) + steps(_advice(case), width)
    )


def _warnings(case: Evidence) -> list[str]:
    """Say what it lost without failing."""
    race = ""
    if case.audit.has_lost_cache:
        lost = case.audit.lost_bytes
        loss = f"lost about {gib(lost)} of cache" if lost else "probably lost cache"
        race = f"During its start {movements(case.audit.takers)}, so it {loss}."
    elif case.rivals and not case.clean:
        race = f"It overlapped {names(case.rivals)}, so on a shared GPU it may have lost cache."
    return list(filter(None, [spill.warning(case), race]))


def _advice(case: Evidence) -> list[str]:
    return [levers.IN_TURN] * case.audit.has_lost_cache + spill.advice(case)


def remark(start: LoggedStart) -> str:
    """Say how a start or an engine ended, if the cause was not plainly GPU memory."""
    who = start.name or "The engine"
    if start.doubt:
        is_host = unknown.judge(*start.doubt.quote) is unknown.Judgement.HOST_FAILURE
        what = (
            "The host's memory ran short, which no GPU setting cures"
            if is_host
            else "An allocation failed, at an unknown stage and perhaps not on the GPU"
        )
        died = f"{who} died after it had started. " if start.is_ready and start.death else ""
        return f"{died}{what}: `{start.doubt.quote}`"
    if failed_to_start(start):
        return _unexplained(start, who)
    if not start.death:
        return ""
    died = f"{who} died after it had started, with no GPU memory error"
    if start.death.message in _KILLS:
        return f"{died}: `{start.death.quote}` A process vanished, so {_LOOK_FOR_A_KILL}."
    return f"{died}: `{(start.exception or start.death).quote}`"


def _unexplained(start: LoggedStart, who: str) -> str:
    failed = f"{who} failed to start, but the log shows no GPU memory error"
    if start.death and start.death.message in _KILLS:
        return f"{failed}. A process vanished, so {_LOOK_FOR_A_KILL}."
    if last_words := start.exception or start.death:
        return f"{failed}: `{last_words.quote}`"
    if start.stage is StartStage.UNKNOWN:
        return (
            f"Not enough to tell. {who} failed to start, but this is only its last message, which"
            " is the same for every cause. Give the lines above it, from the launch."
        )
    return f"{failed}. Look at the first traceback in the lines above its last message."


def conclusion(others: Sequence[Evidence]) -> str:
    """Sum up a log in which nothing failed."""
    if not others:
        return (
            "No GPU memory failure was found. If an engine did fail, give its whole output, stdout"
            " and stderr, from its launch."
        )
    if any(map(_warnings, others)):
        return ""
    if all(case.start.is_ready for case in others):
        return "Nothing failed for want of GPU memory."
    return (
        "No GPU memory error is in the log, but it ends before start-up does. If the engine"
        f" vanished, {_LOOK_FOR_A_KILL}."
    )
