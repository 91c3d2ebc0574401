"""Lays out the KV cache as vLLM does, in a pool of blocks that groups of layers share.

Layers of one kind form groups of equal size. A block of the pool holds one page for each layer of
one group. A request takes blocks from every group: many for full attention, a window's worth for a
sliding window, and a few for a state.

Example: 20 window layers and 4 full ones make 5 + 1 groups of 4. With 16-token pages, a window of
1,024 and 4,096 tokens in flight, a request of 32,768 tokens takes 5 x 321 + 2,048 blocks.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuledger.planning.model.config import UnknownLayout
from gpuledger.planning.model.layers import (
    AttentionLayer,
    CachedLayer,
    Reach,
    StateLayer,
    cached_layers,
    full_attention,
)
from gpuledger.planning.vllm import releases
from gpuledger.planning.vllm.deployment import Deployment
from gpuledger.planning.vllm.settings import dtype_bytes

_FP8 = ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc")
_DRAFTS_WITHOUT_LAYERS = (None, "ngram", "ngram_gpu", "suffix")


@dataclass(frozen=True)
class CacheLayout:
    block_bytes: tuple[int, ...]  # of one pool block, on a GPU of each pipeline stage
    request_blocks: int  # for one request of the full context; 0 if the model has no cache
    sequence_blocks: int = 0  # the least pool that vLLM starts with: one for each --max-num-seqs

    def blocks_for(self, requests: int) -> int:
        """Return the least pool for this many requests. One block, the null block, holds none."""
        if not self.request_blocks:
            return 0
        return max(requests * self.request_blocks + 1, self.sequence_blocks)


class _Page(NamedTuple):
    """One layer's part of a block."""

    layer: CachedLayer
    stage: int
    tokens: int
    size_bytes: int


def lay_out(deployment: Deployment) -> CacheLayout:
    """Raises UnknownLayout where vLLM follows a rule that is not modelled."""
    settings = deployment.settings
    placed = _placed_layers(deployment)
    if not placed:
        return CacheLayout((0,) * len(deployment.stages), 0)
    groups = _groups(_pages(deployment, placed))
    block_bytes = tuple(
        max(sum(page.size_bytes for page in group if page.stage == stage) for group in groups)
        for stage in range(len(deployment.stages))
    )
    request_blocks = sum(_request_blocks(deployment, group[0]) for group in groups)
    has_state = any(isinstance(layer, StateLayer) for layer, _ in placed)
    sequence_blocks = deployment.sequences if has_state and not settings.is_eager else 0
    return CacheLayout(block_bytes, request_blocks, sequence_blocks)


def _placed_layers(deployment: Deployment) -> list[tuple[CachedLayer, int]]:
    """Return each cache with its pipeline stage."""
    settings, keys = deployment.settings, deployment.keys
    if settings.context_parallel > 1:
        raise UnknownLayout("context parallelism is not modelled")
    if settings.draft_method not in _DRAFTS_WITHOUT_LAYERS and not deployment.uses_mtp:
        raise UnknownLayout("a draft model's weights and cache are not modelled")
    by_layer = cached_layers(keys, deployment.checkpoint.tensors)
    placed = [
        (layer, stage)
        for stage, span in enumerate(deployment.stages)
        for caches in by_layer[span.start : span.stop]
        for layer in caches
    ]
    if deployment.uses_mtp:
        drafts = min(keys.count("mtp_num_hidden_layers"), len(by_layer)) or 1
        placed += [(full_attention(keys), len(deployment.stages) - 1)] * drafts
    is_grouped = settings.groups_layers and deployment.since(releases.LAYER_GROUPS)
    if not settings.has_windows or not (is_grouped or len({layer for layer, _ in placed}) == 1):
        return [(_keeping_all(layer), stage) for layer, stage in placed]
    return placed


def _keeping_all(layer: CachedLayer) -> CachedLayer:
    if isinstance(layer, AttentionLayer) and layer.span_tokens:
        return replace(layer, reach=Reach.ALL, span_tokens=0)
    return layer


