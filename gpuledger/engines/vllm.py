"""vLLM 0.8 to 0.35. Its fraction is a share of each card's capacity."""

import math
import re
from collections.abc import Iterator, Sequence

from gpuledger.engines.interface import Demand, Probe, Progress
from gpuledger.engines.messages import vllm as messages
from gpuledger.engines.parsing.flags import Flags, Syntax, bad_value, model_name
from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.engines.parsing.shares import spell
from gpuledger.engines.server import SizedByFraction
from gpuledger.errors import CommandError
from gpuledger.gpus.model import Device, GpuMemory
from gpuledger.gpus.selection import VISIBLE, at_ordinals, find_devices
from gpuledger.text import uncoloured
from gpuledger.units import MAX_BYTES, format_size

_FRACTION = "--gpu-memory-utilization"
_KV_BYTES = "--kv-cache-memory-bytes"
_BLOCKS = "--num-gpu-blocks-override"

_PID = re.compile(r"pid=([0-9]+)")
# A later stage overrides an earlier one: the extensible cache first logs only an upper limit.
_KV_LINES = (
    (0, messages.CACHE_OFFERED, "kv_cache_bytes"),
    (0, messages.CACHE_LEFT, "kv_cache_bytes"),
    (1, messages.CACHE_EXTENDED, "final_cache_bytes"),
)
LONG_BLOCKS = (0, 33)  # from this release on, a block has 64 tokens by default, and not 16


