"""`gpuledger plan` for one command: its figures, its advice, and where the room comes from."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from gpuledger.daemon import bundle
from gpuledger.units import GIB, MIB
from tests.planning.driving import plan
from tests.planning.models import FAMILIES, PLAIN, llama_tensors, write_model

FRACTION = "--gpu-memory-utilization"


def one(model, flags="", options="--card 24GiB"):
    result = plan(f"{options} --json -- vllm serve {model} {flags}")
    assert result.status == (0 if result.engine["fits"] else 75)
    return result.engine


def test_the_need_is_the_sum_of_its_parts_and_the_fraction_gives_it(small):
    found = one(small, options="--card 24GiB --requests 3")
    parts = ("weights_bytes", "overhead_bytes", "margin_bytes", "kv_cache_bytes")
    assert found["needed_bytes"] == sum(found[part] for part in parts)
    assert found["kv_cache_bytes"] == 3 * 384 * MIB + 768 * 1024
    assert 0 <= found["fraction"] * 24 * GIB - found["needed_bytes"] < 0.024 * GIB
    assert (found["name"], found["gpus"], found["basis"]) == ("small", [0], "estimated")
    assert (found["fits"], found["advice"], int(found["max_concurrency"])) == (True, [], 3)


def test_its_own_fraction_gives_the_expected_cache_with_no_margin_taken_off(small):
    found = one(small, f"{FRACTION} 0.5")
    assert found["kv_cache_bytes"] == 12 * GIB - found["weights_bytes"] - found["overhead_bytes"]
    assert found["max_concurrency"] == pytest.approx(
        found["kv_cache_bytes"] / (384 * MIB), abs=0.01
    )
    assert (found["fraction"], found["flags"]) == (0.5, [])
    assert found["needed_bytes"] == one(small)["needed_bytes"]
    assert one(small, f"{FRACTION} 0.5", "--card 24GiB --resize") == one(small)


def test_a_fixed_cache_is_covered_by_the_need_and_is_checked(small):
    found = one(small, "--kv-cache-memory-bytes 3G")
    assert (found["kv_cache_bytes"], found["max_concurrency"]) == (3 * GIB, 8)
    assert found["fraction"] * 24 * GIB > found["needed_bytes"] > 4 * GIB
    assert one(small, "--num-gpu-blocks-override 513")["fits"]
    assert "that its flags fix" in one(small, "--num-gpu-blocks-override 512")["reason"]


def test_the_printed_command_fits_and_shows_no_key(small):
    command = f"HF_TOKEN=hf_one sh -c 'vllm serve {small} --api-key two three --hf_token=four'"
    out = plan(f"--card 24GiB -- {command}").out
    assert not re.search("hf_one|two|three|four", out)
    printed = shlex.split(re.search("gpuledger run -- (.*)", out)[1])
    again = plan(f"--card 24GiB --json -- {shlex.join(printed)}").engine
    assert (again["fits"], again["fraction"]) == (True, one(small)["fraction"])


@pytest.mark.parametrize(
    ("fraction", "memory"),
    [(0.5, "The weights"), (0.65, "Activations"), (0.8, "The KV cache"), (0.88, "The margin")],
)
def test_it_names_the_memory_that_is_short(large, fraction, memory):
    found = one(large, f"{FRACTION} {fraction}")
    assert found["fits"] is False
    assert found["reason"].startswith(memory)
    assert found["advice"][0].startswith(f"Raise to {FRACTION} {one(large)['fraction']} ")


def test_the_levers_come_cheapest_first_and_each_does_what_it_says(large):
    options = "--card 22GiB"
    advice = one(large, options=options)["advice"]
    flags = [re.search(r"--[a-z-]+( fp8| [0-9]+)?", step.split("With ")[-1])[0] for step in advice]
    assert [flag.split()[0] for flag in flags] == [
        "--max-model-len",
        "--kv-cache-dtype",
        "--max-num-seqs",
        "--enforce-eager",
        "--quantization",
        "--tensor-parallel-size",
    ]
    for step, flag in zip(advice, flags, strict=True):
        changed = one(large, flag, options)
        assert changed["fits"] == ("still" not in step)
        if said := re.search(r"it needs ([0-9.]+) GiB", step):
            assert float(said[1]) == round(changed["needed_bytes"] / GIB, 2)


def test_levers_that_fit_only_together_are_combined_and_those_in_use_are_left_out(large):
    advice = one(large, "--enforce-eager", "--card 14GiB")["advice"]
    assert "--enforce-eager" not in " ".join(advice)
    together = re.search("Or combine them. With (.*), it needs", advice[-2])[1]
    assert one(large, f"--enforce-eager {together}", "--card 14GiB")["fits"]


def test_a_fraction_that_leaves_no_room_for_the_context_does_not_fit(small):
    old = "--card 24GiB --engine-version 0.30"
    assert one(small, f"{FRACTION} 0.97", old)["fits"]
    assert "is above the 22.50 GiB of room" in one(small, f"{FRACTION} 0.99", old)["reason"]
    assert one(small, f"{FRACTION} 1.0")["fits"]  # the extensible cache takes what is free


def test_an_automatic_context_is_cut_to_fit(large):
    assert not one(large, f"{FRACTION} 0.8")["fits"]
    found = one(large, f"{FRACTION} 0.8 --max-model-len auto")
    assert found["fits"]
    assert 4096 < found["max_model_len"] < 32768


def test_an_unknown_layer_gives_nulls_and_the_reason(tmp_path):
    model = write_model(tmp_path / "m", PLAIN | {"layer_types": ["retention"] * 12})
    found = one(model)
    unknown = ("kv_cache_bytes", "max_concurrency", "needed_bytes", "fraction", "fits")
    assert [found[name] for name in unknown] == [None] * 5
    assert "'retention'" in found["reason"]
    assert "may or may not fit" in plan(f"--card 24GiB -- vllm serve {model}").out
    assert one(model, options="--card 2GiB")["fits"] is False


def test_an_encoder_needs_no_cache(tmp_path):
    found = one(write_model(tmp_path / "m", PLAIN | {"model_type": "bert"}), f"{FRACTION} 0.5")
    assert (found["fits"], found["kv_cache_bytes"], found["max_concurrency"]) == (True, 0, None)


def test_a_state_models_plan_says_what_fewer_sequences_would_save(tmp_path):
    model = write_model(tmp_path / "m", FAMILIES["delta net in float32"], llama_tensors(PLAIN))
    assert "--max-num-seqs 67 lowers the need" in " ".join(one(model)["notes"])


def test_one_card_stands_for_as_many_as_the_command_uses(large):
    assert one(large, "-tp 2")["gpus"] == [0, 1]
    mixed = one(large, "-tp 2", "--card 24GiB --card 48GiB")
    assert mixed["reason"] == "It uses 2 GPUs of one model, and has 1."


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("--card 24 -- vllm serve M", 2, "write it with a unit"),
        ("--card 50% -- vllm serve M", 2, "not a card's capacity"),
        ("--requests 0 -- vllm serve M", 2, "a whole number from 1 to 100"),
        ("--engine-version new -- vllm serve M", 2, "write it as 0.30"),
        ("vllm serve M --api-key secret", 2, "put the command after --"),
        ("--card 8GiB -- llama-server -m M", 78, "only `vllm serve MODEL` can be planned"),
        ("--card 8GiB -- vllm serve", 78, "names no model"),
        ("--card 8GiB -- vllm serve M -tp 3", 78, "does not divide the model's heads"),
        ("--card 8GiB -- vllm serve M -pp 13", 78, "above the 12 layers"),
        ("--card 8GiB -- vllm serve M --dtype int4", 78, "--dtype is not valid"),
        ("--card 8GiB -- vllm serve M --hf-overrides {", 78, "a JSON object"),
    ],
)
def test_a_mistake_gets_one_line(small, words, status, said):
    result = plan(words.replace(" M", f" {small}"))
    (line,) = result.err.splitlines()
    assert (result.status, said in line, "secret" in line) == (status, True, False)


@pytest.mark.parametrize("has_daemon", [True, False])
def test_with_no_card_it_plans_for_the_room_on_this_node(make_host, large, has_daemon):
    host = make_host(24 * GIB, 24 * GIB)
    host.outsider("6GiB")
    if has_daemon:
        host.serve()
    words = ("plan", "--json", "--", "vllm", "serve", large)
    (found,) = json.loads(host.cli(*words).stdout)["engines"]
    assert (found["fits"], found["gpus"]) == (True, [host.gpus[1]])
    assert host.cli(*words, env={"CUDA_VISIBLE_DEVICES": "0"}).returncode == 75


def test_it_runs_from_the_launcher_on_a_python_with_no_packages(small, tmp_path):
    (tmp_path / bundle.NAME).write_bytes(bundle.build())
    command = [sys.executable, "-S", tmp_path / bundle.NAME, "plan", "--card", "24GiB", "--json"]
    listed = f"- command: vllm serve {small}\n  share: 0"
    result = subprocess.run(command, input=listed, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["engines"] == [one(small)]


def test_a_fraction_that_is_replaced_for_a_fixed_cache_is_pointed_out(small):
    for fraction, is_replaced in ((0.1, True), (0.5, False)):
        found = one(small, f"--kv-cache-memory-bytes 3G --gpu-memory-utilization {fraction}")
        assert (found["fraction"] != fraction) == ("replaced" in str(found["notes"])) == is_replaced


def test_quantizing_is_said_to_save_what_it_saves(large):
    (step,) = [step for step in one(large, "-tp 1 --gpu-mem 0.5")["advice"] if "Quantize" in step]
    saved_bytes = one(large)["weights_bytes"] - one(large, "-q fp8")["weights_bytes"]
    assert f"saves about {saved_bytes / GIB:.2f} GiB" in step
