"""The flag readers agree with vLLM's and SGLang's own parsers."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from gpuledger.engines import read_command
from gpuledger.engines.parsing.flags import Flags
from gpuledger.engines.parsing.installed import installed_version
from gpuledger.engines.parsing.prefixes import unwrap
from gpuledger.engines.sglang import Sglang
from gpuledger.engines.vllm import Vllm
from gpuledger.errors import CommandError
from gpuledger.gpus.model import Device, GpuMemory
from gpuledger.units import GIB

ROOMS = [GpuMemory(80 * GIB, 44 * GIB + GIB // 2)]
BUDGET_BYTES = 12 * GIB  # 0.15 of the card, and to SGLang 11 of the 44 GiB that it finds free
CARDS = [Device(f"GPU-{n}", n, "H100", 80 * GIB) for n in range(16)]

FILES = {
    "plain.yaml": "model: from/file\ngpu_memory_utilization: 0.25\ntensor-parallel-size: 2\n",
    "windows.yml": "\ufeff# mine\r\ngpu-memory-utilization: '0.25'  # quoted\r\nport: \"8001\"\r\n",
    "rich.yaml": (
        "enforce-eager: true\nheadless: false\ncompilation-config: {mode: 0}\n"
        "gpu-mem: 2.5e-1\nmax-model-len: 8K\nserved-model-name: [chat, other]\n"
    ),
    "sglang.yaml": "model-path: from/file\nmem-fraction-static: 0.4\ntp-size: 2\nport: '30001'\n",
}

VLLM_LINES = [
    "M",
    "M --gpu-memory-utilization 0.25",
    "M --gpu_memory_utilization=0.25",
    "M --gpu-memory_utilization .25",
    "M --gpu-mem 0.25",
    "M --gpu=25e-2",
    "M --gpu-memory-utilization 1",
    "--gpu-memory-utilization 0.5 M --gpu-memory-utilization 0.25",
    "--port=8001 M",
    "-tp 2 --model M --enforce-eager",
    "M --gpu-memory-utilization 0.5 --gpu 0.25",
    "M --api-key one two --gpu-memory-utilization 0.3",
    "M --gpu-memory-utilization 0.3 --api-key one two",
    "M --hf-token",
    "M --served-model-name chat other --port 0",
    "M -tp 2",
    "M -tp=2 -pp 2",
    "M --tensor 4",
    "M -t 2",
    "M -tp 4 --tensor_parallel_size 2",
    "M -dp 2 -tp 2",
    "M -dp 4 -dpl 2",
    "M -pcp 2 -dcp 2 -tp 2",
    "M -tp 4 -n 2 -r 0",
    "M -tp 4 -n2",
    "M --device-ids 2,3 -tp 2",
    "M --kv-cache-memory=4G",
    "M --kv-cache-memory-bytes 10g",
    "M --kv_cache_memory_bytes 1.5g --kv-cache-dtype fp8",
    "M --kv-cache-memory-bytes 4_000_000",
    "M --kv-cache-memory-bytes None",
    "M --num-gpu-blocks-override 1 --max-model-len 2048 --block-size 32",
    "M --max-model-len 25.6k",
    "M --max-model-len auto",
    "M --max-model-len -1 --gpu-memory-utilization 0.25",
    "M --host 10.0.0.7 --port 9000",
    "M --uds /run/chat.sock",
    "M --headless",
    "M -O3 --compilation-config.mode 0 --gpu-memory-utilization 0.25",
    "M --chat-template '--gpu-memory-utilization 1'",
    """M --hf-overrides '{"gpu_memory_utilization": 0.9}'""",
    "--config plain.yaml",
    "M --config plain.yaml",
    "M --gpu-memory-utilization 0.5 --config plain.yaml -tp 1",
    "M --config=plain.yaml",
    "M --config windows.yml",
    "M --config rich.yaml",
]
VLLM_0_35_LINES = ["M --gpu-memory-utilization 0.5 --device-memory-utilization 0.25"]
VLLM_MISTAKES = [
    "M --gpu-memory-utilization 25%",
    "M --gpu-memory-utilization",
    "M --kv-cache-memory-bytes 1.5G",
    "M --kv-cache-memory-bytes 10GiB",
    "M -tp two",
    "M --config missing.yaml",
    "M --config plain.json",
    "M --config plain.yaml --config rich.yaml",
]
SGLANG_LINES = [
    "--model-path M",
    "--model M --mem-fraction-static 0.5",
    "--model-path=M --mem-fraction-static=0.5 --mem-frac 0.25",
    "--model-path M --tp 2",
    "--model-path M --tensor-parallel-size 2 --pp-size 2 --data-parallel-size 2",
    "--model-path M --dp-size 2 --base-gpu-id 3",
    "--model-path M --host 0.0.0.0 --port 30002 --served-model-name chat --api-key secret",
    "--config sglang.yaml",
    "--mem-fraction-static 0.6 --config sglang.yaml --tp-size 1",
    "--model-path M --config=sglang.yaml",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    for name, text in FILES.items():
        (folder / name).write_bytes(text.encode())
    return folder


def read(engine, line, folder):
    return read_command(["env", "-C", str(folder), engine, "serve", *shlex.split(line)], {})


def ask_real_parser(release, lines, mistakes, folder):
    """What the engine makes of each line, as it stands and with a budget's setting added."""
    asked = {line: shlex.split(line) for line in lines + mistakes}
    for line in lines:
        command = read(release.package, line, folder)
        argv, _ = command.launch(command.engine.setting(BUDGET_BYTES, ROOMS))
        asked[line, "sized"] = argv[argv.index("serve") + 1 :]
    path = folder / "answer.json"
    script = Path(__file__).with_name("real_parser.py")
    release.run(script, release.package, path, stdin=json.dumps([*asked.values()]), cwd=folder)
    answer = json.loads(path.read_text())
    assert Path(answer["source"]).is_relative_to(release.folder)
    return dict(zip(asked, answer["parsed"], strict=True)) | {"flags": answer["flags"]}


