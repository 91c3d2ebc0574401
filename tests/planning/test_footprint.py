"""The cache and the weights, by figures worked out by hand. `make test-engines` asks vLLM."""

import random
from dataclasses import replace

import pytest

from gpuledger.errors import CommandError
from gpuledger.planning.vllm.weights import rotary_bytes
from gpuledger.units import GIB, MIB
from tests.planning.driving import CARD, footprint_of
from tests.planning.models import FAMILIES, PLAIN, llama_tensors, size_of, write_model

KIB = 1024
TENSORS = llama_tensors(PLAIN)
TABLE_BYTES = 32000 * 1024 * 2
MTP = """--speculative-config '{"method":"mtp","num_speculative_tokens":2}'"""
WHISPER = {
    "d_model": 384,
    "decoder_attention_heads": 6,
    "decoder_layers": 4,
    "is_encoder_decoder": True,
    "max_source_positions": 1500,
    "max_target_positions": 448,
}


@pytest.fixture
def footprint(tmp_path):
    def make(keys, flags="", tensors=TENSORS, **options):
        return footprint_of(write_model(tmp_path / "m", keys, tensors), flags, **options)

    return make


def loaded_bytes(footprint):
    return [s.weights_bytes - rotary_bytes(footprint.deployment) for s in footprint.stages]


@pytest.mark.parametrize(
    ("family", "flags", "version", "block_bytes", "request_blocks"),
    [
        ("plain", "", (0, 30), 12 * 16 * KIB, 2048),
        ("plain", "", (0, 35), 12 * 64 * KIB, 512),
        ("plain", "--kv-cache-dtype fp8", (0, 30), 12 * 8 * KIB, 2048),
        ("plain", "-tp 8", (0, 30), 12 * 4 * KIB, 2048),  # 4 KV heads: copied past 4 GPUs
        ("plain", "--max_model_len=2K", (0, 30), 12 * 16 * KIB, 128),
        ("window switched off", "", (0, 30), 12 * 16 * KIB, 2048),
        ("windows only", "", (0, 25), 12 * 16 * KIB, 384 + 1),
        ("windows only", "", (0, 30), 12 * 16 * KIB, 512 + 1),  # two steps are in flight
        ("five windows in six", "", (0, 30), 4 * 64 * KIB, 2048 + 6 * 289),  # 22 and 4 layers
        ("five windows in six", "", (0, 8), 26 * 64 * KIB, 2048),
        ("two head sizes", "", (0, 30), 2 * 128 * KIB, 1024 + 5 * 321),
        ("chunks", "", (0, 30), 3 * 16 * KIB, 2048 + 3 * 384),
        ("latent", "-tp 4", (0, 30), 12 * 16 * 576 * 2, 2048),
        ("delta net in float32", "", (0, 25), 3 * 528 * 2 * KIB, 63 + 3 * 1),
        ("delta net in float32", "", (0, 30), 3 * 528 * 2 * KIB, 63 + 3 * 2),
        ("delta net in float32", "", (0, 35), 3 * 576 * 2 * KIB, 57 + 3 * 3),
        ("delta net in float32", MTP, (0, 25), 4 * 544 * 2 * KIB, 61 + 3 * 3),
    ],
)
def test_the_pool_follows_vllms_rules(
    footprint, family, flags, version, block_bytes, request_blocks
):
    layout = footprint(FAMILIES[family], flags, version=version).layout
    assert (layout.block_bytes, layout.request_blocks) == ((block_bytes,), request_blocks)


def test_the_least_pool_has_a_null_block(footprint):
    assert footprint(PLAIN).blocks_for(3) == 3 * 512 + 1


def test_state_layers_need_a_block_for_each_sequence_unless_the_engine_is_eager(footprint):
    keys = FAMILIES["delta net in float32"]
    assert footprint(keys).blocks_for(1) == 256
    assert footprint(keys, "--max-num-seqs 8").blocks_for(1) == 67
    assert footprint(keys, "--enforce-eager").blocks_for(1) == 67


def test_whisper_also_keeps_its_encoders_output(footprint):
    assert footprint(WHISPER, version=(0, 30)).layout.request_blocks == 28 + 128


def test_a_nested_config_gets_its_classs_defaults(footprint):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 12}
    layout = footprint({"model_type": "gemma3", "text_config": text}).layout
    assert layout.block_bytes == (2 * 64 * 4 * 512 * 2,)
    assert layout.request_blocks == 2048 + 5 * 129


