"""Builds models with vLLM's own code, on torch's meta device, and lets vLLM lay out their caches.

It takes a JSON list of [arguments of `vllm serve`, cache bytes] on stdin, and writes its answers
into the named file. Real: the parser and its defaults, the model classes, their attention and
state layers, the block size, the groups and the concurrency. Stand-ins: the platform, and the
other ranks.
"""

import json
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class Card(Platform):
    """A 24 GiB card with the Triton back ends, which every NVIDIA card can use."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.use_mla:
            return "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 24 << 30

    @classmethod
    def get_device_name(cls, device_id=0):
        return "a card"

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 128

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True


vllm.platforms.current_platform = Card()

from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.distributed import parallel_state  # noqa: E402
from vllm.engine.arg_utils import AsyncEngineArgs  # noqa: E402
from vllm.model_executor.layers.attention import mla_attention  # noqa: E402
from vllm.model_executor.model_loader.utils import initialize_model  # noqa: E402
from vllm.usage.usage_lib import UsageContext  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402
from vllm.v1.core import kv_cache_planning, kv_cache_utils  # noqa: E402
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs  # noqa: E402

mla_attention.get_mla_prefill_backend = mock.MagicMock()  # a kernel, with no cache of its own
PARSER = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())


def configure(args):
    fixed = ["--skip-tokenizer-init", "--enforce-eager", "--distributed-executor-backend", "mp"]
    parsed = AsyncEngineArgs.from_cli_args(PARSER.parse_args([*args, *fixed]))
    return parsed.create_engine_config(UsageContext.OPENAI_API_SERVER)


def act_as(config, stage):
    """Make this process look like the first rank of a pipeline stage."""
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.init_distributed_environment(1, 0, f"file://{tempfile.mktemp()}", 0, "gloo")
        parallel_state.initialize_model_parallel(1, 1)
        parallel_state._EP = parallel_state.get_dp_group()  # made only for a model with experts
    sizes = config.parallel_config
    for group, size, rank in (
        (parallel_state.get_tp_group(), sizes.tensor_parallel_size, 0),
        (parallel_state.get_pp_group(), sizes.pipeline_parallel_size, stage),
    ):
        group.world_size, group.ranks = size, list(range(size))
        group.rank = group.rank_in_group = rank


def as_on_cuda(model):
    """A delta net saves its state at its kernel's chunks on CUDA, and not on this platform."""
    for layer in model.modules():
        if hasattr(layer, "_checkpoint_alignment") and layer.cache_config.enable_prefix_caching:
            layer._checkpoint_alignment = sys.modules[type(layer).__module__].FLA_CHUNK_SIZE


def answer(args, cache_bytes):
    stages, parameter_bytes = [], []
    config = configure(args)
    for stage in range(config.parallel_config.pipeline_parallel_size):
        config.compilation_config.static_forward_context.clear()
        with set_current_vllm_config(config):
            act_as(config, stage)
            with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
                model = initialize_model(config)
            as_on_cuda(model)
            Card.update_block_size_for_backend(config)
            stages.append(get_kv_cache_layer_configs(config))
        parameter_bytes.append(sum(p.numel() * p.element_size() for p in model.parameters()))
    config.cache_config.kv_cache_layout = "LBHNC"
    groups = kv_cache_planning.get_global_kv_cache_groups(config, stages)
    caches = kv_cache_planning.get_kv_cache_configs(
        config, stages, [cache_bytes] * len(stages), groups
    )
    concurrency = kv_cache_utils.get_max_concurrency_for_kv_cache_config
    return {
        "blocks": caches[0].num_blocks,
        "concurrency": concurrency(config, caches[0]) if groups else None,
        "max_model_len": config.model_config.max_model_len,
        "parameter_bytes": parameter_bytes,
    }


def attempt(args, cache_bytes):
    try:
        return answer(args, cache_bytes)
    except Exception:
        return {"error": traceback.format_exc()[-1500:]}


if __name__ == "__main__":
    answers = [attempt(*question) for question in json.load(sys.stdin)]
    Path(sys.argv[1]).write_text(json.dumps(answers))