@pytest.fixture(scope="module")
def real_vllm(vllm, folder):
    return ask_real_parser(vllm, VLLM_LINES + VLLM_0_35_LINES, VLLM_MISTAKES, folder)


@pytest.fixture(scope="module")
def real_sglang(sglang, folder):
    return ask_real_parser(sglang, SGLANG_LINES, [], folder)


@pytest.mark.parametrize("line", VLLM_LINES + VLLM_0_35_LINES)
def test_vllm_reads_a_line_as_we_do(vllm, real_vllm, folder, line):
    real, engine = real_vllm[line], read("vllm", line, folder).engine
    if line in VLLM_0_35_LINES and vllm.version != "0.35.0":
        assert real is None
        return
    default = real_vllm["M"]["gpu_memory_utilization"]
    assert (engine.demand().fraction or default) == real["gpu_memory_utilization"]
    assert engine.kv_bytes == real["kv_cache_memory_bytes"]
    assert engine.blocks == real["num_gpu_blocks_override"]
    assert engine.max_tokens == (None if real["max_model_len"] == -1 else real["max_model_len"])
    assert engine.name() == (real["served_model_name"] or [real["model_tag"] or real["model"]])[0]

    count = real["data_parallel_size_local"] or real["data_parallel_size"]
    for kind in ("tensor", "pipeline", "prefill_context"):
        count *= real[f"{kind}_parallel_size"]
    indices = real["device_ids"] or list(range(count // real["nnodes"]))
    assert [card.index for card in engine.pick(CARDS)] == indices

    probe = engine.probe()
    if real["headless"] or real["port"] == 0:
        assert probe is None
    elif real["uds"]:
        assert probe.unix_path == real["uds"]
    else:
        assert (probe.host, probe.port) == (real["host"] or "127.0.0.1", real["port"])


@pytest.mark.parametrize("line", VLLM_LINES)
def test_a_setting_changes_vllms_fraction_and_nothing_else(real_vllm, line):
    assert real_vllm[line, "sized"] == real_vllm[line] | {"gpu_memory_utilization": 0.15}


@pytest.mark.parametrize("line", VLLM_MISTAKES)
def test_what_we_refuse_vllm_refuses_too(real_vllm, folder, line):
    assert real_vllm[line] is None
    with pytest.raises(CommandError):
        read("vllm", line, folder)


def misread_flags(real_flags, syntax):
    """Every spelling that the real parser accepts, and that we take for some other flag."""
    owners = {alias: aliases for aliases in real_flags for alias in aliases}
    ours = [entry.split() for entry in (*syntax.single, *syntax.several, *syntax.switches)]
    mains = {aliases[0] for aliases in ours}
    wrong = []
    for alias, aliases in owners.items():
        expected = {known[0] for known in ours if set(known) & set(aliases)}
        for length in range(2, len(alias) + 1):
            prefix = alias[:length]
            accepted = prefix == alias or [a for a in owners if a.startswith(prefix)] == [alias]
            if accepted and not alias.startswith("--no-"):
                wrong += [prefix] * (mains & {*Flags([prefix], syntax).names()} != expected)
    return wrong


def test_every_abbreviation_of_every_vllm_flag_is_read_as_vllm_reads_it(real_vllm):
    assert len(real_vllm["flags"]) > 200
    assert misread_flags(real_vllm["flags"], Vllm.syntax) == []


def test_vllms_version_is_found_without_importing_it(vllm):
    found = unwrap([sys.executable, "-m", "vllm.entrypoints.openai.api_server"], vllm.environ)
    assert installed_version("vllm", found) == tuple(map(int, vllm.version.split(".")))


@pytest.mark.parametrize("line", SGLANG_LINES)
def test_sglang_reads_a_line_as_we_do(real_sglang, folder, line):
    real, engine = real_sglang[line], read("sglang", line, folder).engine
    assert engine.demand().free_fraction == real["mem_fraction_static"]
    assert engine.name() == (real["served_model_name"] or real["model_path"])
    assert engine.probe().port == real["port"]
    first, count = real["base_gpu_id"], real["tp_size"] * real["pp_size"] * real["dp_size"]
    assert engine.pick(CARDS) == CARDS[first : first + count]


@pytest.mark.parametrize("line", SGLANG_LINES)
def test_a_setting_changes_sglangs_fraction_and_nothing_else(real_sglang, line):
    assert real_sglang[line, "sized"] == real_sglang[line] | {"mem_fraction_static": 0.25}


def test_every_abbreviation_of_every_sglang_flag_is_read_as_sglang_reads_it(real_sglang):
    assert len(real_sglang["flags"]) > 200
    assert misread_flags(real_sglang["flags"], Sglang.syntax) == []
