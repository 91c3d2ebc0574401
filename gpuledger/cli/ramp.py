"""`gpuledger ramp`: the safe concurrency of a running engine, found under load."""

import argparse
import asyncio
import os
import signal
import sys
from collections.abc import Sequence
from urllib.parse import urlsplit

from gpuledger.cli import complain
from gpuledger.cli.arguments import Parser, checked
from gpuledger.cli.target import find
from gpuledger.cli.views import tables
from gpuledger.client import Client
from gpuledger.errors import MISCONFIGURED, Failure
from gpuledger.ramp import report
from gpuledger.ramp.address import Endpoint, endpoint_of
from gpuledger.ramp.load import KEY_VARIABLE, EngineClient, RequestFailed
from gpuledger.ramp.runner import Ramp, RampOptions
from gpuledger.ramp.steps import RampStep, RampStop, recommended
from gpuledger.units import MARGIN_BYTES, parse_size

_MOST_TOKENS = 1 << 20
_MOST_CONCURRENCY = 960  # each request has a connection, and the usual limit is 1,024 open files
_INTERRUPTED = RampStop("interrupted", "it was interrupted; the engine's limit may be higher")


def main(argv: Sequence[str]) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    if not args.lease and not args.url:
        parser.error("name a running lease, or give --url")
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise Failure(MISCONFIGURED, f"{KEY_VARIABLE} must be one line of ASCII: correct it")
    ledger, lease_id, endpoint = Client(args.socket, patience_seconds=0), None, args.url
    if args.lease:
        lease = find(ledger.status()["leases"], args.lease)
        if lease["state"] != "running":
            raise Failure(MISCONFIGURED, f"{lease['name']} is {lease['state']}: wait until it runs")
        lease_id, endpoint = lease["id"], endpoint or endpoint_of(lease)
    _confirm(args, endpoint)
    limits = args.max_concurrency, args.headroom, args.timeout_seconds
    ramp = Ramp(RampOptions(args.input_tokens, args.output_tokens, *limits), ledger, lease_id)
    stop, flag = asyncio.run(_run(ramp, endpoint, key, args))
    _report(ramp, stop, flag, args)
    if stop is _INTERRUPTED:
        return 128 + signal.SIGINT
    return 0 if recommended(ramp.steps) else 1


def _confirm(args: argparse.Namespace, endpoint: Endpoint) -> None:
    target = f"{args.lease} at {endpoint.url}" if args.lease else endpoint.url
    complain(
        f"this puts load on {target}: {_lengths(args)}, up to {args.max_concurrency} at once."
        " Its other clients will slow down, and it could run out of memory"
    )
    if args.yes:
        return
    if sys.stdin is None or not sys.stdin.isatty():
        raise Failure(2, "there is no terminal to ask on: add --yes to go ahead")
    print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Failure(1, "nothing was sent")


async def _run(
    ramp: Ramp, endpoint: Endpoint, key: str, args: argparse.Namespace
) -> tuple[RampStop, str]:
    def show(step: RampStep) -> None:
        heading = [report.HEADING] if len(ramp.steps) == 1 else []
        if not args.json:
            print(*heading, report.row(step), sep="\n", flush=True)

    async with EngineClient(endpoint, key) as engine:
        try:
            await engine.choose_model(args.model)
        except RequestFailed as error:
            raise Failure(1, f"the engine at {endpoint.url} {error}") from None
        running = asyncio.ensure_future(ramp.run(engine, show))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        try:
            return await running, engine.flag
        except asyncio.CancelledError:
            return _INTERRUPTED, engine.flag


def _report(ramp: Ramp, stop: RampStop, flag: str, args: argparse.Namespace) -> None:
    notes = list(report.notes(ramp.steps, ramp.other_requests))
    if args.json:
        tables.show_json(
            {
                "steps": [report.step_fields(step) for step in ramp.steps],
                "stopped": stop.code,
                "reason": stop.sentence,
                "max_num_seqs": recommended(ramp.steps),
                "flag": flag,
                "notes": notes,
            }
        )
    else:
        sentences = [*report.conclusion(ramp.steps, stop, flag, _lengths(args)), *notes]
        tables.show(line for sentence in sentences for line in tables.wrapped("", sentence, 2))


def _lengths(args: argparse.Namespace) -> str:
    return f"requests of {args.input_tokens:,} tokens in and {args.output_tokens:,} out"


def make_parser() -> Parser:
    parser = Parser(
        "ramp",
        "Find the safe concurrency of a running engine. This puts real load on it. It stops before"
        " the card fills, at the first pre-emption or error, or on Ctrl-C. The engine's API key"
        f" goes in {KEY_VARIABLE}.",
        example="chat --input-tokens 4000 --output-tokens 500",
    )
    add = parser.add_argument
    add("lease", nargs="?", metavar="NAME|ID", help="the lease, as `gpuledger status` has it")
    add("--url", type=checked(_endpoint), help="its address (default: read from its command)")
    add("--model", metavar="NAME", help="the model to ask for (default: the first it serves)")
    parser.add_number("--input-tokens", (1, _MOST_TOKENS), 1024, "each prompt's length")
    parser.add_number("--output-tokens", (1, _MOST_TOKENS), 128, "each answer's length")
    parser.add_number("--max-concurrency", (1, _MOST_CONCURRENCY), 256, "the most requests at once")
    add(
        "--headroom",
        type=checked(_bytes),
        default=MARGIN_BYTES,
        metavar="SIZE",
        help="the memory to leave free on the card (default: 1GiB)",
    )
    parser.add_duration("--timeout", "timeout", 300, "how long one step may take")
    add("--yes", "-y", action="store_true", help="do not ask first; needed with no terminal")
    parser.add_json()
    parser.add_socket()
    return parser


def _endpoint(text: str) -> Endpoint:
    url = urlsplit(text)
    is_bare = not (url.username or url.password or url.query or url.fragment)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or not is_bare:
        raise ValueError("write the server's address alone, such as http://127.0.0.1:8000")
    return Endpoint(text.rstrip("/").removesuffix("/completions").removesuffix("/v1"))


def _bytes(text: str) -> int:
    if (size_bytes := parse_size(text).bytes) is None:
        raise ValueError(f"{text!r} is not an amount of memory: write 1GiB or 512MiB")
    return size_bytes
