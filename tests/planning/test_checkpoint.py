"""Finding and reading a model, and the one line for each way that can fail."""

import json
import os
import shutil
import struct

import psutil
import pytest

from gpuledger.planning.model.checkpoint import read_checkpoint
from tests.planning.driving import footprint_of, plan
from tests.planning.models import PLAIN, llama_tensors, write_model, write_shard

SHARD = "model-00002-of-00003.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "a model", PLAIN, shards=3)


def refusal(model):
    result = plan(f"--card 24GiB -- vllm serve '{model}'")
    assert (result.status, result.out) == (78, "")
    (line,) = result.err.splitlines()
    return line


def weights_bytes(model, flags=""):
    return footprint_of(model, flags).stages[0].weights_bytes


def cached(cache, folder, commit="abc123", ref="main"):
    """Lay a model out as the Hub's client does: links to blobs, and a file for each branch."""
    top = cache / "models--example--chat"
    for part in ("refs", f"snapshots/{commit}"):
        (top / part).mkdir(parents=True, exist_ok=True)
    (top / "refs" / ref).write_text(commit)
    for file in folder.iterdir():
        (top / "snapshots" / commit / file.name).symlink_to(file)


def header(content):
    return struct.pack("<Q", len(content)) + content


def test_a_name_is_found_in_the_cache_at_its_revision(hub_cache, small, large):
    cached(hub_cache, small)
    cached(hub_cache, large, "def456", "big")
    assert weights_bytes("example/chat") == weights_bytes(small)
    assert weights_bytes("example/chat", "--revision big") == weights_bytes(large)
    assert weights_bytes("example/chat", "--revision def456") == weights_bytes(large)


def test_the_commands_own_cache_and_folder_count(tmp_path, small):
    cached(tmp_path / "home/hub", small)
    for command in (
        f"env HF_HUB_CACHE= HF_HOME={tmp_path}/home vllm serve example/chat",
        f"vllm serve example/chat --download-dir {tmp_path}/home/hub",
        f"sh -c 'cd {small.parent} && vllm serve --enforce-eager ./small'",
        f"python -m vllm.entrypoints.openai.api_server --model {small}",
    ):
        found = plan(f"--card 24GiB --json -- {command}").engine
        assert found["weights_bytes"] == weights_bytes(small)


def test_a_second_copy_of_the_weights_is_not_counted(model, small):
    write_shard(model / "consolidated.safetensors", llama_tensors(PLAIN))
    assert weights_bytes(model) == weights_bytes(small)
    (model / INDEX).unlink()
    assert weights_bytes(model) == weights_bytes(small)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved_is_read(model, small, encoding):
    (model / "config.json").write_text(json.dumps(PLAIN, indent=1), encoding, newline="\r\n")
    assert weights_bytes(model) == weights_bytes(small)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        (SHARD, None, "lacks 1 of its 3 weight files"),
        (SHARD, b"", "is cut short"),
        (SHARD, struct.pack("<Q", 1 << 62), "claims a header of 4,611,686,018,427,387,904 bytes"),
        (SHARD, struct.pack("<Q", 5000) + b"{", "is cut short, at 9 of 5,008 bytes"),
        (SHARD, b"version https://example.com/spec/v1\n", "run `git lfs pull`"),
        (SHARD, b"GGUF\3\0\0\0", "GGUF format"),
        (SHARD, header(b"[1]"), "is not a JSON object"),
        (SHARD, header(b"[" * 100_000), "is not valid JSON"),
        (SHARD, header(b'{"a": {"dtype": "F16"}}'), "a malformed tensor"),
        (SHARD, header(b'{"a":{"dtype":"U8","shape":[],"data_offsets":[9,1]}}'), "malformed"),
        (INDEX, b"{}", "does not list from 1 to 4096 files"),
        ("config.json", None, "has no config.json"),
        ("config.json", b'{\n"a": 1,\n}', "is not valid JSON at line 3"),
        ("config.json", b'{"num_hidden_layers": "many"}', "num_hidden_layers in the model's"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_damaged_model_gets_one_line(model, name, content, said):
    (model / name).unlink()
    if content is not None:
        (model / name).write_bytes(content)
    assert said in refusal(model)


def test_a_download_that_is_half_done_gets_one_line(model, hub_cache):
    cached(hub_cache, model)
    os.truncate(model / SHARD, 1 << 20)
    assert "is cut short, at 1,048,576 of" in refusal("example/chat")
    for name in (SHARD, INDEX):
        (model / name).unlink()
    assert "lacks 1 of its 3 weight files" in refusal(model)


@pytest.mark.parametrize(
    ("file", "said"),
    [
        ("README.md", "A gated model needs its licence accepted"),
        ("pytorch_model.bin", "has no safetensors files"),
        ("model-Q4_K_M.gguf", "GGUF format"),
    ],
)
def test_a_folder_without_safetensors_gets_one_line(model, file, said):
    shutil.rmtree(model)
    model.mkdir()
    (model / file).touch()
    assert said in refusal(model)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("example/absent", "example/absent is not a folder"),
        ("/no/such/model", "there is no folder /no/such/model"),
        ("./model.Q4_K_M.gguf", "GGUF format"),
        ("example/chat-GGUF:Q4_K_M", "GGUF format"),
        ("s3://key:secret@bucket/model", "gpuledger: a model at a URL cannot be read"),
        ("/no/\x1b[2Jsuch", r"/no/\x1b[2Jsuch"),
    ],
)
def test_a_model_that_is_not_here_gets_one_line(name, said):
    assert said in refusal(name)


def test_a_pipe_is_not_waited_for(model):
    (model / SHARD).unlink()
    os.mkfifo(model / SHARD)
    assert "is not a regular file" in refusal(model)


def test_no_byte_of_a_tensor_is_read(tmp_path):
    model = write_model(tmp_path / "whole", PLAIN)
    (path,) = model.glob("*.safetensors")
    with path.open("rb") as file:
        (header_bytes,) = struct.unpack("<Q", file.read(8))
    process = psutil.Process()
    first, second = process.io_counters(), process.io_counters()
    read_checkpoint(str(model), str(model))
    counting_bytes = second.read_chars - first.read_chars
    read_bytes = process.io_counters().read_chars - second.read_chars - counting_bytes
    wanted_bytes = 8 + header_bytes + sum(f.stat().st_size for f in model.glob("*.json"))
    assert read_bytes == pytest.approx(wanted_bytes, abs=8)  # the counters' own digits may grow
