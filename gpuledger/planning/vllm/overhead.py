"""Estimates what vLLM takes beside its weights and cache, for a start with a cold compile.

vLLM finds this out by running one step of the most tokens, and sampling for the most sequences.
The terms follow what that step allocates. Their coefficients come from logs of real starts.
"""

from typing import NamedTuple

from gpuledger.planning.model import layers
from gpuledger.planning.vllm import releases
from gpuledger.planning.vllm.deployment import Deployment
from gpuledger.planning.vllm.weights import embedding_bytes
from gpuledger.units import CONTEXT_BYTES, GIB, MIB

_USUAL_HIDDEN = 4096  # for a config that does not say
_USUAL_VOCABULARY = 128_000
_GRAPH_LAYER_BYTES = MIB // 5  # for one layer in one captured graph
_COMMUNICATOR_BYTES = 3 * GIB // 2  # NCCL sets itself up before vLLM begins to count


class Overhead(NamedTuple):
    """The bytes on one GPU."""

    peak_bytes: int  # of the activations, with a cold compile
    compile_bytes: int  # the part of that peak which a warm start does not have
    libraries_bytes: int  # memory outside torch
    graphs_bytes: int  # CUDA graphs, where the release counts them in the budget
    outside_bytes: int  # on top of the budget: the CUDA context, and graphs that are not counted

    @property
    def total_bytes(self) -> int:
        return self.peak_bytes + self.libraries_bytes + self.graphs_bytes


def estimate_overhead(deployment: Deployment, stage: int) -> Overhead:
    settings = deployment.settings
    is_first, is_last = stage == 0, stage == len(deployment.stages) - 1
    experts_bytes = _experts_bytes(deployment)
    kept_bytes = experts_bytes if deployment.since(releases.KEPT_EXPERT_BUFFERS) else 0
    warm_bytes = max(
        _forward_bytes(deployment) + experts_bytes - kept_bytes,
        _sampler_bytes(deployment) if is_last else 0,
        _encoder_bytes(deployment) if is_first else 0,
    )
    compiles = not settings.is_eager and deployment.since(releases.COMPILE_PEAK)
    cold_bytes = max(warm_bytes, _table_bytes(deployment) if compiles and is_first else 0)
    graphs_bytes = _graphs_bytes(deployment, len(deployment.stages[stage]))
    counted_bytes = graphs_bytes if _counts_graphs(deployment) else 0
    context_bytes = CONTEXT_BYTES + (_COMMUNICATOR_BYTES if _is_parallel(deployment) else 0)
    return Overhead(
        cold_bytes + kept_bytes,
        cold_bytes - warm_bytes,
        _libraries_bytes(deployment),
        counted_bytes,
        context_bytes + graphs_bytes - counted_bytes,
    )


def margin_bytes(deployment: Deployment, weights_bytes: int) -> int:
    """Return the allowance for the estimate's error. It is larger where less is known."""
    extra_gib = (
        1.5 * deployment.has_encoder + _is_parallel(deployment) + 2 * deployment.card.unified
    )
    return int((1 + extra_gib) * GIB + 0.02 * weights_bytes)


def _is_parallel(deployment: Deployment) -> bool:
    settings = deployment.settings
    shares_experts = settings.data_parallel > 1 and bool(_experts_bytes(deployment))
    return settings.tensor_parallel * settings.pipeline_parallel > 1 or shares_experts


def _hidden(deployment: Deployment) -> int:
    return deployment.keys.count("hidden_size") or _USUAL_HIDDEN


def _vocabulary(deployment: Deployment) -> int:
    rows = embedding_bytes(deployment) // deployment.element_bytes // _hidden(deployment)
    return deployment.keys.count("vocab_size") or rows or _USUAL_VOCABULARY


def _table_bytes(deployment: Deployment) -> int:
    elements = _vocabulary(deployment) * _hidden(deployment)
    return elements * deployment.element_bytes // deployment.settings.tensor_parallel