class Vllm(SizedByFraction):
    kind = "vllm"
    program = "vllm serve"
    flag = _FRACTION
    takes_share = logs_readiness = True
    title = "vLLM"
    default_port = 8000
    oldest_with_plugin = (0, 11, 1)
    variable_prefixes = ("VLLM_", "PYTORCH_")
    syntax = Syntax(
        single=(
            "--device-ids",
            f"{_FRACTION} --device-memory-utilization",
            _KV_BYTES,
            _BLOCKS,
            "--block-size",
            "--max-model-len",
            "--model",
            "--config",
            "--tensor-parallel-size -tp",
            "--pipeline-parallel-size -pp",
            "--prefill-context-parallel-size -pcp",
            "--data-parallel-size -dp",
            "--data-parallel-size-local -dpl",
            "--data-parallel-rank -dpn",
            "--data-parallel-backend -dpb",
            "--distributed-executor-backend",
            "--nnodes -n",
            "--node-rank -r",
            "--host",
            "--port",
            "--uds",
            "--ssl-keyfile",
            "--ssl-certfile",
        ),
        several=("--served-model-name", "--api-key", "--hf-token"),
        switches=(
            "--headless",
            "--grpc",
            "--omni",
            "--data-parallel-external-lb -dpe",
            "--data-parallel-multi-port-external-lb -dpm",
        ),
        abbreviates=True,
        underscores=True,
    )

    def __init__(self, args: Sequence[str], found: Invocation) -> None:
        super().__init__(args, found)
        flags = self.flags
        self.kv_bytes = read_quantity(flags, _KV_BYTES) or None
        self.blocks = flags.integer(_BLOCKS, 0, MAX_BYTES)
        self.measures_card = not self.kv_bytes and self.blocks is None
        is_short = self._version and self._version < LONG_BLOCKS  # the longer warns less often
        self._block_tokens = flags.integer("--block-size") or (16 if is_short else 64)
        automatic = (flags.text("--max-model-len") or "").strip().lower() in ("auto", "-1")
        self.max_tokens = None if automatic else read_quantity(flags, "--max-model-len")
        backends = ("--distributed-executor-backend", "--data-parallel-backend")
        self._placed_elsewhere = bool({"ray", "external_launcher"} & {*map(flags.text, backends)})
        self._has_stages = "--omni" in flags  # each is an engine, with its own GPUs and fraction
        self._engine_count, self.gpu_count = _local_counts(flags)
        self._probe = _probe(flags, found, self.default_port)
        spans_nodes = self.gpu_count < _ranks_per_engine(flags)
        self._only_lends_workers = spans_nodes and flags.integer("--node-rank", 0)
        self._engines_ready: set[object] = set()
        self._kv_logged: dict[int, int] = {}

    @property
    def known(self) -> bool:
        level = self._environ.get("VLLM_LOGGING_LEVEL", "INFO").upper()
        logs = level in ("INFO", "DEBUG") and self._environ.get("VLLM_CONFIGURE_LOGGING") != "0"
        # A node that only lends workers to another node has no engine to log the line.
        return super().known or (logs and not self._only_lends_workers)

    def name(self) -> str | None:
        served, model = map(self.flags.text, ("--served-model-name", "--model"))
        return model_name(served, *self.flags.operands[:1], model)

    def demand(self) -> Demand:
        if self._fraction is None:
            return Demand(source=f"no {_FRACTION}")
        return Demand(fraction=self._fraction, source=f"{_FRACTION} {spell(self._fraction)}")

    def default_fraction(self) -> float | None:
        return 0.9 if self.measures_card and not self._has_stages else None

    def pick(self, visible: Sequence[Device]) -> Sequence[Device] | None:
        if self._has_stages:
            return None
        if self._placed_elsewhere:
            return visible if self.gpu_count >= len(visible) else None
        ids = self.flags.text("--device-ids")
        if ids and ids not in ("auto", "cuda"):  # 0.8's --device, not an abbreviation
            named = [self._device(visible, entry.strip()) for entry in ids.split(",")]
            if len(set(named)) < max(len(named), self.gpu_count):
                raise CommandError(f"--device-ids must list {self.gpu_count} GPUs, each once")
            return named[: self.gpu_count]
        fix = "lower its parallel sizes (across nodes, add --distributed-executor-backend ray)"
        return at_ordinals(visible, range(self.gpu_count), self._environ, fix)

    def _device(self, visible: Sequence[Device], entry: str) -> Device:
        """Find the GPU for an entry of --device-ids.

        The entry is a position in CUDA_VISIBLE_DEVICES, an NVML index or a UUID.
        """
        if self._environ.get(VISIBLE) and entry.isdecimal() and len(entry) < 10:
            fitting = list(visible[int(entry) : int(entry) + 1])
        else:
            fitting = find_devices(visible, entry)
        if len(fitting) != 1:
            wanted = f"one of the {len(visible)} visible GPUs, from 0"
            raise bad_value("--device-ids", entry, wanted)
        return fitting[0]

    def ratio(self, budget_bytes: int, rooms: Sequence[GpuMemory]) -> tuple[int, int]:
        return budget_bytes, max(room.capacity_bytes for room in rooms)

    def warnings(self, *, shared: bool, sized: bool) -> list[str]:
        found = [*self._about_size(shared, sized), *self._about_blocks()]
        found += super().warnings(shared=shared, sized=sized)
        is_old = self.kind == Vllm.kind and self._version and self._version < (0, 9, 1)
        if is_old and self._environ.get("VLLM_USE_V1") != "0":
            found.append(
                f"{self._release} counts everything on the card against its fraction, so neighbours"
                " shrink its cache even when it starts in turn: upgrade to 0.9.1 or later"
            )
        return found

    def _about_size(self, shared: bool, sized: bool) -> Iterator[str]:
        has_fraction = sized or self._fraction is not None
        if self.kv_bytes and not has_fraction:
            yield (
                f"{_KV_BYTES} fixes the cache, but {self.title} still wants its default fraction of"
                f" the card (0.9 or more) free at the start: add --memory or {_FRACTION}"
            )
        elif self.kv_bytes and sized:
            yield (
                f"{_KV_BYTES} fixes the cache at {format_size(self.kv_bytes)} whatever the"
                " fraction: make sure that the claim covers that and the weights"
            )
        elif shared and not has_fraction:
            yield (
                f"no {_FRACTION} on a shared card: the newest {self.title} takes all that is free,"
                " and older ones fail unless 0.9 of the card is: add --memory"
            )

    def _about_blocks(self) -> Iterator[str]:
        if self.blocks is None or not self.max_tokens:
            return
        needed = math.ceil(self.max_tokens / self._block_tokens) + 1  # one is the null block
        if self.blocks < needed:
            yield (
                f"{_BLOCKS} {self.blocks} cannot hold one request: {self.max_tokens} tokens take"
                f" {needed} {self._block_tokens}-token blocks. Raise it, or lower --max-model-len"
            )

    def rank_count(self) -> int | None:
        return None if self._placed_elsewhere else self.gpu_count

    def read(self, line: str) -> Progress:
        if not self._has_stages:
            self._note(line)
        return Progress(len(self._engines_ready) >= self._engine_count, self._kv_cache_bytes())

    def _note(self, line: str) -> None:
        if messages.ALLOCATED.is_in(line):
            pid = _PID.search(uncoloured(line))
            self._engines_ready.add(pid[1] if pid else line)
        for stage, message, name in _KV_LINES:
            if name in (figures := message.find(line) or {}):
                # vLLM gives every rank the smallest rank's cache size.
                size_bytes = int(figures[name])
                self._kv_logged[stage] = min(size_bytes, self._kv_logged.get(stage, size_bytes))

    def _kv_cache_bytes(self) -> int | None:
        if self.blocks is not None:
            return None  # the log says what was available, not what the blocks take
        if self.kv_bytes or not self._kv_logged:
            return self.kv_bytes
        size_bytes = self._kv_logged[max(self._kv_logged)]
        return size_bytes if size_bytes > 0 else None


