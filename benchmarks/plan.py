"""Times `gpuledger plan` on checkpoints of 100 shards, from the start of its process to its exit.

    python -m benchmarks.plan

The files' data are holes, and their headers are in the page cache.
"""

import os
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.rig import heading, line
from tests.harness import GPULEDGER
from tests.planning.models import EIGHT_B, llama_tensors, write_model

SHARDS, ROUNDS, MOST_SECONDS = 100, 7, 0.5
DENSE = EIGHT_B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 126}
SPARSE = EIGHT_B | {
    "num_hidden_layers": 94,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
}


def with_experts(keys, count=128):
    tensors = {}
    for name, tensor in llama_tensors(keys).items():
        layer, is_mlp, rest = name.partition(".mlp.")
        expert = "BF16", [keys["moe_intermediate_size"], keys["hidden_size"]]
        experts = {f"{layer}.mlp.experts.{n}.{rest}": expert for n in range(count * bool(is_mlp))}
        tensors |= experts or {name: tensor}
    return tensors


def measure(folder, flags):
    """The median wall and CPU seconds, after one run that compiles the modules."""
    environ = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [GPULEDGER, "plan", "--card", "140GiB", "--", "vllm", "serve", folder, *flags]
    walls, cpus = [], []
    for _ in range(ROUNDS + 1):
        began, used = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        result = subprocess.run(command, env=environ, capture_output=True, text=True, check=False)
        walls.append(time.monotonic() - began)
        cpus.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used)
        assert ("does not fit" in result.stdout) == (not flags), result.stdout + result.stderr
    return statistics.median(walls[1:]), statistics.median(cpus[1:])


def main():
    heading(f"Planning checkpoints of {SHARDS} shards", on="no GPU involved")
    for keys, tensors in ((DENSE, llama_tensors(DENSE)), (SPARSE, with_experts(SPARSE))):
        with tempfile.TemporaryDirectory() as folder:
            write_model(Path(folder), keys, tensors, SHARDS)
            for what, flags in (("that fit", ["-tp", "8"]), ("that do not, with every lever", [])):
                wall, cpu = measure(folder, flags)
                figure, target = f"{wall:.2f} s ({cpu:.2f} CPU)", f"under {MOST_SECONDS} s"
                line(f"{len(tensors):,} tensors {what}", figure, target, wall < MOST_SECONDS)


if __name__ == "__main__":
    main()
