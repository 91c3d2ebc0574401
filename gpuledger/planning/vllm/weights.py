"""Works out the weights on each GPU: the tensors that vLLM loads, at their size once loaded."""

import enum
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from gpuledger.planning.model import layers
from gpuledger.planning.model.checkpoint import Checkpoint
from gpuledger.planning.model.config import UnknownLayout
from gpuledger.planning.vllm.deployment import Deployment


class _Part(enum.Enum):
    """The parts of a checkpoint, by their tensors' names. The first that matches counts."""

    # Buffers that vLLM computes for itself, and outputs that it does not serve.
    UNUSED = r"rotary_emb\.|\.attn\.(masked_)?bias$|position_ids$|^(pooler|talker|token2wav)\."
    DRAFT = r"(^|\.)(mtp|mtp_layers|nextn)\."
    ENCODER = r"(^|\.)(visual|vision|audio|multi_modal|mm_projector|embed_(vision|audio))[\w]*\."
    HEAD = r"(^|\.)(lm_head|proj_out|embed_out|output_layer)\.|^output\."
    EMBEDDING = r"(^|\.)(embed_tokens\w*|wte|\w*embeddings?|embed_in)\."
    POSITIONS = r"(^|\.)(wpe|embed_positions)\."
    EXPERT = r"\.experts\."
    KEY_VALUE = r"\.[kv]_proj\."
    COPIED = r"\.(q_a_proj|kv_a_proj_with_mqa|gate|router)\.|norm\w*\."
    OTHER = ""


class _Sort(NamedTuple):
    """All that decides how a tensor is loaded."""

    part: _Part
    stage: int | None  # of its layer, if it is in one
    dtype: str
    is_scale: bool
    is_matrix: bool
    table: str  # an embedding's name, which keeps it apart from the others


_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.([0-9]{1,6})\.")
_FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
# The bits for a weight, where --quantization shrinks a 16-bit checkpoint as it loads.
_ONLINE_BITS = {"fp8": 8, "experts_int8": 8, "mxfp8": 8.25, "bitsandbytes": 4.5}
_MXFP4_PADDING = 1.09  # the kernels pad the experts' matrices
_LEARNED_POSITIONS = ("bert", "gpt2", "gpt_bigcode", "nemotron_h", "opt", "roberta", "xlm-roberta")


def stage_weights(deployment: Deployment) -> list[int]:
    """Return the bytes on one GPU of each pipeline stage."""
    sizes = [0.0] * len(deployment.stages)
    for stage, size_bytes in _placed(deployment):
        sizes[stage] += size_bytes
    tables_bytes = rotary_bytes(deployment)
    return [max(0, round(n) - deployment.settings.offloaded_bytes) + tables_bytes for n in sizes]


def is_quantized(deployment: Deployment) -> bool:
    return bool(deployment.settings.quantization or deployment.keys.get("quantization_config"))


def embedding_bytes(deployment: Deployment) -> int:
    """Return the size of the largest embedding table as loaded, or 0 if none is recognised."""
    tables = [pair for pair in _sorts(deployment) if pair[0].part is _Part.EMBEDDING]
    return int(max((_loaded_bytes(deployment, *pair) for pair in tables), default=0))


def rotary_bytes(deployment: Deployment) -> int:
    """Return the size of the tables of rotary positions, which vLLM logs with the weights."""
    keys = deployment.keys
    if keys.model_type in _LEARNED_POSITIONS or layers.is_whisper(keys):
        return 0
    try:
        width: float = keys.count("qk_rope_head_dim") or layers.head_size(keys)
    except UnknownLayout:
        return 0
    rope = keys.table("rope_parameters")
    part = rope.get("partial_rotary_factor") or keys.get("partial_rotary_factor")
    if isinstance(part, float) and 0 < part < 1:
        width *= part
    kind, factor = deployment.rope_scaling
    # M-RoPE leaves room for the positions of video frames.
    times = {"mrope": 4, "linear": factor, "dynamic": factor}.get(kind, 1)
    elements = width * times + keys.count("global_head_dim")
    if keys.model_type == "gemma3_text":  # its window layers have a table of their own
        elements += width
    return int(keys.count("max_position_embeddings") * elements * deployment.element_bytes)


