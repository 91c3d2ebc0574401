"""Made-up models of each family, as configs and as checkpoints that hold no tensor data."""

import json
import math
import struct

_SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_hidden_layers": 12,
    "max_position_embeddings": 32768,
    "vocab_size": 32000,
    "torch_dtype": "bfloat16",
}


def config(model_type, architecture, **keys):
    return {"model_type": model_type, "architectures": [architecture], **_SHAPE, **keys}


PLAIN = config("llama", "LlamaForCausalLM", tie_word_embeddings=False)
_DELTA = {
    "head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
FAMILIES = {
    "plain": PLAIN,
    "plain, with its own head size": config("qwen3", "Qwen3ForCausalLM", head_dim=128),
    "window switched off": config(
        "qwen2", "Qwen2ForCausalLM", sliding_window=4096, use_sliding_window=False
    ),
    "windows only": config("mistral", "MistralForCausalLM", sliding_window=4096, head_dim=64),
    "one window in two": config("gemma2", "Gemma2ForCausalLM", sliding_window=1024),
    "five windows in six": config(
        "gemma3_text", "Gemma3ForCausalLM", num_hidden_layers=26, sliding_window=512
    ),
    "two head sizes": config(
        "gemma4_text",
        "Gemma4ForCausalLM",
        head_dim=256,
        global_head_dim=512,
        num_key_value_heads=8,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        sliding_window=1024,
        hidden_size_per_layer_input=0,
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 2,
    ),
    "shared caches": config(
        "gemma4_text",
        "Gemma4ForCausalLM",
        head_dim=256,
        global_head_dim=512,
        sliding_window=512,
        num_hidden_layers=20,
        num_kv_shared_layers=10,
        hidden_size_per_layer_input=0,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 4,
    ),
    "chunks": config(
        "llama4_text",
        "Llama4ForCausalLM",
        head_dim=64,
        attention_chunk_size=2048,
        intermediate_size_mlp=2816,
        num_local_experts=4,
        num_experts_per_tok=1,
    ),
    "latent": config(
        "deepseek_v2",
        "DeepseekV2ForCausalLM",
        num_key_value_heads=16,
        kv_lora_rank=512,
        q_lora_rank=None,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        first_k_dense_replace=12,
        n_routed_experts=4,
        **_EXPERTS,
    ),
    "delta net": config(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        num_experts=4,
        shared_expert_intermediate_size=256,
        **_DELTA,
        **_EXPERTS,
    ),
    "delta net in float32": config(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        mamba_ssm_dtype="float32",
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 3,
        **_DELTA,
    ),
    "mamba 2": config(
        "nemotron_h",
        "NemotronHForCausalLM",
        hybrid_override_pattern="M-M*-M-M*-M-",
        head_dim=128,
        mamba_num_heads=32,
        mamba_head_dim=64,
        n_groups=2,
        ssm_state_size=128,
        conv_kernel=4,
    ),
    "mamba 2, as Granite spells it": config(
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        layer_types=(["mamba"] * 5 + ["attention"]) * 2,
        num_local_experts=0,
        shared_intermediate_size=2816,
        mamba_n_heads=32,
        mamba_d_head=64,
        mamba_n_groups=1,
        mamba_d_state=128,
        mamba_d_conv=4,
        mamba_expand=2,
    ),
    "short convolution": config(
        "lfm2",
        "Lfm2ForCausalLM",
        layer_types=["conv", "conv", "full_attention"] * 4,
        conv_L_cache=3,
        conv_dim=1024,
        block_dim=1024,
        block_ff_dim=2816,
    ),
    "one KV head": {
        "model_type": "gpt_bigcode",
        "architectures": ["GPTBigCodeForCausalLM"],
        "multi_query": True,
        "n_embd": 1024,
        "n_head": 16,
        "n_layer": 12,
        "n_positions": 8192,
        "vocab_size": 32000,
    },
}
# The shape of an 8B model: 14.96 GiB of weights, and 128 KiB of cache for each token.
EIGHT_B = PLAIN | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
}

_WIDTHS = {"F32": 4, "I32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "U8": 1}


def llama_tensors(keys, dtype="BF16"):
    """Each tensor's type and shape, in a checkpoint of the Llama layout."""
    hidden, wide, words = keys["hidden_size"], keys["intermediate_size"], keys["vocab_size"]
    head = keys.get("head_dim", hidden // keys["num_attention_heads"])
    query, cache = keys["num_attention_heads"] * head, keys["num_key_value_heads"] * head
    layer = {
        "self_attn.q_proj": [query, hidden],
        "self_attn.k_proj": [cache, hidden],
        "self_attn.v_proj": [cache, hidden],
        "self_attn.o_proj": [hidden, query],
        "mlp.gate_proj": [wide, hidden],
        "mlp.up_proj": [wide, hidden],
        "mlp.down_proj": [hidden, wide],
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
    }
    shapes = {"model.embed_tokens": [words, hidden]}
    for n in range(keys["num_hidden_layers"]):
        shapes |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.norm": [hidden], "lm_head": [words, hidden]}
    return {f"{name}.weight": (dtype, shape) for name, shape in shapes.items()}


def size_of(tensors):
    return sum(_WIDTHS[dtype] * math.prod(shape) for dtype, shape in tensors.values())


def write_shard(path, tensors):
    """Write a safetensors file whose data is a hole, so that it takes no disk space."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + _WIDTHS[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def write_model(folder, keys, tensors=None, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(keys))
    items = list((tensors or llama_tensors(keys)).items())
    if shards == 1:
        write_shard(folder / "model.safetensors", dict(items))
        return folder
    places = {}
    for n in range(shards):
        name = f"model-{n + 1:05}-of-{shards:05}.safetensors"
        part = dict(items[n * len(items) // shards : (n + 1) * len(items) // shards])
        write_shard(folder / name, part)
        places |= dict.fromkeys(part, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder
