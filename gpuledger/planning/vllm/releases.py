"""The release in which each of vLLM's rules changed.

The source was read in 0.30 and 0.35, and the rest comes from logs. Where a change fell between two
releases that were seen, the date is the one that plans more memory.
"""

import re

from gpuledger.engines import vllm

Version = tuple[int, ...]

NEWEST: Version = (0, 35, 0)

CHUNKED_PREFILL = (0, 8)  # before, one step took a whole context
LAYER_GROUPS = (0, 9, 1)  # before, a window's layers kept every token
OWN_MEMORY_ONLY = (0, 9, 1)  # before, the neighbours' memory counted against the budget
KEPT_EXPERT_BUFFERS = (0, 13)  # before, they were freed after each layer
COMPILE_PEAK = (0, 13)  # a cold compile briefly copies the embedding table
LEAN_SAMPLER = (0, 17)
LARGER_WORKSPACES = (0, 18)
GRAPHS_IN_BUDGET = (0, 20)
NEW_RUNNER_FOR_DENSE = (0, 23)  # its sampler takes little
NEW_RUNNER_GRAPHS_IN_BUDGET = (0, 24)
BATCHES_IN_FLIGHT = (0, 26)  # a window also holds the tokens of the steps that are queued
STATE_PREFIX_CACHING = (0, 26)  # on by default for models with state layers
NEW_RUNNER = (0, 29)
STATE_CHECKPOINTS = (0, 31)
LONG_BLOCKS = vllm.LONG_BLOCKS
EXTENSIBLE_CACHE = (0, 34)


def spell(version: Version) -> str:
    return ".".join(map(str, version))


def read_version(text: str) -> Version | None:
    """Read `0.30`, `v0.30.0` or `0.26.1rc1`. Return None for anything else, such as `latest`."""
    match = re.match(r"v?([0-9]{1,3})\.([0-9]{1,3})(?:\.([0-9]{1,3}))?", text)
    return tuple(map(int, match.groups("0"))) if match else None
