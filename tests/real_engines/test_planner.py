"""The planner against vLLM's own models and cache code, and against real checkpoints."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from safetensors import safe_open

from gpuledger.planning.vllm import weights
from gpuledger.planning.vllm.settings import SYNTAX
from gpuledger.units import GIB
from tests.planning.driving import footprint_of
from tests.planning.models import FAMILIES, write_model
from tests.real_engines.conftest import Release

HERE = Path(__file__).parent
CACHE_BYTES = 8 * GIB + 12345
FOR_ALL = ("", "-tp 2", "--kv-cache-dtype fp8 --max-model-len 5000")
FOR_SOME = {
    "plain": ("-tp 8", "-pp 2", "-pp 5", "-tp 2 -pp 2", "--block-size 16", "--dtype float32"),
    "windows only": ("--no-async-scheduling", "--disable-sliding-window", "--max-model-len 1024"),
    "five windows in six": (
        "-pp 2",
        "--disable-hybrid-kv-cache-manager",
        "--max-num-batched-tokens 512",
        "--no-enable-chunked-prefill",
        "--max-num-seqs 1 --max-model-len 1000",
    ),
    "two head sizes": ("-tp 4", "--disable-hybrid-kv-cache-manager"),
    "latent": ("-tp 8", "-pp 3"),
    "delta net": ("--no-enable-prefix-caching", "--mamba-ssm-cache-dtype float32", "-pp 2"),
    "mamba 2, as Granite spells it": ("-tp 4",),
    "mamba 2": ("--mamba-ssm-cache-dtype float16", "--no-enable-prefix-caching"),
}
# vLLM's Qwen3.5 imports torchvision, which this environment lacks.
BUILT = [family for family in FAMILIES if family != "delta net in float32"]
CASES = [(family, flags) for family in BUILT for flags in (*FOR_ALL, *FOR_SOME.get(family, ()))]
REAL = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "openai/whisper-tiny",
    "sentence-transformers/all-MiniLM-L6-v2",
)
# In the files, and not loaded: GPT-2's attention masks, and BERT's positions and pooler.
NOT_LOADED = (".attn.bias", "position_ids", "pooler.dense.weight", "pooler.dense.bias")
TOKEN = {"model.norm.weight": ("BF16", [8])}


def download(name):
    return Path(snapshot_download(name, allow_patterns=["*config.json", "model.safetensors"]))


@pytest.fixture(scope="module")
def by_vllm(tmp_path_factory):
    """For each case, the model's folder and what vLLM makes of it."""
    top = tmp_path_factory.mktemp("models")
    folders = {name: write_model(top / name, keys, TOKEN) for name, keys in FAMILIES.items()}
    folders |= {name: download(name) for name in REAL}
    cases = [*CASES, *((name, "") for name in REAL)]
    asked = [
        [["--model", str(folders[name]), *flags.split()], CACHE_BYTES] for name, flags in cases
    ]
    Release("vllm", "0.35.0").run(HERE / "real_cache.py", top / "out", stdin=json.dumps(asked))
    answers = json.loads((top / "out").read_text())
    return {case: (folders[case[0]], answer) for case, answer in zip(cases, answers, strict=True)}


@pytest.mark.parametrize(("name", "flags"), [*CASES, *((name, "") for name in REAL[:3])])
def test_blocks_and_concurrency_equal_vllms(by_vllm, name, flags):
    folder, real = by_vllm[name, flags]
    assert "error" not in real, real["error"]
    footprint = footprint_of(folder, f"{flags} --kv-cache-memory-bytes {CACHE_BYTES}")
    assert footprint.deployment.context_tokens == real["max_model_len"]
    assert footprint.fixed_blocks == real["blocks"]
    assert footprint.concurrency(footprint.fixed_blocks) == real["concurrency"]


def test_an_encoder_has_no_cache_in_vllm_or_in_the_plan(by_vllm):
    folder, real = by_vllm[REAL[3], ""]
    assert real["concurrency"] is None
    assert footprint_of(folder).blocks_for(10) == 0


@pytest.mark.parametrize("flags", ["", "-tp 2", "-tp 8", "-pp 2", "-pp 5", "--dtype float32"])
def test_each_gpus_weights_equal_the_parameters_of_vllms_model(by_vllm, tmp_path, flags):
    footprint = footprint_of(write_model(tmp_path, FAMILIES["plain"]), flags)
    tables_bytes = weights.rotary_bytes(footprint.deployment)
    planned = [stage.weights_bytes - tables_bytes for stage in footprint.stages]
    assert planned == pytest.approx(by_vllm["plain", flags][1]["parameter_bytes"], abs=4096)


@pytest.mark.parametrize("name", REAL)
def test_a_real_checkpoints_weights_agree_with_its_tensors(by_vllm, name):
    folder, real = by_vllm[name, ""]
    with safe_open(folder / "model.safetensors", "pt") as file:
        loaded = [key for key in file.keys() if not key.endswith(NOT_LOADED)]  # noqa: SIM118
        elements = sum(file.get_tensor(key).numel() for key in loaded)
    footprint = footprint_of(name)  # by its name, from the cache
    planned_bytes = footprint.stages[0].weights_bytes - weights.rotary_bytes(footprint.deployment)
    assert planned_bytes == 2 * elements
    assert planned_bytes == pytest.approx(real["parameter_bytes"][0], rel=0.002)  # vLLM pads


def test_a_real_checkpoint_of_an_unknown_layout_says_so():
    footprint = footprint_of(download("google-t5/t5-small"))
    assert footprint.layout is None
    assert "encoder-decoder" in footprint.unknown


def test_every_flag_that_the_planner_reads_is_one_of_vllms(tmp_path):
    Release("vllm", "0.35.0").run(HERE / "real_parser.py", "vllm", tmp_path / "out", stdin="[]")
    real = {flag for flags in json.loads((tmp_path / "out").read_text())["flags"] for flag in flags}
    ours = {flag for entry in (*SYNTAX.single, *SYNTAX.switches) for flag in entry.split()}
    assert ours - {"--omni"} <= real  # that one is vllm-omni's
