"""`gpuledger plan`: what a model needs, before a start finds out."""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gpuledger.cli import complain
from gpuledger.cli.arguments import Parser, checked, split_command
from gpuledger.client.http import Client
from gpuledger.errors import NO_ROOM, CommandError
from gpuledger.gpus.model import Gpu
from gpuledger.gpus.selection import VISIBLE
from gpuledger.planning import past_starts, report
from gpuledger.planning.candidate import Candidate, Wish
from gpuledger.planning.deadline import read_within
from gpuledger.planning.files.entries import about, read_wish
from gpuledger.planning.node import node_rooms
from gpuledger.planning.outcome import EnginePlan
from gpuledger.planning.split import CardRoom, plan_engines
from gpuledger.planning.vllm.releases import Version, read_version
from gpuledger.units import MIB, parse_size

_MOST_CARDS = 64
_UNIFIED_CARDS = re.compile(r"gb10|spark|thor|orin", re.IGNORECASE)


def main(argv: Sequence[str]) -> int:
    flags, command = split_command(argv)
    parser = make_parser()
    args, strays = parser.parse_known_args(flags)
    if strays or (args.file and command):
        parser.error("give one file, or put the command after --: plan -- vllm serve MODEL")
    if not command and not args.file and (sys.stdin is None or sys.stdin.isatty()):
        parser.error("name a file of engines, or a command: plan -- vllm serve MODEL")
    if len(args.cards) > _MOST_CARDS:
        parser.error(f"give at most {_MOST_CARDS} cards")
    if args.json and args.resource_claim_template:
        parser.error("--resource-claim-template prints YAML: leave out --json")
    return _plan(args, command)


def _plan(args: argparse.Namespace, command: list[str]) -> int:
    environ = dict(os.environ)
    if args.cards:
        environ.pop(VISIBLE, None)  # it is about this node's cards
    wishes = _wishes(args, command, environ)
    by_uuid = False
    if not args.cards:
        rooms, by_uuid = node_rooms(args.socket)
    candidates = [_read(wish, args, is_alone=bool(command)) for wish in wishes]
    if args.cards:
        count = min(candidates[0].gpu_count, _MOST_CARDS) if command and len(args.cards) == 1 else 1
        cards = [replace(card, index=n) for n, card in enumerate(args.cards * count)]
        rooms = [CardRoom(card, card.capacity_bytes) for card in cards]
    client = Client(args.socket, patience_seconds=0, timeout_seconds=1)
    plan_here = partial(plan_engines, rooms=rooms, past_starts=partial(past_starts, client))
    if args.resource_claim_template:
        # Each is planned alone, with no spare room: which ones share a card is up to Kubernetes.
        alone = (replace(each, wish=replace(each.wish, share=0)) for each in candidates)
        return _print_templates([plan_here([candidate])[0] for candidate in alone])
    plans = plan_here(candidates)
    if args.json:
        print(json.dumps({"engines": [report.document(plan) for plan in plans]}, indent=2))
    else:
        names_gpus = len(rooms) > min(candidate.gpu_count for candidate in candidates)
        print("\n".join(report.lines(plans, names_gpus=names_gpus, by_uuid=by_uuid)))
    return 0 if all(plan.fits for plan in plans) else NO_ROOM


def _print_templates(plans: list[EnginePlan]) -> int:
    from gpuledger.launch.resource_claim import claim_template, template_name  # TLS is slow

    if len({template_name(plan.wish.name) for plan in plans}) < len(plans):
        raise CommandError("two engines' names are the same as Kubernetes spells them: rename one")
    if unfit := [plan for plan in plans if not plan.fits]:
        print("\n".join(report.lines(unfit, names_gpus=False, by_uuid=False)), file=sys.stderr)
        return NO_ROOM
    templates = [claim_template(plan.wish.name, plan.budget_bytes, plan.cards) for plan in plans]
    print("---\n".join(templates), end="")
    return 0


def _wishes(args: argparse.Namespace, command: list[str], environ: dict[str, str]) -> list[Wish]:
    if command:
        wish = read_wish(command, environ, args.requests)
        return [replace(wish, share=0, gpus=() if args.cards else wish.gpus)]
    from gpuledger.planning.files.reading import read_wishes  # YAML is slow to import

    wishes, notes = read_wishes(args.file or "-", environ, args.requests)
    for note in notes:
        complain(note)
    return wishes


def _read(wish: Wish, args: argparse.Namespace, *, is_alone: bool) -> Candidate:
    wish = replace(wish, version=args.engine_version or wish.version)
    read = partial(Candidate.read, wish, resizes=args.resize)
    if is_alone:
        return read_within(args.timeout_seconds, read)
    with about(wish.name):
        return read_within(args.timeout_seconds, read)


def make_parser() -> Parser:
    parser = Parser(
        "plan",
        "Say what a vLLM engine needs, from its model's config and tensor headers. FILE is a YAML"
        " list of engines or a Compose file. Exits with 75 unless everything fits.",
        "gpuledger plan [OPTIONS] (-- vllm serve MODEL [FLAGS] | FILE)",
        example="--card 24GiB --requests 4 -- vllm serve Qwen/Qwen3-8B --max-model-len 8192",
    )
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="several engines (-, or a pipe: stdin)")
    add(
        "--card",
        type=checked(_card),
        action="append",
        default=[],
        dest="cards",
        metavar="SIZE[:MODEL]",
        help="plan for an empty card, such as 24GiB or 79.2GiB:A100; may be repeated (default:"
        " what is available on this node)",
    )
    parser.add_requests()
    add(
        "--engine-version",
        type=checked(_version),
        metavar="V",
        help="vLLM's release (default: the installed one, else the newest known)",
    )
    add("--resize", action="store_true", help="replace the fractions that vLLM commands have")
    parser.add_duration("--timeout", "timeout", 60, "how long to wait for a model to be read")
    parser.add_json()
    add(
        "--resource-claim-template",
        action="store_true",
        help="print the Kubernetes object that gives each engine its size",
    )
    parser.add_socket()
    return parser


def _card(text: str) -> Gpu:
    size, _, name = text.partition(":")
    capacity_bytes = None if size.replace(".", "").isdecimal() else parse_size(size).bytes
    if not capacity_bytes or capacity_bytes < MIB:
        raise ValueError(f"{size!r} is not a card's capacity: write it with a unit, as in 24GiB")
    return Gpu("", 0, name, capacity_bytes, unified=bool(_UNIFIED_CARDS.search(name)))


def _version(text: str) -> Version:
    if not (version := read_version(text)):
        raise ValueError(f"{text!r} is not a release: write it as 0.30 or 0.30.0")
    return version
