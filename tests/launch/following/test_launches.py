"""The kinds of command that people launch, under real shells."""

import shlex
import urllib.request

import pytest

from gpuledger.units import GIB
from tests.harness import free_port, until
from tests.launch import stand_ins

CARD_BYTES = 80 * GIB
FAST = "--sim-load-seconds 0"
FILES = {
    "site.sh": "export NCCL_DEBUG=WARN\n",
    "patch.py": "print('patched')\n",
    "rank.sh": "#!/bin/bash\nexport CUDA_VISIBLE_DEVICES=1\n"
    f'exec vllm serve org/rank --port "$1" --gpu-memory-utilization 0.15 {FAST}\n',
    "settings.yaml": "gpu-memory-utilization: 0.4\nserved-model-name: from-file\n",
}
# The command, and its lease's name, share of each card (None is the rest), and GPUs.
LAUNCHES = {
    "a variable": (
        f"sh -c 'vllm serve $MODEL --port $PORT --gpu-memory-utilization 0.25 {FAST}'",
        ("org/chat", 0.25, [0]),
    ),
    "source, exec and arguments": (
        "bash -c 'source site.sh\nexec vllm serve \"$@\"' -- --model org/big"
        f" --tensor-parallel-size 2 --gpu-memory-utilization 0.5 --port PORT {FAST}",
        ("org/big", 0.5, [0, 1]),
    ),
    "a step before SGLang": (
        "bash -c 'set -euo pipefail\npython3 patch.py\nexec python3 -m sglang.launch_server"
        " --model-path org/big --tp-size 2 --mem-fraction-static 0.5 --port PORT'",
        ("org/big", 0.5, [0, 1]),
    ),
    "a file that chooses a GPU": ("bash ./rank.sh PORT", ("org/rank", 0.15, [1])),
    "an entry point": (
        "entrypoint.sh --model-id org/chat --num-shard 2",
        ("org/chat", None, [0, 1]),
    ),
    "TEI": ("text-embeddings-router --model-id org/embed", ("org/embed", None, [0])),
    "Infinity": ("infinity_emb v2 --model-id org/embed --port PORT", ("org/embed", None, [0])),
    "LMDeploy": (
        "lmdeploy serve api_server org/chat --tp 2 --server-port PORT",
        ("org/chat", None, [0, 1]),
    ),
    "mpirun": (
        "mpirun -np 2 --allow-run-as-root trtllm-llmapi-launch trtllm-serve org/big --tp_size 2"
        " --port PORT",
        ("org/big", None, [0, 1]),
    ),
    "a file in the script's folder": (
        "sh -c 'mkdir sub; cp settings.yaml sub/c.yaml; cd $PWD/sub;"
        " ../omni/vllm serve m --config c.yaml --port $PORT'",
        ("from-file", 0.4, [0]),
    ),
}


@pytest.fixture
def launch(bench):
    bench.cards(CARD_BYTES, CARD_BYTES).serve()
    folder, port = stand_ins.install(bench), str(free_port())
    for name, text in FILES.items():
        (folder / name).write_text(text)

    def run(line):
        words = shlex.split(line.replace(" PORT", f" {port}"))
        job = bench.run("--", *words, cwd=folder, env={"MODEL": "org/chat", "PORT": port})
        job.port = port
        return job

    return run


@pytest.mark.parametrize("kind", LAUNCHES)
def test_the_lease_has_the_engines_name_size_and_gpus(bench, launch, kind):
    line, (name, share, indices) = LAUNCHES[kind]
    job = launch(line)
    job.sees("ready after .*othing else moved")
    assert "has not come" not in job.err
    (lease,) = bench.ledger()
    claim_bytes = int(share * CARD_BYTES) if share else 2 * GIB
    assert lease["name"] == name
    assert lease["claimed_bytes"] == {bench.gpus[index]: claim_bytes for index in indices}
    assert all(lease["used_bytes"].values())
    job.sees(f"(answered on |Starting vLLM server on .*:){job.port}")
    assert urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{job.port}/health"
    )


def test_stages_on_gpus_that_the_command_does_not_show_are_booked_to_the_lease(bench, launch):
    job = launch("omni/vllm serve org/omni --omni --deploy-config stages.yaml --port PORT")
    job.sees("cannot tell which GPUs it uses(.|\n)*ready after")

    def tenants():
        gpus = bench.client.status()["gpus"]
        return [(t["name"], t["kind"], t["used_bytes"]) for gpu in gpus for t in gpu["tenants"]]

    until(lambda: tenants() == [("org/omni", "lease", 2 * GIB)] * 2)


def test_an_engine_that_is_shown_no_gpu_has_no_lease(bench, launch):
    job = launch("env CUDA_VISIBLE_DEVICES= llama-server -m /m/e.gguf -ngl 0 --port PORT")
    job.sees("answered on")
    assert job.err == "gpuledger: no GPU is visible to e, so it runs with no lease\n"
    assert not bench.ledger()