def _pages(deployment: Deployment, placed: list[tuple[CachedLayer, int]]) -> list[_Page]:
    """Size each layer's page. With state layers, a page of attention grows to hold one state."""
    kinds = {layer for layer, _ in placed}
    by_token = {k: _token_bytes(deployment, k) for k in kinds if isinstance(k, AttentionLayer)}
    tokens, widest = deployment.block_tokens, max(by_token.values())
    for state in (kind for kind in kinds if isinstance(kind, StateLayer)):
        step = math.lcm(tokens, state.checkpoint_tokens if _saves_states(deployment) else 1)
        tokens = step * _divided_up(_state_bytes(deployment, state), step * widest) or step
    sizes: dict[CachedLayer, int] = {kind: size * tokens for kind, size in by_token.items()}
    return [_Page(k, stage, tokens, sizes.get(k, widest * tokens)) for k, stage in placed]


def _token_bytes(deployment: Deployment, layer: AttentionLayer) -> int:
    dtype = deployment.cache_dtype
    element_bytes = 1 if dtype in _FP8 else dtype_bytes(dtype)
    if dtype and not element_bytes:
        raise UnknownLayout(f"a cache of the type {dtype[:40]!r} is not modelled")
    heads = max(1, layer.heads // deployment.settings.tensor_parallel)  # past one, they are copied
    return heads * layer.head_elements * (element_bytes or deployment.element_bytes)


def _state_bytes(deployment: Deployment, layer: StateLayer) -> int:
    settings, gpus = deployment.settings, deployment.settings.tensor_parallel
    groups = gpus if layer.groups % gpus else layer.groups
    channels = (layer.channels + groups * layer.group_channels) // gpus
    element_bytes = settings.convolution_bytes or deployment.element_bytes
    convolution_bytes = channels * (layer.steps + settings.draft_tokens) * element_bytes
    matrix_bytes = layer.matrix_elements // gpus * (deployment.state_bytes or element_bytes)
    return convolution_bytes + matrix_bytes


def _groups(pages: list[_Page]) -> list[list[_Page]]:
    if len({_policy(page) for page in pages}) == 1:
        return [pages]
    # Smaller pages take more tokens, or padding, until all are of one size.
    largest = max(page.size_bytes for page in pages)
    by_policy = defaultdict(list)
    for page in pages:
        times = 1 if largest % page.size_bytes else largest // page.size_bytes
        page = page._replace(tokens=page.tokens * times, size_bytes=largest)
        by_policy[_policy(page)].append(page)
    fewest, most = (pick(map(len, by_policy.values())) for pick in (min, max))
    size = most if most < fewest * 1.5 else fewest
    counts = [(alike, _divided_up(len(alike), size)) for alike in by_policy.values()]
    return [alike[n::count] for alike, count in counts for n in range(count)]


def _policy(page: _Page) -> object:
    """Layers can share a group if they keep the same tokens in blocks of the same length."""
    if isinstance(page.layer, StateLayer):
        return page.layer
    return page.layer.reach, page.layer.span_tokens, page.tokens


def _request_blocks(deployment: Deployment, page: _Page) -> int:
    layer, context_tokens = page.layer, deployment.context_tokens
    if isinstance(layer, StateLayer):
        drafts = deployment.settings.draft_tokens
        return 1 + drafts + _caches_prefixes(deployment) + _saves_states(deployment)
    held_tokens = layer.span_tokens + deployment.tokens_in_flight
    match layer.reach:
        case Reach.ALL:
            return _divided_up(context_tokens, page.tokens)
        case Reach.WINDOW:  # a window need not begin where a block does
            return _divided_up(min(held_tokens - 1, context_tokens), page.tokens) + 1
        case Reach.CHUNK:
            return _divided_up(min(held_tokens, context_tokens), page.tokens)
        case Reach.ENCODER:
            return _divided_up(deployment.step_tokens, page.tokens)


def _caches_prefixes(deployment: Deployment) -> bool:
    chosen = deployment.settings.caches_prefixes
    return deployment.since(releases.STATE_PREFIX_CACHING) if chosen is None else chosen


def _saves_states(deployment: Deployment) -> bool:
    """Whether a state is also saved part of the way through a prompt."""
    return _caches_prefixes(deployment) and deployment.since(releases.STATE_CHECKPOINTS)


def _divided_up(part: int, whole: int) -> int:
    return -(-part // whole)
