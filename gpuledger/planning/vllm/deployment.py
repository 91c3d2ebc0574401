"""A model with its settings on a kind of card, and the defaults that vLLM chooses for them."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from gpuledger.errors import CommandError
from gpuledger.gpus.model import Gpu
from gpuledger.planning.model import layers
from gpuledger.planning.model.checkpoint import Checkpoint
from gpuledger.planning.model.config import ModelKeys
from gpuledger.planning.vllm import releases
from gpuledger.planning.vllm.settings import ServeSettings, dtype_bytes
from gpuledger.units import GIB

_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_ALREADY_SCALED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
_POOLING_ENDINGS = ("Classification", "RewardModel", "EmbeddingModel")


@dataclass(frozen=True)
class Deployment:
    settings: ServeSettings
    checkpoint: Checkpoint
    card: Gpu

    def changed(self, **settings: Any) -> "Deployment":
        return replace(self, settings=replace(self.settings, **settings))

    def since(self, release: releases.Version) -> bool:
        return self.settings.version >= release

    @cached_property
    def keys(self) -> ModelKeys:
        config = dict(self.checkpoint.config)
        for name, value in self.settings.overrides.items():
            old = config.get(name)
            if str(name).endswith("_config") and isinstance(old, dict) and isinstance(value, dict):
                value = old | value
            config[name] = value
        return ModelKeys(config)

    @property
    def element_bytes(self) -> int:
        """The size of the model's numbers. Unless told otherwise, vLLM halves a float32 model."""
        return self.settings.dtype_bytes or 2

    @property
    def state_bytes(self) -> int | None:
        return self.settings.state_bytes or dtype_bytes(self.keys.get("mamba_ssm_cache_dtype"))

    @property
    def cache_dtype(self) -> str | None:
        """The cache's type, if it is not the model's. A quantized checkpoint may choose it."""
        quantized = self.keys.table("quantization_config")
        scheme = quantized.get("kv_cache_scheme") or quantized.get("kv_cache_quant_algo")
        if isinstance(scheme, dict):
            scheme = f"fp{scheme.get('num_bits')}"
        return self.settings.cache_dtype or (str(scheme).lower() if scheme else None)

    @property
    def has_encoder(self) -> bool:
        """Whether an image or audio encoder is loaded and profiled."""
        towers = ("vision_config", "audio_config", "visual", "vision_tower", "mm_vision_tower")
        is_wrapped = "ForConditionalGeneration" in str(self.keys.outer.get("architectures"))
        return not self.settings.is_text_only and (is_wrapped or any(map(self.keys.get, towers)))

    @property
    def is_pooling(self) -> bool:
        named = str(self.keys.outer.get("architectures"))
        is_scorer = any(ending in named for ending in _POOLING_ENDINGS)
        return self.settings.is_pooling or is_scorer or layers.is_encoder(self.keys)

    @property
    def is_large_card(self) -> bool:
        """Whether vLLM treats the card as one of the H100 class or above."""
        is_excepted = "a100" in self.card.name.lower() or self.card.unified
        return self.card.capacity_bytes >= 70 * GIB and not is_excepted

    @cached_property
    def model_tokens(self) -> int | None:
        """The longest context that the model's config allows."""
        keys = self.keys
        tokens = keys.count("model_max_length") or min(
            filter(None, map(keys.count, _LENGTH_KEYS)), default=0
        )
        kind, factor = self.rope_scaling
        if kind in ("su", "longrope") and not self.settings.context_tokens:
            tokens = keys.count("original_max_position_embeddings") or tokens
        elif kind not in _ALREADY_SCALED and "gemma3" not in keys.model_type:
            tokens = int(tokens * factor)
        if not self.settings.has_windows and keys.get("use_sliding_window") is not False:
            tokens = min(tokens, keys.count("sliding_window") or tokens)
        return tokens or None

    @property
    def rope_scaling(self) -> tuple[str, float]:
        """How positions are stretched, and by what factor."""
        rope = self.keys.table("rope_parameters")
        if isinstance(by_layer := rope.get("full_attention"), dict):
            rope = by_layer
        factor = rope.get("factor")
        kind = "mrope" if "mrope_section" in rope else rope.get("rope_type", rope.get("type"))
        return str(kind), factor if isinstance(factor, int | float) and 1 < factor < 1e4 else 1

    @property
    def context_tokens(self) -> int:
        return self.settings.context_tokens or self.model_tokens or 2048

    @property
    def sequences(self) -> int:
        return self.settings.sequences or min(self._default_sequences, self.step_tokens)

    @property
    def _default_sequences(self) -> int:
        return 1024 if self.is_large_card else 256

    @cached_property
    def step_tokens(self) -> int:
        """The most tokens in one step: --max-num-batched-tokens."""
        if self.settings.step_tokens:
            return self.settings.step_tokens
        tokens = 8192 if self.is_large_card else 2048
        if self.card.capacity_bytes >= 160 * GIB:
            tokens = 16384
        reads_whole = layers.is_encoder(self.keys) or layers.is_whisper(self.keys)
        chunks = self.settings.chunks_prefill
        chunks = self.since(releases.CHUNKED_PREFILL) if chunks is None else chunks
        if reads_whole or not chunks:
            tokens = max(tokens, self.context_tokens)
        sequences = self.settings.sequences or self._default_sequences
        return min(tokens, sequences * self.context_tokens)

    @property
    def block_tokens(self) -> int:
        return self.settings.block_tokens or (64 if self.since(releases.LONG_BLOCKS) else 16)

    @property
    def tokens_in_flight(self) -> int:
        if not self.since(releases.BATCHES_IN_FLIGHT):
            return self.step_tokens
        ahead = self.settings.schedules_ahead
        ahead = not self.is_pooling if ahead is None else ahead
        return (self.settings.pipeline_parallel + ahead) * self.step_tokens

    @property
    def uses_mtp(self) -> bool:
        """Whether the checkpoint's own layers for speculative decoding are loaded."""
        return str(self.settings.draft_method).endswith("mtp")

    @cached_property
    def stages(self) -> list[range]:
        """The layers of each pipeline stage. The first and the last get the fewest."""
        count, parts = layers.layer_count(self.keys), self.settings.pipeline_parallel
        if parts > max(count, 1):
            raise CommandError(f"--pipeline-parallel-size {parts} is above the {count} layers")
        sizes = [count // parts] * parts
        for n in range(count % parts):
            sizes[-2 - n] += 1
        return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def splits_over(self, gpus: int) -> bool:
        """Whether tensor parallelism can divide the model's heads among this many GPUs."""
        heads, kv_heads = map(self.keys.count, ("num_attention_heads", "num_key_value_heads"))
        return heads % gpus == 0 and (kv_heads % gpus == 0 or gpus % kv_heads == 0)
