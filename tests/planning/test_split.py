"""`gpuledger plan FILE`: the choice of cards, the spare room, and both kinds of file."""

import random
import re
import shlex
import textwrap

import pytest
import yaml

from gpuledger.units import CONTEXT_BYTES, GIB, MARGIN_BYTES
from tests.harness import GPULEDGER, free_port
from tests.planning.driving import plan


@pytest.fixture
def split(tmp_path, small, large):
    """Plans a file, given as text or as data, in which SMALL and LARGE name the models."""

    def run(content, *sizes_gib, options="--json", encoding="utf-8"):
        text = textwrap.dedent(content) if isinstance(content, str) else yaml.dump(content)
        text = text.replace("SMALL", str(small)).replace("LARGE", str(large))
        (tmp_path / "engines.yaml").write_text(text, encoding)
        cards = " ".join(f"--card {size}GiB" for size in sizes_gib)
        return plan(f"{cards} {options} {tmp_path}/engines.yaml")

    return run


def entry(model="SMALL", **fields):
    return {"command": f"vllm serve {model}", **fields}


def fixed(size_gib):
    return {"command": "python speech.py", "memory": f"{size_gib}GiB"}


def spare_gib(engine, card_gib):
    return engine["fraction"] * card_gib - engine["needed_bytes"] / GIB


def test_each_gets_its_need_and_the_rest_is_divided_by_shares(split):
    listed = [entry("LARGE", share=3, requests=2), entry(share=1), entry(share=0), fixed(4)]
    chat, coder, tight, speech = split(listed, 80).engines
    assert spare_gib(chat, 80) == pytest.approx(3 * spare_gib(coder, 80), abs=0.4)
    assert 0 <= spare_gib(tight, 80) < 0.08
    budgets_gib = 80 * sum(engine["fraction"] for engine in (chat, coder, tight)) + 4
    assert 80 - budgets_gib == pytest.approx(4 * 0.5 + 1 + 0.08, abs=0.08)
    assert (speech["fits"], speech["weights_bytes"]) == (True, None)


def test_engines_are_spread_and_keep_to_the_cards_that_they_name(split):
    found = split([entry(), entry("LARGE"), entry(gpus=1)], 24, 48).engines
    assert [engine["gpus"] for engine in found] == [[0], [1], [1]]


def test_a_card_is_not_left_idle_while_engines_share_another(split):
    assert [engine["gpus"] for engine in split([entry(), entry()], 40, 24).engines] == [[0], [1]]


def test_it_finds_an_arrangement_that_taking_the_roomiest_card_misses(split):
    # With their contexts they take 6, 6, 4, 4 and 4 GiB, of 12 and 12.
    result = split([fixed(size - 0.5) for size in (6, 6, 4, 4, 4)], 12, 12)
    assert result.status == 0
    assert [engine["gpus"] for engine in result.engines] == [[0], [0], [1], [1], [1]]


def test_a_parallel_engine_gets_cards_of_one_kind_and_others_get_what_it_cannot_use(split):
    wide, beside, alone = split([entry("LARGE -tp 2"), entry(gpus=0), entry()], 48, 80, 48).engines
    assert (wide["gpus"], beside["gpus"], alone["gpus"]) == ([0, 2], [0], [1])
    assert alone["fraction"] == 0.981


def test_those_listed_first_are_placed_and_the_rest_get_advice(split):
    result = split([entry("LARGE"), entry("LARGE"), entry()], 36)
    assert result.status == 75
    assert [engine["fits"] for engine in result.engines] == [True, False, True]
    assert (result.engines[1]["gpus"], result.engines[1]["fraction"]) == ([], None)
    assert "--tensor-parallel-size" in result.engines[1]["advice"][-1]


def test_no_card_is_ever_overfilled(split):
    chance = random.Random(3)
    for _ in range(25):
        sizes = [chance.choice([16, 24, 48, 80]) for _ in range(chance.randint(1, 4))]
        models = chance.choices(["SMALL", "SMALL", "LARGE", "LARGE -tp 2"], k=chance.randint(1, 6))
        listed = [
            entry(m, share=chance.randint(0, 3), requests=chance.randint(1, 3)) for m in models
        ]
        placed = [engine for engine in split(listed, *sizes).engines if engine["fits"]]
        for card, size in enumerate(sizes):
            here = [engine for engine in placed if card in engine["gpus"]]
            taken = sum(engine["fraction"] * size * GIB + CONTEXT_BYTES for engine in here)
            assert taken <= size * GIB - MARGIN_BYTES + len(here)
            assert all(spare_gib(engine, size) >= 0 for engine in here)
            assert all(engine["max_concurrency"] >= engine["requests"] for engine in here)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "engines:\r\n  - command: vllm serve SMALL\r\n    requests: '2'\r\n",
        "engines:\n  small:\n    command: [vllm, serve, SMALL]\n    requests: 2\n    share: 50%",
        "- requests: 2\n  command: >\n    vllm serve \\\n    SMALL\n",
        "- gpuledger run --memory auto --requests 2 -- vllm serve SMALL",
    ],
)
def test_a_list_may_be_written_in_other_ways(split, text, encoding):
    text = f"# café\n{text}"
    assert split(text, 24, encoding=encoding).engines == split([entry(requests=2)], 24).engines


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "neither a list of engines nor a Compose file"),
        ("- command: vllm serve SMALL --api-key secret\n\tshare: 1", "not valid YAML at line 2"),
        ([], "from 1 to 64 engines"),
        ([entry()] * 65, "from 1 to 64 engines"),
        ([entry(), entry(request=2)], "engine 2: 'request' is not a key"),
        ([entry(requests=0)], "requests must be a whole number"),
        ([entry(name="my chat")], "name"),
        ([entry(share=-1)], "share must be a number"),
        ([entry(gpus=3)], "is for GPU 3, which is not among the cards"),
        ([{"name": "chat"}], "engine 1: write its command as"),
        ([entry("'SMALL --api-key secret")], "a quote that is not closed"),
        (["python speech.py"], "give another command a size"),
        ([entry("/absent", name="chat")], "chat: there is no folder /absent"),
    ],
)
def test_a_mistake_in_a_file_gets_one_line(split, content, said):
    result = split(content, 24)
    (line,) = result.err.splitlines()
    assert (result.status, said in line, "secret" in line) == (78, True, False)


