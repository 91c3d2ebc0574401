"""Decides whether a neighbour is why an engine found too little room for its cache."""

import math
from dataclasses import replace

from gpuledger.engines.messages import StartStage
from gpuledger.explain.diagnosis import levers
from gpuledger.explain.diagnosis.evidence import Evidence, LedgerEvidence, movements, names
from gpuledger.explain.log.starts import LoggedStart
from gpuledger.explain.report import Diagnosis, gib
from gpuledger.units import GIB

NEIGHBOUR = "a neighbour's"
_CHARGED = "The engine counts what others allocate while it starts as its own."
_COUNTS_ALL = "This version of vLLM counts all that others hold on the card against its fraction."
_UPGRADE = "If the card is shared, upgrade to vLLM 0.10 or later, which counts only its own use."
# The most that an engine holds outside PyTorch: before it profiles, and after, with NCCL's buffers.
_MOST_CONTEXT_BYTES = 2 * GIB
_MOST_NON_TORCH_BYTES = 4 * GIB
# What an engine may hold beyond its logged weights and cache: context, activations and graphs.
_UNLOGGED_BYTES = 3 * GIB
# What a neighbour may load in the second or two before the daemon lists an unwrapped engine.
_UNWATCHED_BYTES = 3 * GIB


def weigh(case: Evidence, alone: Diagnosis, short_bytes: float | None) -> Diagnosis:
    """Decide whether a neighbour caused the shortfall. `alone` is the diagnosis if none did."""
    if resident := _resident_neighbour(case, alone, short_bytes):
        return resident
    if case.audit.takers:
        return _race_in_the_audit(case, alone, short_bytes)
    if case.audit.verdict in ("clean", "corrected", "disturbed"):
        return replace(alone, observed=True, cause=[*alone.cause, case.audit_sentence()])
    if case.rivals:
        return _race_in_the_log(case, alone, short_bytes)
    if "counts_neighbours" in case.start.words:
        first, *rest = [*filter(None, alone.advice), ""]
        return replace(alone, cause=[*alone.cause, _COUNTS_ALL], advice=[first, _UPGRADE, *rest])
    non_torch = case.figures.get("non_torch_bytes", 0)
    if non_torch > max(_MOST_NON_TORCH_BYTES, short_bytes or 0):
        sign = (
            f"Its {gib(non_torch)} of non-torch memory is far more than an engine has of its own."
        )
        cause = [alone.cause[0], sign, _CHARGED]
        return Diagnosis(NEIGHBOUR, False, cause, [levers.IN_TURN, *alone.advice], alone.rows)
    cause = [
        *alone.cause,
        case.audit_sentence() or "The log shows no sign of a neighbour.",
        "The alternative is a race with another process that allocated during the start. If the"
        " same settings sometimes work, suspect that, and start engines with `gpuledger run`.",
    ]
    return replace(alone, cause=cause)


def _race_in_the_audit(case: Evidence, alone: Diagnosis, short_bytes: float | None) -> Diagnosis:
    audit = case.audit
    taken = case.figures["neighbour_bytes"] = audit.taken_bytes
    cause = [alone.cause[0], f"During this start {movements(audit.takers)}.", _CHARGED]
    unexplained = (short_bytes or 0) - taken
    if unexplained >= (_UNWATCHED_BYTES if audit.is_unwrapped else 0):
        cause.append(f"Even without that it would be {gib(unexplained)} short.")
        return replace(alone, observed=True, cause=cause)
    advice = [levers.RETRY]
    if audit.is_unwrapped:
        advice = [levers.IN_TURN]
    elif not all(taker["lease"] for taker in audit.takers):
        advice.append("Start the neighbour with `gpuledger run --` too, so that it waits.")
    if unexplained >= 0:
        cause.append("More was probably taken before gpuledger first saw this engine.")
    return Diagnosis(NEIGHBOUR, unexplained < 0, cause, advice, alone.rows)


def _resident_neighbour(
    case: Evidence, alone: Diagnosis, short_bytes: float | None
) -> Diagnosis | None:
    """Weigh what was on the card before an old vLLM started."""
    figures = case.figures
    own = figures.get("weights_bytes", figures.get("peak_bytes"))
    if own is None or "initial_bytes" not in figures:
        return None
    held = figures["initial_bytes"] - own
    if held <= _MOST_CONTEXT_BYTES:
        return None
    figures["neighbour_bytes"] = held
    cause = [
        alone.cause[0],
        f"{gib(figures['initial_bytes'])} of the card was in use before it measured itself, of"
        f" which about {gib(held)} was a neighbour's.",
        _COUNTS_ALL,
    ]
    if (still := (short_bytes or 0) - held) >= 0:
        cause.append(f"Even without that it would be {gib(still)} short.")
        return replace(alone, observed=True, cause=cause, advice=[*alone.advice, _UPGRADE])
    advice = [
        levers.higher_fraction(case, held, "which adds the neighbour's share to its own"),
        _UPGRADE,
        f"{levers.FIND_NEIGHBOURS}, and stop, shrink or move the neighbour.",
    ]
    return Diagnosis(NEIGHBOUR, True, cause, advice, alone.rows)


def _logged_bytes(rival: LoggedStart) -> float:
    """Return a start's weights and cache, or infinity if its log does not bound them."""
    figures = Evidence(rival, [], LedgerEvidence()).figures
    weights = figures.get("consumed_bytes", figures.get("weights_bytes", math.inf))
    cache = figures.get("kv_cache_bytes", math.inf if rival.stage >= StartStage.CACHING else 0)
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
    return Diagnosis(NEIGHBOUR, False, cause, advice, alone.rows)
