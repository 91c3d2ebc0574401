"""The card and the two models of vLLM issue 55827, as the model engine knows them."""

from typing import NamedTuple

from gpuledger.units import GIB, MIB

# An RTX 5090 as CUDA sees it: 31.36 GiB.
REPORT_CAPACITY_BYTES = 32109 * MIB
REPORT_FRACTIONS = {"asr": 0.35, "aligner": 0.20}


class Model(NamedTuple):
    """What a model needs on each of its GPUs, before any KV cache."""

    weights_bytes: int
    activations_bytes: int


# The activations are fitted to the report. Each is the engine's share of the card, less its
# weights and the cache that it got when it started alone (4.72 and 2.82 GiB).
MODELS = {
    "asr": Model(3963 * MIB, 2442 * MIB),
    "aligner": Model(1792 * MIB, 1742 * MIB),
}
ANY_OTHER_MODEL = Model(GIB, GIB // 2)
