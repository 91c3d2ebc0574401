"""What each engine calls the settings that act on memory. A setting that it lacks is empty."""

from typing import NamedTuple

from gpuledger.engines.messages import CTRANSLATE2, LLAMA, OLLAMA, SGLANG, TENSORRT, TGI, VLLM


class MemorySettings(NamedTuple):
    fraction: str = ""
    eager: str = ""  # turns CUDA graphs off
    sequences: str = ""  # how many requests run at once
    step: str = ""  # how many tokens one step takes
    small_cache: str = ""  # an 8-bit KV cache
    context: str = ""
    layers: str = ""  # how many layers are on the GPU
    small_weights: str = "8 bits"
    split: str = ""  # `{}` stands for the number of GPUs


_QUANTIZE = "--quantization fp8, or a quantized checkpoint"
_BY_ENGINE = {
    VLLM: MemorySettings(
        fraction="--gpu-memory-utilization",
        eager="--enforce-eager",
        sequences="--max-num-seqs",
        step="--max-num-batched-tokens",
        small_cache="--kv-cache-dtype fp8",
        context="--max-model-len",
        small_weights=_QUANTIZE,
        split="--tensor-parallel-size {}",
    ),
    SGLANG: MemorySettings(
        fraction="--mem-fraction-static",
        eager="--disable-cuda-graph",
        sequences="--max-running-requests",
        step="--chunked-prefill-size",
        context="--context-length",
        small_weights=_QUANTIZE,
        split="--tp-size {}",
    ),
    LLAMA: MemorySettings(
        sequences="--parallel",
        step="--ubatch-size",
        small_cache="--cache-type-k q8_0 --cache-type-v q8_0 --flash-attn on",
        context="--ctx-size",
        layers="--n-gpu-layers",
        split="--tensor-split",
    ),
    OLLAMA: MemorySettings(
        sequences="OLLAMA_NUM_PARALLEL",
        step="num_batch",
        small_cache="OLLAMA_KV_CACHE_TYPE=q8_0 with OLLAMA_FLASH_ATTENTION=1",
        context="num_ctx (or OLLAMA_CONTEXT_LENGTH)",
        layers="num_gpu",
        split="OLLAMA_SCHED_SPREAD=1",
    ),
    TENSORRT: MemorySettings(
        fraction="--free_gpu_memory_fraction",
        eager="`cuda_graph_config: null` in the --config file",
        sequences="--max_batch_size",
        step="--max_num_tokens",
        context="--max_seq_len",
        small_weights="an FP8 checkpoint",
        split="--tp_size {}",
    ),
    TGI: MemorySettings(
        fraction="--cuda-memory-fraction",
        eager="--cuda-graphs 0",
        sequences="--max-batch-size",
        step="--max-batch-prefill-tokens",
        context="--max-total-tokens",
        small_weights="--quantize eetq, or a quantized checkpoint",
        split="--num-shard {}",
    ),
    CTRANSLATE2: MemorySettings(
        sequences="batch_size or beam_size", small_weights='compute_type="int8_float16"'
    ),
}


def settings_of(engine: str) -> MemorySettings:
    return _BY_ENGINE.get(engine, MemorySettings())
