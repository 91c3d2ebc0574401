"""What an unknown command's output says of the engines that it starts."""

import pytest

from gpuledger.engines import Progress, read_command
from gpuledger.units import GIB

BEGUN = "INFO Initializing a V1 LLM engine (v0.30.0) with config: model='m'"
CACHE = "INFO Available KV cache memory: 3.00 GiB"
READY = "INFO init engine (profile, create kv cache, warmup model) took 9.10 s"
FAILED = "RuntimeError: Engine core initialization failed. See root cause above."
SGLANG = (
    "server_args=ServerArgs(model_path='m')",
    "KV Cache is allocated. #tokens: 9, K size: 1.00 GB, V size: 1.00 GB",
    "The server is fired up and ready to roll!",
)


@pytest.mark.parametrize(
    ("lines", "known", "progress"),
    [
        (["epoch 1", READY], False, Progress()),
        ([BEGUN, CACHE], True, Progress()),
        ([BEGUN, CACHE, READY], True, Progress(True, 3 * GIB)),
        ([BEGUN, CACHE, "Overriding num_gpu_blocks=9", READY], True, Progress(True)),
        ([BEGUN, BEGUN, CACHE, READY], True, Progress()),
        ([BEGUN, BEGUN, CACHE, READY, CACHE, READY], True, Progress(True)),
        ([BEGUN, FAILED], False, Progress()),
        ([BEGUN, FAILED, BEGUN, CACHE, READY], True, Progress(True, 3 * GIB)),
        (SGLANG[:2], True, Progress()),
        (SGLANG, True, Progress(True, 2 * GIB)),
    ],
)
def test_a_script_is_ready_once_every_engine_that_it_began_is(lines, known, progress):
    engine = read_command(["./serve.sh"], {}).engine
    assert [engine.read(line) for line in lines][-1] == progress
    assert engine.known == known
