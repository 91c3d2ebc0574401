"""One engine's plan: its budget, what that gives, and whether it is enough."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuledger.engines.parsing.shares import spell
from gpuledger.engines.vllm import Vllm
from gpuledger.explain.report import gib
from gpuledger.gpus.model import Gpu
from gpuledger.planning import advice
from gpuledger.planning.candidate import Fitting, Wish, fraction_up, step_down, step_up
from gpuledger.planning.vllm import releases
from gpuledger.planning.vllm.footprint import Footprint


class Offer(NamedTuple):
    """What the cards have for an engine."""

    cards: tuple[Gpu, ...]
    wanted_count: int
    room_bytes: int  # the largest budget that leaves the other engines their least
    budget_bytes: int | None  # None if it could not be placed


@dataclass(frozen=True)
class EnginePlan:
    """Sizes are for one GPU. None stands for a figure that cannot be worked out."""

    wish: Wish
    offer: Offer
    footprint: Footprint | None
    fits: bool | None
    budget_bytes: int
    is_own_size: bool = True
    weights_bytes: int | None = None
    overhead_bytes: int | None = None
    kv_cache_bytes: int | None = None
    max_concurrency: float | None = None
    needed_bytes: int | None = None
    fraction: float | None = None
    flags: tuple[str, ...] = ()  # to add to its command
    reason: str | None = None  # which memory is short, or why that is not known
    advice: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def cards(self) -> tuple[Gpu, ...]:
        return () if self.offer.budget_bytes is None else self.offer.cards


def assess(wish: Wish, fitting: Fitting, offer: Offer) -> EnginePlan:
    if fitting.footprint is None:
        return _sized_by_user(wish, fitting.least_bytes, offer)
    footprint, card, is_own = fitting.footprint, offer.cards[0], fitting.own_bytes is not None
    notes = _notes(footprint, wish.requests)
    if is_own and (shorter := advice.fitted_context(footprint, wish.requests, fitting.least_bytes)):
        footprint, tokens = shorter, shorter.deployment.context_tokens
        notes.append(f"--max-model-len auto may cut the context, to no less than {tokens:,}.")
    needed_bytes = footprint.needed_bytes(wish.requests)
    if not is_own and (wish.size or footprint.deployment.settings.fraction):
        notes.append("Its own size is too small for the cache that its flags fix, and is replaced.")
    budget_bytes = offer.budget_bytes or fitting.least_bytes
    if not is_own and budget_bytes <= step_up(needed_bytes, card):
        budget_bytes = needed_bytes
    kept_bytes = budget_bytes - (0 if is_own else footprint.margin_bytes)
    blocks = footprint.blocks_in(kept_bytes)
    stage, cache_bytes = footprint.tightest(blocks)
    if footprint.fixed_blocks is None and footprint.blocks_for(1):
        cache_bytes = max(0, kept_bytes - stage.fixed_bytes)
    is_known = footprint.unknown is None
    plan = EnginePlan(
        wish,
        offer,
        footprint,
        fits=True,
        budget_bytes=budget_bytes,
        is_own_size=is_own,
        weights_bytes=stage.weights_bytes,
        overhead_bytes=stage.overhead_bytes,
        kv_cache_bytes=cache_bytes if is_known else None,
        max_concurrency=footprint.concurrency(blocks),
        needed_bytes=needed_bytes if is_known else None,
        notes=tuple(notes),
    )
    if is_own and not wish.size:
        plan = replace(plan, fraction=footprint.deployment.settings.fraction)
    elif is_own or (is_known and offer.budget_bytes is not None):
        fraction = fraction_up(budget_bytes, card)
        plan = replace(plan, fraction=fraction, flags=(Vllm.flag, spell(fraction)))
    return _judged(plan, footprint)


def _judged(plan: EnginePlan, footprint: Footprint) -> EnginePlan:
    offer, requests = plan.offer, plan.wish.requests
    if problem := _too_few_cards(offer):
        return replace(plan, fits=False, reason=problem, advice=(advice.FEWER_GPUS,))
    is_placed = offer.budget_bytes is not None
    limit_bytes = plan.budget_bytes if is_placed else step_down(offer.room_bytes, offer.cards[0])
    if not is_placed and plan.is_own_size and footprint.needed_bytes(requests) <= limit_bytes:
        fraction = spell(fraction_up(limit_bytes, offer.cards[0]))
        lower = (
            f"Lower it to {Vllm.flag} {fraction} or less, or let the plan choose, with --resize."
        )
        return replace(plan, fits=False, reason=_above_room(plan), advice=(lower,))
    if not is_placed and plan.is_own_size:
        limit_bytes = min(limit_bytes, plan.budget_bytes)
    if reason := advice.shortage(footprint, requests, limit_bytes):
        steps = advice.levers_for(footprint, requests, limit_bytes, offer.room_bytes)
        return replace(plan, fits=False, reason=reason, advice=tuple(steps))
    if footprint.unknown:
        reason = f"Its KV cache cannot be worked out: {footprint.unknown}."
        return replace(plan, fits=None, reason=reason, advice=(advice.TRY_IT,))
    return plan


def _sized_by_user(wish: Wish, size_bytes: int, offer: Offer) -> EnginePlan:
    """An engine that is not vLLM is only given its room."""
    fits = offer.budget_bytes is not None
    note = "Only its size is checked: what it needs is not known."
    plan = EnginePlan(wish, offer, None, fits, size_bytes, needed_bytes=size_bytes, notes=(note,))
    if fits:
        return plan
    reason = _too_few_cards(offer) or _above_room(plan)
    return replace(plan, reason=reason, advice=("Lower its size, or make room on a card.",))


def _above_room(plan: EnginePlan) -> str:
    return f"Its size, {gib(plan.budget_bytes)}, is above the {gib(plan.offer.room_bytes)} of room."


def _too_few_cards(offer: Offer) -> str | None:
    if len(offer.cards) >= offer.wanted_count:
        return None
    return f"It uses {offer.wanted_count} GPUs of one model, and has {len(offer.cards)}."


def _notes(footprint: Footprint, requests: int) -> list[str]:
    deployment, notes = footprint.deployment, []
    settings = deployment.settings
    if not settings.is_version_known:
        newest = releases.spell(releases.NEWEST)
        notes.append(f"This is for vLLM {newest}. For another release, give --engine-version.")
    elif settings.version[:2] > releases.NEWEST[:2]:
        notes.append(f"The rules are those of vLLM {releases.spell(releases.NEWEST)}.")
    if (most_tokens := deployment.model_tokens) and deployment.context_tokens > most_tokens:
        notes.append(f"vLLM may refuse the context: the model's config allows {most_tokens:,}.")
    if settings.has_lora:
        notes.append("LoRA adapters are not counted.")
    if requests > deployment.sequences:
        notes.append(f"--max-num-seqs lets only {deployment.sequences} requests run at once.")
    layout = footprint.layout
    if layout and not layout.request_blocks:
        notes.append("It keeps no KV cache, so it has no maximum concurrency.")
    if layout and layout.sequence_blocks > (enough := requests * layout.request_blocks + 1):
        saved_bytes = (layout.sequence_blocks - enough) * max(layout.block_bytes)
        notes.append(
            f"With state layers, vLLM wants a block of cache for each of {deployment.sequences}"
            f" sequences. --max-num-seqs {enough} lowers the need by at least {gib(saved_bytes)}."
        )
    return notes
