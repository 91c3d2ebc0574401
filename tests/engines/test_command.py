"""Commands as people launch them."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from gpuledger.engines import Setting, read_command
from gpuledger.errors import CommandError
from gpuledger.units import GIB
from tests.engines.cards import EMPTY, picked, read

QUARTER = "vllm serve M --gpu-memory-utilization 0.25"
TINY = Setting(("--gpu-memory-utilization", "0.15"))


@pytest.mark.parametrize(
    "line",
    [
        QUARTER,
        "vllm serve M --gpu_memory_utilization=0.25",
        "vllm serve M --gpu-mem 0.25",
        "vllm serve --gpu-memory-utilization 0.5 M --gpu-memory-utilization 0.25",
        "vllm serve M --sim-weights 2GiB --new-switch --gpu-memory-utilization 0.25",
        f"/venv/bin/python3.12 /venv/bin/{QUARTER}",
        "python3 -m vllm.entrypoints.openai.api_server --model M --gpu-memory-utilization 0.25",
        "python -X dev -um vllm.entrypoints.cli.main serve M --gpu-memory-utilization 0.25",
        f"uv run {QUARTER}",
        f"uv run --no-sync --with flashinfer -p 3.12 -- {QUARTER}",
        f"uvx --from=vllm {QUARTER}",
        f"conda run --no-capture-output -n serving {QUARTER}",
        f"exec nice -n 5 ionice -c2 numactl --membind=0 -N 0 taskset -c 0-3 stdbuf -oL {QUARTER}",
        f"/usr/bin/tini -s -- timeout -k 5 1h nohup {QUARTER}",
        f"bash -lc 'exec {QUARTER}'",
        f"bash -euo pipefail -c 'set -x; ulimit -n 4096 && cd /srv && {QUARTER} >>log 2>&1'",
        f"""sh -c 'env A=1 bash -c "exec {QUARTER}"'""",
    ],
)
def test_these_all_claim_a_quarter_of_the_first_card(line):
    command = read(line)
    assert (command.engine.demand().fraction, command.engine.name()) == (0.25, "M")
    assert picked(line) == [0]
    assert command.accepts(TINY)
    assert read_command(command.launch(TINY)[0], {}).engine.demand().fraction == 0.15


@pytest.mark.parametrize(
    "line",
    [
        f"CUDA_VISIBLE_DEVICES=1 {QUARTER}",
        f"env CUDA_VISIBLE_DEVICES=1 {QUARTER}",
        f"CUDA_VISIBLE_DEVICES=3 env -i CUDA_VISIBLE_DEVICES=1 {QUARTER}",
        f"sh -c 'CUDA_VISIBLE_DEVICES=\"1\" exec {QUARTER}'",
        f"sh -c 'export A=b CUDA_VISIBLE_DEVICES=1\n{QUARTER}'",
    ],
)
def test_a_command_may_choose_its_own_gpu(line):
    assert picked(line, CUDA_VISIBLE_DEVICES="2") == [1]
    assert "CUDA_VISIBLE_DEVICES" in read(line).sets


@pytest.mark.parametrize(
    "line",
    [
        f"env -i {QUARTER}",
        f"env -u CUDA_VISIBLE_DEVICES {QUARTER}",
        f"sh -c 'unset CUDA_VISIBLE_DEVICES; {QUARTER}'",
    ],
)
def test_a_command_may_drop_the_callers_choice_of_gpu(line):
    assert picked(QUARTER, CUDA_VISIBLE_DEVICES="2") == [2]
    assert picked(line, CUDA_VISIBLE_DEVICES="2") == [0]
    assert "CUDA_VISIBLE_DEVICES" in read(line).sets


def test_leading_assignments_move_into_the_environment():
    command = read("A=1 B='x y' vllm serve M C=3", HOME="/root")
    assert command.launch(None) == (["vllm", "serve", "M", "C=3"], {"A": "1", "B": "x y"})
    assert command.environ == {"HOME": "/root", "A": "1", "B": "x y"}
    assert command.sets == {"A", "B"}


@pytest.mark.parametrize(
    "line",
    [
        "./serve.sh --gpu-memory-utilization 0.25",
        "python train.py",
        "python -c 'import vllm' vllm serve M",
        "vllm bench serve",
        "ollama run llama3",
        "docker ps",
        f"sudo {QUARTER}",
        f"uv run --env-file .env {QUARTER}",
        f"env -S '{QUARTER}'",
        f"bash '{QUARTER}'",
        f"bash -c '{QUARTER} $EXTRA'",
        f"bash -c '{QUARTER} \"$@\"' -- --gpu-mem 0.9",
        f"bash -c '{QUARTER} `cat flags`'",
        f"bash -c '{QUARTER} --chat-template ~/t*.jinja'",
        f"bash -c '{QUARTER} | tee log'",
        f"bash -c '{QUARTER} & wait'",
        f"bash -c '{QUARTER} || {QUARTER}'",
        f"bash -c '{QUARTER}; {QUARTER}'",
        f"bash -c 'source env.sh && {QUARTER}'",
        f"bash -c '{QUARTER} \"unclosed'",
    ],
)
def test_what_cannot_be_read_for_certain_is_an_unknown_command_and_is_left_alone(line):
    command = read(line)
    assert (command.engine.kind, command.engine.demand().fraction) == ("command", None)
    assert not command.accepts(TINY)
    assert command.launch(TINY) == (shlex.split(line), {})


def test_an_unreadable_string_that_chooses_a_gpu_gets_a_warning():
    command = read("bash -c 'CUDA_VISIBLE_DEVICES=$N vllm serve M'")
    assert "wrong GPU" in command.engine.warnings(shared=False, sized=False)[0]
    assert "CUDA_VISIBLE_DEVICES" in command.sets


def test_flags_are_not_added_after_a_double_dash():
    assert not read("vllm serve -- M").accepts(TINY)


@pytest.mark.parametrize(
    ("prefix", "accepted"),
    [
        ("", True),
        ("CUDA_MEMORY_FRACTION=0.9", True),
        ("env CUDA_MEMORY_FRACTION=0.9", False),
        ("env -i", False),
    ],
)
def test_a_variable_is_accepted_only_where_it_would_reach_the_engine(prefix, accepted):
    command = read(f"{prefix} text-generation-launcher")
    setting = command.engine.setting(20 * GIB, EMPTY)
    assert command.accepts(setting) == accepted
    assert command.launch(setting)[1] == ({"CUDA_MEMORY_FRACTION": "0.25"} if accepted else {})


@pytest.mark.parametrize(
    "line",
    [
        "docker -H ssh://box run --gpus all -e HF_TOKEN=hush vllm/vllm-openai --api-key hush",
        "sudo /usr/bin/nerdctl --log-level debug run image",
        "docker compose up",
        "docker exec box vllm serve M",
        "bash -c 'exec docker run -e KEY=$KEY image'",
    ],
)
def test_a_container_runtime_is_refused_with_the_form_that_works(line):
    with pytest.raises(CommandError) as refusal:
        read(line)
    message = str(refusal.value)
    assert "-v /run/gpuledger:/run/gpuledger:ro" in message
    assert "--entrypoint python3 IMAGE /run/gpuledger/gpuledger.pyz run -- " in message
    assert "hush" not in message


@pytest.mark.parametrize("line", ["", "A=1", "exec"])
def test_a_command_with_no_program_is_refused(line):
    with pytest.raises(CommandError, match="no program"):
        read(line)


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    "script",
    [
        "exec vllm serve M",
        "\n  export A='1 2'  # why\n  vllm serve \\\n    M \\\n    --port 1  # last\n",
        r"""B=x vllm serve "a \"b\" \c" 'it'\''s' a\ b#c '' 2>&1;""",
        """sh -c "vllm serve M --json '{\\"a\\": [1]}'" """,
    ],
)
def test_a_real_shell_hands_the_engine_its_words_and_then_the_setting(tmp_path, shell, script):
    program = tmp_path / "vllm"
    program.write_text(f"#!{sys.executable} -S\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    program.chmod(0o755)
    environ = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = read_command([shutil.which(shell), "-c", script], environ)
    before, after = (
        json.loads(subprocess.check_output(command.launch(setting)[0], env=environ))
        for setting in (None, TINY)
    )
    assert after == [*before, *TINY.args]


@pytest.mark.parametrize(
    "line",
    [
        f"{QUARTER} --api-key one two --hf-token three --port 8001 --host ::",
        f"{QUARTER} --api_k=one --served-model-name chat --data-parallel-rpc-port 5",
        "VLLM_API_KEY=one HF_TOKEN=two uv run vllm serve --gpu_mem=0.25 M",
    ],
)
def test_keys_addresses_and_spelling_leave_the_config_key_alone(line):
    assert read(line).config_key == read(QUARTER).config_key


def test_whatever_decides_the_cache_changes_the_config_key():
    lines = [
        QUARTER,
        "vllm serve N --gpu-memory-utilization 0.25",
        "vllm serve M --gpu-memory-utilization 0.26",
        f"{QUARTER} --enforce-eager",
        f"{QUARTER} --max-num-batched-tokens 512",
        f"{QUARTER} --max-num-batched-tokens 1024",
        f"VLLM_ATTENTION_BACKEND=FLASHINFER {QUARTER}",
        "./serve.sh small",
        "./serve.sh large",
    ]
    assert len({read(line).config_key for line in lines}) == len(lines)


def test_an_unknown_commands_key_is_left_out_of_its_config_key():
    assert read("./serve.sh --api-key a").config_key == read("./serve.sh --api-key b").config_key


def test_the_wrapper_reads_a_command_and_explains_a_failure_without_its_libraries():
    code = (
        "import sys, gpuledger.explain, gpuledger.engines as e;"
        "e.read_command(['vllm', 'serve', 'M'], {});"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "gpuledger.engines.vllm" in modules
    assert not {"yaml", "charset_normalizer"} & set(modules)
