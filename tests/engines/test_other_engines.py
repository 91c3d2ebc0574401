"""Every engine but vLLM and SGLang."""

import pytest

from gpuledger.engines import Probe
from gpuledger.gpus.model import GpuMemory
from gpuledger.units import GIB
from tests.engines.cards import CAPACITY_BYTES, EMPTY, picked, read, warned

HALF_FULL = [GpuMemory(CAPACITY_BYTES, 40 * GIB)]
TGI = "text-generation-launcher --model-id M"
LMDEPLOY = "lmdeploy serve api_server M"
LLAMA = "llama-server -m f.gguf"


@pytest.mark.parametrize(
    ("line", "name", "source"),
    [
        ("trtllm-serve M --kv_cache_free_gpu_memory_fraction 0.5", "M", "0.50 bounds only the"),
        ("trtllm-serve serve M --free_gpu_memory_fraction=0.5", "M", "0.50 bounds only the"),
        (f"{TGI} --cuda-memory-fraction 0.5", "M", "0.50 bounds the whole card"),
        (f"CUDA_MEMORY_FRACTION=0.4 {TGI}", "M", "0.40 bounds the whole card"),
        (LLAMA, "f", "no fraction"),
        ("ollama serve", "ollama", "on demand"),
        ("llama serve -hf a/b", "a/b", "no fraction"),
        ("/tgi-entrypoint.sh --model-id M", "M", "bounds the whole card"),
        ("MODEL_ID=M text-embeddings-router-80", "M", "no fraction"),
        ("infinity_emb v2 --model-id A --model-id B", "A", "no fraction"),
        ("INFINITY_MODEL_ID='A;B' infinity_emb v2", "A", "no fraction"),
        (f"{LMDEPLOY} --cache-max-entry-count 0.5", "M", "bounds only the cache"),
    ],
)
def test_a_fraction_of_something_else_is_never_a_claim(line, name, source):
    engine = read(line).engine
    assert (engine.demand().fraction, engine.demand().free_fraction) == (None, None)
    assert source in engine.demand().source
    assert engine.name() == name


@pytest.mark.parametrize(
    ("line", "probe"),
    [
        ("trtllm-serve M --host 0.0.0.0", Probe("/health", 8000)),
        ("trtllm-serve M --port 0", None),
        (TGI, Probe("/health", 3000)),
        (f"PORT=80 HOSTNAME=3f2a9c {TGI}", Probe("/health", 80)),
        (f"PORT=80 {TGI} -p 81 --hostname 10.0.0.7", Probe("/health", 81, "10.0.0.7")),
        (LLAMA, Probe("/health", 8080)),
        (f"LLAMA_ARG_PORT=81 {LLAMA} --api-prefix /a", Probe("/a/health", 81)),
        (f"{LLAMA} --api-prefix /a --api-key k", None),
        (f"{LLAMA} --host /run/l.sock", Probe("/health", unix_path="/run/l.sock")),
        (f"{LLAMA} --host 10.0.0.7,::1", Probe("/health", 8080, "10.0.0.7")),
        ("PORT=80 HOSTNAME=3f2a9c text-embeddings-router", Probe("/health", 80)),
        ("infinity_emb v2", Probe("/health", 7997)),
        (f"{LMDEPLOY} --server-port 81 --ssl", Probe("/health", 81, tls=True)),
        ("aphrodite run M", Probe("/health", 2242)),
        ("ollama serve", Probe("/api/version", 11434)),
        ("OLLAMA_HOST=0.0.0.0 ollama serve", Probe("/api/version", 11434)),
        ("OLLAMA_HOST=:81 ollama serve", Probe("/api/version", 81)),
        ("OLLAMA_HOST=http://[::] ollama start", Probe("/api/version", 80, "::1")),
        ("OLLAMA_HOST=localhost:0 ollama serve", None),
    ],
)
def test_each_is_asked_where_it_listens_and_is_guessed_at_otherwise(line, probe):
    engine = read(line).engine
    assert (engine.probe(), engine.known) == (probe, probe is not None)