def _forward_bytes(deployment: Deployment) -> int:
    """One layer's feed-forward network, on every token of a step."""
    hidden = _hidden(deployment)
    wide = deployment.keys.count("intermediate_size") or 4 * hidden
    elements = 3 * wide // deployment.settings.tensor_parallel + 4 * hidden
    return deployment.step_tokens * elements * deployment.element_bytes


def _experts_bytes(deployment: Deployment) -> int:
    """The two buffers of a mixture of experts. Where they are kept, they add to every peak."""
    keys, hidden = deployment.keys, _hidden(deployment)
    wide = keys.count("moe_intermediate_size") or keys.count("intermediate_size")
    wide //= deployment.settings.tensor_parallel
    rows = deployment.step_tokens * keys.count("num_experts_per_tok")
    return rows * (max(2 * wide, hidden) + max(wide, hidden)) * deployment.element_bytes


def _sampler_bytes(deployment: Deployment) -> int:
    """Copies of each sequence's logits, beside the step's hidden states."""
    if deployment.is_pooling:
        return 0
    if _has_new_runner(deployment):
        logit_bytes = 4
    else:
        logit_bytes = 14 if deployment.since(releases.LEAN_SAMPLER) else 38
    states_bytes = 3 * deployment.step_tokens * _hidden(deployment) * deployment.element_bytes
    return deployment.sequences * _vocabulary(deployment) * logit_bytes + states_bytes


def _encoder_bytes(deployment: Deployment) -> int:
    """The image or audio encoder on its largest input, which the config does not determine."""
    if not deployment.has_encoder:
        return 0
    keys = deployment.keys
    has_fixed_input = keys.table("vision_config").get("image_size") or layers.is_whisper(keys)
    return GIB // 2 if has_fixed_input else 2 * GIB


def _libraries_bytes(deployment: Deployment) -> int:
    if deployment.card.unified:  # the engine's host memory counts too
        return int(2.65 * GIB)
    is_recent, is_large = deployment.since(releases.LARGER_WORKSPACES), deployment.is_large_card
    size_gib = 0.25 if is_recent else 0.1
    if is_large and deployment.since(releases.NEW_RUNNER):
        size_gib = 0.8
    if deployment.settings.tensor_parallel > 1:  # the buffers of all-reduce
        size_gib += 1.85 if is_recent and is_large else 0.4
    return int(size_gib * GIB)


def _graphs_bytes(deployment: Deployment, layer_count: int) -> int:
    """A graph in pieces for each captured size, and a whole one for each size of a decode step."""
    settings = deployment.settings
    if settings.is_eager:
        return 0
    decoded = deployment.sequences * (1 + settings.draft_tokens)
    largest = min(settings.capture_tokens or min(2 * decoded, 512), deployment.step_tokens)
    graphs = _sizes_up_to(largest)
    if not deployment.is_pooling:
        graphs += _sizes_up_to(min(largest, decoded))
    return 50 * MIB + graphs * layer_count * _GRAPH_LAYER_BYTES


def _sizes_up_to(tokens: int) -> int:
    """vLLM captures 1, 2 and 4 tokens, every 8th size up to 256, and then every 16th."""
    return min(3, tokens) + min(tokens, 256) // 8 + max(0, tokens - 256) // 16


def _has_new_runner(deployment: Deployment) -> bool:
    is_dense = not (deployment.has_encoder or deployment.is_pooling or _experts_bytes(deployment))
    return deployment.since(releases.NEW_RUNNER_FOR_DENSE if is_dense else releases.NEW_RUNNER)


def _counts_graphs(deployment: Deployment) -> bool:
    if _has_new_runner(deployment):
        return deployment.since(releases.NEW_RUNNER_GRAPHS_IN_BUDGET)
    return deployment.since(releases.GRAPHS_IN_BUDGET)
