"""Works out what each layer of a model keeps for a request, or says that it is not known."""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuledger.planning.model.checkpoint import Tensor
from gpuledger.planning.model.config import ModelKeys, UnknownLayout

MOST_LAYERS = 1024
_ENCODERS = (
    "bert",
    "camembert",
    "gte",
    "modernbert",
    "new",
    "nomic_bert",
    "roberta",
    "xlm-roberta",
)
# Keys of designs whose caches follow other rules: sparse, compressed or per-layer attention.
_OTHER_DESIGNS = re.compile(
    r"index_(topk|head_dim)|sparse_attention.*|compress_ratios?|linear_attn_config|block_configs"
    r"|attn_type_list|hybrid_layer_pattern|cross_attention_layers|swa_.*|block_types|attn_config"
    r"|num_.*heads_per_layer|per_layer_config|layer_group_size|cla_share_factor|local_layer_ids"
)
_STATE_KEY = re.compile(r"mamba_.*|ssm_.*|linear_(conv|num|key)_.*|state_size|conv_L_cache")
_STATE_TENSORS = (".A_log", ".dt_bias", ".time_decay")
_PATTERN_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


class Reach(enum.Enum):
    """Which tokens an attention layer keeps."""

    ALL = enum.auto()
    WINDOW = enum.auto()
    CHUNK = enum.auto()
    ENCODER = enum.auto()  # cross attention keeps the encoder's output


@dataclass(frozen=True)
class AttentionLayer:
    heads: int  # KV heads. Latent attention has one, which no parallelism divides.
    head_elements: int  # for one token: K and V together
    reach: Reach = Reach.ALL
    span_tokens: int = 0  # of a window or a chunk


@dataclass(frozen=True)
class StateLayer:
    """A layer that keeps a fixed state for each request: a convolution's inputs, and a matrix."""

    channels: int
    steps: int
    matrix_elements: int = 0
    groups: int = 0  # Mamba 2's groups, which add channels and are copied if they are too few
    group_channels: int = 0
    checkpoint_tokens: int = 1  # its kernel can save the state at multiples of this


CachedLayer = AttentionLayer | StateLayer


def is_encoder(keys: ModelKeys) -> bool:
    """Whether the model reads each input in one pass, and so has no cache."""
    both_ways = keys.get("is_causal") is False or keys.get("use_bidirectional_attention") is True
    return keys.model_type in _ENCODERS or both_ways


def is_whisper(keys: ModelKeys) -> bool:
    return bool(keys.get("decoder_layers") and keys.get("max_source_positions"))


def layer_count(keys: ModelKeys) -> int:
    pattern = keys.get("hybrid_override_pattern") or keys.get("layers_block_type")
    listed = len(pattern) if isinstance(pattern, str | list) else 0
    return keys.count("decoder_layers") or keys.count("num_hidden_layers") or listed


def head_size(keys: ModelKeys) -> int:
    return keys.count("head_dim") or keys.need("hidden_size") // keys.need("num_attention_heads")


def cached_layers(keys: ModelKeys, tensors: Sequence[Tensor]) -> list[list[CachedLayer]]:
    """Return the caches of each layer, in order. Raises UnknownLayout."""
    if is_encoder(keys):
        return []
    count = layer_count(keys)
    if not 0 < count <= MOST_LAYERS:
        raise UnknownLayout(f"its config.json does not give from 1 to {MOST_LAYERS} layers")
    if is_whisper(keys):
        own = full_attention(keys)
        return [[own, replace(own, reach=Reach.ENCODER)]] * count
    if keys.get("is_encoder_decoder"):
        raise UnknownLayout("it is an encoder-decoder model, and only Whisper's layout is known")
    if design := next(filter(_OTHER_DESIGNS.fullmatch, keys.names()), None):
        raise UnknownLayout(f"its config.json has {design}, and that kind of layer is not known")
    kinds = _kinds(keys, count)
    by_kind = {kind: _caches(keys, kind) for kind in dict.fromkeys(kinds)}
    if not any(isinstance(cache, StateLayer) for caches in by_kind.values() for cache in caches):
        signs = [*filter(_STATE_KEY.fullmatch, keys.names())]
        if signs or any(tensor.name.endswith(_STATE_TENSORS) for tensor in tensors):
            raise UnknownLayout("it has state layers of a kind that is not known")
    own_count = count - keys.count("num_kv_shared_layers")  # the last ones read earlier caches
    layers = [by_kind[kind] if n < own_count else [] for n, kind in enumerate(kinds)]
    if not any(isinstance(cache, AttentionLayer) for caches in layers for cache in caches):
        raise UnknownLayout("it has no attention layer")
    return layers