def _ranks_per_engine(flags: Flags) -> int:
    sizes = ("tensor", "pipeline", "prefill-context")
    return math.prod(flags.integer(f"--{size}-parallel-size") or 1 for size in sizes)


def _local_counts(flags: Flags) -> tuple[int, int]:
    """Return the number of data-parallel engines on this node, and of their GPUs in all."""
    ranks = _ranks_per_engine(flags)
    engines = flags.integer("--data-parallel-size") or 1
    local = flags.integer("--data-parallel-size-local", 0)
    nodes = flags.integer("--nnodes") or 1
    if local == 0:
        raise CommandError("--data-parallel-size-local 0 uses no GPU: run it without gpuledger")
    if nodes > 1 and ranks * engines // nodes < ranks:
        return 1, max(1, ranks * engines // nodes)
    if "--data-parallel-external-lb" in flags or flags.text("--data-parallel-rank"):
        local = local or 1
    local = local or engines // nodes
    return local, local * ranks


def _probe(flags: Flags, found: Invocation, port: int) -> Probe | None:
    # The last mode has a port for each engine, and one port says nothing about the other engines.
    if any(f in flags for f in ("--headless", "--grpc", "--data-parallel-multi-port-external-lb")):
        return None
    tls = bool(flags.text("--ssl-keyfile") and flags.text("--ssl-certfile"))
    if path := flags.text("--uds"):
        return Probe("/health", unix_path=found.path(path), tls=tls)
    return flags.probe("/health", flags.text("--host"), port, tls=tls)


def read_quantity(flags: Flags, name: str) -> int | None:
    """Read a number as vLLM does: `10G` is binary and `10g` is decimal."""
    text = flags.text(name)
    if text is None:
        return None
    if match := re.fullmatch(r"\+?([0-9](?:_?[0-9]){0,19})|([0-9]{1,12})([KMGT])", text.strip()):
        power = " KMGT".index(match[3] or " ")
        return int(match[1] or match[2]) << 10 * power
    if match := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([kmgt])", text.strip()):
        return int(float(match[1]) * 10 ** (3 * " kmgt".index(match[2])))
    raise bad_value(name, text, "a whole number, 10G (binary) or 1.5g (decimal)")
