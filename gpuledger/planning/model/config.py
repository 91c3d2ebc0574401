"""Reads the figures in a model's config.json, under any of their names."""

from collections.abc import Mapping
from typing import Any

from gpuledger.errors import CommandError

_MOST = 1 << 32
_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
# The other names of a key, in older and custom models.
_ALIASES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "hidden_size": ("n_embd", "d_model", "dim"),
    "num_attention_heads": ("n_head", "n_heads", "decoder_attention_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "n_kv_heads", "multi_query_group_num"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "decoder_ffn_dim"),
    "vocab_size": ("padded_vocab_size",),
    "num_experts_per_tok": ("top_k_experts", "experts_per_token", "moe_topk"),
    "dtype": ("torch_dtype",),
    "rope_parameters": ("rope_scaling",),
    "mamba_num_heads": ("mamba_n_heads",),
    "mamba_head_dim": ("mamba_d_head",),
    "n_groups": ("mamba_n_groups",),
    "ssm_state_size": ("mamba_d_state",),
    "conv_kernel": ("mamba_d_conv",),
    "mamba_ssm_cache_dtype": ("mamba_ssm_dtype",),
    "mtp_num_hidden_layers": ("num_nextn_predict_layers",),
}
_LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "vocab_size": 256000}
_GEMMA_2 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
_WINDOW_OFF = {"use_sliding_window": False}
# A published config leaves out what equals the default of its class in transformers.
_DEFAULTS: Mapping[str, Mapping[str, object]] = {
    "cohere2": {"sliding_window_pattern": 4, "tie_word_embeddings": True},
    "falcon": {"multi_query": True},
    "gemma": _GEMMA,
    "gemma2": _GEMMA_2 | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA_2
    | {"sliding_window_pattern": 6, "vocab_size": 262208, "max_position_embeddings": 131072},
    "gemma4_text": _GEMMA | {"global_head_dim": 512},
    "gpt_bigcode": {"multi_query": True},
    "llama": _LLAMA | {"intermediate_size": 11008, "vocab_size": 32000},
    "llama4_text": {"attention_chunk_size": 8192, "head_dim": 128},
    "mistral": _LLAMA | {"num_key_value_heads": 8, "sliding_window": 4096},
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},
    "qwen2": _WINDOW_OFF,
    "qwen2_moe": _WINDOW_OFF,
    "qwen3": _WINDOW_OFF | {"head_dim": 128},
    "qwen3_5_moe_text": {"full_attention_interval": 4},
    "qwen3_5_text": {"full_attention_interval": 4},
    "qwen3_moe": _WINDOW_OFF,
    "qwen3_next": {"full_attention_interval": 4},
}


class UnknownLayout(Exception):
    """The cache cannot be worked out. The message says why."""


class ModelKeys:
    """The language model's keys. Those of a nested `text_config` win over the outer ones."""

    def __init__(self, config: Mapping[str, object]) -> None:
        self.outer = inner = config
        keys = dict(config)
        for name in _NESTED:
            if isinstance(nested := inner.get(name), dict):
                inner = nested
                keys |= nested
        self.model_type = str(keys.get("model_type", ""))
        self._keys, self._defaults = keys, _DEFAULTS.get(self.model_type, {})

    def get(self, name: str) -> object:
        given = [self._keys[key] for key in (name, *_ALIASES.get(name, ())) if key in self._keys]
        if not given:
            return self._defaults.get(name)
        return next((value for value in given if value is not None), None)

    def names(self) -> list[str]:
        return [name for name, value in self._keys.items() if value]

    def table(self, name: str) -> Mapping[str, object]:
        value = self.get(name)
        return value if isinstance(value, dict) else {}

    def count(self, name: str) -> int:
        """Return a whole number, or 0 if there is none. A list, by layer, gives its largest."""
        value = self.get(name) or 0
        counts: list[Any] = value if isinstance(value, list) else [value]
        if not all(isinstance(n, int | float) and -1 <= n <= _MOST for n in counts):
            raise CommandError(f"{name} in the model's config.json is not a count: correct it")
        return max(0, int(max(counts)))

    def need(self, name: str) -> int:
        """Return a figure that decides the cache."""
        if not self.count(name):
            raise UnknownLayout(f"its config.json gives no {name}")
        if isinstance(self.get(name), list):
            raise UnknownLayout(f"its {name} differs between layers")
        return self.count(name)