def full_attention(keys: ModelKeys) -> AttentionLayer:
    if rank := keys.count("kv_lora_rank"):
        return AttentionLayer(1, rank + keys.count("qk_rope_head_dim"))
    layer = _attention(keys)
    if size := keys.count("global_head_dim"):
        heads = keys.count("num_global_key_value_heads") if keys.get("attention_k_eq_v") else 0
        return AttentionLayer(heads or layer.heads, 2 * size)
    return layer


def _attention(keys: ModelKeys) -> AttentionLayer:
    if keys.get("multi_query") and not keys.get("new_decoder_architecture"):
        heads = 1
    else:
        has_own = keys.count("num_key_value_heads")
        heads = keys.need("num_key_value_heads" if has_own else "num_attention_heads")
    size = max(1, head_size(keys))
    return AttentionLayer(heads, size + (keys.count("v_head_dim") or size))


def _kinds(keys: ModelKeys, count: int) -> list[str]:
    """Name each layer's kind, as `layer_types` does in newer configs."""
    listed = keys.get("layer_types") or keys.get("layers_block_type")
    if isinstance(pattern := keys.get("hybrid_override_pattern"), str):
        listed = [_PATTERN_LETTERS.get(letter, letter) for letter in pattern]
    if isinstance(listed, list):
        if len(listed) < count:
            raise UnknownLayout(f"its config.json names {len(listed)} of its {count} layers")
        return [str(kind) for kind in listed[:count]]
    if isinstance(places := keys.get("full_attn_idxs"), list):
        return ["full_attention" if n in places else "conv" for n in range(count)]
    if every := keys.count("full_attention_interval"):
        return _one_in(every, "linear_attention", count)
    if keys.count("attention_chunk_size"):
        return _one_in(keys.count("no_rope_layer_interval") or 4, "chunked_attention", count)
    if not keys.count("sliding_window") or keys.get("use_sliding_window") is False:
        return ["full_attention"] * count
    if period := keys.get("sliding_window_pattern"):  # 4, or LLLG
        every = len(period) if isinstance(period, str) else keys.count("sliding_window_pattern")
        return _one_in(max(1, every), "sliding_attention", count)
    first = keys.count("max_window_layers")
    return ["sliding_attention" if n >= first else "full_attention" for n in range(count)]


def _one_in(every: int, others: str, count: int) -> list[str]:
    return [others if (n + 1) % every else "full_attention" for n in range(count)]


def _caches(keys: ModelKeys, kind: str) -> list[CachedLayer]:
    match kind:
        case "full_attention" | "attention":
            return [full_attention(keys)]
        case "sliding_attention" if not keys.count("kv_lora_rank"):
            span_tokens = keys.need("sliding_window")
            return [replace(_attention(keys), reach=Reach.WINDOW, span_tokens=span_tokens)]
        case "chunked_attention":
            span_tokens = keys.need("attention_chunk_size")
            return [replace(_attention(keys), reach=Reach.CHUNK, span_tokens=span_tokens)]
        case "linear_attention" if keys.count("linear_num_value_heads"):
            return [_delta_net(keys)]
        case "mamba" | "linear_attention" if keys.count("mamba_num_heads"):
            return [_mamba_2(keys)]
        case "conv" if keys.count("conv_L_cache"):
            channels = keys.count("conv_dim") or keys.need("hidden_size")
            return [StateLayer(channels, keys.need("conv_L_cache") - 1)]
        case "mlp" | "moe":
            return []
    raise UnknownLayout(f"it has layers of the kind {kind[:40]!r}, which is not known")


def _delta_net(keys: ModelKeys) -> StateLayer:
    key_size = keys.need("linear_key_head_dim")
    values = keys.need("linear_num_value_heads") * keys.need("linear_value_head_dim")
    channels = 2 * keys.need("linear_num_key_heads") * key_size + values
    steps = keys.need("linear_conv_kernel_dim") - 1
    return StateLayer(channels, steps, values * key_size, checkpoint_tokens=64)


def _mamba_2(keys: ModelKeys) -> StateLayer:
    channels = keys.need("mamba_num_heads") * keys.need("mamba_head_dim")
    state_size, steps = keys.need("ssm_state_size"), keys.need("conv_kernel") - 1
    return StateLayer(channels, steps, channels * state_size, keys.need("n_groups"), 2 * state_size)