COMPOSE = """
    x-gpu: &gpu
      deploy: {resources: {reservations: {devices: [{device_ids: ["${CARD:-0}"]}]}}}
    services:
      chat:
        <<: *gpu
        image: vllm/vllm-openai:${TAG:-latest}
        command: --model /models/chat --max-model-len ${LENGTH}
        volumes: ["LARGE:/models/chat:ro"]
        x-gpuledger: {requests: 4, share: 0}
      coder:
        image: example/engine
        entrypoint: [python3, /run/gpuledger/gpuledger.pyz, run]
        command: --memory 6GiB --gpus 0 -- vllm serve example/coder
        environment: [HF_HOME=/data]
        volumes: [{type: bind, source: ./cache, target: /data}]
      speech: {<<: *gpu, image: example/speech, x-gpuledger: {memory: 2GiB}}
      training: {<<: *gpu, image: example/training}
      web: {image: example/web, command: "echo up"}
"""


@pytest.mark.parametrize("code", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_compose_file_gives_the_same_plans_as_its_commands(split, tmp_path, small, large, code):
    (tmp_path / ".env").write_text("LENGTH=8192 # tokens\n# a\nCARD='1'\r\nTAG=v0.19.0\n", code)
    top = tmp_path / "cache/hub/models--example--coder"
    for part in ("refs", "snapshots"):
        (top / part).mkdir(parents=True)
    (top / "refs/main").write_text("abc")
    (top / "snapshots/abc").symlink_to(small)
    result = split(COMPOSE, 24, 48)
    chat, coder, speech = result.engines
    options = "--card 48GiB --requests 4 --engine-version 0.19 --json"
    alone = plan(f"{options} -- vllm serve {large} --max-model-len 8192").engine
    assert chat == alone | {"name": "chat", "gpus": [1]}
    assert (coder["gpus"], coder["fraction"], speech["gpus"]) == ([0], 0.25, [1])
    assert "The service training has a GPU, and is not counted" in result.err
    assert split(COMPOSE, 24, 48, options="--json --resize").engines[1]["fraction"] > 0.9


def test_the_printed_commands_all_start_on_the_node(make_host, tmp_path, small, large):
    host = make_host(48 * GIB, 24 * GIB)
    host.serve()
    models = {"chat": large, "coder": small, "tools": small}
    flags = "--sim-load-seconds 0 --port"
    listed = [entry(f"{path} {flags} {free_port()}", name=name) for name, path in models.items()]
    (tmp_path / "engines.yaml").write_text(yaml.dump(listed))
    printed = re.findall(
        "^  gpuledger (.*)", host.cli("plan", tmp_path / "engines.yaml").stdout, re.M
    )
    for words in printed:
        host.spawn(GPULEDGER, *shlex.split(words), env={"PATH": host.node.environ()["PATH"]})
    for name in models:
        host.lease(name, state="running")
    for gpu in host.node.gpus():
        free_bytes = gpu.capacity_bytes - host.node.used_bytes(gpu.uuid)
        assert MARGIN_BYTES <= free_bytes < MARGIN_BYTES + 0.2 * GIB


@pytest.mark.parametrize(
    "command",
    [
        "python speech.py --token HIDE --auth-token=HIDE2 --db_password HIDE3 --port 8002",
        "api_key=HIDE python speech.py https://me:HIDE2@a.test/m?sig=HIDE3&a=HIDE4 --port 8002",
        """vllm serve SMALL --extra '{"secret_access_key": "HIDE A"}' --port 8002""",
        """sh -c 'prepare --api-key HIDE && TOKEN="HIDE B" serve --use-key --port 8002 | cat'""",
    ],
)
def test_no_key_is_printed_wherever_a_command_has_it(split, command):
    out = split([{"command": command, "memory": "4GiB"}], 24, options="").out
    assert ("HIDE" in out, "--port 8002" in out) == (False, True)
