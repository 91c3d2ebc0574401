"""`gpuledger demo`: vLLM issue 55827, without and with gpuledger."""

import json
import signal
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from gpuledger.cli import complain
from gpuledger.cli.arguments import Parser
from gpuledger.cli.demo import acts
from gpuledger.cli.demo.acts import Act, EngineResult
from gpuledger.cli.demo.stage import DemoError, DemoStage, real_stage, simulated_stage
from gpuledger.errors import Failure
from gpuledger.gpus.backend import CardError
from gpuledger.sim.models import MODELS
from gpuledger.text import hang, plain
from gpuledger.units import GIB, format_size

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ROW = "{:<22}{:<12}{:<24}{}"
_ACTS = {
    "alone": (acts.alone, "Each engine alone."),
    "at_once": (
        acts.at_once,
        "Both at once, not wrapped, while a daemon only watches. Their steps are held to one"
        " order, so that every run shows the race: both note the card's free memory, both load,"
        " and each then takes the whole card's change for its own.",
    ),
    "with_gpuledger": (
        acts.with_gpuledger,
        "Both at once, each as `gpuledger run -- vllm serve ...`, which says:",
    ),
}


def make_parser() -> Parser:
    parser = Parser(
        "demo", "Start two engines on one card, without and with gpuledger.", example="--gpu 0"
    )
    parser.add_argument(
        "--gpu", type=int, metavar="N", help="use this real GPU, through torch (default: simulate)"
    )
    parser.add_json()
    return parser


def main(argv: Sequence[str]) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.gpu is not None and args.gpu < 0:
        parser.error("--gpu takes a GPU's index, from 0")
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_on_signal)
    try:
        with tempfile.TemporaryDirectory(prefix="gpuledger-demo-") as name:
            folder = Path(name)
            stage = simulated_stage(folder) if args.gpu is None else real_stage(folder, args.gpu)
            results = _run_acts(stage, (lambda *_: None) if args.json else _say)
    except BrokenPipeError:
        raise
    except (DemoError, CardError, OSError) as error:
        raise Failure(1, f"the demo cannot run: {error}") from None
    missed = shortfalls(results, stage.tolerance_bytes)
    if args.json:
        print(json.dumps(_as_json(stage, results, missed), indent=2))
    else:
        _print_summary(stage, results, shown=not missed)
    for sentence in missed:
        complain(f"this run did not show what it should: {sentence}")
    return 1 if missed else 0


def shortfalls(results: dict[str, Act], tolerance_bytes: int) -> list[str]:
    """Return a sentence for each of the demo's claims that these results contradict."""

    def change_bytes(act: str, name: str) -> int:
        got, solo = results[act][name], results["alone"][name]
        return (got.kv_cache_bytes or 0) - (solo.kv_cache_bytes or 0)

    race, cure = results["at_once"], results["with_gpuledger"]
    missed = []
    if not any(
        outcome.serving and change_bytes("at_once", name) < -tolerance_bytes
        for name, outcome in race.items()
    ):
        missed.append("no engine was left serving with a smaller cache in the race")
    if not any("No available memory for the cache" in (each.error or "") for each in race.values()):
        missed.append("no engine died for want of cache memory in the race")
    if any(each.watched for each in race.values()) and not any(x.finding for x in race.values()):
        missed.append("the daemon that watched the race opened no start_raced finding")
    return missed + [
        f"{name} did not serve with its solo cache under gpuledger"
        for name, outcome in cure.items()
        if not outcome.serving or abs(change_bytes("with_gpuledger", name)) > tolerance_bytes
    ]


def _exit_on_signal(number: int, _: object) -> NoReturn:
    # A second Ctrl-C must not interrupt the clean-up.
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _run_acts(stage: DemoStage, say: Callable[..., None]) -> dict[str, Act]:
    say("Two inference engines start on one GPU, as in vLLM issue 55827.")
    say()
    say(_describe_setup(stage))
    results = {}
    for number, (key, (perform, heading)) in enumerate(_ACTS.items(), 1):
        say()
        say(heading, f"{number}. ")
        results[key] = perform(stage)
        for name, outcome in results[key].items():
            for line in _engine_lines(outcome):
                say(line, f"   {name:<7} | ")
        if key == "at_once":
            for line in _daemon_lines(results[key]):
                say(line, "   daemon  | ")
    return results


def _describe_setup(stage: DemoStage) -> str:
    size = format_size(stage.gpu.capacity_bytes, 2)
    card = (
        f"The card is simulated ({size}, as an RTX 5090): no GPU is used."
        if stage.simulated
        else f"The card is real: {stage.gpu.label}, {stage.gpu.name}, {size}. The models are at"
        f" {stage.scale:.0%} of their size in the report."
    )
    return (
        f"{card} The engines are models of vLLM, fitted to the report: real processes that size"
        " their KV cache as it does. Each figure is one that they compute now."
    )


def _engine_lines(outcome: EngineResult) -> list[str]:
    lines = list(outcome.messages)
    if outcome.kv_cache_bytes is not None and not lines:
        lines.append(f"Available KV cache memory: {_gib(outcome.kv_cache_bytes)}")
    return lines + ([outcome.error] if outcome.error else [])


def _daemon_lines(race: Act) -> list[str]:
    if not any(outcome.watched for outcome in race.values()):
        return ["It cannot see processes here, so it reports no race: see `gpuledger doctor`."]
    return [f"start_raced: {outcome.finding}" for outcome in race.values() if outcome.finding]


def _print_summary(stage: DemoStage, results: dict[str, Act], shown: bool) -> None:
    title = "KV cache, simulated" if stage.simulated else "KV cache"
    print()
    print(_ROW.format(title, "alone", "both at once", "with gpuledger"))
    for name in MODELS:
        cells = (_cell(act[name], results["alone"][name], stage) for act in results.values())
        print(_ROW.format(f"{name} ({stage.fraction(name):.2f})", *cells))
    if shown:
        _say()
        _say(
            "Started together, one engine died and the other lost cache without an error. Under"
            " gpuledger they took turns, and each got the cache that it gets alone."
        )


def _cell(outcome: EngineResult, solo: EngineResult, stage: DemoStage) -> str:
    cache_bytes, solo_bytes = outcome.kv_cache_bytes, solo.kv_cache_bytes
    if cache_bytes is None:
        return "died"
    if not outcome.serving:
        return f"died at {_gib(cache_bytes)}"
    if solo_bytes and abs(cache_bytes - solo_bytes) > stage.tolerance_bytes:
        return f"{_gib(cache_bytes)} ({cache_bytes / solo_bytes - 1:+.0%})"
    return _gib(cache_bytes)


def _as_json(stage: DemoStage, results: dict[str, Act], missed: list[str]) -> dict[str, object]:
    return {
        "simulated": stage.simulated,
        "gpu": {"name": stage.gpu.name, "capacity_bytes": stage.gpu.capacity_bytes},
        "fractions": {name: stage.fraction(name) for name in MODELS},
        "acts": {
            key: {name: asdict(outcome) for name, outcome in act.items()}
            for key, act in results.items()
        },
        "shortfalls": missed,
    }


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / GIB:.2f} GiB"


def _say(text: str = "", prefix: str = "") -> None:
    print("\n".join(hang(prefix, plain(text), 79)), flush=True)
