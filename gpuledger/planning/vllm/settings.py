"""Reads the flags of `vllm serve` that decide its memory."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuledger.engines import Command
from gpuledger.engines.parsing.config_file import with_config
from gpuledger.engines.parsing.flags import Flags, bad_value, variables
from gpuledger.engines.parsing.installed import installed_version
from gpuledger.engines.parsing.prefixes import Invocation, unwrap
from gpuledger.engines.vllm import Vllm, read_quantity
from gpuledger.errors import CommandError
from gpuledger.planning.model.locate import ModelSource
from gpuledger.planning.vllm.releases import NEWEST, Version
from gpuledger.units import GIB

SYNTAX = Vllm.syntax._replace(
    single=(
        *Vllm.syntax.single,
        "--revision",
        "--download-dir",
        "--hf-overrides",
        "--dtype",
        "--quantization -q",
        "--kv-cache-dtype",
        "--mamba-cache-dtype",
        "--mamba-ssm-cache-dtype",
        "--max-num-seqs",
        "--max-num-batched-tokens",
        "--max-cudagraph-capture-size",
        "--speculative-config -sc",
        "--limit-mm-per-prompt",
        "--cpu-offload-gb",
        "--runner",
        "--convert",
        "--decode-context-parallel-size -dcp",
    ),
    switches=(
        *Vllm.syntax.switches,
        "--enforce-eager",
        "--enable-prefix-caching",
        "--enable-chunked-prefill",
        "--async-scheduling",
        "--disable-hybrid-kv-cache-manager",
        "--disable-sliding-window",
        "--language-model-only",
        "--enable-lora",
        "--trust-remote-code",
    ),
)
_DTYPE_BYTES = {"half": 2, "float16": 2, "bfloat16": 2, "float": 4, "float32": 4}


@dataclass(frozen=True)
class ServeSettings:
    """What a command says. None means that it leaves the choice to vLLM."""

    source: ModelSource
    version: Version = NEWEST
    is_version_known: bool = False
    fingerprint: str = ""  # of all that decides its memory, except the fraction
    overrides: Mapping[str, object] = field(default_factory=dict)  # of the model's config
    gpu_count: int = 1  # on this node
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    data_parallel: int = 1
    context_parallel: int = 1
    fraction: float | None = None
    cache_bytes: int | None = None
    cache_blocks: int | None = None
    context_tokens: int | None = None
    fits_context: bool = False  # --max-model-len auto
    step_tokens: int | None = None
    sequences: int | None = None
    block_tokens: int | None = None
    capture_tokens: int | None = None
    dtype_bytes: int | None = None
    quantization: str | None = None
    cache_dtype: str | None = None
    convolution_bytes: int | None = None
    state_bytes: int | None = None
    offloaded_bytes: int = 0
    draft_method: str | None = None
    draft_tokens: int = 0
    caches_prefixes: bool | None = None
    chunks_prefill: bool | None = None
    schedules_ahead: bool | None = None
    is_eager: bool = False
    is_pooling: bool = False
    is_text_only: bool = False
    groups_layers: bool = True
    has_windows: bool = True
    has_lora: bool = False


def read_settings(
    command: Command, version: Version | None = None, mounts: Mapping[str, str] | None = None
) -> ServeSettings:
    """Raises CommandError unless this is a valid `vllm serve` command."""
    engine = command.engine
    if not isinstance(engine, Vllm) or engine.kind != Vllm.kind or "--omni" in engine.flags:
        raise CommandError("only `vllm serve MODEL` can be planned: give another command a size")
    found = unwrap(command.launch(None)[0], command.environ)
    args = found.words[2:] if found.words[1:2] == ["serve"] else found.words[1:]
    words = with_config(args, found, may_be_empty=False)
    flags = Flags(words, SYNTAX)
    version = version or installed_version(engine.kind, found)
    draft, limits = _table(flags, "--speculative-config"), _table(flags, "--limit-mm-per-prompt")
    draft_tokens = draft.get("num_speculative_tokens", 0)
    if not isinstance(draft_tokens, int) or not 0 <= draft_tokens <= 1024:
        raise bad_value("num_speculative_tokens", str(draft_tokens), "a whole number up to 1024")
    unsized = Flags([*words, f"{engine.flag}=", "--device-ids="], SYNTAX).configuration()
    described = ascii((version, unsized, variables(found.environ, *engine.variable_prefixes)))
    return ServeSettings(
        source=_source(flags, found, mounts or {}),
        version=version or NEWEST,
        is_version_known=version is not None,
        fingerprint=hashlib.sha256(described.encode()).hexdigest(),
        overrides=_table(flags, "--hf-overrides"),
        gpu_count=engine.gpu_count,
        tensor_parallel=flags.integer("--tensor-parallel-size") or 1,
        pipeline_parallel=flags.integer("--pipeline-parallel-size") or 1,
        data_parallel=flags.integer("--data-parallel-size") or 1,
        context_parallel=max(
            flags.integer(f"--{step}-context-parallel-size") or 1 for step in ("prefill", "decode")
        ),
        fraction=engine.demand().fraction,
        cache_bytes=engine.kv_bytes,
        cache_blocks=engine.blocks,
        context_tokens=engine.max_tokens,
        fits_context=bool(flags.text("--max-model-len")) and engine.max_tokens is None,
        step_tokens=read_quantity(flags, "--max-num-batched-tokens"),
        sequences=flags.integer("--max-num-seqs"),
        block_tokens=flags.integer("--block-size"),
        capture_tokens=flags.integer("--max-cudagraph-capture-size"),
        dtype_bytes=_dtype_bytes(flags, "--dtype"),
        quantization=flags.text("--quantization"),
        cache_dtype=_choice(flags, "--kv-cache-dtype"),
        convolution_bytes=_dtype_bytes(flags, "--mamba-cache-dtype"),
        state_bytes=_dtype_bytes(flags, "--mamba-ssm-cache-dtype"),
        offloaded_bytes=_offloaded_bytes(flags),
        draft_method=str(draft.get("method", "draft_model")) if draft else None,
        draft_tokens=draft_tokens,
        caches_prefixes=_switch(flags, "--enable-prefix-caching"),
        chunks_prefill=_switch(flags, "--enable-chunked-prefill"),
        schedules_ahead=_switch(flags, "--async-scheduling"),
        is_eager="--enforce-eager" in flags,
        is_pooling=flags.text("--runner") == "pooling"
        or not {_choice(flags, "--convert"), _choice(flags, "--task")}
        <= {None, "none", "generate"},
        is_text_only="--language-model-only" in flags
        or (limits.keys() >= {"image", "video"} and not any(limits.values())),
        groups_layers="--disable-hybrid-kv-cache-manager" not in flags,
        has_windows="--disable-sliding-window" not in flags,
        has_lora="--enable-lora" in flags,
    )


def dtype_bytes(name: object) -> int | None:
    return _DTYPE_BYTES.get(str(name))


def _source(flags: Flags, found: Invocation, mounts: Mapping[str, str]) -> ModelSource:
    name = next(filter(None, [*flags.operands[:1], flags.text("--model")]), None)
    if name is None:
        raise CommandError("the command names no model: write vllm serve MODEL, and then its flags")
    revision, downloads = flags.text("--revision") or "main", flags.text("--download-dir")
    return ModelSource(name, found.environ, found.folder, revision, downloads, mounts)


def _switch(flags: Flags, name: str) -> bool | None:
    """Read a switch that has a `--no-` form."""
    return name in flags or (False if f"--no-{name[2:]}" in flags else None)


def _choice(flags: Flags, name: str) -> str | None:
    return None if flags.text(name) == "auto" else flags.text(name)


def _dtype_bytes(flags: Flags, name: str) -> int | None:
    if (text := _choice(flags, name)) and not dtype_bytes(text):
        raise bad_value(name, text, "auto, bfloat16, float16 or float32")
    return dtype_bytes(text)


def _offloaded_bytes(flags: Flags) -> int:
    text = flags.text("--cpu-offload-gb") or "0"
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", text):
        raise bad_value("--cpu-offload-gb", text, "a number of GiB")
    return int(float(text) * GIB)


def _table(flags: Flags, name: str) -> dict[str, object]:
    """Read a flag that takes a JSON object, whole or as `--flag.key VALUE`."""
    dotted = [flag for flag in flags.names() if flag.startswith(f"{name}.")]
    if not dotted and not flags.text(name):
        return {}
    import yaml  # it also reads the mapping as a --config file gives it; slow to import

    try:
        table = yaml.safe_load(flags.text(name) or "{}")
        parts = {flag[len(name) + 1 :]: yaml.safe_load(flags.text(flag) or "") for flag in dotted}
    except (yaml.YAMLError, ValueError, RecursionError):
        table = None
    if not isinstance(table, dict):
        raise bad_value(name, "", """a JSON object in quotes, such as '{"key": 1}'""")
    return table | parts
