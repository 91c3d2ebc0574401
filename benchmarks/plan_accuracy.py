"""Compares the planner with real start-ups of vLLM, from a table of their logged figures.

    python -m benchmarks.plan_accuracy STARTS.json [--rows]

The table is a JSON list with one object for each start. configs.json, beside it, has each model's
config. docs/plan.md lists the fields. A row counts towards each figure that it has the fields for.
"""

import argparse
import json
import math
import statistics
from collections import Counter
from pathlib import Path

from benchmarks.rig import heading, line
from gpuledger.engines import read_command
from gpuledger.gpus.model import Gpu
from gpuledger.planning.model.checkpoint import Checkpoint, Tensor
from gpuledger.planning.model.layers import Reach, cached_layers, layer_count
from gpuledger.planning.vllm.deployment import Deployment
from gpuledger.planning.vllm.footprint import estimate_footprint
from gpuledger.planning.vllm.releases import read_version
from gpuledger.planning.vllm.settings import read_settings
from gpuledger.units import GIB

FLAGS = {
    "dtype": "--dtype",
    "kv_cache_dtype": "--kv-cache-dtype",
    "tp": "--tensor-parallel-size",
    "pp": "--pipeline-parallel-size",
    "block_size": "--block-size",
    "max_model_len": "--max-model-len",
    "max_num_batched_tokens": "--max-num-batched-tokens",
    "max_num_seqs": "--max-num-seqs",
    "max_capture_size": "--max-cudagraph-capture-size",
}
UNSTATED_VERSION = "0.11.0"  # of the one study that gives it for the whole page, not for each row


def quantizes_on_load(row):
    return row.get("quantization") == "fp8" and "fp8" not in row["model"].lower()


def command(row):
    words = ["vllm", "serve", "model"]
    words += [f"{flag}={row[field]}" for field, flag in FLAGS.items() if row.get(field)]
    if "max_num_seqs" not in row and 1 < row.get("max_capture_size", 0) < 256:
        words.append(f"--max-num-seqs={row['max_capture_size'] // 2}")  # it captures twice as many
    words += ["--enforce-eager"] * bool(row.get("enforce_eager"))
    words += ["--runner=pooling"] * bool(row.get("pooling"))
    words += ["--quantization=fp8"] * quantizes_on_load(row)
    if (caches := row.get("enable_prefix_caching")) is not None:
        words.append("--enable-prefix-caching" if caches else "--no-enable-prefix-caching")
    if method := row.get("speculative_method"):
        draft = {"method": method, "num_speculative_tokens": row["speculative_tokens"]}
        words += ["--speculative-config", json.dumps(draft)]
    return read_command(words, {})


