"""The model engine's command line: the vLLM flags that it models, and its own `--sim-*`."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from gpuledger.sim.models import ANY_OTHER_MODEL, MODELS, Model
from gpuledger.text import plain
from gpuledger.units import MIB, parse_duration, parse_size


class EngineOptions(argparse.Namespace):
    name: str
    model: Model
    gpu_memory_utilization: float
    tensor_parallel_size: int
    max_num_seqs: int
    host: str
    port: int
    sim_load_seconds: float
    sim_lag_seconds: float
    sim_request_memory: int
    sim_token_seconds: float
    sim_gate: Path | None
    sim_profile_gate: Path | None
    ignored_flags: list[str]


class EngineParser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {plain(message)} (see --help)\n")

    def add_checked(
        self, name: str, parse: Callable[[str], float], meaning: str, default: float | None = None
    ) -> None:
        """Add an argument. If `parse` raises ValueError, the user sees that error's message."""

        def convert(text: str) -> float:
            try:
                return parse(text)
            except ValueError as error:
                raise argparse.ArgumentTypeError(str(error)) from None

        suffix = "" if default is None else f" (default: {default})"
        self.add_argument(name, type=convert, default=default, help=meaning + suffix)


def parse_bytes(text: str) -> int:
    """Read `12GiB`, `100B` or `0`."""
    size_bytes = 0 if text.strip() == "0" else parse_size(text).bytes
    if size_bytes is None:
        raise ValueError(f"{text.strip()!r} is not a number of bytes: give a unit (12GiB)")
    return size_bytes


def parse_options(argv: Sequence[str]) -> EngineOptions:
    """Read `serve MODEL ...` as vLLM does: underscores, `=`, prefixes, and the last one wins."""
    parser = _parser()
    if argv and argv[0] in ("-h", "--help"):
        parser.parse_args(argv)
    if not argv or argv[0] != "serve":
        parser.error("the model engine has one command: vllm serve MODEL")
    args, rest = parser.parse_known_args(list(map(_with_dashes, argv[1:])), EngineOptions())
    # Only the names are kept, because a value may be an API key.
    args.ignored_flags = [word.partition("=")[0] for word in rest if word.startswith("--")]
    args.name = args.model_flag or args.model_tag
    if misspelt := [flag for flag in args.ignored_flags if flag.startswith("--sim-")]:
        parser.error(f"there is no flag {misspelt[0]}")
    if not args.name:
        parser.error("name a model: asr, aligner, or any other name")
    if not 0 < args.gpu_memory_utilization <= 1:
        parser.error("--gpu-memory-utilization must be above 0 and at most 1")
    if not 1 <= args.tensor_parallel_size <= 64:
        parser.error("--tensor-parallel-size must be from 1 to 64")
    if args.max_num_seqs < 1:
        parser.error("--max-num-seqs must be 1 or more")
    if not 0 <= args.port <= 65535:
        parser.error("--port must be from 0 to 65535")
    model = MODELS.get(args.name, ANY_OTHER_MODEL)
    args.model = Model(
        model.weights_bytes if args.sim_weights is None else args.sim_weights,
        model.activations_bytes if args.sim_activations is None else args.sim_activations,
    )
    return args


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _parser() -> EngineParser:
    parser = EngineParser(
        "vllm",
        "vllm serve MODEL [OPTIONS]",
        "gpuledger's model engine. It sizes a KV cache as vLLM does, and runs no model."
        " Other vLLM flags are accepted and ignored.",
    )
    add, checked = parser.add_argument, parser.add_checked
    add("model_tag", nargs="?", metavar="MODEL", help="asr, aligner, or any other name")
    add("--model", dest="model_flag", help=argparse.SUPPRESS)
    add("--served-model-name", nargs="+", help=argparse.SUPPRESS)
    add("--gpu-memory-utilization", type=float, default=0.92, metavar="F", help="(default: 0.92)")
    add("--tensor-parallel-size", "-tp", type=int, default=1, metavar="N", help="how many GPUs")
    add("--max-num-seqs", type=int, default=256, metavar="N", help="(default: 256)")
    add("--host", default="127.0.0.1", help="(default: 127.0.0.1)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: 8000)")
    checked("--sim-weights", parse_bytes, "the weights on each GPU: 4GiB")
    checked("--sim-activations", parse_bytes, "the activations on each GPU")
    checked("--sim-load-seconds", parse_duration, "how long it loads", default=0.6)
    checked("--sim-lag-seconds", parse_duration, "how long memory outlives it", default=0)
    checked(
        "--sim-request-memory",
        parse_bytes,
        "what each running request takes outside the cache",
        default=64 * MIB,
    )
    checked("--sim-token-seconds", parse_duration, "time per token", default=0.002)
    add("--sim-gate", type=Path, metavar="PATH", help="after the snapshot, wait for this file")
    add("--sim-profile-gate", type=Path, metavar="PATH", help="after loading, wait for this file")
    return parser