def test_a_checkpoint_can_choose_an_8_bit_cache(footprint):
    scheme = {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    assert footprint(PLAIN | {"quantization_config": scheme}).layout.block_bytes == (12 * 32 * KIB,)


def test_overrides_and_a_config_file_count(footprint, tmp_path):
    (tmp_path / "a.yaml").write_text("hf-overrides: {num_hidden_layers: 6}\nenforce-eager: true\n")
    found = footprint(PLAIN, f"--config {tmp_path}/a.yaml")
    assert found.layout.block_bytes == (6 * 64 * KIB,)
    assert found.stages[0].estimate.graphs_bytes == 0


@pytest.mark.parametrize(
    ("keys", "flags", "why"),
    [
        ({"layer_types": ["full_attention", "retention"] * 6}, "", "'retention'"),
        ({"index_topk": 2048}, "", "index_topk"),
        ({"mamba_d_state": 16, "attn_layer_period": 8}, "", "state layers"),
        ({"is_encoder_decoder": True}, "", "encoder-decoder"),
        ({"num_key_value_heads": [4, 2] * 6}, "", "differs between layers"),
        ({}, "--kv-cache-dtype turboquant_k8v4", "turboquant_k8v4"),
        ({}, "--speculative-config.method eagle3", "draft model"),
        ({}, "-tp 2 -dcp 2", "context parallelism"),
    ],
)
def test_what_is_not_modelled_is_not_guessed(footprint, keys, flags, why):
    found = footprint(PLAIN | keys, flags)
    assert found.layout is None
    assert why in found.unknown


def test_state_layers_are_noticed_in_the_tensors_too(footprint):
    tensors = TENSORS | {"model.layers.0.mixer.A_log": ("F32", [8])}
    assert "state layers" in footprint(PLAIN, tensors=tensors).unknown


@pytest.mark.parametrize(
    ("keys", "name", "flag"),
    [
        ({}, "model.layers.0.self_attn.rotary_emb.inv_freq", None),
        ({}, "mtp.layers.0.mlp.up_proj.weight", MTP),
        ({"num_nextn_predict_layers": 1}, "model.layers.12.eh_proj.weight", MTP),
    ],
)
def test_a_tensor_counts_only_if_it_is_loaded(footprint, keys, name, flag):
    tensors = TENSORS | {name: ("BF16", [MIB, 2])}
    assert loaded_bytes(footprint(PLAIN | keys, "", tensors)) == [size_of(TENSORS)]
    if flag:
        assert loaded_bytes(footprint(PLAIN | keys, flag, tensors)) == [size_of(tensors)]


def test_the_image_encoder_is_left_out_on_request(footprint):
    keys = PLAIN | {"vision_config": {"depth": 40}}
    tensors = TENSORS | {"model.visual.blocks.39.mlp.weight": ("BF16", [MIB, 2])}
    whole, text = footprint(keys, "", tensors), footprint(keys, "--language-model-only", tensors)
    assert (loaded_bytes(whole), loaded_bytes(text)) == ([size_of(tensors)], [size_of(TENSORS)])
    assert whole.margin_bytes - text.margin_bytes == pytest.approx(1.5 * GIB, abs=MIB)


def test_a_tied_head_that_is_stored_twice_counts_once(footprint):
    found = footprint(PLAIN | {"tie_word_embeddings": True})
    assert loaded_bytes(found) == [size_of(TENSORS) - TABLE_BYTES]


def test_float32_is_halved_unless_it_is_asked_for(footprint):
    tensors = llama_tensors(PLAIN, "F32")
    assert loaded_bytes(footprint(PLAIN, "", tensors)) == [size_of(TENSORS)]
    assert loaded_bytes(footprint(PLAIN, "--dtype float32", tensors)) == [size_of(tensors)]


def test_quantizing_on_load_spares_the_tables_and_a_quantized_checkpoint(footprint):
    kept_bytes = 2 * TABLE_BYTES + 25 * 1024 * 2
    assert loaded_bytes(footprint(PLAIN, "-q fp8")) == [(size_of(TENSORS) + kept_bytes) // 2]
    tensors = {"layers.0.w.weight": ("F8_E4M3", [MIB, 4]), "layers.0.w.scale": ("F32", [MIB])}
    keys = PLAIN | {"quantization_config": {"quant_method": "fp8"}}
    assert loaded_bytes(footprint(keys, "-q fp8", tensors)) == [8 * MIB]


def test_the_poorest_pipeline_stage_sets_the_pool(footprint):
    found = footprint(PLAIN, "-pp 5")
    assert [size // (64 * KIB) for size in found.layout.block_bytes] == [2, 2, 3, 3, 2]
    assert sum(loaded_bytes(found)) == pytest.approx(size_of(TENSORS), abs=5)
    assert found.blocks_in(8 * GIB) == (8 * GIB - found.stages[2].fixed_bytes) // (3 * 64 * KIB)


def test_a_cold_compile_and_a_large_cards_defaults_raise_the_overhead(large):
    def peak_gib(flags="", **options):
        return footprint_of(large, flags, **options).stages[0].estimate.peak_bytes / GIB

    assert peak_gib() == pytest.approx(0.98, abs=0.01)  # the embedding table
    assert peak_gib("--enforce-eager") == pytest.approx(0.23, abs=0.01)
    h100 = replace(CARD, capacity_bytes=80 * GIB)
    assert peak_gib(version=(0, 19), card=h100) == pytest.approx(1.90, abs=0.01)
    assert peak_gib(version=(0, 19), card=replace(h100, name="A100")) == peak_gib(version=(0, 19))


def test_an_odd_value_in_a_config_gives_a_plan_or_a_clear_error(footprint):
    chance, outcomes = random.Random(1), set()
    odd = [None, 0, -1, -5, 1, 3, 1 << 31, 1e30, 0.5, "x", [], [1], ["a"], {}, {"a": 1}, True]
    for _ in range(200):
        keys = dict(chance.choice(list(FAMILIES.values())))
        names = [*keys, "rope_scaling", "text_config", "layer_types", "quantization_config"]
        keys |= {name: chance.choice(odd) for name in chance.sample(names, 2)}
        try:
            found = footprint(keys, chance.choice(["", "-tp 2", "-pp 2", MTP]))
        except CommandError:
            outcomes.add("error")
        else:
            assert found.needed_bytes(2) >= found.needed_bytes(1) > GIB
            outcomes.add("unknown" if found.unknown else "plan")
    assert outcomes == {"error", "unknown", "plan"}


def test_the_buffers_of_experts_add_to_the_samplers_peak_only_where_they_are_kept(footprint):
    def added_bytes(version):
        dense, sparse = (
            footprint(PLAIN | {"num_experts_per_tok": n}, version=version).stages[0] for n in (0, 2)
        )
        return sparse.overhead_bytes - dense.overhead_bytes

    assert added_bytes((0, 13)) > added_bytes((0, 12)) == 0
