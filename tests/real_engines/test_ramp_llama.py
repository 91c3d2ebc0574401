"""`gpuledger ramp` against a real llama-server on the CPU, with a tiny model of random weights."""

import json
import sys
from pathlib import Path

import gguf
import numpy
import pytest

from tests.harness import GPULEDGER, free_port

SERVER = Path(sys.prefix, "servers", "bin", "llama-server")
WIDTH, LAYERS, SLOTS = 128, 2, 4
LENGTHS = ("--input-tokens", "32", "--output-tokens", "600")


def write_gguf(path):
    words = "the of and to in is it on at by we he be as or an if so no up"
    pieces = {f"▁{word[:n]}" for word in words.split() for n in range(4)}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *sorted(pieces)]
    kind = gguf.TokenType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    special = [kind.UNKNOWN, kind.CONTROL, kind.CONTROL]
    writer.add_token_types([*special, *[kind.BYTE] * 256, *[kind.NORMAL] * len(pieces)])
    random = numpy.random.default_rng(1)
    table = random.normal(size=(len(tokens), WIDTH)).astype("f4")
    table[: -len(pieces)] = 0  # so that it writes words, and never half a character
    writer.add_tensor("token_embd.weight", table)
    writer.add_tensor("output_norm.weight", numpy.ones(WIDTH, "f4"))
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", numpy.ones(WIDTH, "f4"))
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            matrix = random.normal(scale=0.05, size=(WIDTH, WIDTH)).astype("f4")
            writer.add_tensor(f"blk.{layer}.{name}.weight", matrix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def llama(make_host, tmp_path):
    """A host whose lease `tiny` is a llama-server with four slots and an API key."""
    host = make_host()
    host.fork_clients = host.fork_daemons = False
    host.serve()
    write_gguf(tmp_path / "tiny.gguf")
    flags = f"--parallel {SLOTS} --ctx-size 4096 --threads 1 --threads-http 40 --metrics".split()
    command = [
        SERVER,
        "-m",
        tmp_path / "tiny.gguf",
        "--port",
        free_port(),
        "--api-key",
        "k",
        *flags,
    ]
    host.spawn(GPULEDGER, "run", "--claim", "1GiB", "--", *command)
    host.lease("tiny", state="running")
    return host


def test_it_finds_the_slots_of_a_real_llama_server(llama):
    result = llama.cli("ramp", "tiny", "--yes", "--json", *LENGTHS, env={"GPULEDGER_API_KEY": "k"})
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads(result.stdout)
    assert (found["stopped"], found["flag"], found["max_num_seqs"]) == (
        "queue",
        "--parallel",
        SLOTS,
    )
    assert [step["concurrency"] for step in found["steps"]] == [1, 2, 4, 8]
    assert {step["prompt_tokens"] for step in found["steps"]} == {33}  # with the opening token
    assert all(step["tokens_per_second"] > 0 for step in found["steps"])


def test_a_real_servers_refusals_are_passed_on(llama):
    assert "put its key in GPULEDGER_API_KEY" in "".join(ramp_once(llama, "wrong", "32"))
    assert "exceeds the available context size" in " ".join(ramp_once(llama, "k", "9000"))


def ramp_once(host, key, tokens):
    words = ("ramp", "tiny", "--yes", "--json", "--input-tokens", tokens)
    result = host.cli(*words, env={"GPULEDGER_API_KEY": key})
    assert result.returncode == 1
    return result.stdout, result.stderr
