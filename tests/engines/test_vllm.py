"""vLLM's GPUs, settings, warnings and log lines."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuledger.engines import Probe
from gpuledger.errors import CommandError
from gpuledger.gpus.model import GpuMemory
from gpuledger.units import GIB, MIB, Size
from tests.engines.cards import EMPTY, MIXED, picked, read, warned

READY = "init engine (profile, create kv cache, warmup model) took 9.10 s"


def engine(flags=""):
    return read(f"vllm serve M {flags}").engine


def logged(message, pid=7):
    return f"chat-1 | \x1b[0;36m(EngineCore pid={pid})\x1b[0;0m INFO 01-02 [core.py:3] {message}\r"


@pytest.mark.parametrize(
    ("flags", "environ", "indices"),
    [
        ("-tp 2 --gpu-memory-utilization 0.25", {}, [0, 1]),
        ("-tp 2", {"CUDA_VISIBLE_DEVICES": "3,1,0"}, [3, 1]),
        ("-tp 2 -pp 2", {}, [0, 1, 2, 3]),
        ("-dp 3", {}, [0, 1, 2]),
        ("-dp 8 -dpl 2", {}, [0, 1]),
        ("-dp 8 --data-parallel-rank 0", {}, [0]),
        ("-tp 4 --nnodes 2", {}, [0, 1]),
        ("-dp 4 -tp 2 --nnodes 2", {}, [0, 1, 2, 3]),
        ("--device-ids 2,3 -tp 2", {}, [2, 3]),
        ("--device-ids 1", {"CUDA_VISIBLE_DEVICES": "2,3"}, [3]),
        ("--device-ids GPU-22ab", {}, [2]),
        ("--device 3", {}, [3]),
        ("--device cuda", {}, [0]),
        ("-tp 2 --distributed-executor-backend ray", {}, None),
        ("-tp 8 --distributed-executor-backend ray", {}, [0, 1, 2, 3]),
    ],
)
def test_it_picks_gpus_as_vllm_does(flags, environ, indices):
    assert picked(f"vllm serve M {flags}", **environ) == indices


def test_the_first_of_several_kinds_of_card_is_not_guessed():
    with pytest.raises(CommandError, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        picked("vllm serve M", MIXED)
    assert picked("vllm serve M", MIXED, CUDA_DEVICE_ORDER="PCI_BUS_ID") == [0]
    assert picked("vllm serve M -pp 3", MIXED) == [0, 1, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu-memory-utilization 35", "35 is not valid: write a fraction"),
        ("--gpu-memory-utilization 0", "above 0"),
        ("--gpu-memory-utilization nan", "above 0"),
        ("--gpu-memory-utilization --api-key hush", "has no value"),
        ("--gpu-memory-utilization hush", "utilization is not valid"),
        ("--kv-cache-memory 1.5G", r"1.5g \(decimal\)"),
        ("-tp 0", "whole number from 1"),
        ("-tp 8", "needs 8 visible GPUs and has 4"),
        ("-dp 2 -dpl 0", "uses no GPU"),
        ("--device-ids 7", "7 is not valid"),
        ("--device-ids 1,1 -tp 2", "each once"),
        ("--port 70000", "to 65535"),
    ],
)
def test_what_can_never_work_gets_one_line_with_the_fix(flags, message):
    with pytest.raises(CommandError, match=message):
        picked(f"vllm serve M {flags}")


@settings(derandomize=True, deadline=None)
@given(st.integers(4 * GIB, 288 * GIB), st.floats(0.001, 1))
def test_a_setting_is_never_over_the_budget_and_within_3_mib_of_it(capacity_bytes, share):
    budget_bytes = int(capacity_bytes * share)
    _, fraction = engine().setting(budget_bytes, [GpuMemory(capacity_bytes, 0)]).args
    assert 0 <= budget_bytes - int(capacity_bytes * float(fraction)) < 3 * MIB


@settings(derandomize=True, deadline=None)
@given(st.integers(4 * GIB, 288 * GIB), st.integers(1, 100))
def test_a_budget_made_from_a_fraction_comes_back_as_that_fraction(capacity_bytes, percent):
    budget_bytes = Size(fraction=percent / 100).on(capacity_bytes)
    setting = engine().setting(budget_bytes, [GpuMemory(capacity_bytes, 0)])
    assert str(setting) == f"--gpu-memory-utilization {percent / 100:.2f}"


def test_one_fraction_must_hold_on_the_largest_card():
    assert engine().setting(12 * GIB, [GpuMemory(24 * GIB, 24 * GIB), *EMPTY]).args[1] == "0.15"


def test_a_suggestion_is_short_and_rounded_down():
    assert engine().suggest(20 * GIB - 1, EMPTY) == "--gpu-memory-utilization 0.24"
    assert engine().suggest(GIB // 2, EMPTY) == "--gpu-memory-utilization 0.006"
    assert engine().suggest(-GIB, EMPTY) is None


def test_no_fraction_is_a_worry_only_on_a_shared_card_with_no_size():
    assert "takes all that is free" in warned("vllm serve M", shared=True)
    assert not warned("vllm serve M")
    assert not warned("vllm serve M", shared=True, sized=True)
    assert not warned("vllm serve M --gpu-mem 0.2", shared=True)


def test_a_fixed_cache_claims_the_rest_and_still_needs_a_fraction():
    line = "vllm serve M --kv-cache-memory=4G"
    assert read(line).engine.demand().fraction is None
    assert "still wants its default fraction" in warned(line)
    assert "fixes the cache at 4.0 GiB" in warned(line, sized=True)
    assert not warned(f"{line} --gpu-mem 0.2")


def test_a_block_override_must_hold_one_request_and_the_null_block():
    line = "vllm serve M --max-model-len 2048 --block-size 16 --num-gpu-blocks-override"
    assert "129 16-token blocks" in warned(f"{line} 1")
    assert warned(f"{line} 128")
    assert not warned(f"{line} 129")
    assert not warned(f"{line} 65 --block-size 32")
    assert "33 64-token" in warned("vllm serve M --max-model-len 2048 --num-gpu-blocks-override 1")


@pytest.mark.parametrize(("version", "old"), [("0.8.5.post1", True), ("0.11.2", False)])
def test_vllm_0_8_is_told_by_the_files_beside_its_program(tmp_path, version, old):
    (tmp_path / f"venv/lib/python3.12/site-packages/vllm-{version}.dist-info").mkdir(parents=True)
    for folder in ("venv/bin", "linked"):
        (tmp_path / folder).mkdir()
    (tmp_path / "venv/bin/vllm").touch()
    (tmp_path / "venv/bin/python").symlink_to("/bin/sh")
    (tmp_path / "linked/vllm").symlink_to(tmp_path / "venv/bin/vllm")
    for line in (
        f"{tmp_path}/venv/bin/vllm serve M",
        f"{tmp_path}/venv/bin/python -m vllm.entrypoints.openai.api_server",
        f"PATH=/nowhere:{tmp_path}/linked vllm serve M",
    ):
        assert ("vLLM 0.8.5 counts everything on the card" in warned(line)) == old
    assert not warned(f"PATH={tmp_path}/linked uv run vllm serve M")


@pytest.mark.parametrize(
    ("flags", "probe"),
    [
        ("", Probe("/health", 8000)),
        ("--host 0.0.0.0 --port 9000", Probe("/health", 9000)),
        ("--host ::", Probe("/health", 8000, "::1")),
        ("--uds /run/v.sock", Probe("/health", unix_path="/run/v.sock")),
        ("--ssl-keyfile k --ssl-certfile c", Probe("/health", 8000, tls=True)),
        ("--port 0", None),
        ("--headless", None),
        ("-dp 2 -dpm", None),
    ],
)
def test_the_probe_follows_the_flags(flags, probe):
    assert engine(flags).probe() == probe


def test_it_does_not_promise_signs_that_will_never_come():
    assert engine("--headless").known
    assert not engine("--headless -tp 4 --nnodes 2 --node-rank 1").known
    assert not read("VLLM_LOGGING_LEVEL=error vllm serve M --port 0").engine.known


def test_it_is_ready_only_once_allocation_is_over_and_reports_the_final_cache():
    reader = engine()
    assert reader.read(logged("Starting to load model M...")) == (False, None)
    assert reader.read(logged("Available KV cache memory: 19.75 GiB")) == (False, 19.75 * GIB)
    assert not reader.read(logged("GPU KV cache size: 1,234 tokens")).allocated
    assert not reader.read(
        '  "init engine (profile, create kv cache, warmup model) took "'
    ).allocated
    reader.read(logged("Extended KV cache to 9600 blocks (\x1b[1m18.75\x1b[0m GiB)."))
    assert reader.read(logged(READY)) == (True, 18.75 * GIB)


def test_with_data_parallelism_every_engine_must_have_finished():
    reader = engine("-dp 2")
    assert [reader.read(logged(READY, pid)).allocated for pid in (7, 7, 8)] == [False, False, True]


@pytest.mark.parametrize(
    ("flags", "lines", "kv_cache_bytes"),
    [
        ("--kv-cache-memory-bytes 10G", [], 10 * GIB),
        ("--kv-cache-memory-bytes 10g", [], 10**10),
        ("-tp 2", [f"Available KV cache memory: {n} GiB" for n in (4, 5.5)], 4 * GIB),
        ("", ["model weights take 1GiB; the rest reserved for KV Cache is 2.50GiB."], 2.5 * GIB),
        ("", ["Available KV cache memory: -3.21 GiB"], None),
        ("--num-gpu-blocks-override 200", ["Available KV cache memory: 9 GiB"], None),
    ],
)
def test_it_reports_only_a_cache_size_that_it_knows(flags, lines, kv_cache_bytes):
    reader = engine(flags)
    for line in lines:
        reader.read(logged(line))
    assert reader.read(logged(READY)) == (True, kv_cache_bytes)


@pytest.mark.parametrize(
    ("args", "name"),
    [
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B"),
        ("'/models/my model/'", "my-model"),
        ("M --served-model-name chat other", "chat"),
        ("https://me:hush@example.com/m.gguf?signature=hush", "m"),
        ("org/mod\xe8le-fran\xe7ais", "org/modele-francais"),
        ("org/mode\u0300le-franc\u0327ais", "org/modele-francais"),
        ("Qwen/Qwen3-8B --served-model-name \u901a\u4e49", "Qwen/Qwen3-8B"),
        ("--api-key hush hush", None),
        ("--future-secret hush", None),
    ],
)
def test_a_lease_is_named_after_the_model_and_never_after_a_key(args, name):
    assert read(f"vllm serve {args}").engine.name() == name
