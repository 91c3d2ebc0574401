"""The messages, as the wrapper reads them: one line at a time."""

import subprocess
import sys

import pytest

from gpuledger.engines.messages import sglang, vllm
from gpuledger.explain.log.phrases import BY_PHRASE
from gpuledger.units import GIB
from tests.explain import logs


@pytest.mark.parametrize(
    ("message", "line", "figures"),
    [
        (vllm.CACHE_OFFERED, "KV cache size: 2", None),
        (
            vllm.CACHE_OFFERED,
            "Available KV cache memory: \x1b[1m-2.5 GiB",
            {"kv_cache_bytes": -2.5 * GIB},
        ),
        (vllm.ALLOCATED, logs.READY, {}),
        (vllm.ALLOCATED, logs.READY.replace("18.40", "%.2f"), None),
        (
            sglang.POOL,
            "KV Cache is allocated. K size: 2 GB, V size: 1 GB",
            {"kv_cache_bytes": 3 * GIB},
        ),
    ],
)
def test_a_message_finds_its_figures_in_a_line(message, line, figures):
    assert message.find(logs.vllm(line)) == figures


def test_every_pattern_compiles():
    for phrase, meanings in BY_PHRASE.items():
        for message, _ in meanings:
            assert message.read(phrase)[0] == {}
            assert message.fits("", phrase) in (True, False)


def test_importing_the_messages_compiles_none_of_them():
    code = (
        "from gpuledger.engines.messages import message, sglang, vllm;"
        "print(message.compiled.cache_info().currsize)"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"0\n"
