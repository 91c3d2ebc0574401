"""Writes plans for a terminal, and as JSON."""

import shlex
from collections.abc import Iterator, Sequence
from typing import TypedDict

from gpuledger.explain.report import Row, gib, table, wrap
from gpuledger.gpus.model import Gpu
from gpuledger.planning.advice import load
from gpuledger.planning.outcome import EnginePlan
from gpuledger.planning.redaction import shown
from gpuledger.planning.vllm.footprint import Footprint
from gpuledger.text import plain
from gpuledger.units import MIB

_WIDTH = 79
_VERDICTS = {True: "fits", False: "does not fit", None: "may or may not fit"}


class PlanDocument(TypedDict):
    name: str
    gpus: list[str | int]
    basis: str | None
    weights_bytes: int | None
    overhead_bytes: int | None
    margin_bytes: int | None
    kv_cache_bytes: int | None
    max_concurrency: float | None
    needed_bytes: int | None
    fraction: float | None
    fits: bool | None
    advice: list[str]
    reason: str | None
    requests: int
    max_model_len: int | None
    flags: list[str]
    notes: list[str]


def document(plan: EnginePlan) -> PlanDocument:
    footprint = plan.footprint
    return PlanDocument(
        name=plan.wish.name,
        gpus=[card.uuid or card.index for card in plan.cards],
        basis=footprint.basis if footprint else None,
        weights_bytes=plan.weights_bytes,
        overhead_bytes=plan.overhead_bytes,
        margin_bytes=footprint.margin_bytes if footprint else None,
        kv_cache_bytes=plan.kv_cache_bytes,
        max_concurrency=plan.max_concurrency,
        needed_bytes=plan.needed_bytes,
        fraction=plan.fraction,
        fits=plan.fits,
        advice=list(plan.advice),
        reason=plan.reason,
        requests=plan.wish.requests,
        max_model_len=footprint.deployment.context_tokens if footprint else None,
        flags=list(plan.flags),
        notes=list(plan.notes),
    )


def lines(plans: Sequence[EnginePlan], *, names_gpus: bool, by_uuid: bool) -> Iterator[str]:
    """Describe each engine, and then give once the notes that all share."""
    planned = [plan.notes for plan in plans if plan.footprint] or [()]
    common = [note for note in planned[0] if all(note in notes for notes in planned)]
    for number, plan in enumerate(plans):
        yield from [""] * bool(number)
        yield from _engine(plan, [note for note in plan.notes if note not in common])
        if plan.fits:
            options = ["--name", plan.wish.name] * (len(plans) > 1)
            cards = [card.uuid if by_uuid else str(card.index) for card in plan.cards]
            options += ["--gpus", ",".join(cards)] * names_gpus
            yield from ("Run:", plain(f"  {_command(plan, options)}"))
    yield from [""] * bool(common)
    for note in common:
        yield from wrap(note, _WIDTH)


def _engine(plan: EnginePlan, notes: list[str]) -> Iterator[str]:
    footprint = plan.footprint
    basis = f" ({footprint.basis})" if footprint else ""
    yield from wrap(
        f"{plan.wish.name} {_VERDICTS[plan.fits]} {_where(plan.offer.cards)}{basis}", _WIDTH
    )
    if plan.reason:
        yield from wrap(plan.reason, _WIDTH, "  ")
    rows = _rows(plan, footprint) if footprint else [("its size", plan.budget_bytes)]
    yield from table(rows)
    if footprint and plan.fits and not plan.wish.share:
        most = footprint.requests_in(plan.offer.room_bytes)
        if most > max(plan.wish.requests, plan.max_concurrency or 0):
            notes = [f"There is room for up to --requests {most}.", *notes]
    for note in notes:
        yield from wrap(note, _WIDTH, "  ")
    yield from ["What to do, cheapest first:"] * bool(plan.advice)
    for number, step in enumerate(plan.advice, 1):
        yield from wrap(step, _WIDTH, f"  {number}. ")


def _where(cards: Sequence[Gpu]) -> str:
    kind = " ".join(filter(None, [gib(cards[0].capacity_bytes), cards[0].name]))
    return f"on {', '.join(card.label for card in cards)} of {kind}"


def _rows(plan: EnginePlan, footprint: Footprint) -> list[Row]:
    """The budget's arithmetic. With the user's own size, the cache is what the rest leaves."""
    rows: list[Row] = [
        ("weights", plan.weights_bytes or 0),
        ("activations, CUDA graphs and libraries", plan.overhead_bytes or 0),
    ]
    if plan.kv_cache_bytes is None or plan.needed_bytes is None:
        return rows
    if plan.max_concurrency is None:
        rows.append(("KV cache", 0))
    else:
        tokens = footprint.deployment.context_tokens
        holds = f"{plan.max_concurrency:.2f} requests of {tokens:,} tokens"
        rows.append((f"KV cache, for {holds}", plan.kv_cache_bytes))
    share = f", {plan.fraction:g} of the card" if plan.fraction else ""
    if plan.is_own_size:
        wanted = load(footprint, plan.wish.requests) if footprint.blocks_for(1) else "the model"
        needed = f"needed for {wanted}, with a margin of {gib(footprint.margin_bytes)}"
        rows += [(f"= its own budget{share}", plan.budget_bytes), (needed, plan.needed_bytes)]
    else:
        rows.append(("margin", footprint.margin_bytes))
        rows.append((f"= budget{share}" if plan.cards else "= needed", plan.budget_bytes))
    if not plan.cards:
        rows.append(("room, after CUDA contexts and the card's margin", plan.offer.room_bytes))
    return rows


def _command(plan: EnginePlan, options: list[str]) -> str:
    if plan.footprint is None:
        options = [*options, "--memory", f"{plan.budget_bytes // MIB}MiB"]
    return f"{shlex.join(['gpuledger', 'run', *options])} -- {shown(plan.wish.command, plan.flags)}"