@pytest.mark.parametrize(
    ("line", "indices"),
    [
        ("trtllm-serve M", [0]),
        ("trtllm-serve M --tp_size 2 --pp_size 2", [0, 1, 2, 3]),
        ("mpirun -np 2 --mca a b trtllm-llmapi-launch trtllm-serve M --tp_size 2", [0, 1]),
        ("mpirun -n 1 -x CUDA_VISIBLE_DEVICES=3 trtllm-serve M", [3]),
        ("mpirun --hostfile hosts trtllm-serve M", None),
        ("text-embeddings-router", [0]),
        ("infinity_emb v2 --device-id 1,2 --device-id 3", [1, 2, 3]),
        (f"{LMDEPLOY} --tp 2", [0, 1]),
        (f"{LMDEPLOY} --tp 2 --dp 2", None),
        ("aphrodite run M -tp 2", [0, 1]),
        ("vllm serve M --omni", None),
        (TGI, [0]),
        (f"CUDA_VISIBLE_DEVICES=1,2 {TGI}", [1, 2]),
        (f"CUDA_VISIBLE_DEVICES=1,2 {TGI} --sharded false", [1]),
        (f"NUM_SHARD=2 {TGI}", [0, 1]),
        (LLAMA, [0, 1, 2, 3]),
        (f"{LLAMA} -sm none -mg 2", [2]),
        (f"{LLAMA} --device CUDA3,CUDA1", [3, 1]),
        (f"{LLAMA} --device Vulkan0", None),
        ("CUDA_VISIBLE_DEVICES=1,2 ollama serve", [1, 2]),
    ],
)
def test_each_picks_gpus_in_its_own_way(line, indices):
    assert picked(line) == indices


def test_tensorrt_llm_may_take_its_parallelism_from_a_file(tmp_path):
    path = tmp_path / "extra.yml"
    path.write_text("tensor_parallel_size: 2\nkv_cache_config: {max_tokens: 4096}")
    line = f"trtllm-serve M --extra_llm_api_options {path}"
    assert picked(line) == [0, 1]
    assert not warned(line, shared=True)
    assert "0.9 of what its weights leave free" in warned("trtllm-serve M", shared=True)


def test_tgis_ceiling_makes_room_for_the_neighbours():
    assert str(read(TGI).engine.setting(12 * GIB, HALF_FULL)) == "CUDA_MEMORY_FRACTION=0.65"
    assert str(read(TGI).engine.setting(12 * GIB, HALF_FULL + EMPTY)).endswith("=0.15")
    assert "neighbours' memory included" in warned(TGI, shared=True)


def test_llama_server_is_told_how_much_to_leave_on_each_card():
    setting = read(LLAMA).engine.setting(12 * GIB - 1, HALF_FULL + EMPTY)
    assert str(setting) == "LLAMA_ARG_FIT_TARGET=28673,69633"
    assert str(read(f"{LLAMA} -fitt 9").engine.setting(12 * GIB, HALF_FULL)) == "--fit-target 28672"


@pytest.mark.parametrize(
    "line",
    [
        "trtllm-serve M",
        f"{TGI} --cuda-memory-fraction 0.5",
        f"{LLAMA} -ngl 99 -c 8192",
        LMDEPLOY,
        f"{LLAMA} --fit off",
        f"{LLAMA} -cmoe",
        "llama-server --models-dir models",
        "ollama serve",
    ],
)
def test_there_is_no_setting_where_none_would_hold(line):
    assert read(line).engine.setting(12 * GIB, HALF_FULL) is None
    assert read(line).engine.unlimited_because()


def test_the_fit_target_still_bounds_a_context_that_is_not_given():
    setting = read(f"{LLAMA} -ngl 99").engine.setting(12 * GIB, HALF_FULL)
    assert str(setting) == "LLAMA_ARG_FIT_TARGET=28672"


def test_aphrodite_is_sized_like_vllm():
    engine = read("aphrodite run M -gmu 0.5").engine
    assert (engine.kind, engine.demand().fraction) == ("aphrodite", 0.5)
    assert str(engine.setting(20 * GIB, EMPTY)) == "--gpu-memory-utilization 0.25"
    assert engine.uncorrectable()


def test_only_servers_that_load_on_demand_need_a_size():
    assert read("ollama serve").engine.needs_size
    assert read("llama-server --models-dir models").engine.needs_size
    assert not read(LLAMA).engine.needs_size
    assert not read("llama-server --gpt-oss-20b-default").engine.needs_size
