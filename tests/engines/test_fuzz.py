"""Seeded fuzzing of the command reader."""

import random
import re
import shlex
import subprocess

import pytest

from gpuledger.engines import read_command
from gpuledger.engines.parsing.shell import split_script
from gpuledger.errors import CommandError
from gpuledger.gpus.selection import visible_devices
from gpuledger.units import GIB
from tests.engines.cards import CARDS, EMPTY, MIXED

SECRET = "sk-hush"
PREFIXES = ["env", "env -i", "env -u", "A=1", "nice -n", "nice -n 1", "uv run", "python3", "exec"]
PREFIXES += [f"HF_TOKEN={SECRET}", "taskset", "python -m", "CUDA_VISIBLE_DEVICES=1,0", "sh -c"]
PROGRAMS = ["vllm serve", "vllm serve M", "sglang serve", "trtllm-serve M", "llama-server", ""]
PROGRAMS += ["text-generation-launcher", "ollama serve", "docker run", "./serve.sh"]
PROGRAMS += ["text-embeddings-router", "infinity_emb v2", "lmdeploy serve api_server M"]
PROGRAMS += ["aphrodite run M", "llama serve", "mpirun -np 2", "docker run --gpus all image"]
FLAGS = """
    --tp --server-port --device-id --model-id -gmu -c -ngl
    --gpu-memory-utilization --gpu --mem-fraction-static --cuda-memory-fraction --config -tp -dp -n
    -dpl -r --tp-size --pp-size --dp-size --tp_size --num-shard --device-ids --device -sm -mg -m
    --kv-cache-memory --max-model-len --num-gpu-blocks-override --block-size --port --host --uds
    --served-model-name --model --base-gpu-id --gpu-id-step --headless --no-headless -- - --x.y
"""
VALUES = ["0", "1", "2", "0.25", "-1", "4096", "1e999", "9" * 5000, "4G", "1.5G", "None", "none"]
VALUES += ["", " ", "=", "c.yaml", "0,1", "²", "\udcff", "\x1b[2J", "a\nb", "$X", "CUDA1", "'"]


def random_argv(rng):
    words = rng.choice(PROGRAMS).split()
    for _ in range(rng.randrange(5)):
        flag, value = rng.choice(FLAGS.split()), rng.choice(VALUES)
        key = rng.choice([["--api-key", SECRET], [f"--api-key={SECRET}"], ["--hf-token", SECRET]])
        words += rng.choice([[flag, value], [flag, value], [f"{flag}={value}"], [flag], key])
    for _ in range(rng.randrange(3)):
        words = rng.choice(
            [[*rng.choice(PREFIXES).split(), *words], ["sh", "-c", shlex.join(words)]]
        )
    return words


def everything_said_of(argv, cards):
    """Ask all that the wrapper asks, and give whatever it might print."""
    said = []
    try:
        command = read_command(argv, {})
        engine = command.engine
        assert re.fullmatch(r"[A-Za-z0-9._:/@-]{1,128}", engine.name() or "unnamed")
        said += [engine.name() or "", engine.demand().source, repr(command)]
        said += engine.warnings(shared=True, sized=False)
        setting = engine.setting(12 * GIB, EMPTY)
        if setting and setting.args and command.accepts(setting):
            again = read_command(command.launch(setting)[0], {}).engine.demand()
            assert (again.fraction or again.free_fraction) == float(setting.args[1])
        assert set(engine.pick(visible_devices(cards, command.environ)) or ()) <= set(cards)
    except CommandError as error:
        said.append(str(error))
    return said


@pytest.mark.parametrize("seed", range(4))
def test_any_command_is_read_or_refused_in_printable_lines_that_quote_no_key(seed):
    rng = random.Random(seed)
    for _ in range(2000):
        argv = random_argv(rng)
        for text in everything_said_of(argv, rng.choice([CARDS, MIXED, []])):
            assert SECRET not in text, argv
            assert text.isprintable(), argv


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_whatever_is_split_a_real_shell_splits_in_the_same_way(shell, tmp_path):
    rng = random.Random(0)
    pieces = [*"ab1=#,:%]\r \t'\"\\$*~{}!", "\\\n", "' x'", '"y "', "é"]
    expected, script = [], ""
    while len(expected) < 1000:
        line = "printf '%s\\0' x " + "".join(rng.choices(pieces, k=rng.randrange(9))) + " z"
        commands = split_script(line)
        if commands and len(commands) == 1:
            expected.append("".join(word.text + "\0" for word in commands[0][2:]))
            script += line + "\nprintf @\n"
    output = subprocess.check_output([shell, "-c", script], cwd=tmp_path).decode()
    assert output.split("@")[:-1] == expected