def _sorts(deployment: Deployment) -> list[tuple[_Sort, int]]:
    return _sorted(deployment.checkpoint, tuple(span.stop for span in deployment.stages))


@lru_cache(maxsize=4)  # each lever weighs the same checkpoint again
def _sorted(checkpoint: Checkpoint, stage_ends: tuple[int, ...]) -> list[tuple[_Sort, int]]:
    """Add up the stored bytes of the tensors that are treated alike."""
    sizes: Counter[_Sort] = Counter()
    for name, dtype, dimensions, size_bytes in checkpoint.tensors:
        layer = _LAYER.search(name)
        stage = bisect_right(stage_ends, int(layer[1])) if layer else None
        part = _part(_LAYER.sub(".", name))
        table = name if part is _Part.EMBEDDING else ""
        sizes[_Sort(part, stage, dtype, "scale" in name, dimensions > 1, table)] += size_bytes
    return list(sizes.items())


@lru_cache(maxsize=1024)
def _part(name: str) -> _Part:
    return next(part for part in _Part if re.search(part.value, name))


def _placed(deployment: Deployment) -> Iterator[tuple[int, float]]:
    """Yield the stage of all that is loaded, and its bytes on one GPU."""
    keys, count = deployment.keys, len(deployment.stages)
    last, is_tied = count - 1, bool(keys.get("tie_word_embeddings"))
    skipped = {
        _Part.UNUSED: True,
        _Part.DRAFT: not deployment.uses_mtp,
        _Part.ENCODER: deployment.settings.is_text_only,
        _Part.HEAD: is_tied and bool(embedding_bytes(deployment)),
    }
    for sort, stored_bytes in _sorts(deployment):
        part, stage = sort.part, sort.stage
        # Some models number their draft layers after the others.
        is_draft = (
            stage == count and part is not _Part.ENCODER and keys.count("mtp_num_hidden_layers")
        )
        if skipped.get(part) or (is_draft and not deployment.uses_mtp):
            continue
        size_bytes = _loaded_bytes(deployment, sort, stored_bytes) / _gpus_sharing(deployment, part)
        if part in (_Part.EMBEDDING, _Part.POSITIONS, _Part.ENCODER):
            copies = {0, last} if is_tied and part is _Part.EMBEDDING else {0}
            yield from ((copy, size_bytes) for copy in copies)
        elif part in (_Part.HEAD, _Part.DRAFT):
            yield last, size_bytes
        elif stage is None:
            yield from ((each, size_bytes / count) for each in range(count))
        else:
            yield min(stage, last), size_bytes


def _loaded_bytes(deployment: Deployment, sort: _Sort, stored_bytes: int) -> float:
    quantized, method = (
        deployment.keys.table("quantization_config"),
        deployment.settings.quantization,
    )
    if sort.dtype not in _FLOAT_BYTES or (quantized and sort.is_scale):
        is_padded = sort.part is _Part.EXPERT and quantized.get("quant_method") == "mxfp4"
        return stored_bytes * (_MXFP4_PADDING if is_padded else 1)
    elements = stored_bytes / _FLOAT_BYTES[sort.dtype]
    is_dense = sort.part in (_Part.KEY_VALUE, _Part.OTHER) and method != "experts_int8"
    is_shrunk = sort.is_matrix and (is_dense or sort.part is _Part.EXPERT) and not quantized
    if is_shrunk and method in _ONLINE_BITS:
        return elements * _ONLINE_BITS[method] / 8
    return elements * deployment.element_bytes


def _gpus_sharing(deployment: Deployment, part: _Part) -> int:
    """Return how many GPUs divide a tensor among them."""
    gpus = deployment.settings.tensor_parallel
    match part:
        case _Part.COPIED | _Part.POSITIONS:
            return 1
        case _Part.KEY_VALUE:
            return min(gpus, deployment.keys.count("num_key_value_heads") or gpus)
        case _Part.EXPERT:
            return gpus * deployment.settings.data_parallel
    return gpus