def footprint(row, config):
    """Plan a row. The table has no headers, so a checkpoint of its size stands in for them."""
    is_packed = row.get("quantization") and not quantizes_on_load(row)
    if is_packed:
        config = config | {"quantization_config": {"quant_method": row["quantization"]}}
    if row.get("multimodal"):
        config = {"vision_config": {"depth": 1}} | config
    name, total_gib = row.get("gpu", ""), total(row) or 24
    card = Gpu("", 0, name, int(total_gib * GIB), unified="GB10" in name)
    settings = read_settings(command(row), read_version(row.get("vllm", UNSTATED_VERSION)))
    keys = Deployment(settings, Checkpoint(config, ()), card).keys
    table_bytes = keys.count("vocab_size") * keys.count("hidden_size") * 2
    tables = ["embed_tokens"] + ["lm_head"] * (not keys.get("tie_word_embeddings"))
    rest_bytes = max(0, int(row.get("checkpoint_gib", 0) * GIB) - table_bytes * len(tables))
    count, part = layer_count(keys), "experts" if keys.count("num_experts_per_tok") else "mlp"
    tensors = [Tensor(f"{table}.weight", "BF16", 2, table_bytes) for table in tables]
    tensors += [
        Tensor(f"layers.{n}.{part}.weight", "U8" if is_packed else "BF16", 2, rest_bytes // count)
        for n in range(count)
    ]
    return estimate_footprint(Deployment(settings, Checkpoint.of(config, tensors), card))


def total(row):
    return row.get("gpu_total_gib") or row.get("gpu_total_gib_peer")


def textbook_request_bytes(plan):
    """2 x layers x KV heads x head size x bytes x tokens, over the GPUs."""
    deployment, keys = plan.deployment, plan.deployment.keys
    settings, heads = deployment.settings, keys.count("num_attention_heads")
    size = keys.count("head_dim") or keys.count("hidden_size") // heads
    token_bytes = 2 * layer_count(keys) * (keys.count("num_key_value_heads") or heads) * size
    token_bytes *= 1 if settings.cache_dtype else deployment.element_bytes
    gpus = settings.tensor_parallel * settings.pipeline_parallel
    return token_bytes * deployment.context_tokens / gpus


def is_plain(deployment):
    kinds = {cache for caches in cached_layers(deployment.keys, ()) for cache in caches}
    keeps_all = all(getattr(kind, "reach", None) is Reach.ALL for kind in kinds)
    return keeps_all and not deployment.keys.count("kv_lora_rank")


def errors(row, plan):
    """Yield each measure's name and signed error. Above 0 is more than the real start had."""
    cache_gib = row.get("kv_final_gib", row.get("kv_available_gib"))
    stage = plan.stages[0]  # the logs are the first rank's
    if "checkpoint_gib" in row and "weights_gib" in row:
        yield "weights", stage.weights_bytes / GIB - row["weights_gib"]
    if cache_gib is None:
        return
    if real := row.get("max_concurrency"):
        planned = plan.concurrency(int(cache_gib * GIB) // plan.layout.block_bytes[0])
        textbook = cache_gib * GIB / textbook_request_bytes(plan)
        for name in ["concurrency", "unusual"][: 2 - is_plain(plan.deployment)]:
            yield name, 100 * (planned / real - 1)
            yield f"textbook {name}", 100 * (textbook / real - 1)
    if not (total(row) and row.get("gpu_memory_utilization")):
        return
    weights_gib = stage.weights_bytes / GIB if "checkpoint_gib" in row else row.get("weights_gib")
    if weights_gib is None:
        return
    left_gib = total(row) * row["gpu_memory_utilization"] - weights_gib
    error_gib = left_gib - stage.overhead_bytes / GIB - cache_gib
    yield "cache", error_gib
    yield "textbook cache", left_gib - cache_gib
    if not plan.deployment.card.unified:
        yield "margin", error_gib - plan.margin_bytes / GIB


def summarize(title, found, limit, unit, wanted_share=None):
    sizes = sorted(map(abs, found))
    within = sum(size <= limit for size in sizes)
    share = within / len(sizes)
    target = f"{wanted_share:.0%}" if wanted_share else ""
    figure = f"{within} of {len(sizes)} ({share:.0%})"
    line(f"{title} within {limit:g}{unit}", figure, target, share >= (wanted_share or 0))
    tail = sizes[math.ceil(0.9 * len(sizes)) - 1]
    spread = f"{statistics.median(sizes):.2f} / {tail:.2f}; {min(found):+.2f} to {max(found):+.2f}"
    line("  median / 90th percentile; range", spread)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", type=Path, metavar="STARTS.json")
    parser.add_argument("--rows", action="store_true", help="print each row's errors")
    args = parser.parse_args()
    rows = json.loads(args.table.read_text())
    configs = json.loads(args.table.with_name("configs.json").read_text())
    heading(f"Planning {len(rows)} real start-ups", on="other people's logs")
    found, unplanned = {}, 0
    ((commonest, _),) = Counter(row.get("vllm") for row in rows).most_common(1)
    for row in rows:
        plan = footprint(row, configs[row["config"]]) if row.get("config") in configs else None
        if plan is None or plan.unknown:
            unplanned += 1
            continue
        mine = dict(errors(row, plan))
        if "cache" in mine and row.get("vllm") != commonest:
            mine["other cache"] = mine["cache"]
        if args.rows:
            print(row["id"], row["config"], *(f"{k}={v:+.2f}" for k, v in mine.items()))
        for name, error in mine.items():
            found.setdefault(name, []).append(error)
    line("rows with no config, or an unknown layout", str(unplanned))
    for name, title, *limits in (
        ("concurrency", "concurrency, given the cache,", 1, "%", 0.95),
        ("unusual", "  latent, window and state models", 1, "%"),
        ("textbook unusual", "  those by the textbook formula", 1, "%"),
        ("textbook concurrency", "all by the textbook formula,", 1, "%"),
        ("cache", "cache", 0.75, " GiB", 0.9),
        ("other cache", f"  without vLLM {commonest},", 0.75, " GiB"),
        ("textbook cache", "as budget less weights,", 0.75, " GiB"),
        ("weights", "weights, with no headers,", 0.15, " GiB"),
    ):
        if name in found:
            summarize(title, found[name], *limits)
    if margins := found.get("margin"):
        short = sum(error > 0 for error in margins)
        line(
            "discrete cards with less than planned", f"{short} of {len(margins)}", "none", not short
        )
        line("  the least margin that was left", f"{-max(margins):.2f} GiB")


if __name__ == "__main__":
    main()
