"""`gpuledger run`: start a command in its turn, with a claim on its memory."""

import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from gpuledger import launch
from gpuledger.api.codes import MAX_PRIORITY, PlacementPolicy, read_name
from gpuledger.api.environment import is_disabled
from gpuledger.cli.arguments import Parser, checked, size, split_command, whole_number
from gpuledger.launch.options import AUTO, RESOURCE_CLAIM
from gpuledger.units import Size, parse_size


def main(argv: Sequence[str]) -> int:
    flags, command = split_command(argv)
    if command and is_disabled():
        raise launch.bypass(command)
    parser = make_parser()
    given = parser.parse_flags(flags, command, "-- vllm serve MODEL")
    if given.json and not given.dry_run:
        parser.error("--json goes with --dry-run: in a real run, stdout is the command's")
    if given.placement and given.gpus != AUTO:
        parser.error("--placement goes with --gpus auto")
    given.exact |= given.overlap
    given.placement = given.placement or PlacementPolicy.SPREAD.value
    if given.memory == AUTO:
        given.memory, given.plans_memory = None, True
    if given.memory == RESOURCE_CLAIM:
        given.memory, given.reads_resource_claim = None, True
    return launch.run(launch.Options(command=command, **vars(given)))


def make_parser() -> Parser:
    parser = Parser(
        "run",
        "Start an engine in its turn, with a claim on its memory. SIZE is 12GiB, 0.35, 35% or"
        " rest, on each GPU. With no size given, it is read from the command.",
        "gpuledger run [OPTIONS] -- COMMAND",
        example="--gpus auto --memory 20GiB --keep-room 5m -- vllm serve MODEL",
    )
    add = parser.add_argument
    add("--name", type=checked(read_name), help="the lease's name (default: the model's)")
    sized = parser.add_mutually_exclusive_group().add_argument
    sized(
        "--memory",
        type=checked(_memory),
        metavar="SIZE",
        help="claim this, and set the engine's own flag; auto claims what `gpuledger plan` says,"
        " and resource-claim what Kubernetes allocated",
    )
    sized("--claim", type=size, metavar="SIZE", help="claim this, and leave the command alone")
    add("--min-memory", type=checked(_floor), metavar="SIZE", help="take less, down to this")
    add("--gpus", type=checked(_gpus), metavar="0,1", help="indices or UUIDs, or all, or auto")
    add(
        "--placement",
        choices=[policy.value for policy in PlacementPolicy],
        help="what auto prefers: most room, or the tightest fit (default: spread)",
    )
    parser.add_requests()
    parser.add_number(
        "--priority", (-MAX_PRIORITY, MAX_PRIORITY), 0, "its place in the queue: higher goes first"
    )
    parser.add_duration("--keep-room", "keep_room", 0, "keep its claim for its restart this long")
    parser.add_duration("--wait", "wait", 10, "how long to wait for room")
    parser.add_number(
        "--retries", (0, 100), 2, "times to retry a start that failed in a disturbed turn"
    )
    add(
        "--restart-if-shrunk",
        action="store_true",
        help="restart, once, an engine whose disturbed start left it a smaller cache",
    )
    add("--exact", action="store_true", help="correct the engine's measurement for its neighbours")
    add("--overlap", action="store_true", help="--exact, and start in parallel with others that do")
    _add_readiness(parser)
    parser.add_socket()
    parser.add_duration("--connect-timeout", "connect", 10, "how long to wait for a daemon")
    add("--require-daemon", action="store_true", help="exit with 69 rather than start unleased")
    add(
        "--label",
        type=checked(_label),
        action="append",
        default=[],
        dest="labels",
        metavar="K=V",
        help="a label for the lease; may be repeated",
    )
    add("--dry-run", action="store_true", help="say what would be claimed, and start nothing")
    parser.add_json()
    return parser


def _add_readiness(parser: Parser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--ready-url", type=checked(_url), metavar="URL", help="ready once this answers 2xx")
    add(
        "--ready-port",
        type=whole_number(1, 65535),
        metavar="PORT",
        help="ready once the command listens on this port",
    )
    add("--ready-log", type=checked(_pattern), metavar="REGEX", help="ready once it prints this")
    parser.add_duration("--ready-plateau", "plateau", 10, "else, once memory is still this long")


def _memory(text: str) -> Size | str:
    return text if text in (AUTO, RESOURCE_CLAIM) else parse_size(text)


def _floor(text: str) -> Size:
    floor = parse_size(text)
    if not floor.bytes and not floor.fraction:
        raise ValueError(f"{text!r} is not a least size: write 8GiB, 0.25 or 25%")
    return floor


def _gpus(text: str) -> str:
    if not re.fullmatch(r"[\w/-]+(,[\w/-]+)*", text.replace(" ", "")):
        raise ValueError(f"{text!r} is not a list of GPUs: write 0, 0,1 or their UUIDs")
    return text.replace(" ", "")


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ValueError("a label is KEY=VALUE, such as team=speech")
    return key, value


def _url(text: str) -> str:
    url = urlsplit(text)
    plain_text = re.fullmatch(r"[!-~]+", text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or not plain_text:
        raise ValueError("write a whole URL, such as http://127.0.0.1:8000/health")
    return text


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(
            f"{text!r} is not a regular expression ({error}): escape with \\"
        ) from None
